"""Writes `app.jpg`, the README's screenshot, and `teach.jpg`, from the app's examples."""

import shutil
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from grounding.ui.server import start


def save_screenshot(page: Page, name: str, last_selector: str) -> None:
    """Capture from the top of the page to the bottom of `last_selector`."""
    page.mouse.move(0, 0)
    bottom = page.locator(last_selector).evaluate("card => card.getBoundingClientRect().bottom + scrollY")
    clip = {"x": 0, "y": 0, "width": 1320, "height": bottom + 14}
    page.screenshot(path=Path(__file__).with_name(name), quality=72, full_page=True, clip=clip)


def teach_example_word(page: Page) -> None:
    """Teach the spoon in the coffee example under an invented name."""
    page.get_by_role("button", name="Names, an example").click()
    page.get_by_label("Caption", exact=True).check()
    page.locator("#text").fill("A wumple lies next to a cup")
    page.locator("#find").click()
    page.locator(".g-words", has_text="wumple").wait_for()
    page.locator(".g-edit").click()
    image = page.locator(".g-picture")
    image.scroll_into_view_if_needed()
    size = image.evaluate("image => [image.clientWidth, image.clientHeight]")
    start, end = ({"x": x * size[0], "y": y * size[1]} for x, y in ((0.54, 0.16), (0.71, 0.82)))
    image.drag_to(image, source_position=start, target_position=end)
    page.locator("#teach").click()
    page.locator(".g-side h2", has_text="taught").wait_for()


def main() -> None:
    app = start(host="127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1320, "height": 700})
        page.set_default_timeout(600_000)
        page.goto(app.local_url or "")
        page.locator("#examples button").first.click()
        page.locator(".g-caption [data-phrase]", has_text="shuttle").click()
        page.locator("figcaption", has_text="shuttle").first.wait_for()
        save_screenshot(page, "app.jpg", "#inspector")
        teach_example_word(page)
        save_screenshot(page, "teach.jpg", "#tray")
        browser.close()
    app.close()


if __name__ == "__main__":
    main()
