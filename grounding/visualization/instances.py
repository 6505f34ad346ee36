"""Box overlaps and per-instance scores, for phrases with several boxes and for comparing two results."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from grounding.result import Box, Result
from grounding.utils.boxes import box_area, box_intersection, match_boxes, pairwise_box_iou
from grounding.visualization.style import DEFAULT_VISUALIZATION_CONFIG, VisualizationConfig

SAME_BOX_IOU = 0.5
"""The IoU above which the benchmarks count two boxes as the same."""


def to_box_tensor(boxes: np.ndarray | Sequence[Box]) -> torch.Tensor:
    """Return a (n, 4) float64 tensor."""
    return torch.tensor(np.array(boxes, float).reshape(-1, 4))


def compute_iou_matrix(first: np.ndarray | Sequence[Box], second: np.ndarray | Sequence[Box]) -> np.ndarray:
    """Return the (A, B) IoU of (A, 4) and (B, 4) boxes."""
    return pairwise_box_iou(to_box_tensor(first), to_box_tensor(second)).numpy()


def count_matched_boxes(first: Sequence[Box], second: Sequence[Box]) -> int:
    """Return the size of the largest one-to-one matching at an IoU strictly above `SAME_BOX_IOU`."""
    matches = match_boxes(to_box_tensor(first), to_box_tensor(second), math.nextafter(SAME_BOX_IOU, 1))
    return int((matches >= 0).sum())


def get_node_boxes(result: Result, node: int) -> np.ndarray:
    """Return the node's (n, 4) boxes; if it is not found, its boxes before the threshold."""
    if node < len(result.phrases) and result.phrases[node].found:
        return np.array(result.phrases[node].boxes)
    return result.explanation.predicted_boxes[node]


def is_multi_instance(result: Result, node: int) -> bool:
    """Return whether each box is scored independently: for a class name, or a node with several boxes."""
    return bool(result.explanation.is_class_name[node]) or len(get_node_boxes(result, node)) > 1


def get_box_scores(result: Result, node: int) -> np.ndarray:
    """Return the (n,) probability that each of `get_node_boxes` is an instance."""
    return result.explanation.box_scores[node][: len(get_node_boxes(result, node))]


def get_final_scores(result: Result, node: int) -> np.ndarray:
    """Return the (K,) candidate scores that chose the boxes: instance probabilities, or else the softmax."""
    explanation = result.explanation
    return explanation.instance_scores[node] if is_multi_instance(result, node) else explanation.scores[node]


def compute_backbone_box_scores(result: Result, node: int, boxes: np.ndarray) -> np.ndarray:
    """Return, for each of (n, 4) `boxes`, the node's highest backbone score among the matching regions."""
    explanation = result.explanation
    iou = compute_iou_matrix(boxes, explanation.region_boxes)
    is_match = (iou > SAME_BOX_IOU) | (iou == iou.max(1, keepdims=True))
    return np.asarray((is_match * explanation.backbone_scores[node]).max(1))


def find_source_candidates(result: Result, node: int) -> np.ndarray:
    """Return, for each of the node's n boxes, the index of the best-scoring candidate that matches it."""
    explanation = result.explanation
    candidate_boxes = explanation.region_boxes[explanation.candidates[node]]
    iou = compute_iou_matrix(get_node_boxes(result, node), candidate_boxes)
    return np.where(iou > SAME_BOX_IOU, 1 + explanation.instance_scores[node], iou).argmax(1)


def find_group_candidates(
    result: Result, node: int, config: VisualizationConfig = DEFAULT_VISUALIZATION_CONFIG
) -> np.ndarray:
    """Return a (K,) mask of the candidates whose box covers several of the node's instances.

    The backbone predicts such a box from a background patch, say in the sky, so its heat map would
    highlight none of the instances.
    """
    explanation, instance_boxes = result.explanation, get_node_boxes(result, node)
    candidate_boxes = explanation.region_boxes[explanation.candidates[node]]
    if explanation.is_class_name[node] or len(instance_boxes) == 1:
        return np.zeros(len(candidate_boxes), bool)
    instances = torch.tensor(instance_boxes)
    intersections = box_intersection(torch.tensor(candidate_boxes)[:, None], instances)
    covered_counts = (intersections > config.min_instance_coverage * box_area(instances)).sum(1).numpy()
    best_iou = compute_iou_matrix(candidate_boxes, instance_boxes).max(1)
    is_instance = (best_iou > SAME_BOX_IOU) | (best_iou == best_iou.max())
    return np.asarray((covered_counts >= 2) & ~is_instance)
