"""Complete runs of `grounding train` on the example images."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from grounding import Grounder, GroundingError
from grounding.checkpoint import CONFIG_FILE
from grounding.datasets.loading import read_labeled_examples
from grounding.evaluation.evaluator import ACCURACY, evaluate
from grounding.training import trainer, validation
from grounding.training.run import TrainingJob, train
from grounding.training.state import read_progress
from helpers.figures import plot_all_figures
from helpers.teaching import COFFEE, SPOON, write_rows
from helpers.training import SMALL, find_files_containing, make_small_job, read_last_weights

pytestmark = pytest.mark.slow


def test_two_processes_train_same_model_as_one(data, tmp_path):
    settings = ["model.dropout=0", "batch_size=4"]
    expected = train(make_small_job(data, tmp_path / "one", "g3raphground", settings))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", "-m", "grounding", "train", "--model", "g3raphground"]
    command += ["--epochs", "2", "--data", data, "--out", tmp_path / "two", "--device", "cpu"]
    subprocess.run([*command, *(f"--set={setting}" for setting in SMALL + settings)], check=True, timeout=300)
    first, second = (
        torch.cat([tensor.flatten() for tensor in read_last_weights(tmp_path / name).values()])
        for name in ("one", "two")
    )
    assert (first - second).abs().mean() < 1e-6
    losses = [epoch.loss for epoch in read_progress(tmp_path / "two").history]
    assert losses == pytest.approx([epoch.loss for epoch in expected.history], rel=1e-4)


def test_full_fine_tuning_learns_new_name_and_writes_report(tmp_path):
    data, output_directory = (
        write_rows(tmp_path / "set.jsonl", [(COFFEE, "a <blick>", [SPOON])]),
        tmp_path / "run",
    )
    settings = ["preserve_base_model=false", "learning_rate=1e-3"]
    train(
        TrainingJob(
            [data], output_directory, val=[data], init="lspn", epochs=20, settings=settings, device="cpu"
        )
    )
    phrase = Grounder.load(output_directory, "cpu").ground(COFFEE, "a <blick>", [(0, 9)]).phrases[0]
    assert phrase.box == pytest.approx(SPOON, abs=25)
    assert json.loads((output_directory / "report" / "figures.json").read_text())[ACCURACY]["value"] == 100
    assert (output_directory / "curves.png").stat().st_size and list((output_directory / "logs").iterdir())


def test_train_locks_output_directory(data, tmp_path, monkeypatch):
    job, errors = make_small_job(data, tmp_path / "run", overwrite=True), []

    def start_second_run(*_):
        with pytest.raises(GroundingError, match="Another run is") as error:
            train(job)
        errors.append(error)

    monkeypatch.setattr(trainer, "set_learning_rate", start_second_run)
    train(job)
    assert len(errors) > 1
    assert not list(job.out.glob("*.lock"))


def test_report_reuses_records_of_best_epoch(data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        validation, "load_model", lambda *_: pytest.fail("The best epoch was evaluated again.")
    )
    job = replace(make_small_job(data, tmp_path, settings=["learning_rate=0.1"], val=[data]), epochs=3)
    is_correct = iter([0] * 9 + [1] * 9 + [0] * 9)
    monkeypatch.setattr(validation, "is_merged_box_correct", lambda _: next(is_correct))
    train(job)
    reported = json.loads((tmp_path / "report" / "figures.json").read_text())["calibration error"]
    best, last = (
        evaluate(str(directory), read_labeled_examples(data, None, "val"), "cpu").metrics["calibration error"]
        for directory in (tmp_path, tmp_path / "last")
    )
    assert reported == pytest.approx(best) != last


def test_train_rejects_other_backbone_before_writing(data, tmp_path):
    settings = ["backbone.name=owlvit-published"]
    with pytest.raises(GroundingError, match="trained on another backbone"):
        train(TrainingJob([data], tmp_path / "run", init="lspn", settings=settings, device="cpu"))
    assert not (tmp_path / "run").exists()


def test_overwrite_keeps_files_of_directory_without_run(data, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(GroundingError, match="already has"):
        train(make_small_job(data, tmp_path, overwrite=True))
    assert (tmp_path / "config.json").read_text() == "{}"


def test_training_does_not_import_gradio():
    script = "import sys, grounding.cli.main, grounding.training.run; sys.exit('gradio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("recipe", "cnn_key"), [("g3raphground-paper", "backbone.cnn"), ("lspn-paper", "model.cnn")]
)
def test_paper_recipe_learns_and_loads(data, tmp_path, recipe, cnn_key):
    glove_path, glove_text = tmp_path / "glove.txt", "a 1 0 0\ncup 0 1 0\n. . . 1 1 1\ncat 0 0 1\n"
    glove_path.write_text(glove_text)
    settings = [f"{cnn_key}=resnet18.a1_in1k", f"backbone.glove={glove_path}", "model.width=16"]
    settings += ["batch_size=4", "learning_rate=1e-3"]
    job = TrainingJob([data], tmp_path / "run", recipe=recipe, epochs=6, settings=settings, device="cpu")
    history = train(job).history
    assert history[-1].loss < history[-6].loss
    assert find_files_containing(job.out, tmp_path.name) == []

    glove_path.unlink()
    result = Grounder.load(job.out, "cpu").ground(COFFEE, "a cup on a table", threshold=0)
    assert len(result.phrases) == 2
    for x1, y1, x2, y2 in (phrase.box for phrase in result.phrases):
        assert 0 <= x1 < x2 <= 600 and 0 <= y1 < y2 <= 400
    assert result.heatmap(0).max() == 1 and all(figure.to_svg() for figure in plot_all_figures(result))
    assert "words alone" not in result.plot_steps().to_svg(), "these backbones have no text logits"

    def load_with_glove_file(name, text):
        (tmp_path / name).write_text(text)
        stored = json.loads((job.out / CONFIG_FILE).read_text())
        stored["backbone"]["glove"] = str(tmp_path / name)
        (job.out / CONFIG_FILE).write_text(json.dumps(stored))
        return Grounder.load(job.out, "cpu")

    assert load_with_glove_file("moved.txt", glove_text).config.backbone.glove == str(tmp_path / "moved.txt")
    with pytest.raises(GroundingError, match="other word vectors"):
        load_with_glove_file("other.txt", "a 0 1 0\n")
