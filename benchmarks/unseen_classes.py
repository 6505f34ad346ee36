"""Compares a region head with the backbone baseline on classes that the region head was not trained on.

    python benchmarks/unseen_classes.py COCO_DIRECTORY OUTPUT_DIRECTORY [--set cpu_bfloat16=true]

It trains a new region head on COCO without every fifth class, and evaluates those 16 classes on val.
Each model uses the threshold that maximizes its F1.
"""

import json
from pathlib import Path
from typing import Annotated

import typer

from grounding.datasets.loading import read_labeled_examples
from grounding.evaluation.evaluator import evaluate, format_metrics
from grounding.training.run import TrainingJob, train
from grounding.training.state import STATE_FILE, read_progress


def write_class_subset(source: Path, target: Path, is_unseen: bool) -> Path:
    """Write a COCO file with only the held-out classes, or only the others."""
    coco = json.loads(source.read_bytes())
    coco["categories"] = [
        category for index, category in enumerate(coco["categories"]) if (index % 5 == 4) is is_unseen
    ]
    category_ids = {category["id"] for category in coco["categories"]}
    coco["annotations"] = [
        annotation for annotation in coco["annotations"] if annotation["category_id"] in category_ids
    ]
    target.write_text(json.dumps(coco), encoding="utf-8")
    return target


def main(
    coco_directory: Path,
    output_directory: Path,
    settings: Annotated[list[str] | None, typer.Option("--set")] = None,
) -> None:
    if not output_directory.exists():
        output_directory.mkdir(parents=True)
        (output_directory / "images").symlink_to(coco_directory.resolve() / "images")
    train_source, val_source = coco_directory / "instances_train.json", coco_directory / "instances_val.json"
    train_path = write_class_subset(train_source, output_directory / "train.json", is_unseen=False)
    val_path = write_class_subset(val_source, output_directory / "val.json", is_unseen=False)
    unseen_path = write_class_subset(val_source, output_directory / "unseen.json", is_unseen=True)
    run_directory = output_directory / "region-head"
    if not ((run_directory / STATE_FILE).exists() and read_progress(run_directory).is_finished):
        job = TrainingJob(
            [train_path],
            run_directory,
            "lspn",
            [val_path],
            recipe="region-head",
            epochs=2,
            settings=settings or [],
        )
        train(job)
    examples = read_labeled_examples(unseen_path, None, "val")
    for model in (str(run_directory), "backbone"):
        print(model, format_metrics(evaluate(model, examples, best_threshold=True).metrics), sep="\n")


if __name__ == "__main__":
    typer.run(main)
