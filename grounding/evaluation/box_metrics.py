"""Box-level metrics: precision, recall and F1 at a threshold, and COCO's average precision and recall."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grounding.evaluation.matching import DetectionRecord
from grounding.evaluation.metrics import Metrics, make_proportion_metric

_AP50_INDEX, _AP75_INDEX = 0, 5
"""Among COCO's IoU thresholds 0.50, 0.55, ..., 0.95."""
_MAX_DETECTIONS = (1, 10, 100)


@dataclass(frozen=True)
class ClassMetrics:
    """Percentages for one class. Without a labeled instance, recall and AP are undefined."""

    instances: int
    predictions: int
    precision: float
    recall: float | None
    f1: float
    ap50: float | None
    map50_95: float | None


@dataclass(frozen=True)
class BoxMetrics:
    metrics: Metrics
    classes: dict[str, ClassMetrics]
    precision_curves: dict[str, np.ndarray]
    """For each class with an instance, the (101,) precision in percent at IoU 0.5 and recall 0 to 100."""


def compute_box_metrics(records: Sequence[DetectionRecord], threshold: float) -> BoxMetrics:
    """`threshold` applies to precision, recall and F1. `records` must have at least one target box."""
    records_by_class: dict[str, list[DetectionRecord]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.class_name):
        records_by_class[record.class_name].append(record)
    precision, recall = _run_coco_evaluation(records_by_class)
    has_instances = recall[0, :, 0] >= 0

    classes, curves = {}, {}
    for index, (name, class_records) in enumerate(records_by_class.items()):
        class_precision = precision[:, :, index] if has_instances[index] else None
        class_metrics = _compute_class_metrics(class_records, threshold, class_precision)
        if class_metrics.instances or class_metrics.predictions:
            classes[name] = class_metrics
        if class_precision is not None:
            curves[name] = class_precision[_AP50_INDEX]

    precision, recall = precision[:, :, has_instances], recall[:, has_instances]
    metrics = _compute_threshold_metrics(records, threshold)
    metrics["best F1"] = find_best_f1(records)[0]
    metrics["AP50"] = float(precision[_AP50_INDEX].mean())
    metrics["AP75"] = float(precision[_AP75_INDEX].mean())
    metrics["mAP50-95"] = float(precision.mean())
    for index, count in enumerate(_MAX_DETECTIONS):
        metrics[f"AR@{count}"] = float(recall[:, :, index].mean())
    return BoxMetrics(metrics, classes, curves)


def find_best_f1(records: Sequence[DetectionRecord]) -> tuple[float, float]:
    """Return the highest F1 in percent over all thresholds, and the highest threshold that reaches it."""
    thresholds = np.concatenate([record.max_thresholds[~record.ignored_mask] for record in records])
    if not len(thresholds):
        return 0.0, 0.0
    is_hit = np.concatenate([record.matches[~record.ignored_mask] >= 0 for record in records])
    negated_thresholds, indices, box_counts = np.unique(-thresholds, return_inverse=True, return_counts=True)
    f1 = 200 * np.bincount(indices, is_hit).cumsum() / (box_counts.cumsum() + count_targets(records))
    return float(f1.max()), float(-negated_thresholds[f1.argmax()])


def count_targets(records: Sequence[DetectionRecord]) -> int:
    return sum(len(record.target_boxes) for record in records)


def _compute_threshold_metrics(records: Sequence[DetectionRecord], threshold: float) -> Metrics:
    """F1 is the matched proportion of all boxes, predicted and labeled, so it has an interval too."""
    box_images: list[Path] = []
    target_images: list[Path] = []
    box_hits: list[bool] = []
    target_hits: list[bool] = []
    for record in records:
        matches = record.get_matches(threshold).tolist()
        box_images += [record.image_path] * len(matches)
        box_hits += [match >= 0 for match in matches]
        target_images += [record.image_path] * len(record.target_boxes)
        target_hits += [index in matches for index in range(len(record.target_boxes))]
    metrics = make_proportion_metric(
        "F1", box_images + target_images, box_hits + target_hits, "predicted and labeled boxes"
    )
    metrics |= make_proportion_metric("precision", box_images, box_hits, "predicted boxes")
    metrics.setdefault("precision", 0.0)
    return metrics | make_proportion_metric("recall", target_images, target_hits, "labeled boxes")


def _compute_class_metrics(
    records: Sequence[DetectionRecord], threshold: float, precision: np.ndarray | None
) -> ClassMetrics:
    """`precision` is (IoU threshold, recall), from `_run_coco_evaluation`."""
    matches = np.concatenate([record.get_matches(threshold) for record in records])
    hit_count, target_count = int((matches >= 0).sum()), count_targets(records)
    return ClassMetrics(
        instances=target_count,
        predictions=len(matches),
        precision=100 * hit_count / max(1, len(matches)),
        recall=100 * hit_count / target_count if target_count else None,
        f1=200 * hit_count / max(1, len(matches) + target_count),
        ap50=None if precision is None else float(precision[_AP50_INDEX].mean()),
        map50_95=None if precision is None else float(precision.mean()),
    )


def _run_coco_evaluation(records_by_class: dict[str, list[DetectionRecord]]) -> tuple[np.ndarray, np.ndarray]:
    """Return pycocotools' precision and recall in percent, which are negative for a class with no instance.

    Their axes are (IoU threshold, recall, class) and (IoU threshold, class, `_MAX_DETECTIONS`).
    Boxes match only within a record, so a record's index in its class serves as its image id.
    """
    targets, detections = [], []
    for category_id, records in enumerate(records_by_class.values()):
        for image_id, record in enumerate(records):
            ids = {"image_id": image_id, "category_id": category_id}
            targets += [ids | _format_box(box) for box in record.target_boxes.tolist()]
            targets += [ids | _format_box(box) | {"iscrowd": 1} for box in record.crowd_boxes.tolist()]
            for box, score in zip(record.boxes.tolist(), record.scores.tolist(), strict=True):
                detections.append(ids | _format_box(box) | {"score": score})

    def build_index(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(max(map(len, records_by_class.values())))],
            "categories": [{"id": index} for index in range(len(records_by_class))],
            # pycocotools reads the id 0 as "no match".
            "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(StringIO()):
        coco_eval = COCOeval(build_index(targets), build_index(detections), "bbox")
        coco_eval.params.areaRng = coco_eval.params.areaRng[:1]
        coco_eval.params.maxDets = list(_MAX_DETECTIONS)
        coco_eval.evaluate()
        coco_eval.accumulate()
    return 100 * coco_eval.eval["precision"][:, :, :, 0, -1], 100 * coco_eval.eval["recall"][:, :, 0]


def _format_box(box: list[float]) -> dict[str, Any]:
    x1, y1, x2, y2 = box
    return {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
