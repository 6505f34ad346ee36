"""Heat maps: patch weights, spread over the image by a two-step rollout of the backbone's attention."""

from collections.abc import Iterator

import cv2
import numpy as np

from grounding.result import Result
from grounding.visualization.instances import is_multi_instance
from grounding.visualization.labels import check_phrase
from grounding.visualization.style import DEFAULT_VISUALIZATION_CONFIG, VisualizationConfig

_SAMPLES_PER_PATCH_SIDE = 8
_MAX_SAMPLES_PER_IMAGE_SIDE = 1024


def compute_heatmap(result: Result, phrase: int) -> np.ndarray:
    """Return a (height, width) float32 map in [0, 1]."""
    node = check_phrase(result, phrase)
    weights = result.explanation.weights[node]
    coarse_map = spread_weights(result, weights, is_additive=not is_multi_instance(result, node))
    return _normalize_peak(cv2.resize(coarse_map, (result.width, result.height)))


def spread_weights(
    result: Result,
    weights: np.ndarray,
    is_additive: bool,
    config: VisualizationConfig = DEFAULT_VISUALIZATION_CONFIG,
) -> np.ndarray:
    """Turn (N,) non-negative patch `weights` into a coarse map of the whole image, in [0, 1].

    Where several patches attend to one location, their weights are summed if `is_additive`, which suits a
    distribution. Otherwise the maximum is taken, which suits independent scores.
    """
    patch_boxes = result.explanation.patch_boxes / ((result.width, result.height) * 2)
    min_patch_size = (patch_boxes[:, 2:] - patch_boxes[:, :2]).min(0)
    min_patch_size = min_patch_size.clip(min=_SAMPLES_PER_PATCH_SIDE / _MAX_SAMPLES_PER_IMAGE_SIDE)
    column_count, row_count = np.ceil(_SAMPLES_PER_PATCH_SIDE / min_patch_size).astype(int)
    heatmap = np.zeros((row_count, column_count), np.float32)
    combine = np.add if is_additive else np.maximum
    for patches, values in _iterate_view_weights(result, weights, is_additive):
        row_masks = _sample_soft_intervals(patch_boxes[patches, 1::2], row_count, config)
        column_masks = _sample_soft_intervals(patch_boxes[patches, ::2], column_count, config)
        combine(heatmap, (row_masks.T * values) @ column_masks, out=heatmap)
    return _normalize_peak(heatmap)


def _iterate_view_weights(
    result: Result, weights: np.ndarray, is_additive: bool
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the patches of each view that has weight, and their values after the rollout.

    For a backbone without attention, yield each weighted patch by itself.
    """
    views = result.attention_provider()
    if not views:
        for patch in np.flatnonzero(weights):
            yield slice(patch, patch + 1), weights[patch, None]
    start = 0
    for attention in views:
        patches = slice(start, start + len(attention))
        start = patches.stop
        sources = np.flatnonzero(weights[patches])
        if len(sources):
            maps = weights[patches][sources, None] * _compute_attention_rollout(attention, sources)
            yield patches, maps.sum(0) if is_additive else maps.max(0)


def _compute_attention_rollout(attention: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return (len(sources), n) maps in [0, 1], from a view's (n, n) `attention`.

    One step of attention stays on an object's part, and two cover the object. Each column is divided by
    the total that its patch receives, because all patches attend to a few attention sinks.
    """
    rollout = attention[sources] @ attention / (attention.sum(0) @ attention)
    rollout -= rollout.min(1, keepdims=True)
    return np.asarray(np.sqrt(rollout / rollout.max(1, keepdims=True).clip(min=1e-12)))


def _sample_soft_intervals(
    intervals: np.ndarray, sample_count: int, config: VisualizationConfig
) -> np.ndarray:
    """Return (n, `sample_count`) soft masks of (n, 2) intervals. Those of a tiling of [0, 1] sum to 1."""
    edge_widths = 2 * config.patch_edge_softness * np.ptp(intervals, axis=1, keepdims=True).clip(min=1e-6)
    # An edge at the image border moves to infinity, so that the map does not fade there.
    edges = np.where(np.abs(intervals - (0, 1)) < 1e-4, (-np.inf, np.inf), intervals)
    positions = (np.arange(sample_count) + 0.5) / sample_count
    start_steps, end_steps = np.tanh((positions - edges.T[..., None]) / edge_widths)
    return np.asarray((start_steps - end_steps) / 2, np.float32)


def _normalize_peak(values: np.ndarray) -> np.ndarray:
    """Scale `values` in place to a maximum of 1, unless all are 0."""
    values /= values.max() or 1
    return values
