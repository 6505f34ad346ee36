"""Assigns different boxes to phrases that refer to different objects. Neither paper has this.

`choice` is each phrase's (P,) hypothesis index. `hypothesis_boxes` is (P, H, 4), with the K single boxes
first; a phrase that chose a set is never reassigned.
"""

from torch import Tensor

from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG, PostprocessConfig
from grounding.utils.boxes import box_iou

_PAIRS_PER_CHUNK = 256


def assign_distinct_boxes(
    choice: Tensor,
    utilities: Tensor,
    hypothesis_boxes: Tensor,
    distinct_pairs: Tensor,
    config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG,
) -> Tensor:
    """While a pair shares a box, reassign the phrase that loses less of its (P, K) `utilities`."""
    utilities, candidate_count = utilities.clone(), utilities.shape[1]

    def find_conflicts(pairs: Tensor) -> Tensor:
        chosen = choice[pairs]
        overlaps = box_iou(*hypothesis_boxes[pairs, chosen].unbind(1))
        return (overlaps > config.conflict_iou) & (chosen < candidate_count).all(1)

    conflicts, (first, second) = find_conflicts(distinct_pairs), distinct_pairs.T.contiguous()
    for _ in range(len(distinct_pairs)):
        if not conflicts.any():
            break
        pair = distinct_pairs[conflicts.byte().argmax()]
        current = choice[pair]
        overlaps = box_iou(
            hypothesis_boxes[pair, :candidate_count], hypothesis_boxes[pair, current].flip(0)[:, None]
        )
        available = utilities[pair] * (overlaps < config.reassignment_iou)
        side = (available.amax(1) / utilities[pair, current].clamp(min=1e-9)).argmax()
        phrase, remaining = pair[side], available[side]
        if remaining.argmax() == current[side] and remaining.equal(utilities[phrase]):
            break  # A fixed point: every further iteration would repeat this one.
        utilities[phrase], choice[phrase] = remaining, remaining.argmax()
        affected = ((first == phrase) | (second == phrase)).nonzero()[:, 0]
        conflicts[affected] = find_conflicts(distinct_pairs[affected])
    return choice


def compute_relative_scores(
    region_logits: Tensor, region_indices: Tensor, config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG
) -> Tensor:
    """Map (P, N) logits to (P, K): 1 from `min_relative_score` of the top score up, and linear below it."""
    scores = region_logits.sigmoid()
    cutoffs = config.min_relative_score * scores.amax(1, keepdim=True)
    return (scores.gather(1, region_indices) / cutoffs).clamp(max=1)


def swap_exclusive_boxes(
    choice: Tensor,
    relative_scores: Tensor,
    hypothesis_boxes: Tensor,
    exclusive_pairs: Tensor,
    presence_logits: Tensor,
    config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG,
) -> Tensor:
    """Where a pair has one detected instance, give it to the phrase that leads by `swap_margin`."""
    candidate_count = relative_scores.shape[1]
    margins = presence_logits[exclusive_pairs].diff()[:, 0].abs()
    pairs = exclusive_pairs[
        (choice[exclusive_pairs] < candidate_count).all(1) & (margins > config.swap_margin)
    ]
    pairs = pairs.where(presence_logits[pairs].diff() < 0, pairs.flip(1))  # The leading phrase first.
    while len(chunk := pairs[:_PAIRS_PER_CHUNK]):
        other_boxes = hypothesis_boxes[chunk, choice[chunk]].flip(1)[:, :, None]
        swapped = box_iou(hypothesis_boxes[chunk, :candidate_count], other_boxes).argmax(2)
        before, after = relative_scores[chunk, choice[chunk]], relative_scores[chunk, swapped]
        should_swap = (before[:, 0] != 1) & (before[:, 1] == 1) & (after[:, 0] == 1) & (after[:, 1] < 1)
        done_count = len(chunk)
        if should_swap.any():  # A swap changes `choice`, so the pairs after it are evaluated again.
            index = int(should_swap.byte().argmax())
            choice[chunk[index]], done_count = swapped[index], index + 1
        pairs = pairs[done_count:]
    return choice
