"""The page shows the latest action's result and loses no input, also on a slow or failing network."""

import shutil

import pytest
from playwright.sync_api import expect

from grounding.ui.rendering import EXAMPLES
from grounding.ui.result_cache import ResultCache
from grounding.ui.uploads import get_upload_directory
from helpers.app import CAPTION, IMAGE_PATH
from helpers.browser import (
    PHRASES,
    block_requests,
    click_button,
    edit_brackets,
    ground_text,
    open_tab,
    record_messages,
    submit_text,
    throttle_network,
    upload_file,
    wait_until_idle,
)

pytestmark = pytest.mark.slow


def test_page_keeps_input_and_retries_after_network_failure(open_page):
    page = open_page()
    ground_text(page)
    page.context.set_offline(True)
    submit_text(page, "A spoon")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.wait_for_event("requestfailed", lambda request: "A spoon" in (request.post_data or ""))  # A retry.
    expect(page.locator(".g-words")).to_have_text(PHRASES)
    page.context.set_offline(False)
    expect(page.locator(".g-words")).to_have_text(["A spoon"])
    expect(page.locator("#text")).to_have_value("A spoon")
    expect(page.locator("#notice")).to_be_hidden()

    # The browser stays online in these cases: a truncated reply, a proxy error, and a full queue.
    for route, reply, expected_message in [
        ("data", {"body": 'data: {"msg": "estimation"}\n\ndata: {"ms'}, "cannot be reached"),
        ("join", {"status": 502}, "cannot be reached"),
        ("join", {"status": 503}, "is busy"),
    ]:
        page.route(f"**/queue/{route}*", lambda route, _, reply=reply: route.fulfill(**reply))
        submit_text(page, text := f"A cup, {route} {reply.get('status')}")
        expect(page.get_by_role("alert")).to_contain_text(expected_message)
        expect(page.get_by_role("button", name="Try again")).to_be_visible()
        page.unroute_all()
        page.locator("#retry").dispatch_event("click")
        expect(page.locator("#answer")).not_to_contain_class("g-outdated")
        assert page.locator("#draft").input_value().replace("[", "").replace("]", "") == text


def test_text_submitted_during_upload_is_grounded_after_it(open_page):
    page = open_page()
    remove_throttling = throttle_network(page, 50, 2**20)
    upload_file(page, IMAGE_PATH.read_bytes() + bytes(6 * 2**20))
    page.locator("#text").fill(CAPTION)
    page.locator("#text").press("Enter")
    expect(page.locator("#status")).to_contain_text("Uploading the photograph… 30%")
    remove_throttling()
    expect(page.locator(".g-words")).to_have_text(PHRASES)
    expect(page.locator("#notice")).to_be_hidden()


def test_latest_request_supersedes_earlier_ones(open_page):
    page = open_page()
    ground_text(page)
    messages, resume_requests = record_messages(page), block_requests(page, "A table")
    page.locator("#text").fill("A table")
    for _ in range(12):
        page.locator("#text").press("Enter")
    expect(page.locator("#status")).to_have_text("Finding…")
    expect(page.locator("#answer")).to_contain_class("g-outdated")
    submit_text(page, "A saucer")
    expect(page.locator(".g-words")).to_have_text(["A saucer"])
    with page.expect_request("**/queue/data*"):
        resume_requests()
    wait_until_idle(page)
    expect(page.locator(".g-words")).to_have_text(["A saucer"])
    assert [m["question"]["text"] for m in messages if "models" in m] == ["A table", "A saucer"]

    page.unroute_all()
    throttle_network(page, 300)
    page.locator("[data-example]").nth(2).click()
    page.wait_for_timeout(400)
    page.locator("[data-example]").nth(1).click()
    expect(page.locator(".g-run .g-caption")).to_have_text(EXAMPLES[1].text)
    wait_until_idle(page)
    expect(page.locator("#text")).to_have_value(EXAMPLES[1].text)
    expect(page.locator(".g-picture > img")).to_have_js_property("naturalWidth", 451)


