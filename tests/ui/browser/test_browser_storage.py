"""The annotation set across tabs, releases and downloads. `tests/ui/modules/` tests its logic in Node.js."""

import io
import json
from pathlib import Path
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect

from grounding.datasets.loading import read_examples
from grounding.storage.resources import ASSETS
from helpers.browser import click_button, download_file, ground_text, upload_file, wait_until_idle

pytestmark = pytest.mark.slow

LEGACY_ROWS_PATH = Path(__file__).parents[1] / "fixtures" / "indexeddb-0.2.json"
"""Every row that the page of version 0.2 wrote to IndexedDB, with its blob in base64."""
WRITE_LEGACY_ROWS = """async (rows) => {
    const request = indexedDB.open("grounding");
    await new Promise((resolve) => (request.onsuccess = resolve));
    const transaction = request.result.transaction("records", "readwrite");
    for (const row of rows) {
        const base64 = row[2].content?.base64;
        if (base64) row[2].content = new Blob([Uint8Array.fromBase64(base64)]);
        transaction.objectStore("records").put(row, row.slice(0, 2));
    }
    await new Promise((resolve) => (transaction.oncomplete = resolve));
}"""


def assert_legacy_set_is_shown(page):
    expect(page.locator(".g-corrections button")).to_have_text(
        ["laptopnot here", "a wumple1 box", "A cup1 box", "a saucernot here"]
    )
    names = page.get_by_label("The name to teach").evaluate_all("all => all.map(field => field.value)")
    assert names == ["gizmo", "cup", "saucer", "laptop"]
    expect(page.locator("#words small").first).to_have_text("Boxed in 1 image. Learnt from 1 image.")
    expect(page.get_by_label("Teach “cup”")).to_be_checked()
    page.locator("#photos").get_by_text("a wumple").click()
    expect(page.locator(".g-corrected .g-count")).to_have_text(["your box", "your box", "not here"])
    expect(page.locator(".g-side h2")).to_contain_text("taught")


def test_set_of_previous_release_migrates_and_reopens_from_download(open_page, tmp_path):
    open_page().evaluate(WRITE_LEGACY_ROWS, json.loads(LEGACY_ROWS_PATH.read_text()))
    page = open_page()
    assert_legacy_set_is_shown(page)
    archive = download_file(page, "Download the data set")
    ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    (example,) = read_examples(tmp_path / "words.jsonl")
    assert (example.caption, example.labels[0].boxes) == ("gizmo\ncup", ((60, 40, 90, 60),))

    click_button(page, "Empty the set")
    click_button(page, "Remove all")
    click_button(page, "Forget “gizmo”")
    page = open_page()
    with page.expect_file_chooser() as chooser:
        click_button(page, "Open a data set")
    expect(page.locator("#tray")).to_be_hidden()  # The old rows are not migrated again.
    chooser.value.set_files({"name": "set.zip", "mimeType": "application/zip", "buffer": archive})
    assert_legacy_set_is_shown(page)


def test_undo_is_scoped_to_tab_and_image_and_box_survives_longer_name(open_page):
    page, other_tab = open_page(), open_page()
    for tab, phrase in ((other_tab, "a spoon"), (page, "A cup")):
        ground_text(tab, "A cup with coffee and a spoon")
        click_button(tab, "Correct the boxes")
        tab.get_by_label("Phrase to correct").select_option(phrase)
        click_button(tab, "Accept")
    click_button(other_tab, "Undo")
    for tab in (page, other_tab):
        expect(tab.locator(".g-corrected .g-words")).to_have_text(["A cup"])
    other_tab.close()

    page.get_by_label("The name to teach").fill("cup with coffee")
    click_button(page, "Teach")
    expect(page.locator(".g-corrected .g-words")).to_have_text(["A cup with coffee"])
    assert json.loads(download_file(page, "JSON"))["phrases"][0]["corrected"]

    upload_file(page, (ASSETS / "chelsea.jpg").read_bytes(), "cat.jpg")
    expect(page.locator(".g-picture > img")).to_have_js_property("naturalWidth", 451)
    wait_until_idle(page)
    click_button(page, "Undo")  # The rename.
    expect(page.locator("#tray-undo")).to_be_disabled()
    page.keyboard.press("Control+z")
    expect(page.locator(".g-corrections button")).to_have_text(["A cup1 box"])
