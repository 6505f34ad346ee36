"""Lists the outcome of each phrase, labeled object and predicted box, and counts the confusion matrix."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from grounding.evaluation.matching import DetectionRecord, PhraseRecord, make_box_array, match_greedily
from grounding.evaluation.metrics import compute_merged_iou, is_merged_box_correct
from grounding.evaluation.scoring import Scores
from grounding.utils.boxes import box_iou

BACKGROUND = "(background)"

Outcome = Literal["correct", "wrong box", "wrong class", "missed", "false positive"]
ConfusionMatrix = Counter[tuple[str, str]]
"""The count of each (label, prediction) pair."""


@dataclass(frozen=True)
class Item:
    """A labeled phrase; or a labeled object, a predicted box or a pair of the two. Boxes are in pixels."""

    image_path: Path
    label: str
    """The phrase or the class name; empty for a box on the background."""
    prediction: str
    """The same, or empty if no box passes the threshold."""
    outcome: Outcome
    target_boxes: np.ndarray
    boxes: np.ndarray
    score: float | None = None
    iou: float | None = None
    caption: str = ""
    start: int = 0
    """The index of `label` in `caption`."""


def list_items(scores: Scores) -> list[Item]:
    items = [_build_phrase_item(record, scores.phrase_threshold) for record in scores.phrases]
    records_by_image = defaultdict(list)
    for record in scores.detections:
        records_by_image[record.image_path].append(record)
    for records in records_by_image.values():
        items += _iter_detection_items(records, scores.detection_threshold)
    return items


def count_confusions(scores: Scores, items: Sequence[Item]) -> ConfusionMatrix:
    """Count classes against classes or, without detections, phrase categories against outcomes."""
    if scores.detections:
        return Counter(
            (item.label or BACKGROUND, item.prediction or BACKGROUND) for item in items if not item.caption
        )
    matrix: ConfusionMatrix = Counter()
    for record, item in zip(scores.phrases, items, strict=True):
        row = next(iter(record.label.categories), "present") if record.label.boxes else "absent"
        column = "correct box" if item.outcome == "correct" else "wrong box"
        matrix[row, column if item.prediction else "no box"] += 1
    return matrix


def _build_phrase_item(record: PhraseRecord, threshold: float) -> Item:
    """A present phrase's outcome is that of the accuracy metric, which applies no threshold to it."""
    label, has_boxes, is_found = record.label, bool(len(record.boxes)), record.is_found(threshold)
    outcome: Outcome
    if not label.boxes:
        outcome = "false positive" if is_found else "correct"
    elif is_merged_box_correct(record):
        outcome = "correct"
    else:
        outcome = "wrong box" if has_boxes else "missed"
    text = record.caption[label.start : label.end]
    return Item(
        image_path=record.image_path,
        label=text,
        prediction=text if is_found else "",
        outcome=outcome,
        target_boxes=record.detections.target_boxes,
        boxes=record.boxes.numpy(),
        score=float(record.detections.presence) if has_boxes else None,
        iou=compute_merged_iou(record) if has_boxes and label.boxes else None,
        caption=record.caption,
        start=label.start,
    )


def _iter_detection_items(records: Sequence[DetectionRecord], threshold: float) -> Iterator[Item]:
    """Match one image's boxes within each class, as F1 does, and then the remaining ones across classes."""
    image_path = records[0].image_path

    def build_item(target: tuple[str, np.ndarray] | None, name: str, box: np.ndarray, score: float) -> Item:
        if target is None:
            return Item(image_path, "", name, "false positive", make_box_array(), box[None], score)
        label, target_box = target
        iou = float(box_iou(torch.from_numpy(box), torch.from_numpy(target_box)))
        outcome: Outcome = "correct" if label == name else "wrong class"
        return Item(image_path, label, name, outcome, target_box[None], box[None], score, iou)

    free_boxes: list[tuple[str, np.ndarray, float]] = []
    free_targets: list[tuple[str, np.ndarray]] = []
    for record in records:
        name, indices = record.class_name, record.get_scored_indices(threshold)
        for index in indices:
            box, score, match = record.boxes[index], float(record.scores[index]), record.matches[index]
            if match >= 0:
                yield build_item((name, record.target_boxes[match]), name, box, score)
            else:
                free_boxes.append((name, box, score))
        matched = set(record.matches[indices].tolist())
        free_targets += [(name, box) for index, box in enumerate(record.target_boxes) if index not in matched]

    free_boxes.sort(key=lambda prediction: -prediction[2])
    matches = match_greedily(
        make_box_array(box for _, box, _ in free_boxes), make_box_array(box for _, box in free_targets)
    ).tolist()
    for prediction, match in zip(free_boxes, matches, strict=True):
        yield build_item(free_targets[match] if match >= 0 else None, *prediction)
    for index, (name, box) in enumerate(free_targets):
        if index not in matches:
            yield Item(image_path, name, "", "missed", box[None], make_box_array())
