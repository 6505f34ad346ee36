"""Phrase grounding metrics: accuracy, recall@1 and calibration error, with confidence intervals."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from grounding.datasets.synthetic.expressions import group_instances_by_noun, is_same_instance
from grounding.evaluation.matching import PhraseRecord
from grounding.evaluation.records import EvaluationRecord
from grounding.language.graph import CATEGORIES, NOT_VISUAL
from grounding.language.lexicon import singular
from grounding.postprocessing.calibration import Calibration, compute_score_factors
from grounding.result import Box, Phrase
from grounding.utils.boxes import box_iou, enclose_boxes, pairwise_box_iou

ACCURACY = "merged-box accuracy"

_Z_95 = NormalDist().inv_cdf(0.975)
_CORRECT_IOU = 0.5
"""In both papers, a box is correct if its IoU is strictly above this."""
_BOOTSTRAP_SAMPLE_COUNT = 2000
_CALIBRATION_BIN_COUNT = 10
_MAX_RARE_NOUN_COUNT = 5


@dataclass(frozen=True)
class Proportion:
    """A percentage with its 95% confidence interval."""

    value: float
    low: float
    high: float
    phrases: int
    """The number of items that it is measured on."""
    unit: str = "phrases"
    """What the items are."""

    def __str__(self) -> str:
        return f"{self.value:5.1f}  ({self.low:.1f} to {self.high:.1f}, {self.phrases:,} {self.unit})"


Metrics = dict[str, Proportion | float]
PhrasePrediction = EvaluationRecord | PhraseRecord


def get_metric_value(metric: Proportion | float) -> float:
    return metric.value if isinstance(metric, Proportion) else metric


def make_proportion_metric(
    name: str, images: Sequence[Path], hits: Sequence[bool] | np.ndarray, unit: str = "phrases"
) -> Metrics:
    """Return the proportion of true `hits` under `name`, or no metric if there are none.

    `images` is the image of each hit. The interval encloses two: a bootstrap over whole images, as their
    items are correlated, and Wilson's score interval, as the bootstrap is too narrow for few items or misses.
    """
    if not len(images):
        return {}
    _, image_indices = np.unique(list(map(str, images)), return_inverse=True)
    hit_counts, totals = np.bincount(image_indices, np.asarray(hits, float)), np.bincount(image_indices)
    rng = np.random.default_rng(0)
    resamples = (rng.integers(len(totals), size=len(totals)) for _ in range(_BOOTSTRAP_SAMPLE_COUNT))
    values = [100 * hit_counts[indices].sum() / totals[indices].sum() for indices in resamples]
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    value = float(100 * hit_counts.sum() / totals.sum())
    # A bootstrap with no spread says nothing of the correlation, so each image counts as one trial.
    trial_count = len(totals) if low == high else len(images)
    wilson_low, wilson_high = _compute_wilson_interval(value / 100, trial_count)
    return {name: Proportion(value, min(low, wilson_low), max(high, wilson_high), len(images), unit)}


def _compute_wilson_interval(proportion: float, trial_count: int) -> tuple[float, float]:
    """Return the 95% bounds in percent."""
    weight = _Z_95**2 / trial_count
    center = (proportion + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return max(0.0, 100 * (center - radius)), min(100.0, 100 * (center + radius))


def compute_accuracy(
    name: str, records: Sequence[PhrasePrediction], hits: Sequence[bool] | np.ndarray | None = None
) -> Metrics:
    """Return the proportion of true `hits`, which default to `is_merged_box_correct` of each record."""
    if hits is None:
        hits = list(map(is_merged_box_correct, records))
    return make_proportion_metric(name, [record.image_path for record in records], hits)


def compute_phrase_metrics(
    records: Sequence[PhrasePrediction], categories: Sequence[Sequence[str]]
) -> Metrics:
    """Return the accuracy metrics of present phrases. `categories` has those of each record."""
    metrics = compute_accuracy(ACCURACY, records)
    for category in CATEGORIES:
        if category != NOT_VISUAL:
            members = [record for record, names in zip(records, categories, strict=True) if category in names]
            metrics |= compute_accuracy(f"category {category}", members)
    multi_box_records = [
        record for record in records if len(record.target_boxes) > 1 and not record.label.accepts_any_box
    ]
    hits = list(map(is_every_box_correct, multi_box_records))
    metrics |= compute_accuracy("several boxes, box for box", multi_box_records, hits)
    return metrics | compute_accuracy("any-box recall@1", records, list(map(is_top_box_correct, records)))


def compute_merged_iou(record: PhrasePrediction) -> float:
    """Return the IoU of the boxes that enclose the prediction and the targets.

    If the label accepts any one of its boxes, return the highest IoU with a single target.
    """
    if not (len(record.boxes) and len(record.target_boxes)):
        return 0.0
    targets = record.target_boxes if record.label.accepts_any_box else enclose_boxes(record.target_boxes)
    return float(box_iou(enclose_boxes(record.boxes), targets).max())


def is_merged_box_correct(record: PhrasePrediction) -> bool:
    """Both papers' accuracy."""
    return compute_merged_iou(record) > _CORRECT_IOU


