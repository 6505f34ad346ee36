"""The model-independent records that all metrics are computed from, and the matching of their boxes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from grounding.datasets.formats.example import Label
from grounding.utils.boxes import box_area, box_intersection, match_boxes

MATCH_IOU = 0.5
PHRASE_CLASS = "phrase"
"""The one class of all labeled phrases."""

CrowdBoxes = Mapping[tuple[Path, str], np.ndarray]
"""The (C, 4) crowd regions of each image path and class name that has any."""


def make_box_array(boxes: Iterable[Sequence[float] | np.ndarray] = ()) -> np.ndarray:
    return np.array(list(boxes), np.float64).reshape(-1, 4)


@dataclass(frozen=True)
class DetectionRecord:
    """The detections of one class, or of one phrase, in one image. Boxes are (x1, y1, x2, y2) in pixels."""

    image_path: Path
    class_name: str
    target_boxes: np.ndarray
    """(G, 4)"""
    boxes: np.ndarray
    """(n, 4) best first."""
    scores: np.ndarray
    """(n,)"""
    presence: float
    """The score of the class, which the threshold applies to in place of the top box's."""
    crowd_boxes: np.ndarray = field(default_factory=make_box_array)
    """(C, 4) regions with unlabeled instances."""
    is_thresholded_per_box: bool = True
    """If false, `presence` keeps or drops all boxes together."""

    @cached_property
    def max_thresholds(self) -> np.ndarray:
        """(n,) the highest threshold that keeps each box, in descending order."""
        thresholds = np.full(len(self.scores), self.presence, np.float64)
        if self.is_thresholded_per_box:
            thresholds[1:] = np.minimum(self.scores[1:], self.presence)
        return thresholds

    @cached_property
    def matches(self) -> np.ndarray:
        """(n,) the index of each box's target by COCO's rule, or -1."""
        return match_greedily(self.boxes, self.target_boxes)

    @cached_property
    def ignored_mask(self) -> np.ndarray:
        """(n,) the unmatched boxes that lie mostly in a crowd, which COCO's rule does not score."""
        if not len(self.crowd_boxes):
            return np.zeros(len(self.boxes), bool)
        boxes = torch.from_numpy(self.boxes)[:, None]
        coverage = box_intersection(boxes, torch.from_numpy(self.crowd_boxes)) / box_area(boxes)
        return (coverage >= MATCH_IOU).any(1).numpy() & (self.matches < 0)

    def get_scored_indices(self, threshold: float) -> np.ndarray:
        """Return the indices of the boxes that `threshold` keeps and that are not ignored."""
        return np.flatnonzero((self.max_thresholds >= threshold) & ~self.ignored_mask)

    def get_matches(self, threshold: float) -> np.ndarray:
        """Return the `matches` at `get_scored_indices`."""
        return self.matches[self.get_scored_indices(threshold)]


@dataclass(frozen=True)
class PhraseRecord:
    """One labeled phrase, present or absent, with its prediction. Boxes are in pixels."""

    caption: str
    label: Label
    categories: tuple[str, ...]
    detections: DetectionRecord
    boxes: Tensor
    """(m, 4) the first of `detections.boxes`, which form the answer that accuracy scores."""

    @property
    def image_path(self) -> Path:
        return self.detections.image_path

    @property
    def target_boxes(self) -> Tensor:
        return torch.from_numpy(self.detections.target_boxes)

    def is_found(self, threshold: float) -> bool:
        return bool(len(self.boxes) and self.detections.presence >= threshold)


def match_greedily(boxes: np.ndarray, target_boxes: np.ndarray) -> np.ndarray:
    """Return each box's target index, or -1. In order, each takes the free target with the highest IoU."""
    if not (len(boxes) and len(target_boxes)):
        return np.full(len(boxes), -1)
    return match_boxes(
        torch.from_numpy(boxes), torch.from_numpy(target_boxes), MATCH_IOU, greedy=True
    ).numpy()
