"""The enlarged map, its opacity and its raw patch values."""

import pytest
from playwright.sync_api import expect

from helpers.browser import download_file, ground_text, open_tab, record_messages

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("width", "min_map_width"), [(1366, 600), (390, 340)])
def test_selected_map_is_enlarged_and_opacity_sends_no_request(open_page, width, min_map_width):
    page = open_page(width)
    ground_text(page)
    assert page.locator("#open-map svg").bounding_box()["width"] > min_map_width
    open_tab(page, "Step by step", "How the model weighed")
    messages, title = record_messages(page), page.locator("#open-map figcaption")
    page.get_by_role("button", name="2. The model's first guess").click()
    expect(title).to_contain_text("2. ")
    page.keyboard.press("ArrowRight")
    expect(title).to_contain_text("3. ")
    expect(page.locator("[data-map][aria-pressed=true]")).to_be_focused()

    layer = page.locator("#open-map .gv-map image")
    for key, opacity in (("Home", "0"), ("End", "1"), ("ArrowLeft", "0.95")):
        page.get_by_label("Opacity").press(key)
        expect(layer).to_have_css("opacity", opacity)
    assert all(message["phrase"] > 0 for message in messages), "Only the other phrases may be prefetched."
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    expect(page.locator("#open-map [data-cell]")).to_have_count(0)
    page.get_by_role("button", name="Raw cells").press("Enter")
    expect(page.locator("#open-map [data-cell]")).to_have_count(32)
    expect(title).to_contain_text("3. ")
    expect(page.get_by_role("button", name="Raw cells")).to_be_focused()
    saved = download_file(page, "SVG")
    assert b"data-cell" in saved and b'opacity="0.95"' in saved

    open_tab(page, "Fusion scores", "Which region")
    expect(page.get_by_label("Opacity")).to_be_hidden()