def test_threshold_and_phrase_selection_need_no_server(open_page, lspn):
    page, result = open_page(), lspn.ground(IMAGE_PATH, CAPTION)
    with page.expect_request_finished(lambda r: "queue/join" in r.url and '"phrase":2' in r.post_data):
        ground_text(page)
    page.locator("#chip-2").click()
    wait_until_idle(page)
    slider, messages = page.get_by_label("Threshold"), record_messages(page)
    page.locator("#chip-1").click()
    expect(page.locator("figcaption").first).to_contain_text("“a spoon”")
    page.context.set_offline(True)
    slider.press("Home")
    page.wait_for_timeout(400)
    assert not messages or not all(phrase.found for phrase in result.phrases)

    for step in range(1, 101):
        page.keyboard.down("ArrowRight")
        if step % 20 == 0:
            box_count = sum(len(phrase.boxes) for phrase in result.with_threshold(step / 100).phrases)
            assert (float(slider.input_value()), page.locator(".g-box").count()) == (step / 100, box_count)
    page.keyboard.up("ArrowRight")
    expect(page.locator(".g-count")).to_have_text(["not found"] * 3)
    expect(page.locator(".gv-figure")).to_have_count(0)
    page.context.set_offline(False)
    expect(page.locator("figcaption").first).to_contain_text("“a spoon” (not found)")

    throttle_network(page, 150)
    slider.scroll_into_view_if_needed()
    track = slider.bounding_box()
    for start, end in ((0.99, 0.7), (0.7, 0.3)):
        page.mouse.move(track["x"] + start * track["width"], middle := track["y"] + track["height"] / 2)
        page.mouse.down()
        page.mouse.move(track["x"] + end * track["width"], middle, steps=5)
        page.mouse.up()
    slider_value = slider.input_value()
    wait_until_idle(page)
    assert slider.input_value() == slider_value and 0.25 < float(slider_value) < 0.35
    assert not any("models" in message for message in messages)


def test_bracket_edits_and_captions_survive_other_actions(open_page):
    page, marked = open_page(), "A cup and [a spoon on a saucer]"
    ground_text(page)
    edit_brackets(page, marked, submit=False)
    page.get_by_label("Threshold").press("Home")
    page.locator("#model").get_by_label("G³raphGround").check()
    expect(page.locator(".g-side h2")).to_contain_text("G³raphGround")
    expect(page.locator("#draft")).to_have_value(marked)

    page.get_by_role("button", name="Use these phrases").click()
    expect(page.locator(".g-words")).to_have_text(["a spoon on a saucer"])
    page.locator("#model").get_by_label("LSPN").check()
    page.locator("#find").click()
    expect(page.locator(".g-side h2")).to_contain_text("LSPN")
    expect(page.locator(".g-words")).to_have_text(["a spoon on a saucer"])

    for invalid_text, expected_message in (
        ("A [cup", "one pair of square brackets"),
        ("[]A cup", "has no words in it"),
    ):
        edit_brackets(page, invalid_text)
        expect(page.get_by_role("alert")).to_contain_text(expected_message)
        expect(page.locator("#draft")).to_have_value(invalid_text)
    edit_brackets(page, "A cup and [a plate]")
    expect(page.locator("#text")).to_have_value("A cup and a plate")

    page.locator("#text").fill("A table")
    edit_brackets(page, "[A cup] and a dish")
    expect(page.locator(".g-words")).to_have_text(["A cup"])
    expect(page.locator("#text")).to_have_value("A table")
    page.locator("#text").press("Enter")
    expect(page.locator("#draft")).to_have_value("[A table]")


def test_form_input_applies_to_model_change_and_survives_uploads_and_reload(open_page):
    page = open_page(allow_reload=True)
    phrases, heading = page.locator(".g-words"), page.locator(".g-side h2")
    ground_text(page)
    submit_text(page, " ")
    expect(page.get_by_role("alert")).to_contain_text("empty")
    page.locator("#model").get_by_label("G³raphGround").check()
    expect(heading).to_contain_text("G³raphGround")
    expect(phrases).to_have_text(PHRASES)

    page.locator("#text").fill("A saucer")
    page.locator("#model").get_by_label("LSPN").check()
    expect(phrases).to_have_text(["A saucer"])

    resume_requests = block_requests(page, "[a spoon on a saucer]")
    submit_text(page, "A cup and [a spoon on a saucer]")
    page.get_by_label("Threshold").press("End")
    resume_requests()
    expect(phrases).to_have_text(["a spoon on a saucer"])
    expect(page.get_by_label("Threshold")).to_have_value("1")
    click_button(page, "Crops")
    expect(page.get_by_role("alert")).to_contain_text("Nothing is found")
    page.get_by_label("Threshold").press("Home")
    expect(page.locator("#notice")).to_be_hidden()

    page.unroute_all()
    page.context.set_offline(True)
    upload_file(page, IMAGE_PATH.read_bytes())
    edit_brackets(page, "[A cat] and a spoon")
    upload_file(page, EXAMPLES[1].image_path.read_bytes())
    page.context.set_offline(False)
    expect(phrases).to_have_text(["A cat"])
    page.locator("#text").fill("Not submitted")
    wait_until_idle(page)
    page.reload()
    expect(phrases).to_have_text(["A cat"])
    expect(heading).to_contain_text("LSPN")
    expect(page.locator(".g-picture > img")).to_have_js_property("naturalWidth", 451)
    expect(page.locator("#text")).to_have_value("Not submitted")


