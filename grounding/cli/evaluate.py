"""`grounding evaluate`: reads the data, computes the metrics and prints them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from typer import echo

from grounding.datasets.formats.jsonl import is_caption_pair_file, read_caption_pairs
from grounding.datasets.loading import list_splits, read_labeled_examples
from grounding.errors import GroundingError
from grounding.evaluation.coco_index import read_coco_index
from grounding.evaluation.predictions import evaluate_predictions
from grounding.evaluation.report import check_report_directory, format_json, write_evaluation_report
from grounding.evaluation.scoring import Scores
from grounding.evaluation.summary import build_summary, format_scores
from grounding.storage.catalog import DEFAULT_MODEL

_DEFAULT_SPLIT = "val"


@dataclass(frozen=True)
class ModelOptions:
    """The options that apply only if a model runs."""

    model: str | None
    device: str
    use_probes: bool
    training_paths: Sequence[Path]
    disabled_graphs: Sequence[str]
    closer: bool

    def list_given_flags(self) -> list[str]:
        values = {
            "--model": self.model,
            "--probes": self.use_probes,
            "--seen": self.training_paths,
            "--off": self.disabled_graphs,
            "--closer": self.closer,
        }
        return [flag for flag, value in values.items() if value]


def run_evaluation(
    data_path: Path,
    split: str | None,
    predictions_path: Path | None,
    options: ModelOptions,
    threshold: float | None,
    report_directory: Path | None,
    as_json: bool,
) -> None:
    if threshold is not None and not math.isfinite(threshold):
        raise GroundingError(f"--threshold must be a finite number, not {threshold}.")
    if report_directory is not None:
        check_report_directory(report_directory)
    split = split or _DEFAULT_SPLIT
    if predictions_path is None:
        model, scores = options.model or DEFAULT_MODEL, _score_model(data_path, split, options, threshold)
    elif flags := options.list_given_flags():
        raise GroundingError(f"--predictions runs no model, so it cannot be used with {', '.join(flags)}.")
    else:
        model, scores = _score_file(predictions_path, data_path, split, threshold)
    summary = build_summary(scores, model, str(data_path), split if list_splits(data_path) else None)
    echo(format_json(summary) if as_json else format_scores(scores))
    if report_directory is not None:
        echo(f"Wrote '{write_evaluation_report(report_directory, scores, summary)}'.", err=True)


def _score_file(path: Path, data_path: Path, split: str, threshold: float | None) -> tuple[str, Scores]:
    """Return the model's name and its scores."""
    if is_caption_pair_file(data_path):
        raise GroundingError(f"--predictions needs labeled boxes, and '{data_path}' has pairs of captions.")
    examples = read_labeled_examples(data_path, split, _DEFAULT_SPLIT)
    evaluation = evaluate_predictions(path, examples, read_coco_index(data_path, split, examples), threshold)
    for note in evaluation.notes:
        echo(note, err=True)
    return evaluation.model, evaluation.scores


def _score_model(data_path: Path, split: str, options: ModelOptions, threshold: float | None) -> Scores:
    from grounding.evaluation.evaluator import evaluate, evaluate_claims

    if is_caption_pair_file(data_path):
        pairs = read_caption_pairs(data_path)
        return evaluate_claims(options.model, pairs, options.device, options.disabled_graphs).scores
    examples = read_labeled_examples(data_path, split, _DEFAULT_SPLIT)
    training_examples = [
        example for path in options.training_paths for example in read_labeled_examples(path, None, "train")
    ]
    coco_index = read_coco_index(data_path, split, examples)
    return evaluate(
        options.model,
        examples,
        options.device,
        options.use_probes,
        training_examples,
        options.disabled_graphs,
        options.closer,
        threshold=threshold,
        crowd_boxes=coco_index.crowd_boxes if coco_index else None,
    ).scores
