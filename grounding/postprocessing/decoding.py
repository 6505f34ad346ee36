"""Decodes a `ModelOutput` into each phrase's boxes. Validation, evaluation and inference share it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from grounding.language.graph import RELATION_TYPES
from grounding.modeling.attribute_heads import min_color_log_prob
from grounding.modeling.config import ModelConfig
from grounding.modeling.inputs import ModelInputs
from grounding.modeling.layers import gather_rows
from grounding.modeling.outputs import ModelOutput, RegionOutput
from grounding.modeling.region_head import REGIONS_PER_QUERY
from grounding.postprocessing.assignment import (
    assign_distinct_boxes,
    compute_relative_scores,
    swap_exclusive_boxes,
)
from grounding.postprocessing.box_voting import compute_agreement, compute_competing_iou, vote_boxes
from grounding.postprocessing.calibration import ScoreFeatures
from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG, PostprocessConfig
from grounding.postprocessing.presence import adjust_phrase_presence
from grounding.utils.boxes import (
    box_area,
    box_intersection,
    box_iou,
    decode_offsets,
    enclose_boxes_cumulative,
    pairwise_box_iou,
)


@dataclass(frozen=True)
class Prediction:
    """The decoded boxes of P phrases, as (x1, y1, x2, y2) normalized to [0, 1]."""

    boxes: Tensor
    """(P, M, 4) best first. The first `counts` of a phrase are valid."""
    counts: Tensor
    """(P,)"""
    candidate_weights: Tensor
    """(P, K) 1 / count at the candidates that gave the boxes, and 0 elsewhere."""
    box_logits: Tensor
    """(P, M) that a box is an instance, given that the phrase is present."""
    score_features: Tensor
    """(P, 5) stacked `ScoreFeatures`."""
    color_logits: Tensor | None = None
    """(U,) that the boxes satisfy each color constraint."""
    relation_logits: Tensor | None = None
    """(T,) that each relation holds for its subject's boxes."""


@torch.no_grad()
def decode_boxes(
    inputs: ModelInputs,
    output: ModelOutput,
    model_config: ModelConfig,
    config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG,
) -> Prediction:
    """Choose one hypothesis for each phrase: one of the K single boxes, or a set of instances."""
    candidates, sets, regions = output.graph_output.candidates, output.sets, output.region_output
    candidate_count, constraints = candidates.boxes.shape[1], inputs.constraints
    single_boxes = decode_offsets(candidates.boxes, output.offsets)
    instance_boxes = decode_offsets(candidates.boxes, output.instance_offsets)
    set_boxes = gather_rows(instance_boxes, sets.members)
    hypothesis_boxes = torch.cat([single_boxes, enclose_boxes_cumulative(set_boxes)[:, 1:]], 1)
    probabilities = (output.hypothesis_log_probs / config.temperature).softmax(1)
    pair_agreement = compute_agreement(pairwise_box_iou(hypothesis_boxes, hypothesis_boxes))
    agreement = (pair_agreement * probabilities[:, None]).sum(-1)

    if model_config.decoder == "sets":  # Minimum Bayes risk: the hypothesis most likely to be correct.
        valid_mask = torch.cat([torch.ones_like(probabilities[:, :candidate_count]), sets.valid[:, 1:]], 1)
        utilities = (agreement + config.probability_weight * probabilities) * valid_mask
        choice = utilities.argmax(1)
        if regions is not None:
            choice = assign_distinct_boxes(
                choice, utilities[:, :candidate_count], hypothesis_boxes, constraints.distinct_pairs, config
            )
    else:
        choice = _choose_as_published(output, model_config)
    if regions is not None:
        relative_scores = compute_relative_scores(regions.logits, candidates.region_indices, config)
        choice = swap_exclusive_boxes(
            choice,
            relative_scores,
            hypothesis_boxes,
            constraints.exclusive_pairs,
            output.presence_logits,
            config,
        )
        choice = _clamp_set_size(choice, output, regions, inputs.text.stated_counts, config)

    is_set = choice >= candidate_count
    counts = torch.where(is_set, choice - candidate_count + 2, 1)
    members = torch.where(is_set[:, None], sets.members, choice[:, None])
    is_member = torch.arange(members.shape[1], device=counts.device) < counts[:, None]
    weights = torch.zeros_like(output.logits).scatter_add(1, members, is_member / counts[:, None])
    box_logits = output.instance_logits.gather(1, members)

    chosen_box = gather_rows(hypothesis_boxes, choice[:, None])
    if regions is not None and model_config.decoder == "sets":
        competing = compute_competing_iou(chosen_box[:, 0], single_boxes, constraints.distinct_pairs)
        chosen_box = vote_boxes(
            chosen_box, single_boxes, probabilities[:, :candidate_count], competing, config
        )
        if is_set.any():
            competing = (pairwise_box_iou(set_boxes, instance_boxes) * is_member[..., None]).amax(1)
            set_boxes = vote_boxes(
                set_boxes, instance_boxes, output.instance_logits.sigmoid(), competing, config
            )
    boxes = torch.where(is_set[:, None, None], set_boxes, chosen_box)

    zeros = torch.zeros_like(output.presence_logits)
    agreement_logit = agreement.gather(1, choice[:, None])[:, 0].logit(1e-4)
    features = ScoreFeatures(
        output.presence_logits, zeros, agreement_logit, box_logits[:, 0].clamp(-8, 8), zeros
    )
    if regions is None:
        return Prediction(boxes, counts, weights, box_logits, torch.stack(features, 1))

    chosen_scores = relative_scores.gather(1, members[:, :1])[:, 0].masked_fill(is_set, 1)
    presence_logit, whole_log_prob = adjust_phrase_presence(
        output.presence_logits, chosen_scores, inputs, config
    )
    log_prob, color_logits, relation_logits = _score_constraints(
        inputs, output, regions, weights, chosen_scores
    )
    region_logit = regions.logits.gather(1, candidates.region_indices.gather(1, members[:, :1]))[:, 0]
    features = features._replace(
        presence_logit=presence_logit,
        constraint_log_prob=log_prob + whole_log_prob,
        region_logit=region_logit.clamp(min=-8),
    )
    prediction = Prediction(
        boxes, counts, weights, box_logits, torch.stack(features, 1), color_logits, relation_logits
    )
    return _expand_plurals(prediction, regions, inputs.text.is_plural, config)