def test_rejected_file_keeps_current_result(open_page):
    page = open_page()
    ground_text(page)
    page.locator("#answer").evaluate(
        """target => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(70 * 2 ** 20)], "a.jpg"));
            target.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }"""
    )
    expect(page.get_by_role("alert")).to_have_text("That file has 70 MB, and the limit is 64 MB.")
    for content, expected_message in [
        (b"%PDF-1.7", "is not a readable JPEG"),
        (IMAGE_PATH.read_bytes()[:3000], "is damaged or cut short"),
        (b"", "is an empty file"),
    ]:
        upload_file(page, content)
        expect(page.get_by_role("alert")).to_contain_text(f"The image {expected_message}")
        expect(page.locator("#answer")).not_to_contain_class("g-outdated")
    expect(page.locator(".g-words")).to_have_text(PHRASES)
    expect(page.locator("#text")).to_have_value(CAPTION)
    submit_text(page, "A saucer")
    expect(page.locator(".g-words")).to_have_text(["A saucer"])
    expect(page.locator("#notice")).to_be_hidden()


def test_page_recovers_from_evicted_result_and_expired_upload(open_page, monkeypatch):
    page = open_page()
    ground_text(page)
    monkeypatch.setattr(ResultCache, "_get_entry", lambda *_: None)
    for directory in get_upload_directory().iterdir():
        shutil.rmtree(directory)
    open_tab(page, "Caption graph", "How the caption was read")
    expect(page.locator("#notice")).to_be_hidden()


def test_what_if_shows_only_figure_of_current_selection(open_page, lspn, monkeypatch):
    page, caption = open_page(), "A man with a spoon and a woman"
    result = lspn.ground(IMAGE_PATH, caption)
    ground_text(page, caption)
    encoded_images = []
    monkeypatch.setattr(lspn.backbone, "encode_images", encoded_images.append)
    open_tab(page, "What if?", "What if?")
    resume_requests = block_requests(page, "to_object")
    page.get_by_label("alike").check()
    page.get_by_label("Messages from subject to object").check()
    assert page.locator("#figure").inner_text() == "Drawing…"
    resume_requests()
    expected = lspn.what_if(result, [(0, 2)], ["to_object"])
    expect(page.locator("#figure")).to_contain_text("Cut between “A man” and “a woman”.")
    expect(page.locator("[data-name=after]").first).to_have_attribute(
        "data-value", f"{expected.phrases[0].score:.7g}"
    )
    assert not encoded_images

    submit_text(page, "A man without a spoon and a woman")
    expect(page.locator(".g-run .g-caption")).to_contain_text("without")
    wait_until_idle(page)
    expect(page.locator("#tools input:checked")).to_have_count(0)
    expect(page.locator("#figure")).not_to_contain_text("Cut between")


def test_requests_carry_zerogpu_headers_from_parent_frame(open_page):
    page = open_page()
    page.evaluate(
        """() => {
            window.supports_zerogpu_headers = true;
            window.parent = {postMessage: (message, _, [port]) => port.postMessage({"X-IP-Token": message})};
        }"""
    )
    with page.expect_request(lambda r: "queue/join" in r.url and "coffee" in r.post_data) as join_request:
        page.get_by_role("button", name="Names, an example").click()
    assert {
        "x-ip-token": "zerogpu-headers",
        "x-gradio-user": "app",
    }.items() <= join_request.value.headers.items()
    # Gradio's script must still use the same protocol.
    gradio_script = page.request.get(
        page.locator("script[type=module][src]").first.evaluate("tag => tag.src")
    ).text()
    assert all(
        token in gradio_script for token in ("supports_zerogpu_headers", "`zerogpu-headers`", "x-gradio-user")
    )
