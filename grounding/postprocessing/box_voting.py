"""Box voting: a predicted box is the weighted mean of the candidates that overlap it.

Several regions predict nearly the same box with nearly the same probability. Their mean is more accurate
than the top box, and is stable when rounding changes the top one. Neither paper has this.
"""

import torch
from torch import Tensor

from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG, PostprocessConfig
from grounding.utils.boxes import box_iou, pairwise_box_iou


def compute_agreement(ious: Tensor) -> Tensor:
    """Map the IoU of two boxes to the probability that one is correct, given that the other is."""
    return ((ious - 0.55) * 12).sigmoid()


def vote_boxes(
    boxes: Tensor,
    voters: Tensor,
    voter_scores: Tensor,
    competing_ious: Tensor,
    config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG,
) -> Tensor:
    """Replace each of (P, M, 4) `boxes` by the mean of the (P, K, 4) `voters` that agree with it.

    A voter has no weight where its IoU is below its (P, K) `competing_ious`.
    """
    ious = pairwise_box_iou(boxes, voters)
    agreement = (compute_agreement(ious) - compute_agreement(ious.new_tensor(config.min_vote_iou))).relu()
    weights = agreement * voter_scores[:, None] * (ious >= competing_ious[:, None])
    totals = weights.sum(2, keepdim=True)
    return torch.where(totals > 1e-12, weights @ voters / totals, boxes)


def compute_competing_iou(boxes: Tensor, voters: Tensor, distinct_pairs: Tensor) -> Tensor:
    """Return (P, K) each voter's highest IoU with the (P, 4) `boxes` of the phrases distinct from its own."""
    phrase, other = torch.cat([distinct_pairs, distinct_pairs.flip(1)]).unbind(1)
    ious = box_iou(voters[phrase], boxes[other, None])
    return voters.new_zeros(voters.shape[:2]).scatter_reduce(0, phrase[:, None].expand_as(ious), ious, "amax")
