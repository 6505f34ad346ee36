"""Ablates each graph and message type, on captions where only a relation determines the box.

    python benchmarks/ablations.py COCO_DIRECTORY OUTPUT_DIRECTORY [--set cpu_bfloat16=true]

Each row fine-tunes a shipped model without one component, so that the others can compensate. The script
prints Markdown tables. It reuses the finished runs in OUTPUT_DIRECTORY, so it can be interrupted.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer

from grounding.backbones.registry import load_backbone
from grounding.checkpoint import load_model, read_config
from grounding.datasets.loading import read_labeled_examples
from grounding.datasets.samples import SampleBuilder
from grounding.evaluation.caption_probes import CaptionRunner, compute_relation_metrics
from grounding.evaluation.metrics import Proportion
from grounding.preprocessing.queries import QueryBuilder
from grounding.training.run import TrainingJob, train
from grounding.training.state import STATE_FILE, read_progress

BASE_SETTINGS = ["max_images=1280", "learning_rate=1e-3", "absent_per_image=0", "graph_drop_rate=0"]
SHARED_ABLATIONS = {
    "No relation messages": "relations",
    "The paper's messages alone": "relations,geometry,candidate_messages",
}
ABLATIONS = {
    "g3raphground": {
        "Everything": "",
        "No phrase graph": "phrase_graph",
        "No visual graph": "visual_graph",
        "No fusion graph": "fusion_graph",
        **SHARED_ABLATIONS,
    },
    "lspn": {
        "Everything": "",
        "No propagation": "propagation",
        "No messages to the object": "to_object",
        **SHARED_ABLATIONS,
    },
}
"""For each model, the `model.off` value of each row."""


def run_ablation(
    coco_directory: Path, run_directory: Path, model: str, settings: list[str]
) -> dict[str, float]:
    """Fine-tune `model` unless `run_directory` holds a finished run, and return its relation metrics."""
    train_path, val_path = coco_directory / "instances_train.json", coco_directory / "instances_val.json"
    if not ((run_directory / STATE_FILE).exists() and read_progress(run_directory).is_finished):
        job = TrainingJob(
            [train_path],
            run_directory,
            val=[val_path],
            init=model,
            recipe="graphs",
            epochs=1,
            settings=settings,
        )
        train(job)
    config = read_config(run_directory)
    backbone = load_backbone(config.backbone, torch.device("cpu"))
    builder = SampleBuilder(backbone, QueryBuilder(config.model))
    runner = CaptionRunner(
        load_model(run_directory, config, backbone), config.calibration, builder, frozenset()
    )
    samples = builder.build_samples(read_labeled_examples(val_path, None, "val"))
    metrics = compute_relation_metrics(runner, samples, variants=False)
    return {name: metric.value for name, metric in metrics.items() if isinstance(metric, Proportion)}


def print_table(model: str, rows: dict[str, dict[str, float]]) -> None:
    columns = [model, *rows["Everything"]]
    print(f"\n| {' | '.join(columns)} |")
    print("|---" * len(columns) + "|")
    for title, metrics in rows.items():
        print(f"| {title} | {' | '.join(f'{value:.1f}' for value in metrics.values())} |")


def main(
    coco_directory: Path,
    output_directory: Path,
    model: list[str] | None = None,
    settings: Annotated[list[str] | None, typer.Option("--set")] = None,
) -> None:
    for name in model or ABLATIONS:
        rows = {}
        for title, switches in ABLATIONS[name].items():
            run_settings = [*BASE_SETTINGS, f"model.off={switches}", *(settings or [])]
            rows[title] = run_ablation(coco_directory, output_directory / name / title, name, run_settings)
        print_table(name, rows)


if __name__ == "__main__":
    typer.run(main)
