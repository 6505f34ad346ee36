"""The page's main workflows."""

import io
import json
import re
from zipfile import ZipFile

import pytest
from PIL import Image
from playwright.sync_api import expect

from grounding.result import Claim
from grounding.ui.rendering import EXAMPLES
from helpers.app import CAPTION, IMAGE_PATH
from helpers.browser import (
    PHRASES,
    click_button,
    download_file,
    ground_text,
    open_tab,
    record_messages,
    submit_text,
    upload_file,
    wait_until_idle,
)

pytestmark = pytest.mark.slow


def test_result_is_in_first_viewport_and_follows_pointer_and_keyboard(open_page, lspn):
    page, result = open_page(), lspn.ground(IMAGE_PATH, CAPTION)
    ground_text(page)
    for selector in ("#photo", "#find", ".g-picture"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".g-words")).to_have_text(PHRASES)
    expect(page.locator(".g-score")).to_have_text([f"{phrase.score:.2f}" for phrase in result.phrases])
    expect(page.locator(".g-side h2")).to_have_text(re.compile(r"LSPN \d+ ms on CPU"))
    expect(page.locator("#announcement")).to_contain_text("LSPN found 3 of 3: A cup, a spoon, a saucer.")

    spoon, caption_phrases = page.locator(".g-box[data-phrase='1']"), page.locator(".g-caption [data-phrase]")
    image_bounds, box_bounds = page.locator(".g-picture").bounding_box(), spoon.bounding_box()
    x, y = box_bounds["x"] - image_bounds["x"], box_bounds["y"] - image_bounds["y"]
    corners = [
        coordinate * result.width / image_bounds["width"]
        for coordinate in (x, y, x + box_bounds["width"], y + box_bounds["height"])
    ]
    assert corners == pytest.approx(result.phrases[1].boxes[0], abs=1.5)

    caption_phrases.nth(1).hover()
    expect(spoon).to_contain_class("g-lit")
    page.locator(".g-label[data-phrase='0']").hover()
    expect(caption_phrases.nth(0)).to_contain_class("g-lit")
    expect(spoon).not_to_contain_class("g-lit")
    page.mouse.move(0, 0)
    expect(page.locator(".g-lit")).to_have_count(0)

    caption_phrases.nth(2).press("Enter")
    expect(page.locator("figcaption").first).to_contain_text("“a saucer”")
    open_tab(page, "Propagation", "“a saucer”")
    messages = record_messages(page)
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".gv-figure h2")).to_have_text("How the caption was read")
    assert next(message["phrase"] for message in messages if message["view"] == "graph") == 2
    page.locator(".g-picture").click(
        position={"x": image_bounds["width"] * 0.98, "y": image_bounds["height"] / 2}
    )
    expect(page.locator("figcaption").first).to_have_text(re.compile(r"At x = 58\d, y = (199|20\d)"))
    page.locator("#nudge").press("ArrowLeft")
    expect(page.locator("figcaption").first).to_have_text(re.compile(r"At x = 55\d"))
    page.locator(".gv-place").click()
    expect(page.locator("figcaption").first).to_have_text(re.compile(r"At x = (29|30)\d"))


def test_page_marks_claims_and_shows_negated_phrase_as_expected_absence(open_page, monkeypatch):
    caption = "A blue cup without a lid sings"
    claims = [
        Claim("thing", 0, 10, "A blue cup", "supported", 0.9, "The picture shows a cup."),
        Claim("colour", 2, 6, "blue", "contradicted", 0.05, "The cup looks <b>red</b>."),
        Claim("relation", 25, 30, "sings", "unchecked", 0.8, "The model cannot judge this."),
    ]
    monkeypatch.setattr("grounding.pipeline.build_claims", lambda *_: claims)
    ground_text(page := open_page(), caption)
    expect(page.locator(".g-run .g-caption")).to_have_text(caption)
    expect(page.locator(".g-caption .g-contradicted")).to_have_text(["blue"])
    expect(page.locator(".g-caption .g-unchecked")).to_have_text(["sings"])
    expect(page.locator(".g-claims li:visible")).to_have_text(
        ["contradicted “blue” The cup looks <b>red</b>."]
    )
    expect(page.locator("#announcement")).to_contain_text("The cup looks")
    expect(page.locator(".g-support b")).to_have_text("4%")
    page.locator("summary", has_text="1 supported, 1 unchecked").click()
    expect(page.locator(".g-claims li:visible")).to_have_count(3)
    lid = page.locator(".g-phrases button", has_text="a lid")
    expect(lid.locator(".g-count")).to_have_text("said to be absent")
    expect(lid).not_to_contain_class("g-missing")


