"""Moves boxes from frame to frame with sparse optical flow, as in Median Flow (Kalal et al., 2010)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image


@dataclass(frozen=True)
class FlowConfig:
    max_image_side: int = 640
    """Frames are downscaled to at most this many pixels. The other lengths are in those pixels."""
    window_side: int = 15
    grid_side: int = 5
    """A box has `grid_side`² points."""
    grid_margin: float = 0.2
    """The fraction of a box's side that has no points at each end, as it is often background."""
    max_round_trip_error: float = 1.5
    """A point is dropped if the backward flow misses its origin by more than this."""
    max_intensity_error: float = 25
    """A point is dropped if the mean absolute difference of its windows exceeds this, out of 255."""
    border_margin: float = 0.01
    """An edge within this fraction of the frame's border is truncated by it, and does not move inward."""
    min_scale_point_count: int = 8
    """With fewer points, a box is translated and not scaled."""


DEFAULT_FLOW_CONFIG = FlowConfig()


class FlowBox:
    """A box with the points that move it, in pixels of the full-size frame."""

    def __init__(
        self, box: np.ndarray, frame_size: tuple[int, int], config: FlowConfig = DEFAULT_FLOW_CONFIG
    ) -> None:
        self.box, self._config = np.array(box, float), config
        steps = np.linspace(config.grid_margin, 1 - config.grid_margin, config.grid_side)
        grid = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        self.points = self.box[:2] + grid * (self.box[2:] - self.box[:2])
        self._translation = np.zeros(2)
        size = np.array(frame_size)
        margin = config.border_margin * size
        self._max_top_left = np.where(self.box[:2] <= margin, self.box[:2], np.inf)
        self._min_bottom_right = np.where(self.box[2:] >= size - margin, self.box[2:], -np.inf)

    @property
    def point_fraction(self) -> float:
        """The fraction of the initial points that remain. Occlusion lowers it."""
        return len(self.points) / self._config.grid_side**2

    def apply_flow(self, moved_points: np.ndarray, is_valid: np.ndarray) -> None:
        """Apply the valid points' median scale and translation. Without any, repeat the last translation."""
        origins, self.points = self.points[is_valid], moved_points[is_valid]
        center, scale = (self.box[:2] + self.box[2:]) / 2, 1.0
        if len(origins) >= self._config.min_scale_point_count:
            scale = float(np.median(_compute_distances(self.points) / _compute_distances(origins)))
        if len(origins):
            self._translation = np.median(self.points - center - scale * (origins - center), axis=0)
        top_left, bottom_right = center + self._translation + scale * (self.box.reshape(2, 2) - center)
        self.box = np.concatenate(
            [top_left.clip(max=self._max_top_left), bottom_right.clip(min=self._min_bottom_right)]
        )


class FlowEstimator:
    """Pyramidal Lucas-Kanade flow between consecutive frames."""

    def __init__(self, config: FlowConfig = DEFAULT_FLOW_CONFIG) -> None:
        self._config = config
        self._previous_image: np.ndarray | None = None

    def move_boxes(self, boxes: Sequence[FlowBox], image: Image.Image) -> None:
        """Move `boxes`, in place, from the previous call's image to `image`."""
        stride = math.ceil(max(image.size) / self._config.max_image_side)
        source, target = self._previous_image, np.asarray(image.reduce(stride).convert("L"))
        self._previous_image = target
        if source is None or not boxes:
            return
        points = np.concatenate([box.points for box in boxes])
        moved_points, is_valid = self._move_points(source, target, (points / stride).astype(np.float32))
        offsets = np.cumsum([len(box.points) for box in boxes[:-1]], dtype=int)
        rows = zip(boxes, np.split(moved_points * stride, offsets), np.split(is_valid, offsets), strict=True)
        for box, box_points, is_box_point_valid in rows:
            box.apply_flow(box_points, is_box_point_valid)

    def _move_points(
        self, source: np.ndarray, target: np.ndarray, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 2) `points` in `target`, and the (n,) mask of those that are reliable."""
        if not len(points):
            return points, np.zeros(0, bool)
        moved_points, intensity_errors = self._compute_flow(source, target, points)
        returned_points, return_errors = self._compute_flow(target, source, moved_points)
        is_similar = np.maximum(intensity_errors, return_errors) <= self._config.max_intensity_error
        is_consistent = np.linalg.norm(returned_points - points, axis=1) <= self._config.max_round_trip_error
        return moved_points, is_similar & is_consistent

    def _compute_flow(
        self, source: np.ndarray, target: np.ndarray, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the moved points and their intensity errors, which are infinite where the flow failed."""
        window_size = (self._config.window_side, self._config.window_side)
        moved_points, status, errors = cv2.calcOpticalFlowPyrLK(
            source, target, points, points.copy(), winSize=window_size
        )
        return moved_points, np.where(status, errors, np.inf).ravel()


def _compute_distances(points: np.ndarray) -> np.ndarray:
    """Return the positive distance from each point to the one half the sequence away."""
    return np.linalg.norm(points - np.roll(points, len(points) // 2, axis=0), axis=1).clip(min=1e-6)
