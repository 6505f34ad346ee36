"""Saving, loading and pickling taught words."""

import pickle
import shutil

import pytest

from grounding import Grounder, GroundingError
from grounding.checkpoint import (
    CONFIG_FILE,
    FORMAT_VERSION,
    WEIGHTS_FILE,
    CheckpointConfig,
    read_config,
    resolve_checkpoint,
    save_checkpoint,
)
from grounding.datasets.loading import read_labeled_examples
from grounding.evaluation.evaluator import ACCURACY, evaluate
from grounding.modeling.config import ModelConfig
from grounding.modeling.model import GroundingModel
from helpers.teaching import CAT, COFFEE, CUP, WHOLE_CAT, ApproxBox, find_box, write_rows

pytestmark = pytest.mark.slow


def test_pickled_words_apply_to_another_model_without_copying_weights(taught_grounder):
    lspn, pickled_words = Grounder.load("lspn", "cpu"), pickle.dumps(taught_grounder.words)
    taught_lspn = lspn.with_words(pickle.loads(pickled_words))
    assert len(pickled_words) < 2000
    assert find_box(taught_lspn, COFFEE, "an XR-200") == ApproxBox(CUP)
    parameter_pairs = zip(taught_lspn._model.parameters(), lspn._model.parameters(), strict=True)
    assert all(parameter is original for parameter, original in parameter_pairs)


def test_saved_checkpoint_gives_same_results(taught_grounder, tmp_path):
    directory = tmp_path / "taught"
    taught_grounder.save(directory)
    expected_phrases = taught_grounder.ground(COFFEE, "two XR-200s").phrases
    assert Grounder.load(directory, "cpu").ground(COFFEE, "two XR-200s").phrases == expected_phrases
    assert sorted(path.name for path in directory.iterdir()) == [CONFIG_FILE, WEIGHTS_FILE]
    data_path = write_rows(tmp_path / "data.jsonl", [(COFFEE, "the XR-200", [CUP]), (CAT, "an XR-200", [])])
    metrics = evaluate(str(directory), read_labeled_examples(data_path, None, "val"), "cpu").metrics
    assert (metrics[ACCURACY].value, metrics["absent boxed, default threshold"].value) == (100, 0)


def test_model_without_region_head_is_taught_and_saved_in_current_format(base_grounder, tmp_path):
    config = CheckpointConfig(format_version=1, model=ModelConfig(name="lspn", width=8))
    model = GroundingModel(config.model, base_grounder.backbone.patch_dim, base_grounder.backbone.text_dim)
    save_checkpoint(tmp_path, config, model.state_dict())
    Grounder.load(tmp_path, "cpu").teach("blick", [(COFFEE, [CUP])]).save(tmp_path)
    assert read_config(tmp_path).format_version == FORMAT_VERSION
    assert Grounder.load(tmp_path, "cpu").detect(COFFEE, ["blick"]).phrases[0].boxes[0] == ApproxBox(CUP)


def test_save_loses_no_data_without_overwrite(taught_grounder, tmp_path):
    taught_grounder.save(tmp_path / "taught")
    taught_grounder.teach("Rex", [(CAT, [WHOLE_CAT])]).save(tmp_path / "taught")
    shutil.copytree(resolve_checkpoint("lspn"), tmp_path / "other")
    (tmp_path / CONFIG_FILE).write_text("{}")
    initial_contents = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for name, message in (
        ("taught", "the word 'Rex'"),
        ("other", "another model"),
        (".", "no checkpoint's"),
        (CONFIG_FILE, "is a file"),
    ):
        with pytest.raises(GroundingError, match=message):
            taught_grounder.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == initial_contents
    taught_grounder.save(tmp_path / "other", overwrite=True)
    assert Grounder.load(tmp_path / "other", "cpu").words == taught_grounder.words


def test_save_never_overwrites_shipped_checkpoint(taught_grounder, tmp_path, monkeypatch):
    monkeypatch.setattr("grounding.checkpoint.CHECKPOINTS", tmp_path)
    with pytest.raises(GroundingError, match="shipped"):
        taught_grounder.save(tmp_path / "lspn", overwrite=True)


@pytest.mark.parametrize("embedding", ["AAAA", "AAAAAA==", "not base64"])
def test_load_rejects_corrupt_word_embedding(taught_grounder, tmp_path, embedding):
    taught_grounder.save(tmp_path)
    config_path = tmp_path / CONFIG_FILE
    config_path.write_text(config_path.read_text().replace(taught_grounder.words[0].embedding, embedding))
    with pytest.raises(GroundingError, match="damaged"):
        Grounder.load(tmp_path, "cpu")
