import shutil
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from grounding import GroundingError
from grounding.storage.resources import CHECKPOINTS
from helpers.app import TIMEOUT_SECONDS


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """An engine that also offers a copy of LSPN, named "extra"."""
    from grounding.ui.engine import InferenceEngine

    directory = shutil.copytree(CHECKPOINTS / "lspn", tmp_path_factory.mktemp("models") / "extra")
    return InferenceEngine([str(directory)], "cpu")


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """A running server that also offers copies of LSPN, named "lspn-2" and "extra"."""
    from grounding.ui.server import start

    directory = tmp_path_factory.mktemp("server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(directory / "uploads"))
        patch.setenv("GROUNDING_MODELS", f" {shutil.copytree(CHECKPOINTS / 'lspn', directory / 'extra')}, ")
        with closing(start([str(shutil.copytree(CHECKPOINTS / "lspn", directory / "lspn"))], "cpu")) as app:
            yield app


@pytest.fixture
def blocked_detect(monkeypatch):
    """Make `Grounder.detect` record its names, and fail once `release` is set. `started` reports a call."""
    state = SimpleNamespace(started=threading.Event(), release=threading.Event(), calls=[])

    def wait_and_fail(_grounder, _image, names, **_):
        state.calls.append(names)
        state.started.set()
        state.release.wait(TIMEOUT_SECONDS)
        raise GroundingError("Released.")

    monkeypatch.setattr("grounding.grounder.Grounder.detect", wait_and_fail)
    yield state
    state.release.set()
