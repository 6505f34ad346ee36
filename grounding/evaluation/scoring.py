"""Computes the metrics that every model has, whether its predictions come from a file or a forward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from grounding.evaluation.box_metrics import BoxMetrics, compute_box_metrics, count_targets
from grounding.evaluation.matching import DetectionRecord, PhraseRecord
from grounding.evaluation.metrics import (
    Metrics,
    compute_accuracy,
    compute_match_mask,
    compute_phrase_metrics,
    make_proportion_metric,
)

_RECALL_RANKS = (5, 10)
"""Recall@1 is among `compute_phrase_metrics`."""


@dataclass(frozen=True)
class Scores:
    """Predictions with their metrics. Box metrics are of `detections`, or of `phrases` if there are none."""

    metrics: Metrics
    phrases: Sequence[PhraseRecord] = ()
    detections: Sequence[DetectionRecord] = ()
    phrase_threshold: float = -math.inf
    detection_threshold: float = -math.inf
    boxes: BoxMetrics | None = None

    @property
    def box_threshold(self) -> float:
        return self.detection_threshold if self.detections else self.phrase_threshold


def score_records(
    phrases: Sequence[PhraseRecord],
    detections: Sequence[DetectionRecord],
    phrase_threshold: float,
    detection_threshold: float,
) -> Scores:
    present = [record for record in phrases if record.label.boxes]
    absent = [record for record in phrases if not record.label.boxes]
    metrics = compute_phrase_metrics(present, [record.categories for record in present])
    for rank in _RECALL_RANKS:
        hits = [_has_match_in_top_k(record, rank) for record in present]
        metrics |= compute_accuracy(f"any-box recall@{rank}", present, hits)
    is_found = [record.is_found(phrase_threshold) for record in absent]
    metrics |= make_proportion_metric("absent boxed", [record.image_path for record in absent], is_found)

    box_records = detections or [record.detections for record in phrases]
    boxes = None
    if count_targets(box_records):
        boxes = compute_box_metrics(box_records, detection_threshold if detections else phrase_threshold)
        metrics |= boxes.metrics
    return Scores(metrics, phrases, detections, phrase_threshold, detection_threshold, boxes)


def _has_match_in_top_k(record: PhraseRecord, rank: int) -> bool:
    top_boxes = torch.from_numpy(record.detections.boxes[:rank])
    return bool(compute_match_mask(top_boxes, record.target_boxes).any())
