import hashlib
import json
import shutil
import sys

import pytest

from grounding import Grounder, GroundingError
from grounding.storage.resources import ASSETS, CHECKPOINTS
from grounding.utils.hub import download_files, load_pretrained


@pytest.fixture
def requested_paths(mock_hub):
    """The request log of a mock Hub that has the shipped LSPN as me/mine, and no files in me/empty."""
    requested_paths = []

    def handle_request(method, path, body):
        requested_paths.append(path)
        if path.startswith("/me/mine/resolve/"):
            content = (CHECKPOINTS / "lspn" / path.rpartition("/")[2]).read_bytes()
            return 200, {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(content).hexdigest()}, content
        return 404, {"X-Error-Code": "EntryNotFound" if "/me/empty/" in path else "RepoNotFound"}, b""

    mock_hub(handle_request)
    return requested_paths


@pytest.fixture(scope="module")
def lspn():
    """Module-scoped, so that the backbone is loaded before the Hub is mocked."""
    return Grounder.load("lspn", "cpu")


@pytest.mark.slow
def test_load_hub_id_downloads_only_once(lspn, requested_paths):
    request = ASSETS / "chelsea.jpg", "a cat"
    result = Grounder.load("me/mine", "cpu").ground(*request)
    assert result.model == "me/mine"
    assert result.phrases == lspn.ground(*request).phrases
    assert requested_paths
    requested_paths.clear()
    Grounder.load("me/mine", "cpu")
    assert not requested_paths


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("me/other", "The Hub has no model 'me/other'"),
        ("me/a--b", "The Hub has no model 'me/a--b'"),
        ("me/empty", "lacks one of config.json"),
        ("lpsn", "Unknown model 'lpsn': use g3raphground, lspn"),
    ],
)
def test_load_rejects_unknown_model(requested_paths, name, message):
    with pytest.raises(GroundingError, match=message):
        Grounder.load(name, "cpu")


@pytest.mark.parametrize("failing_file", ["first", "second"])
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "'me/mine' is gated: ask for access"),
        (403, {"X-Error-Code": "GatedRepo"}, "'me/mine' is gated: ask for access"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "not accept the token"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "this resource is disabled"),
        (429, {}, "rate limit is reached; try again in a few minutes"),
        (503, {}, "the Hub is failing, with status 503"),
    ],
)
def test_download_files_reports_cause_of_http_error(
    mock_hub, monkeypatch, failing_file, status, headers, message
):
    success = 200, {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40}, b"{}"
    mock_hub(lambda method, path, body: (status, headers, b"") if path.endswith(failing_file) else success)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The Hub client sleeps between retries.
    with pytest.raises(GroundingError, match=message) as error_info:
        download_files("me/mine", ["first", "second"])
    assert "connection" not in str(error_info.value)


def test_load_reports_unreachable_hub_without_retries(use_hub, closed_port, monkeypatch):
    use_hub(closed_port)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("hf_hub_download would retry.")
    )
    with pytest.raises(GroundingError, match=r"'me/mine' is not in the local cache.*check the connection"):
        Grounder.load("me/mine", "cpu")


def test_load_reports_offline_mode(use_hub, closed_port, monkeypatch):
    use_hub(closed_port)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(GroundingError, match="HF_HUB_OFFLINE is set"):
        Grounder.load("me/mine", "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "corrupt_content", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "damaged or truncated"),
        ("model.safetensors", lambda _: (CHECKPOINTS / "g3raphground/model.safetensors").read_bytes(), "fit"),
        ("model.safetensors", None, "no readable model.safetensors"),
        ("config.json", lambda content: content[:50], "damaged"),
        ("config.json", lambda _: json.dumps({"format_version": 99}).encode(), "upgrade"),
        ("config.json", None, "no readable config.json"),
    ],
)
def test_predict_reports_corrupt_checkpoint(run_cli, tmp_path, file, corrupt_content, message):
    path = shutil.copytree(CHECKPOINTS / "lspn", tmp_path / "model") / file
    if corrupt_content:
        path.write_bytes(corrupt_content(path.read_bytes()))
    else:
        path.unlink()
    output = run_cli("predict", ASSETS / "chelsea.jpg", "a cat", "--model", path.parent, "--device", "cpu")
    assert (output.status, output.out) == (1, "") and message in output.err and output.err.count("\n") == 1


def test_download_files_clamps_overflowing_timeout(requested_paths, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**9)
    assert json.loads((download_files("me/mine", ["config.json"]) / "config.json").read_bytes())["model"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_download_files_shows_progress_only_on_terminal(requested_paths, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    download_files("me/mine", ["config.json"])
    assert bool(capsys.readouterr().err) == is_terminal


@pytest.mark.slow
@pytest.mark.parametrize("is_terminal", [False, True])
def test_load_pretrained_shows_progress_only_on_terminal(capsys, monkeypatch, is_terminal):
    from transformers.utils.logging import set_tqdm_hook, tqdm

    class MockModel:
        @staticmethod
        def from_pretrained(source):
            return list(tqdm(source))

    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert load_pretrained(MockModel, "ab") == ["a", "b"]
    assert bool(capsys.readouterr().err) == is_terminal
    assert set_tqdm_hook(None) is None
