"""Correcting boxes, the annotation set, and teaching."""

import io
import json
import shutil
from zipfile import ZipFile

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from grounding import Grounder
from grounding.datasets.loading import read_examples
from grounding.storage.resources import ASSETS
from grounding.ui.uploads import get_upload_directory
from helpers.app import IMAGE_PATH
from helpers.browser import (
    click_button,
    download_file,
    drag_mouse,
    drag_touch,
    get_screen_point,
    ground_text,
    submit_text,
    throttle_network,
    upload_file,
    wait_until_idle,
)

pytestmark = pytest.mark.slow

CAPTION = "A cup and a wumple on a saucer"
SPOON_CORNERS = (0.54, 0.16), (0.71, 0.82)


def download_boxes(page, phrase_index):
    """Return the phrase's boxes from the JSON download, in percent of the image's size."""
    data = json.loads(download_file(page, "JSON"))
    size = [data["width"], data["height"]] * 2
    boxes = data["phrases"][phrase_index]["boxes"]
    return [
        [round(100 * coordinate / side) for coordinate, side in zip(box, size, strict=True)] for box in boxes
    ]


def test_mouse_and_keyboard_corrections_apply_to_result_and_downloads(open_page, lspn):
    page, result = open_page(), lspn.ground(IMAGE_PATH, CAPTION)
    ground_text(page, CAPTION)
    announcement, get_figure_text = page.locator("#said"), page.locator("#figure").text_content
    page.get_by_label("Threshold").press("End")
    page.locator("#chip-1").click()
    wait_until_idle(page)
    original_figure_text = get_figure_text()
    click_button(page, "Correct the boxes")

    drag_mouse(page, (0.7, 0.8), (0.5, 0.2))
    expect(announcement).to_contain_text("Drew a box of “a wumple”: 50 to 70% across, 20 to 80% down.")
    drag_mouse(page, (0.6, 0.5), (0.4, 1.0))  # It stops at the border.
    drag_mouse(page, (0.3, 0.4), (0.1, 0.3))
    for key in ("ArrowUp", "Shift+ArrowRight"):
        page.keyboard.press(key)
    expect(announcement).to_have_text("Resized a box of “a wumple”: 10 to 51% across, 29 to 99% down.")
    page.keyboard.press("Delete")
    expect(page.locator(".g-count").nth(1)).to_have_text("not here")
    for key in ("Control+z", "Control+z", "Control+z", "Control+Shift+z"):
        page.keyboard.press(key)
    expect(announcement).to_contain_text("Redone: Moved")
    page.keyboard.press("Enter")  # The focus moved from the deleted box to "Add".
    expect(page.get_by_role("application", name="a wumple, box 2 of 2")).to_be_focused()
    assert download_boxes(page, 1) == [[10, 29, 50, 99], [40, 40, 60, 60]]
    expect(page.locator("#inspector .g-models-own")).to_be_visible()
    assert get_figure_text() == original_figure_text

    page.get_by_label("Threshold").press("Home")
    page.get_by_label("Phrase to correct").select_option("A cup")
    click_button(page, "Not here")
    cup, wumple, saucer = json.loads(download_file(page, "JSON"))["phrases"]
    assert (cup["absent"], cup["score"]) == (True, None)
    assert (wumple["score"], wumple["box_scores"]) == (None, [None] * 2)
    assert saucer == result.with_threshold(0).to_dict()["phrases"][2]
    annotations = json.loads(download_file(page, "COCO"))["annotations"]
    flags = [("score" in annotation, "corrected" in annotation) for annotation in annotations[:3]]
    assert flags == [(False, True), (False, True), (True, False)]
    crops = ZipFile(io.BytesIO(download_file(page, "Crops")))
    assert Image.open(crops.open("2-a-wumple-2.jpg")).size == (120, 80)
    assert "own answer, without" in download_file(page, "SVG").decode()

    page.locator("#model").get_by_label("G³raphGround").check()
    expect(page.locator(".g-side h2")).to_contain_text("G³raphGround")
    expect(page.locator(".g-corrected .g-count")).to_have_text(["not here", "your 2 boxes"])
    click_button(page, "Reset")
    expect(page.locator(".g-corrected .g-count")).to_have_text(["your 2 boxes"])