def is_top_box_correct(record: PhrasePrediction) -> bool:
    """Any-box recall@1: the top box matches one of the targets."""
    return bool(compute_match_mask(record.boxes[:1], record.target_boxes).any())


def is_every_box_correct(record: PhrasePrediction) -> bool:
    """G³raphGround §4.3: every target is matched and every predicted box matches, not always one to one."""
    is_match = compute_match_mask(record.boxes, record.target_boxes)
    return bool(is_match.any(0).all() and is_match.any(1).all())


def is_phrase_correct(phrase: Phrase, target_boxes: Sequence[Box]) -> bool:
    """Whether `phrase` is found, and its enclosing box matches one of `target_boxes`."""
    if phrase.box is None:
        return False
    return bool(compute_match_mask(torch.tensor([phrase.box]), torch.tensor(target_boxes)).any())


def compute_match_mask(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    return pairwise_box_iou(boxes, target_boxes) > _CORRECT_IOU


def has_distractor(record: EvaluationRecord) -> bool:
    """Whether the target is one of several labeled instances of its head noun. People count as one noun."""
    noun = "person" if record.node.category == "people" else singular(record.node.head)
    boxes, instances = record.label.boxes, group_instances_by_noun(record.sample).get(noun, [])
    return (
        len(boxes) == 1 and len(instances) > 1 and any(is_same_instance(boxes[0], box) for box in instances)
    )


def has_rare_noun(record: EvaluationRecord, training_noun_counts: Counter[str]) -> bool:
    return training_noun_counts[singular(record.node.head)] <= _MAX_RARE_NOUN_COUNT


def compute_scores(records: Sequence[EvaluationRecord], calibration: Calibration) -> np.ndarray:
    """Return each record's `Phrase.score`."""
    presence, constraints, certainty = compute_score_factors(
        torch.stack([record.score_features for record in records]), calibration
    )
    return (presence * constraints * certainty).numpy() * [record.is_groundable for record in records]


def compute_box_scores(record: EvaluationRecord, calibration: Calibration) -> np.ndarray:
    """Return the record's `Phrase.box_scores`. A single box has the phrase's score."""
    presence, constraints, certainty = compute_score_factors(record.score_features[None], calibration)
    conditional_scores = record.box_logits.sigmoid() if len(record.boxes) > 1 else certainty
    return (presence * constraints * conditional_scores).numpy() * record.is_groundable


def compute_calibration_error(scores: np.ndarray, hits: Sequence[bool]) -> float:
    """Return the expected calibration error (ECE) in percentage points, over equal-width score bins."""
    bins = np.minimum(scores * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(100 * np.abs(np.bincount(bins, scores - np.asarray(hits))).sum() / len(bins))
