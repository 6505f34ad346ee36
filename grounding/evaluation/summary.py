"""Formats an evaluation: as the JSON of `evaluate --json`, and as text."""

import math
import re
from dataclasses import asdict
from typing import Any

from grounding import __version__
from grounding.evaluation.metrics import ACCURACY, Metrics, Proportion, get_metric_value
from grounding.evaluation.scoring import Scores

_CLASS_HEADINGS = {
    "instances": "instances",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "ap50": "AP50",
    "map50_95": "mAP50-95",
}


def build_summary(scores: Scores, model: str, data: str, split: str | None) -> dict[str, Any]:
    """Every value of `metrics` is a percentage. `intervals` and `classes` use the same keys."""
    metrics = {format_metric_key(name): metric for name, metric in scores.metrics.items()}
    classes = scores.boxes.classes if scores.boxes and scores.detections else {}
    return {
        "model": model,
        "data": data,
        "split": split,
        "version": __version__,
        "threshold": scores.box_threshold if math.isfinite(scores.box_threshold) else None,
        "metrics": {key: get_metric_value(metric) for key, metric in metrics.items()},
        "intervals": {
            key: {"low": metric.low, "high": metric.high, "count": metric.phrases}
            for key, metric in metrics.items()
            if isinstance(metric, Proportion)
        },
        "classes": {name: asdict(class_metrics) for name, class_metrics in classes.items()},
    }


def format_metric_key(name: str) -> str:
    """Convert a printed name to snake case: "any-box recall@5" gives `recall_at_5`."""
    if name == ACCURACY:
        return "accuracy"
    return re.sub(r"\W+", "_", name.removeprefix("any-box ").replace("@", " at ").lower()).strip("_")


def format_metrics(metrics: Metrics) -> str:
    lines = []
    for name, metric in metrics.items():
        text = str(metric) if isinstance(metric, Proportion) else f"{metric:5.1f}"
        lines.append(f"{name:<40}{text}")
    return "\n".join(lines)


def format_scores(scores: Scores) -> str:
    """Return the metrics and, for detection data, a table with a row for each class."""
    text = format_metrics(scores.metrics)
    if not (scores.boxes and scores.detections):
        return text
    width = max(map(len, ["class", *scores.boxes.classes]))
    lines = ["class".ljust(width) + "".join(f"{heading:>11}" for heading in _CLASS_HEADINGS.values())]
    for name, class_metrics in scores.boxes.classes.items():
        cells = (_format_number(getattr(class_metrics, key)) for key in _CLASS_HEADINGS)
        lines.append(name.ljust(width) + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join([text, "", *lines])


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
