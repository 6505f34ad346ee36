"""`grounding train --init`, whose default recipe sets `preserve_base_model`."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from grounding import Grounder
from grounding.checkpoint import WEIGHTS_FILE, read_config, read_weights, resolve_checkpoint
from grounding.training.run import TrainingJob, train
from grounding.training.validation import FALSE_POSITIVE_RATE, RECALL, FineTuneEvaluation, FineTuneMonitor
from helpers.teaching import CAT, COFFEE, CUP, WHOLE_CAT, ApproxBox, find_box, write_rows
from helpers.training import read_last_weights, run_until_interrupted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def initial_weights():
    return {name: tensor.float() for name, tensor in read_weights(resolve_checkpoint("lspn")).items()}


@pytest.fixture
def job(tmp_path):
    data = write_rows(tmp_path / "set.jsonl", [(COFFEE, "a blick", [CUP]), (CAT, "a cat", [WHOLE_CAT])])
    settings = ["horizontal_flip=false", "save_interval_seconds=0"]
    return TrainingJob(
        [data], tmp_path / "run", val=[data], init="lspn", epochs=3, settings=settings, device="cpu"
    )


def mock_selection_scores(monkeypatch, scores):
    """Assign `scores` to the evaluations in the order of first use: taught, before, then each epoch."""
    assigned, remaining = {}, iter(scores)

    def get_score(evaluation):
        if id(evaluation) not in assigned:
            assigned[id(evaluation)] = next(remaining), evaluation  # The reference keeps the id unique.
        return assigned[id(evaluation)][0]

    monkeypatch.setattr(FineTuneEvaluation, "selection_score", property(get_score))


def test_fine_tuning_teaches_new_word_and_reports_each_stage(job, capsys):
    train(job)
    tuned = Grounder.load(job.out, "cpu")
    assert [word.name for word in tuned.words] == ["blick"]
    assert find_box(tuned, COFFEE, "a blick") == ApproxBox(CUP)
    assert tuned.config.calibration == read_config(resolve_checkpoint("lspn")).calibration
    metrics = json.loads((job.out / "report" / "figures.json").read_text())
    assert (metrics[RECALL]["value"], metrics[FALSE_POSITIVE_RATE]["value"]) == (100, 0)
    assert metrics["before"].keys() == metrics["taught"].keys() >= {RECALL, FALSE_POSITIVE_RATE}
    for text in (capsys.readouterr().out, (job.out / "report" / "index.html").read_text()):
        assert "before  taught   after" in text and FALSE_POSITIVE_RATE in text
    assert (job.out / "curves.png").stat().st_size


def test_l2_sp_bounds_drift_and_resumes_exactly(job, initial_weights, monkeypatch, tmp_path):
    job = replace(job, epochs=8, settings=[*job.settings, "l2_sp_weight=0.5", "learning_rate=1e-3"])
    reference = replace(job, out=tmp_path / "reference")
    train(reference)
    expected = read_last_weights(reference.out)
    drifts = {name: float((tensor - initial_weights[name]).abs().max()) for name, tensor in expected.items()}
    assert 5e-4 < max(drifts.values()) < 2e-3
    for prefix in ("region_head.", "presence_head."):
        assert {drift for name, drift in drifts.items() if name.startswith(prefix)} == {0}
    run_until_interrupted(job, monkeypatch, 3)
    train(job)
    torch.testing.assert_close(read_last_weights(job.out), expected, rtol=0, atol=0)
    assert read_config(job.out) == read_config(reference.out)


@pytest.mark.parametrize(
    ("scores", "best_epoch", "word_count"),
    [((0, 50, 40, 50), None, 0), ((50, 0, 40, 50), None, 1), ((50, 0, 60, 55), 1, 1)],
)
def test_only_better_epoch_replaces_initial_weights(
    job, initial_weights, monkeypatch, scores, best_epoch, word_count
):
    mock_selection_scores(monkeypatch, scores)
    progress = train(replace(job, epochs=2))
    assert (progress.best and progress.best.number) == best_epoch
    assert len(read_config(job.out).model.words) == word_count
    weights = load_file(job.out / WEIGHTS_FILE)
    is_unchanged = all(torch.equal(weights[name], tensor) for name, tensor in initial_weights.items())
    assert is_unchanged is (best_epoch is None)


def test_other_recipe_keeps_taught_words(job, tmp_path, monkeypatch):
    monkeypatch.setattr(FineTuneMonitor, "__init__", lambda *_: pytest.fail("The baseline was evaluated."))
    taught = Grounder.load("lspn", "cpu").teach("blick", [(COFFEE, [CUP])])
    taught.save(tmp_path / "taught")
    train(replace(job, init=str(tmp_path / "taught"), recipe="graphs", epochs=1))
    tuned = Grounder.load(job.out, "cpu")
    assert tuned.words == taught.words
    assert find_box(tuned, COFFEE, "a blick") == ApproxBox(CUP)
