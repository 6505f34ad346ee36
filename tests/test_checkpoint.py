"""Resolving, validating, saving and uploading checkpoints."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save as serialize_weights

from grounding import Grounder, GroundingError
from grounding.backbones.papers import GloVe
from grounding.checkpoint import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    WORD_VECTORS,
    collect_checkpoint_files,
    read_config,
    read_weights,
    resolve_checkpoint,
    save_taught_checkpoint,
)
from grounding.migrations import migrate_checkpoint_config
from grounding.storage.catalog import DEFAULT_MODEL, SHIPPED_MODELS
from grounding.storage.resources import CHECKPOINTS


def test_resolve_checkpoint_rejects_ambiguous_shipped_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped, local = CHECKPOINTS / DEFAULT_MODEL, Path(DEFAULT_MODEL)
    local.mkdir()
    assert resolve_checkpoint(DEFAULT_MODEL) == shipped
    shutil.copytree(shipped, local, dirs_exist_ok=True)
    with pytest.raises(GroundingError, match=f"write './{DEFAULT_MODEL}' or"):
        resolve_checkpoint(DEFAULT_MODEL)
    assert resolve_checkpoint(f"./{DEFAULT_MODEL}") == resolve_checkpoint(local) == local
    assert resolve_checkpoint(None) == resolve_checkpoint(str(shipped)) == shipped
    monkeypatch.chdir(CHECKPOINTS)
    assert resolve_checkpoint(DEFAULT_MODEL) == shipped


def copy_with_backbone_identity(directory, old, new):
    shutil.copytree(CHECKPOINTS / "lspn", directory, dirs_exist_ok=True)
    identity = read_config(directory).backbone_identity
    assert old is None or old in identity
    update = {"backbone_identity": identity.replace(old or identity, new)}
    (directory / CONFIG_FILE).write_text(
        json.dumps(json.loads((directory / CONFIG_FILE).read_text()) | update)
    )
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("int8", "float16"), ("int8", "float32"), (None, "")])
def test_load_accepts_other_backbone_precision(tmp_path, old, new):
    assert Grounder.load(
        copy_with_backbone_identity(tmp_path, old, new), "cpu"
    ).config.backbone_identity.endswith(new)


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("patch32", "patch16"), ("@", "@0"), ("400 cells", "576 cells")])
def test_load_rejects_other_backbone(tmp_path, old, new):
    with pytest.raises(GroundingError, match="trained on another backbone"):
        Grounder.load(copy_with_backbone_identity(tmp_path, old, new), "cpu")


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_shipped_config_has_no_paths(name):
    stored = json.loads((CHECKPOINTS / name / CONFIG_FILE).read_bytes())
    uploaded = json.loads(collect_checkpoint_files(CHECKPOINTS / name)[CONFIG_FILE])
    assert uploaded == migrate_checkpoint_config(stored)


@pytest.mark.slow
@pytest.mark.parametrize("error_number", [errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
@pytest.mark.parametrize("failing_methods", [("mkdir",), ("write_bytes", "unlink"), ("replace",)])
def test_save_to_read_only_directory_raises_grounding_error(
    tmp_path, monkeypatch, error_number, failing_methods
):
    grounder = Grounder.load("lspn", "cpu")

    def raise_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    with monkeypatch.context() as patch:
        for method in failing_methods:
            patch.setattr(Path, method, raise_error)
        with pytest.raises(GroundingError, match=os.strerror(error_number)):
            grounder.save(tmp_path / "model")
    assert not list(tmp_path.glob("model/*"))


@pytest.fixture
def legacy_checkpoint(tmp_path):
    """A checkpoint whose config has local paths, as version 0.2.0 wrote it."""
    directory = shutil.copytree(CHECKPOINTS / "lspn", tmp_path / "legacy")
    glove_path = tmp_path / "alice.txt"
    glove_path.write_text("a 1 0\ncup 0 1\n")
    stored = json.loads((directory / CONFIG_FILE).read_text()) | {
        "command": f"grounding train --set backbone.glove={glove_path}",
        "backbone": {"name": "anchors", "glove": str(glove_path)},
        "backbone_identity": f"anchors at 256 px, {GloVe(glove_path).identity}",
    }
    (directory / CONFIG_FILE).write_text(json.dumps(stored))
    return directory


@pytest.mark.parametrize("output_name", ["legacy", "copy"])
def test_save_removes_paths_of_legacy_checkpoint(legacy_checkpoint, tmp_path, output_name):
    config, output_directory = read_config(legacy_checkpoint), tmp_path / output_name
    assert config.backbone.glove == str(tmp_path / "alice.txt")
    for _ in range(2):
        save_taught_checkpoint(
            output_directory, config, serialize_weights(read_weights(legacy_checkpoint)), overwrite=False
        )
    assert "alice" not in (output_directory / CONFIG_FILE).read_text()
    moved_directory = output_directory.rename(tmp_path / "moved")
    assert Path(read_config(moved_directory).backbone.glove).read_text() == "a 1 0\ncup 0 1\n"


@pytest.mark.slow
def test_resolve_checkpoint_downloads_uploaded_word_vectors(legacy_checkpoint, mock_hub):
    files = {
        name: source if isinstance(source, bytes) else source.read_bytes()
        for name, source in collect_checkpoint_files(legacy_checkpoint).items()
    }
    assert set(files) == {CONFIG_FILE, WEIGHTS_FILE, WORD_VECTORS} and b"alice" not in files[CONFIG_FILE]

    def serve_file(method, path, body):
        name = path.rpartition("/")[2]
        if name not in files:
            return 404, {}, {}
        return 200, {"X-Repo-Commit": "0" * 40, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]

    mock_hub(serve_file)
    assert (
        Path(read_config(resolve_checkpoint("me/model")).backbone.glove).read_bytes() == files[WORD_VECTORS]
    )


@pytest.mark.parametrize(("content", "message"), [("a 5 5", "other word vectors"), ("secret", "not a word")])
def test_collect_checkpoint_files_rejects_other_glove_file(legacy_checkpoint, tmp_path, content, message):
    (tmp_path / "alice.txt").write_text(content)
    with pytest.raises(GroundingError, match=message):
        collect_checkpoint_files(legacy_checkpoint)
