"""A five-image dataset, and short training runs on it."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from grounding.checkpoint import WEIGHTS_FILE
from grounding.storage.resources import ASSETS
from grounding.training import trainer
from grounding.training.run import TrainingJob, train

# The training states in `fixtures/` hold a digest of these rows.
ROWS = [
    (
        "astronaut",
        "a woman beside a helmet",
        {"a woman": [20, 15, 365, 511], "a helmet": [278, 345, 505, 511]},
    ),
    (
        "coffee",
        "a cup and a spoon on the right",
        {"a cup": [170, 18, 410, 305], "a spoon": [322, 65, 425, 327]},
    ),
    ("camera", "a man behind a <b>camera</b>", {"a man": [0, 62, 335, 511], "camera": [250, 130, 330, 190]}),
    ("chelsea", "the nose of a cat", {"the nose": [230, 220, 295, 268], "a cat": [0, 0, 410, 299]}),
    ("rocket", "a rocket", {"a rocket": [303, 125, 340, 410]}),
]

SMALL = ["model.width=16", "batch_size=2", "save_interval_seconds=0", "cpu_bfloat16=false", "optimizer=adamw"]
"""The settings of a run with two steps in an epoch."""


def write_dataset(directory):
    lines = []
    for name, caption, boxes in ROWS:
        shutil.copy(ASSETS / f"{name}.jpg", directory)
        spans = [(caption.index(text), len(text), box) for text, box in boxes.items()]
        phrases = [{"start": start, "end": start + length, "boxes": [box]} for start, length, box in spans]
        lines.append(json.dumps({"image": f"{name}.jpg", "caption": caption, "phrases": phrases}))
    (directory / "set.jsonl").write_text("\n".join(lines))
    return directory / "set.jsonl"


def make_small_job(data, output_directory, model="lspn", settings=(), **arguments):
    settings = [*SMALL, *settings]
    return TrainingJob(
        [data], output_directory, model, epochs=2, settings=settings, device="cpu", **arguments
    )


def run_until_interrupted(job, monkeypatch, step):
    """Train until `step` steps are complete, and interrupt the next one before its update."""
    compute_lr_scale = trainer.compute_lr_scale

    def interrupt_at_step(current_step, *arguments):
        if current_step == step:
            raise KeyboardInterrupt
        return compute_lr_scale(current_step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "compute_lr_scale", interrupt_at_step)
        train(job)


def read_last_weights(output_directory):
    return load_file(output_directory / "last" / WEIGHTS_FILE)


def find_files_containing(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
