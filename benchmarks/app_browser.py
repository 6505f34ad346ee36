"""Times the app in Chromium, from a click to the frame that shows its result."""

import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from app_harness import CAPTIONS, make_unique_image, parse_arguments, run_server
from playwright.sync_api import Page, sync_playwright

_CLICK_TO_FRAME_SCRIPT = """([target, selector]) => new Promise(done => {
    const observed = document.querySelector(selector), start = performance.now();
    const observer = new MutationObserver(async () => {
        if (observed.ariaBusy === 'true') return;
        observer.disconnect();
        await observed.querySelector('img')?.decode();
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
    });
    observer.observe(observed, {childList: true});
    document.querySelector(target).click();
})"""
_MAX_ANNOTATED_IMAGES = 5
_MODEL_VIEWS = {"G³raphGround": "attention", "LSPN": "propagation"}


def time_click(page: Page, target: str, observed_selector: str) -> float:
    page.wait_for_timeout(2000)  # Let the previous click's requests finish, as a user would.
    return page.evaluate(_CLICK_TO_FRAME_SCRIPT, [target, observed_selector])


def time_teaching(
    page: Page, image_directory: Path, round_count: int, durations_ms: dict[str, list[float]]
) -> None:
    """Each round annotates one more image, keeps the last five, and teaches from them all."""
    page.locator("#text").fill("a wumple")
    for index in range(round_count + 1):
        upload_image(page, image_directory, 1000 + index, "#runs .g-picture" if index else "#waiting img")
        if not index:
            page.locator("#find").click()
            page.locator(".g-edit").click()
        if index >= _MAX_ANNOTATED_IMAGES:
            page.locator("#photos .g-remove").last.click()
        durations_ms["A box added"].append(time_click(page, "[data-edit=add]", ".g-marks"))
        name = (
            f"Teach from up to {_MAX_ANNOTATED_IMAGES} images, to the new boxes"
            if index
            else "The server's first Teach"
        )
        durations_ms[name].append(time_click(page, "#teach", "#runs"))


def upload_image(page: Page, image_directory: Path, index: int, expected_selector: str) -> None:
    """Upload a new image, and wait for `expected_selector`."""
    file = {
        "name": f"{index}.jpg",
        "mimeType": "image/jpeg",
        "buffer": make_unique_image(image_directory, index)[0],
    }
    page.locator("#photo input[type=file]").set_input_files(file)
    page.wait_for_selector("#outputs[aria-busy=true]")
    page.wait_for_selector(f"#outputs[aria-busy=false] {expected_selector}")


def main() -> None:
    arguments, durations_ms = parse_arguments(__doc__, rounds=20), defaultdict(list)
    with run_server() as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 1400})
        page.set_default_timeout(600_000)
        page.goto(server.url)
        for index in range(arguments.rounds + 2):
            if index == 2:  # Each model has warmed up.
                durations_ms.clear()
            model, model_view = list(_MODEL_VIEWS.items())[index % 2]
            upload_image(page, arguments.image_directory, index, "#waiting img")
            page.locator("#model").get_by_label(model).check()
            for offset, name in enumerate(["new image", "next caption"]):
                page.locator("#text").fill(CAPTIONS[(index + offset) % len(CAPTIONS)])
                total_ms = time_click(page, "#find", "#runs")
                library_ms = float(re.findall(r"(\d+) ms", page.locator(".g-side h2").inner_text())[0])
                durations_ms[f"Boxes, {name}"].append(total_ms)
                durations_ms[f"Boxes, {name}, over the library's time"].append(total_ms - library_ms)
                page.wait_for_selector(".gv-figure")
            for view in ("steps", "scores", "graph", model_view, "place", "what_if"):
                durations_ms[f"View: {view}"].append(time_click(page, f"[data-view={view}]", "#figure"))
            durations_ms["A what-if"].append(time_click(page, "input[name=off]", "#figure"))
            page.locator("input[name=off]").first.uncheck()
            durations_ms["View: heatmap"].append(time_click(page, "[data-view=heatmap]", "#figure"))
            print(f"\r{index + 1} of {arguments.rounds + 2}", end="", file=sys.stderr)
        time_teaching(page, arguments.image_directory, arguments.rounds, durations_ms)
        browser.close()
    print("\n| Click to screen | Median, ms | 95th percentile, ms |\n|---|---|---|")
    for name, values in durations_ms.items():
        print(f"| {name} | {np.median(values):.0f} | {np.percentile(values, 95):.0f} |")


if __name__ == "__main__":
    main()