def _choose_as_published(output: ModelOutput, model_config: ModelConfig) -> Tensor:
    """LSPN takes the top box. G³raphGround takes every box above 0.5 for a plural phrase."""
    choice = output.logits.argmax(1)
    if model_config.decoder == "best":
        return choice
    positive_counts = ((output.instance_logits.gather(1, output.sets.members) > 0) & output.sets.valid).sum(1)
    is_plural = (output.plural_logits > 0) | ("count_head" in model_config.off)
    return torch.where(
        is_plural & (positive_counts > 1), output.logits.shape[1] + positive_counts - 2, choice
    )


def _clamp_set_size(
    choice: Tensor,
    output: ModelOutput,
    regions: RegionOutput,
    stated_counts: Tensor,
    config: PostprocessConfig,
) -> Tensor:
    """Where `stated_counts` exceeds the number of detections above `min_relative_score`, use that number."""
    scores, candidate_count = regions.instance_scores, output.logits.shape[1]
    detected_counts = (scores >= config.min_relative_score * scores.amax(1, keepdim=True)).sum(1)
    clamped = choice.clamp(max=candidate_count + detected_counts - 2)
    clamped = torch.where(detected_counts > 1, clamped, output.sets.members[:, 0])
    return torch.where((detected_counts < stated_counts) & (choice >= candidate_count), clamped, choice)


def _score_constraints(
    inputs: ModelInputs, output: ModelOutput, regions: RegionOutput, weights: Tensor, relative_scores: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the (P,) log-probability of the colors and negations, with the color and relation logits."""
    colors, edges = inputs.constraints.colors, inputs.graph.relation_edges
    region_indices = output.graph_output.candidates.region_indices[colors.phrase_indices]
    color_logits = _pool_logits(
        regions.color_margins.gather(1, region_indices), weights[colors.phrase_indices]
    )
    log_prob = min_color_log_prob(color_logits, colors, len(weights))
    if output.graph_output.relation_logits is None:
        return log_prob, color_logits, None
    subjects, objects = edges.edges.unbind(1)
    is_constraint = edges.is_negated & (edges.relation_types != RELATION_TYPES.index("other"))
    logits = _pool_logits(output.graph_output.relation_logits, weights[subjects])
    # A box on the background satisfies any negation, so discount by the box's relative score.
    discount = relative_scores[subjects].where(is_constraint, 1)
    logits = (logits.sigmoid() * discount).logit(1e-6).where(discount < 1, logits)
    # A negated relation is at least as likely as the absence of its object.
    absence_logits = -output.presence_logits[objects]
    logits = torch.maximum(logits, absence_logits).where(is_constraint & (absence_logits > 0), logits)
    return log_prob.index_add(0, subjects, logsigmoid(logits) * is_constraint), color_logits, logits


def _pool_logits(logits: Tensor, weights: Tensor) -> Tensor:
    """Return the logit of the weighted mean probability over the candidates."""
    return (logits.sigmoid() * weights).sum(1).logit(1e-5)


def _expand_plurals(
    prediction: Prediction, regions: RegionOutput, is_plural: Tensor, config: PostprocessConfig
) -> Prediction:
    """Replace a plural's single box, or its set of the maximum size, by the detections that cover it."""
    if not is_plural.any():
        return prediction
    scores, indices = regions.instance_scores.topk(min(REGIONS_PER_QUERY, regions.instance_scores.shape[1]))
    boxes, max_set_size = gather_rows(regions.boxes, indices), prediction.boxes.shape[1]
    group_box = gather_rows(enclose_boxes_cumulative(prediction.boxes), prediction.counts[:, None] - 1)
    is_inside = box_intersection(boxes, group_box) > config.min_group_overlap * box_area(boxes)
    is_member = is_inside & (scores > config.min_group_member_score)
    order = (scores * is_member).argsort(dim=1, descending=True, stable=True)
    boxes, scores, counts = gather_rows(boxes, order), scores.gather(1, order), is_member.sum(1)
    members_box = gather_rows(enclose_boxes_cumulative(boxes), (counts[:, None] - 1).clamp(min=0))
    covers_group = box_iou(members_box, group_box)[:, 0] > config.min_group_overlap
    is_truncated = (prediction.counts == 1) | (prediction.counts == max_set_size)
    should_expand = is_plural & covers_group & (counts > prediction.counts) & is_truncated
    padding = max(0, boxes.shape[1] - max_set_size)
    return replace(
        prediction,
        boxes=torch.where(should_expand[:, None, None], boxes, pad(prediction.boxes, (0, 0, 0, padding))),
        counts=torch.where(should_expand, counts, prediction.counts),
        box_logits=torch.where(
            should_expand[:, None], scores.logit(1e-5), pad(prediction.box_logits, (0, padding))
        ),
    )
