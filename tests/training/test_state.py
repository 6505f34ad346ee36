"""Interrupted runs: what resumes, and what is refused."""

import errno
import json
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grounding import GroundingError
from grounding.checkpoint import CONFIG_FILE, WEIGHTS_FILE, read_config
from grounding.migrations import STATE_FORMAT_VERSION
from grounding.storage.resources import CHECKPOINTS
from grounding.training import metric_logger
from grounding.training.run import TrainingJob, train
from grounding.training.state import STATE_FILE, compute_model_digest, read_progress
from helpers.training import find_files_containing, make_small_job, read_last_weights, run_until_interrupted


def read_logged_losses(output_directory):
    events = EventAccumulator(str(output_directory / "logs")).Reload().Scalars("loss/total")
    return [(event.step, event.value) for event in events]


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "optimizer"), [("g3raphground", "adamw"), ("lspn", "muon")])
def test_resumed_run_matches_uninterrupted_run(data, tmp_path, monkeypatch, model, optimizer):
    reference = make_small_job(data, tmp_path / "reference", model, [f"optimizer={optimizer}"])
    train(reference)
    job = replace(reference, out=tmp_path / "resumed")
    for step in (0, 3, 5):
        run_until_interrupted(job, monkeypatch, step)
        assert read_progress(job.out).step == step
    train(job)
    torch.testing.assert_close(read_last_weights(job.out), read_last_weights(reference.out), rtol=0, atol=0)
    assert read_config(job.out) == read_config(reference.out)
    losses = read_logged_losses(job.out)
    assert losses == read_logged_losses(reference.out)
    assert [step for step, _ in losses] == list(range(1, read_progress(job.out).step + 1))


@pytest.mark.slow
def test_train_replaces_other_run_only_with_overwrite(data, tmp_path, monkeypatch):
    job = make_small_job(data, tmp_path)
    run_until_interrupted(job, monkeypatch, 1)
    with pytest.raises(GroundingError, match="other settings"):
        train(make_small_job(data, tmp_path, settings=["seed=1"]))
    with pytest.raises(GroundingError, match="other data"):
        train(replace(job, val=[data]))
    with pytest.raises(GroundingError, match="another --init"):
        train(replace(job, init="lspn"))
    train(job)
    with pytest.raises(GroundingError, match="finished run"):
        train(job)
    with pytest.raises(GroundingError, match="holds the --init"):
        train(replace(job, init=str(tmp_path), overwrite=True))
    (tmp_path / "notes.txt").write_text("mine")
    train(replace(job, epochs=1, overwrite=True))
    assert len(read_progress(tmp_path).history) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_overwrite_restarts_unfinished_run_with_other_settings(data, tmp_path, monkeypatch):
    run_until_interrupted(make_small_job(data, tmp_path), monkeypatch, 1)
    run_until_interrupted(make_small_job(data, tmp_path, settings=["seed=1"], overwrite=True), monkeypatch, 0)
    progress = read_progress(tmp_path)
    assert (progress.step, progress.config.seed) == (0, 1)