def test_touch_corrects_class_list_and_still_scrolls(open_page):
    page = open_page(390, 700, has_touch=True, is_mobile=True)
    page.locator("#mode").get_by_label("Names").check()
    ground_text(page, "cup, wumple")
    page.get_by_label("Threshold").press("End")
    page.get_by_label("Phrase to explain").get_by_text("wumple").tap()
    page.get_by_role("button", name="Correct the boxes").tap()

    def does_drag_scroll(start, end):
        page.locator(".g-picture").evaluate("image => image.scrollIntoView({block: 'center'})")
        scroll_offset = page.evaluate("scrollY")
        drag_touch(page, start, end)
        return page.evaluate("scrollY") != scroll_offset

    assert does_drag_scroll((0.2, 0.8), (0.2, 0.2))
    expect(page.locator(".g-grip")).to_have_count(0)
    page.get_by_role("button", name="Draw", exact=True).tap()
    assert not does_drag_scroll((0.2, 0.2), (0.5, 0.7))
    assert not does_drag_scroll((0.3, 0.5), (0.4, 0.6))
    assert not does_drag_scroll((0.65, 0.88), (0.75, 0.98))  # A finger's width outside the corner.
    assert does_drag_scroll((0.05, 0.8), (0.05, 0.2)) and does_drag_scroll((0.5, 0.8), (0.5, 0.4))
    assert download_boxes(page, 1) == [[30, 30, 70, 90]]

    submit_text(page, "wumple, plate, cup")
    expect(page.locator(".g-count").first).to_have_text("your box")
    page.get_by_label("Phrase to correct").select_option("plate")
    page.get_by_role("button", name="Draw", exact=True).tap()
    does_drag_scroll((0.1, 0.1), (0.15, 0.17))
    assert not does_drag_scroll((0.125, 0.135), (0.325, 0.335))  # The corner handles cover this small box.
    expect(page.locator("#said")).to_have_text("Moved a box of “plate”: 30 to 35% across, 30 to 37% down.")
    page.get_by_label("Phrase to correct").select_option("wumple")
    page.touchscreen.tap(*get_screen_point(page, (0.5, 0.5)))
    page.get_by_role("button", name="Delete", exact=True).tap()
    expect(page.locator("#photos")).to_contain_text("not here")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    targets = page.locator(":is(#answer, #tray) :is(button, select, label:has(input), [type=text]):visible")
    assert min(targets.evaluate_all("all => all.map(t => Math.min(t.offsetWidth, t.offsetHeight))")) >= 44