def test_class_list_counts_boxes_at_each_threshold(open_page, lspn):
    page, names = open_page(), ["cup", "tea spoon", "giraffe"]
    result = lspn.detect(IMAGE_PATH, names)
    page.locator("#mode").get_by_label("Names").check()
    ground_text(page, "cup, tea_spoon\nCup; giraffe.")
    expect(page.locator(".g-words")).to_have_text(names)
    expect(page.get_by_role("tab")).to_have_text(["Heat map", "Scores", "What is here?"])
    assert json.loads(download_file(page, "JSON")) == result.to_dict()
    assert [category["name"] for category in json.loads(download_file(page, "COCO"))["categories"]] == names
    for threshold in (0, 0.01, 0.3):
        page.get_by_label("Threshold").fill(str(threshold))
        counts = [len(phrase.boxes) for phrase in result.with_threshold(threshold).phrases]
        expect(page.locator(".g-count")).to_have_text(
            [f"{count} found" if count else "not found" for count in counts]
        )
        expect(page.locator(".g-box")).to_have_count(sum(counts))

    page.get_by_label("Look closer").check()
    expect(page.locator(".g-side h2")).to_contain_text("looking closer")
    assert (
        json.loads(download_file(page, "JSON")) == lspn.detect(IMAGE_PATH, names, 0.3, closer=True).to_dict()
    )


def test_masks_load_on_demand_and_crops_download(open_page, lspn):
    page, result = open_page(), lspn.ground(IMAGE_PATH, CAPTION)
    box_count, messages = sum(len(phrase.boxes) for phrase in result.phrases), record_messages(page)
    ground_text(page)
    crops = ZipFile(io.BytesIO(download_file(page, "Crops")))
    assert len(crops.namelist()) == box_count
    assert Image.open(crops.open("2-a-spoon-1.jpg")).size == result.crops()[1][0].size

    def count_mask_requests():
        return sum(set(message) == {"question", "model", "threshold", "corrections"} for message in messages)

    assert not count_mask_requests()
    page.get_by_label("Show masks").check()
    expect(page.locator(".g-box img")).to_have_count(box_count, timeout=180_000)
    page.get_by_label("Threshold").press("End")
    expect(page.locator(".g-box img")).to_have_count(0)
    page.get_by_label("Threshold").press("Home")
    assert page.locator(".g-box img").count() == box_count and count_mask_requests() == 1
    cut_outs = ZipFile(io.BytesIO(download_file(page, "Cut-outs")))
    cut_out = Image.open(cut_outs.open("2-a-spoon-1.png"))
    assert cut_out.getchannel("A").getextrema() == (0, 255)
    click_button(page, "Correct the boxes")
    click_button(page, "Add")
    expect(page.locator(".g-box img")).to_have_count(box_count + 1)


def test_two_users_download_their_results_and_captions_are_escaped(open_page, lspn):
    first, second = open_page(), open_page()
    caption = 'A <b>cup</b> "on" <img src=x onerror=alert(1)> $x^2$ {{a}} ${a} `a spoon` 🐈'
    ground_text(first)
    ground_text(second, caption)
    expect(second.locator(".g-run .g-caption")).to_have_text(caption)
    expect(second.locator("b:text-is('cup'), img[src=x]")).to_have_count(0)
    assert json.loads(download_file(second, "COCO")) == lspn.ground(IMAGE_PATH, caption).to_coco("a.jpg")

    result = lspn.ground(IMAGE_PATH, CAPTION)
    assert json.loads(download_file(first, "JSON")) == result.to_dict()
    assert Image.open(io.BytesIO(download_file(first, "Picture"))).size == (600, 400)
    assert Image.open(io.BytesIO(download_file(first, "PNG"))).format == "PNG"
    assert download_file(first, "PDF").startswith(b"%PDF")
    assert download_file(first, "SVG").decode() == result.plot_heatmap().to_svg()