@pytest.mark.slow
def test_overwrite_keeps_old_model_until_first_epoch_ends(data, tmp_path, monkeypatch, capsys):
    train(make_small_job(data, tmp_path))
    names = (WEIGHTS_FILE, CONFIG_FILE, f"last/{WEIGHTS_FILE}", "report/index.html", "curves.png")
    contents = [(tmp_path / name).read_bytes() for name in names]
    (tmp_path / "report" / "notes.txt").write_text("mine")
    job = make_small_job(data, tmp_path, "g3raphground", overwrite=True)
    run_until_interrupted(job, monkeypatch, 1)
    assert [(tmp_path / name).read_bytes() for name in names] == contents
    run_until_interrupted(job, monkeypatch, 5)
    assert "after step 1" in capsys.readouterr().err
    assert read_config(tmp_path).model.name == "g3raphground"
    assert [path.name for path in (tmp_path / "report").iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_run_resumes_after_full_disk_at_any_write(data, tmp_path, monkeypatch):
    reference = make_small_job(data, tmp_path / "reference", settings=["save_interval_seconds=999"])
    train(reference)
    job = replace(reference, out=tmp_path / "resumed")
    # Every file but the log is synced. Each attempt can write one more file, and loses its unsaved steps.
    for file_limit in range(100):
        remaining_writes = iter(range(file_limit))

        def fsync(_, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise_disk_full()

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            train(job)
            break
        except GroundingError as error:
            assert "disk has no room" in str(error)
            assert not list(job.out.rglob(".*"))
            assert (job.out / WEIGHTS_FILE).exists() == (job.out / CONFIG_FILE).exists()
    assert file_limit > 4
    assert read_progress(job.out).is_finished
    for name in (WEIGHTS_FILE, CONFIG_FILE, "report/figures.json"):
        assert (job.out / name).read_bytes() == (reference.out / name).read_bytes()


@pytest.mark.slow
def test_full_disk_in_metric_logger_raises_grounding_error(data, tmp_path, monkeypatch):
    monkeypatch.setattr(metric_logger.RecordWriter, "write", raise_disk_full)
    with pytest.raises(GroundingError, match="disk has no room"):
        train(make_small_job(data, tmp_path))


@pytest.mark.slow
def test_run_resumes_in_directory_named_after_shipped_model(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ["save_interval_seconds=0"]
    job = TrainingJob([data], Path("lspn"), init="lspn", epochs=2, settings=settings, device="cpu")
    run_until_interrupted(job, monkeypatch, 1)
    train(job)
    with pytest.raises(GroundingError, match="both a local directory and a shipped model"):
        train(replace(job, overwrite=True))
    assert train(make_small_job(data, Path("lspn"), overwrite=True)).config.model.width == 16


@pytest.mark.slow
def test_run_stores_no_local_paths_and_resumes(data, tmp_path, monkeypatch, capsys):
    region_head_directory = shutil.copytree(CHECKPOINTS / "lspn", tmp_path / "region-head")
    glove_path = tmp_path / "glove.txt"
    glove_path.write_text("a 1 0\n")
    settings = ["model.use_region_head=true", "model.width=128", "trainable=graphs"]
    settings += [f"region_head_checkpoint={region_head_directory}", f"backbone.glove={glove_path}"]
    command = shlex.join(["grounding", "train", f"--data={data}", *(f"--set={each}" for each in settings)])
    job = make_small_job(data, tmp_path / "run", settings=settings, command=command)
    run_until_interrupted(job, monkeypatch, 3)
    assert find_files_containing(job.out, tmp_path.parent.name) == []
    with pytest.raises(GroundingError, match="other settings"):
        train(replace(job, settings=[*job.settings, "region_head_checkpoint=g3raphground"]))
    train(job)
    assert "after step 3" in capsys.readouterr().err
    assert find_files_containing(job.out, tmp_path.parent.name) == []


def test_train_names_damaged_state(data, tmp_path):
    (tmp_path / STATE_FILE).write_bytes(b"half")
    with pytest.raises(GroundingError, match=r"training state .* is damaged"):
        train(make_small_job(data, tmp_path))


def test_read_progress_asks_for_upgrade_on_later_format(tmp_path):
    save_file(
        {}, tmp_path / STATE_FILE, {"progress": json.dumps({"format_version": STATE_FORMAT_VERSION + 1})}
    )
    with pytest.raises(GroundingError, match="upgrade grounding"):
        read_progress(tmp_path)


def test_model_digest_depends_on_values_and_not_on_names():
    matrix, scalar = torch.eye(2).half(), torch.tensor(3)
    digest = compute_model_digest({"a": matrix, "b": scalar})
    assert digest == compute_model_digest({"first": scalar, "second": matrix})
    assert digest != compute_model_digest({"a": 2 * matrix, "b": scalar})
