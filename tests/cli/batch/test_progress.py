"""Version 0.2.0 wrote the progress logs in `fixtures/batch-0.2.0`, and stopped after the first image."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from grounding.cli.batch.inputs import BatchInput
from grounding.storage.resources import ASSETS

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "batch-0.2.0"
RECORDED_DIRECTORY = "/tmp/example"
"""The working directory of those batches. It is only hashed, and never accessed."""
RECORDED_MTIME_NS = 10**18


def compute_input_digest(input_path, root):
    """Return the digest that the input has if its root directory is `root`."""
    batch_input = BatchInput(input_path)
    batch_input.digest = hashlib.sha256(os.fsencode(root))
    list(batch_input.iter_tasks(lambda _: False))
    return batch_input.digest.hexdigest()


def relocate_settings(settings_path, input_path):
    """Replace the recorded working directory, on which the input digest and the output paths depend."""
    settings = json.loads(settings_path.read_text())
    recorded_root = f"{RECORDED_DIRECTORY}/{input_path}" if input_path.is_dir() else RECORDED_DIRECTORY
    assert settings["input"] == compute_input_digest(input_path, recorded_root)
    settings["input"] = compute_input_digest(input_path, BatchInput(input_path).root)
    for option, value in settings.items():
        if str(value).startswith(RECORDED_DIRECTORY):
            settings[option] = str(Path(Path(value).name).resolve())
    settings_path.write_text(json.dumps(settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_name", "output_name", "options"),
    [
        ("rows.jsonl", "from_jsonl.jsonl", "--threshold 0.1"),
        ("rows.csv", "from_csv.jsonl", "--model lspn --csv boxes.csv"),
        ("images", "from_directory.jsonl", "--classes cup,teddy_bear,cat --coco coco.json"),
    ],
)
def test_batch_resumes_progress_log_of_version_0_2(
    run_cli, tmp_path, monkeypatch, input_name, output_name, options
):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "batch"))
    Path("images").mkdir()
    for name in ("chelsea.jpg", "coffee.jpg"):
        os.utime(shutil.copy(ASSETS / name, "images"), ns=(RECORDED_MTIME_NS, RECORDED_MTIME_NS))
    progress_directory = Path(f"{output_name}.unfinished")
    relocate_settings(progress_directory / "batch-settings.json", Path(input_name))
    [results_path] = progress_directory.glob("*.jsonl")
    _, _, stored_record, _ = json.loads(results_path.read_text())

    command = "batch", input_name, "--out", output_name, *options.split(), "--device", "cpu"
    other_model = "g3raphground" if "lspn" in options else "lspn"
    assert "has a different model" in run_cli(*command, "--model", other_model).err
    result = run_cli(*command, "--verbose")
    assert result.status == 0, result.err
    assert "Resuming" in result.err and "has 1 pending" in result.err and not progress_directory.exists()
    lines = Path(output_name).read_text().splitlines()
    lines.remove(stored_record)
    [new_record] = map(json.loads, lines)
    assert new_record["image"] == "images/coffee.jpg" and new_record["phrases"][0]["found"]