def test_both_models_with_independent_lines_fit_phone_viewport(open_page):
    page, lines = open_page(390, 800), ["the spoon on the saucer", "a cup"]
    page.locator("#mode").get_by_label("Phrases").check()
    ground_text(page, "\n\n".join(lines), "Both")
    expect(page.locator(".g-picture").first).to_be_in_viewport()
    expect(page.locator(".g-words")).to_have_text(lines * 2)
    expect(page.locator(".g-label").first).to_have_css("font-size", "13px")
    cup = page.locator(".g-run").last.locator(".g-phrases li", has_text="a cup").locator(".g-disputed")
    expect(cup).to_be_hidden()
    page.get_by_label("Threshold").first.press("End")
    expect(page.locator(".g-run").first.get_by_text("not found")).to_have_count(2)
    expect(cup).to_be_visible()

    open_tab(page, "Attention", "attention")
    page.locator(".g-choices").get_by_text("LSPN").click()
    expect(page.locator(".gv-figure h2")).to_contain_text("How relations steer")
    open_tab(page, "What if?", "What if?")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    targets = page.locator("#app :is(button, summary, label:has(input), [type=range]):visible")
    sizes = targets.evaluate_all(
        "all => all.map(t => [Math.min(t.offsetWidth, t.offsetHeight), t.outerHTML])"
    )
    assert min(sizes)[0] >= 44, min(sizes)


def test_keyboard_focus_survives_updates(open_page):
    page, heic = open_page(), io.BytesIO()
    Image.open(IMAGE_PATH).reduce(2).save(heic, "HEIF")
    submit_text(page, CAPTION)
    expect(page.get_by_role("alert")).to_contain_text("Add a photograph")
    with page.expect_file_chooser() as file_chooser:
        page.get_by_role("button", name="Choose a photograph").press("Enter")
    file_chooser.value.set_files(
        {"name": "a.heic", "mimeType": "application/octet-stream", "buffer": heic.getvalue()}
    )
    expect(page.locator("#waiting img")).to_have_js_property("naturalWidth", 300)
    expect(page.locator("#choose")).to_be_focused()

    page.locator("#text").press("Enter")
    expect(page.locator(".g-words")).to_have_text(PHRASES)
    page.keyboard.press("Tab")
    expect(page.locator("#model label:has(:focus)")).to_have_css("outline-style", "solid")
    page.keyboard.press("ArrowRight")
    page.get_by_label("Threshold").focus()
    expect(page.locator(".g-side h2")).to_contain_text("LSPN")
    expect(page.get_by_label("Threshold")).to_be_focused()


def test_example_paste_webcam_and_api_page_work(open_page):
    page = open_page()
    page.get_by_role("button", name=EXAMPLES[2].text).click()
    expect(page.locator(".g-run .g-caption")).to_have_text(EXAMPLES[2].text)
    wait_until_idle(page)
    page.evaluate(
        """bytes => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", {type: "image/png"}));
            document.body.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
        }""",
        list(IMAGE_PATH.read_bytes()),
    )
    expect(page.locator("#waiting img")).to_have_js_property("naturalWidth", 600)
    expect(page.locator("#inspector")).to_be_hidden()

    page.get_by_role("button", name="Camera", exact=True).click()
    page.wait_for_function("document.querySelector('#camera video').readyState >= 2")
    page.get_by_role("button", name="Take the photograph").click()
    expect(page.locator("#waiting img")).to_have_js_property("naturalWidth", 1024)
    Image.new("RGB", (1, 1)).save(tiny_image := io.BytesIO(), "PNG")
    upload_file(page, tiny_image.getvalue())
    expect(page.get_by_role("alert")).to_contain_text("is too small")

    page.get_by_role("button", name="Use via API").click()
    expect(page.get_by_text("/ground").first).to_be_visible()
