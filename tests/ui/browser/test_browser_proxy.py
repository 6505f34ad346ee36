"""The page behind nginx, and the queue's log messages."""

import io
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from queue import Queue

import gradio as gr
import pytest
from PIL import Image
from playwright.sync_api import expect

from grounding.ui.rendering import EXAMPLES
from grounding.ui.result_cache import ResultCache
from helpers.app import CAPTION
from helpers.browser import PHRASES, download_file, ground_text, open_tab, wait_until_idle

pytestmark = pytest.mark.slow

# Each case is (scheme, value of the `Host` header, path prefix). No case sends `X-Forwarded-*` headers.
PROXY_CASES = {
    "tls": ("https", "$http_host", ""),
    "host_without_port": ("http", "$host", ""),
    "sub_path": ("https", "$host", "/apps/grounding"),
}
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path client_body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    ssl_certificate certificate.pem;
    ssl_certificate_key key.pem;
    {servers}
}}
"""
SERVER_CONFIG = """
    server {{
        listen 127.0.0.1:{port} {ssl};
        location {prefix}/ {{
            proxy_pass {app_url};
            proxy_set_header Host {host};
            client_max_body_size 65m;
        }}
    }}
"""


@pytest.fixture(scope="module")
def nginx_executable():
    # Debian installs nginx in /usr/sbin, which is only on root's PATH.
    executable = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed.")
    return executable


@pytest.fixture(scope="module")
def proxy_urls(nginx_executable, url, tmp_path_factory):
    """The page's URL for each of `PROXY_CASES`. One nginx process forwards all of them to one app server."""
    directory = tmp_path_factory.mktemp("nginx")
    certificate_command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=127.0.0.1"
        " -keyout key.pem -out certificate.pem"
    )
    subprocess.run(certificate_command.split(), cwd=directory, check=True, capture_output=True)
    urls, servers = {}, []
    with ExitStack() as stack:
        for case, (scheme, host, prefix) in PROXY_CASES.items():
            # The sockets stay open until the loop ends, so that the ports differ.
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            ssl = "ssl" if scheme == "https" else ""
            servers.append(SERVER_CONFIG.format(port=port, ssl=ssl, prefix=prefix, app_url=url, host=host))
            urls[case] = f"{scheme}://127.0.0.1:{port}{prefix}/"
    (directory / "nginx.conf").write_text(NGINX_CONFIG.format(servers="".join(servers)))
    with subprocess.Popen([nginx_executable, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            # nginx writes its PID file after it has opened the listening sockets.
            while not (directory / "nginx.pid").exists():
                assert process.poll() is None, f"nginx exited with status {process.returncode}."
                time.sleep(0.02)
            yield urls
        finally:
            process.terminate()


@pytest.fixture
def open_proxied_page(open_page, app, proxy_urls, monkeypatch):
    def open_proxied_page(case):
        # Equivalent to starting the server with `GRADIO_ROOT_PATH` set to the prefix.
        monkeypatch.setattr(app.server_app, "root_path", PROXY_CASES[case][2])
        return open_page(base_url=proxy_urls[case], ignore_https_errors=True)

    return open_proxied_page


@pytest.mark.parametrize("case", PROXY_CASES)
def test_page_works_behind_proxy(open_proxied_page, case):
    """`open_page` also fails the test on any request outside the proxy's scheme, port and path prefix."""
    page = open_proxied_page(case)
    expect(page.locator("#examples img")).to_have_count(len(EXAMPLES))
    for thumbnail in page.locator("#examples img").all():
        expect(thumbnail).not_to_have_js_property("naturalWidth", 0)
    assert page.locator("#app").evaluate("app => getComputedStyle(app).getPropertyValue('--primary-500')")

    ground_text(page)
    expect(page.locator(".g-words")).to_have_text(PHRASES)
    expect(page.locator(".g-picture > img")).to_have_js_property("naturalWidth", 600)
    open_tab(page, "Caption graph", "How the caption was read")
    assert json.loads(download_file(page, "JSON"))["caption"] == CAPTION
    assert Image.open(io.BytesIO(download_file(page, "PNG"))).format == "PNG"

    page.get_by_role("button", name=EXAMPLES[1].text).click()
    expect(page.locator(".g-run .g-caption")).to_have_text(EXAMPLES[1].text)
    expect(page.locator(".g-picture > img")).to_have_js_property("naturalWidth", 451)
    expect(page.locator("#notice")).to_be_hidden()

    page.get_by_role("button", name="Use via API").click()
    expect(page.get_by_text("/ground").first).to_be_visible()


@pytest.fixture
def block_next_answer(monkeypatch):
    """Return a function that blocks the next answer's handler and returns a queue of callbacks.

    The handler runs each callback in its request's context, and resumes on `None`.
    """
    callbacks, blocking, compute_runs = Queue(), threading.Event(), ResultCache.get_or_compute_runs

    def run_callbacks(*args, **kwargs):
        if blocking.is_set():
            blocking.clear()
            for callback in iter(callbacks.get, None):
                callback()
        return compute_runs(*args, **kwargs)

    def block_next_answer():
        blocking.set()
        return callbacks

    monkeypatch.setattr(ResultCache, "get_or_compute_runs", run_callbacks)
    yield block_next_answer
    callbacks.put(None)


def test_status_shows_log_messages_until_request_ends(open_proxied_page, block_next_answer):
    """The messages must arrive while the handler runs, although nginx buffers responses by default."""
    page = open_proxied_page("tls")
    status = page.locator("#status")
    status.evaluate(
        """status => {
            window.statusHistory = [];
            new MutationObserver((records) => {
                for (const { addedNodes } of records) statusHistory.push(addedNodes[0]?.textContent);
            }).observe(status, { childList: true });
        }"""
    )
    callbacks = block_next_answer()
    page.get_by_role("button", name=EXAMPLES[3].text).click()
    expect(status).to_have_text("Finding…")

    callbacks.put(lambda: gr.Info("Waiting for a GPU to become available", title="ZeroGPU queue"))
    expect(status).to_have_text("Waiting for a GPU to become available")
    callbacks.put(lambda: gr.Info("Hidden", visible=False))
    callbacks.put(lambda: gr.Warning('<b>Quota</b> &lt; 5%<img src="x" onerror="throw 1">'))
    expect(status).to_have_text("Quota < 5%")
    expect(status.locator("*")).to_have_count(0)
    assert page.evaluate("statusHistory.slice(-2)") == ["Waiting for a GPU to become available", "Quota < 5%"]

    callbacks.put(None)
    wait_until_idle(page)
    expect(status).to_be_empty()
