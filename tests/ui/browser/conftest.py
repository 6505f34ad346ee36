import os
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from grounding import Grounder
from grounding.ui.server import start

expect.set_options(timeout=30_000)

CHROMIUM_FLAGS = [
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--disable-gpu",  # An emulated GPU costs more CPU time than software compositing.
]


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
            )
        except Error as error:
            if os.environ.get("CI") or "Executable doesn't exist" not in error.message:
                raise
            pytest.skip("Chromium is not installed.")
        with closing(browser):
            yield browser


@pytest.fixture(scope="package")
def app(browser, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("uploads")))
        with closing(start(device="cpu")) as app:
            yield app


@pytest.fixture(scope="package")
def url(app):
    return app.local_url


@pytest.fixture(scope="package")
def context(browser):
    """Shared by all tests, so that Gradio's scripts are fetched and compiled once."""
    with closing(browser.new_context()) as context:
        yield context


@pytest.fixture(scope="package")
def devtools_session(context):
    """It belongs to a blank tab that stays open between tests."""
    return context.new_cdp_session(context.new_page())


def is_blocked_route(response):
    # Gradio itself has no MCP schema.
    return response.status == 404 and re.search("/gradio_api/(?!mcp/schema)", response.url)


@pytest.fixture
def open_page(browser, context, devtools_session, url):
    """Return a function that opens the page in a new tab, or with `context_options` in a new context.

    `init_script` runs before the page's scripts. `base_url` is the page's URL behind a reverse proxy, and
    requests outside it are aborted. A script error, a reload without `allow_reload`, or a request to another
    host or to a blocked route fails the test.
    """
    opened, problems = [], []

    def open_page(
        width=1366, height=700, init_script=";", base_url=url, allow_reload=False, **context_options
    ):
        page_context = browser.new_context(**context_options) if context_options else context
        page = page_context.new_page()
        opened.append(page_context if context_options else page)
        page.add_init_script(init_script)
        page.set_viewport_size({"width": width, "height": height})
        allowed_prefixes = (base_url, "data:", "blob:")
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(allowed_prefixes) or problems.append(r.url))
        page.on("response", lambda r: is_blocked_route(r) and problems.append(r.url))
        if base_url != url:
            page.route(re.compile(f"^(?!{re.escape(base_url)})"), lambda route: route.abort())
        page.goto(base_url)
        page.on("load", lambda _: allow_reload or problems.append("The page reloaded."))
        page.wait_for_function("document.querySelector('#hint')?.textContent.includes('Add a photograph')")
        return page

    yield open_page
    context.set_offline(False)
    for page_or_context in opened:
        page_or_context.close()
    devtools_session.send(
        "Storage.clearDataForOrigin", {"origin": url.rstrip("/"), "storageTypes": "indexeddb"}
    )
    assert not problems


@pytest.fixture(scope="package")
def lspn():
    return Grounder.load("lspn", "cpu")
