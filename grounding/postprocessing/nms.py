"""Non-maximum suppression (NMS), greedy and soft. Boxes are (x1, y1, x2, y2)."""

import torch
from torch import Tensor

from grounding.utils.boxes import box_iou, pairwise_box_iou

_SUPPRESSED_SCORE = -1e4
_MAX_MATRIX_BOXES = 64
"""Up to this many boxes in a group, one IoU matrix is faster than one IoU row for each kept box."""


@torch.no_grad()
def batched_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int, min_score: float | None = None
) -> tuple[Tensor, Tensor]:
    """Run greedy NMS on each of P groups of (P, K, 4) `boxes` with (P, K) `scores`.

    Return the (P, M) indices of the kept boxes, best first, and a (P, M) mask that is false for padding.
    Without `min_score`, M is `min(max_count, K)` and there is no host sync. With it, a box other than a
    group's best must reach that score, and the loop ends when none does.

    torchvision's NMS is not used: it has data-dependent shapes, and its import takes seconds.
    """
    groups, box_count = torch.arange(len(boxes), device=boxes.device), boxes.shape[1]
    is_duplicate = pairwise_box_iou(boxes, boxes) > iou_threshold if box_count <= _MAX_MATRIX_BOXES else None
    kept_scores: list[Tensor] = []
    kept_indices: list[Tensor] = []
    for _ in range(min(max_count, box_count)):
        best_scores, best = scores.max(1)
        if min_score is not None and kept_scores and not (best_scores >= min_score).any():
            break
        kept_scores.append(best_scores)
        kept_indices.append(best)
        if is_duplicate is None:
            suppressed = box_iou(boxes[groups, best][:, None], boxes) > iou_threshold
        else:
            suppressed = is_duplicate[groups, best]
        scores = scores.masked_fill(suppressed.scatter_(1, best[:, None], True), _SUPPRESSED_SCORE)
    top_scores = torch.stack(kept_scores, 1)
    valid_mask = top_scores > _SUPPRESSED_SCORE
    if min_score is not None:
        valid_mask[:, 1:] &= top_scores[:, 1:] >= min_score
    return torch.stack(kept_indices, 1), valid_mask


@torch.no_grad()
def compute_distinctness(boxes: Tensor) -> Tensor:
    """Map (P, K, 4) boxes to (P, K, K) weights: 1 up to an IoU of 0.4, falling to 0 at 0.6.

    These are inputs of the trained networks, so the two bounds are not settings.
    """
    return ((0.6 - pairwise_box_iou(boxes, boxes)) * 5).clamp(0, 1)


def compute_soft_nms_weights(boxes: Tensor, scores: Tensor) -> Tensor:
    """Return (P, K) each box's lowest `compute_distinctness` from a box with a higher score (Matrix NMS)."""
    return torch.where(scores[:, None] > scores[..., None], compute_distinctness(boxes), 1).amin(2)
