import json
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pillow_heif
import pytest

from grounding.storage.catalog import SHIPPED_MODELS

pillow_heif.register_heif_opener()

# For each program, the advice that follows a run in which tests were skipped with its name in their reason.
INSTALL_HINTS = {
    "Chromium": (
        f"Put `chromium` on the PATH, or run: {sys.executable} -m playwright install --with-deps chromium"
    ),
    "nginx": "Put `nginx` on the PATH. On Debian, run: apt-get install nginx",
}


@pytest.fixture(scope="session", params=list(SHIPPED_MODELS))
def grounder(request):
    """Each shipped model, on the CPU."""
    from grounding import Grounder

    return Grounder.load(request.param, device="cpu")


@pytest.fixture
def run_cli(capsys):
    """A function that runs a `grounding` command in-process, and returns its `status`, `out` and `err`."""
    from grounding.cli.main import main

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run_cli


@pytest.fixture
def forbid_model_load(monkeypatch):
    """Fail the test if it loads a model."""
    monkeypatch.setattr("grounding.grounder.Grounder.load", lambda *_: pytest.fail("A model was loaded."))


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """A function that points the Hub client at a loopback port, with an empty cache and a dummy token."""
    from huggingface_hub import constants

    def use_hub(port):
        endpoint = f"http://127.0.0.1:{port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "dummy-token")

    return use_hub


@pytest.fixture
def closed_port():
    """A loopback port that is bound and not listening, so connections are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.fixture(scope="session")
def mock_server():
    """A context manager that serves HTTP on loopback, and yields the port.

    Its argument `handle_request(method, path, body)` returns (status, headers, bytes or a JSON value).
    """

    @contextmanager
    def run_server(handle_request):
        class Handler(BaseHTTPRequestHandler):
            def write_response(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, content = handle_request(self.command, self.path, body)
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(content)}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_POST = do_PUT = write_response

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield server.server_port
            finally:
                server.shutdown()

    return run_server


@pytest.fixture
def mock_hub(mock_server, use_hub):
    """A function that starts a `mock_server` and points the Hub client at it."""
    with ExitStack() as servers:
        yield lambda handle_request: use_hub(servers.enter_context(mock_server(handle_request)))


def pytest_terminal_summary(terminalreporter):
    # The `longrepr` of a skip is (path, line, reason).
    skip_reasons = [report.longrepr[-1] for report in terminalreporter.stats.get("skipped", [])]
    for program, install_hint in INSTALL_HINTS.items():
        skip_count = sum(program in reason for reason in skip_reasons)
        if skip_count:
            terminalreporter.section(f"{program} is not installed", yellow=True, bold=True)
            terminalreporter.line(f"{skip_count} tests of the app were skipped, as they need {program}.")
            terminalreporter.line(install_hint)
