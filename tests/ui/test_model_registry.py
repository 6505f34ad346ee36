import shutil

import pytest

from grounding import GroundingError, Request
from grounding.storage.resources import CHECKPOINTS
from grounding.ui import model_registry
from grounding.ui.engine import InferenceEngine
from helpers.app import CAPTION, IMAGE_PATH


def test_registry_renames_extra_model_with_shipped_models_name(tmp_path, monkeypatch):
    shutil.copytree(CHECKPOINTS / "lspn", tmp_path / "lspn")
    monkeypatch.chdir(tmp_path)
    assert list(model_registry.ModelRegistry(["./lspn"], "cpu").titles) == ["g3raphground", "lspn", "lspn-2"]


def test_initial_model_is_first_offered_extra_model(tmp_path):
    extra = str(shutil.copytree(CHECKPOINTS / "lspn", tmp_path / "extra"))
    cases = [[], ["lspn"], [str(tmp_path / "missing"), extra, "lspn"]]
    initial_models = [model_registry.ModelRegistry(sources, "cpu").initial_model for sources in cases]
    assert initial_models == ["g3raphground", "lspn", "extra"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["config.json", "model.safetensors", "unexpected error", "missing"])
def test_broken_extra_model_affects_no_other_model(tmp_path, caplog, monkeypatch, fault):
    bad, good = (shutil.copytree(CHECKPOINTS / "lspn", tmp_path / name) for name in ("bad", "good"))
    load_grounder = model_registry.Grounder

    def load_or_raise(directory, device):
        if directory == bad:
            raise KeyError(str(directory))
        return load_grounder(directory, device)

    if fault == "missing":
        shutil.rmtree(bad)
    elif fault == "unexpected error":
        monkeypatch.setattr(model_registry, "Grounder", load_or_raise)
    else:
        (bad / fault).write_bytes(b"truncated")
    engine, requests = InferenceEngine([str(bad), str(good)], "cpu"), [Request(IMAGE_PATH, CAPTION)]
    list(engine.iter_loading_status())
    assert str(bad) in caplog.text
    with pytest.raises(GroundingError, match=r"cannot load the model 'bad'|offers these models") as raised:
        engine.ground(["bad"], requests)
    assert str(tmp_path) not in str(raised.value)
    assert [run.result.model for run in engine.ground(["lspn", "good"], requests)] == ["lspn", "good"]