def test_annotation_set_teaches_only_its_user_and_survives_reload_disconnect_and_expiry(
    open_page, lspn, tmp_path
):
    page, exif = open_page(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(IMAGE_PATH).resize((2400, 1600)).rotate(90, expand=True).save(
        rotated := io.BytesIO(), "JPEG", exif=exif
    )
    upload_file(page, rotated.getvalue(), '../<b>Löffel "1".JPG')
    page.locator("#model").get_by_label("LSPN").check()
    submit_text(page, caption := "🥄 two shiny Wumples near a cup")
    wait_until_idle(page)
    page.get_by_label("Threshold").press("End")
    click_button(page, "Correct the boxes")
    drag_mouse(page, *SPOON_CORNERS)
    page.get_by_label("Phrase to correct").select_option("a cup")
    click_button(page, "Add")
    other_tab = open_page()
    other_tab.get_by_role("button", name="Relation, an example").click()
    other_tab.locator("#mode").get_by_label("Names").check()
    submit_text(other_tab, "wumple")
    expect(other_tab.locator(".g-words")).to_have_text(["wumple"])
    click_button(other_tab, "Correct the boxes")
    click_button(other_tab, "Not here")
    expect(page.locator("#words small")).to_contain_text(["Boxed in 1 image, not in 1", "knows this word"])
    expect(page.get_by_label("Teach “cup”")).not_to_be_checked()

    page.context.set_offline(True)
    click_button(page, "Teach")
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    for directory in get_upload_directory().iterdir():
        shutil.rmtree(directory)
    page.context.set_offline(False)
    expect(page.locator("#said")).to_have_text("Learnt “wumple”.")
    expect(page.locator(".g-side h2")).to_contain_text("LSPN, taught")
    page.close()
    other_tab.close()

    throttle_network(page := open_page(), 150)
    page.locator("#model").get_by_label("LSPN").check()
    page.locator("#photos").get_by_text("two shiny Wumples").click()
    expect(page.locator(".g-corrected .g-count")).to_have_text(["your box"] * 2)
    expect(page.locator("#text")).to_have_value(caption)
    for name in ("Download the data set", "Download the model"):
        ZipFile(io.BytesIO(download_file(page, name))).extractall(tmp_path)
    spoon, cat = read_examples(tmp_path / "labels.jsonl")
    assert [spoon.caption[label.start : label.end] for label in spoon.labels] == [
        "two shiny Wumples",
        "a cup",
    ]
    assert (spoon.image.name, Image.open(spoon.image).size) == ("01-b-loffel-1.jpg", (1600, 1067))
    assert spoon.labels[0].boxes[0] == pytest.approx((864, 171, 1136, 875), abs=5)
    assert (cat.caption, cat.inventory, cat.labels) == ("wumple", True, ())
    assert '"absent":true' in (tmp_path / "labels.jsonl").read_text().splitlines()[-1]

    other_user_page, taught = open_page(locale="en-GB"), Grounder.load(tmp_path / "my-model", "cpu")
    assert [word.name for word in taught.words] == ["wumple"]
    assert (
        taught.ground(IMAGE_PATH, CAPTION).phrases[1].score
        > lspn.ground(IMAGE_PATH, CAPTION).phrases[1].score
    )
    for user_page, model in ((page, taught), (other_user_page, lspn)):
        ground_text(user_page, CAPTION)
        expect(user_page.locator(".g-run .g-caption")).to_have_text(CAPTION)
        assert (
            json.loads(download_file(user_page, "JSON"))["phrases"]
            == model.ground(IMAGE_PATH, CAPTION).to_dict()["phrases"]
        )
    expect(other_user_page.locator("#tray")).to_be_hidden()
    click_button(page, "Forget “wumple”")
    expect(page.locator(".g-side h2")).not_to_contain_text("taught")


def test_page_reports_full_annotation_set_and_unavailable_storage(open_page):
    page = open_page(
        init_script="""
        const parse = JSON.parse;
        JSON.parse = (...args) => {
            const value = parse(...args);
            return value?.mostPhotos ? {...value, mostPhotos: 1} : value;
        };
        indexedDB.open = () => { throw new DOMException("Denied.", "SecurityError"); };"""
    )
    ground_text(page, "a wumple")
    click_button(page, "Correct the boxes")
    click_button(page, "Add")
    expect(page.locator("#unstored")).to_be_visible()
    page.get_by_label("The name to teach").fill(" The  ")
    click_button(page, "Teach")
    expect(page.locator("#notice")).to_contain_text("'the' is reserved")

    upload_file(page, (ASSETS / "chelsea.jpg").read_bytes(), "cat.jpg")
    expect(page.locator(".g-picture > img")).to_have_js_property("naturalWidth", 451)
    click_button(page, "Add")
    expect(page.locator("#notice")).to_contain_text("The annotation set is full")
    click_button(page, "Remove “a.jpg”")
    expect(page.locator("#photos li")).to_have_count(0)
    page.keyboard.press("Enter")  # The focus moved to "Undo".
    expect(page.get_by_alt_text("Open “a.jpg”")).to_be_visible()
    click_button(page, "Empty the set")
    click_button(page, "Cancel")
    expect(page.get_by_alt_text("Open “a.jpg”")).to_be_visible()
    click_button(page, "Empty the set")
    click_button(page, "Remove all")
    click_button(page, "Add")
    expect(page.get_by_alt_text("Open “cat.jpg”")).to_be_visible()
