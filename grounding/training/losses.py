"""The shipped models' losses. Each term is a sum, so that the terms of several processes add up.

Candidates are labeled by their anchors, never by their refined boxes: labels that move with the model cost
several points of accuracy. Sizes are as in `modeling.outputs` and `targets`.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce_with_logits
from torch.nn.functional import softplus

from grounding.modeling.attribute_heads import compute_color_logits
from grounding.modeling.inputs import ColorConstraints, ModelInputs
from grounding.modeling.instance_head import InstanceHead, RegionGeometry
from grounding.modeling.layers import MASKED_LOGIT, gather_rows, segment_count, segment_sum, select_rows
from grounding.modeling.outputs import Candidates, Intermediates, ModelOutput
from grounding.modeling.region_head import REGIONS_PER_QUERY, RegionHead
from grounding.training.config import DEFAULT_LOSS_WEIGHTS, HYPERPARAMETERS, LossWeights
from grounding.training.targets import InstanceTargets, RegionTargets, RelationTargets, Targets
from grounding.utils.boxes import (
    box_iou,
    decode_offsets,
    enclose_boxes_cumulative,
    encode_offsets,
    pairwise_box_iou,
)


def compute_soft_labels(ious: Tensor) -> Tensor:
    """Return a smooth version of IoU > 0.5 that increases further for tighter boxes."""
    return ((ious - 0.55) * 14).sigmoid() * (0.5 + 0.5 * ious)


def compute_ranking_loss(logits: Tensor, soft_labels: Tensor) -> Tensor:
    """Return −log of the total probability of each (T, K) row's correct choices, summed over the rows.

    A row without a correct choice is down-weighted.
    """
    log_probs = (logits.float().log_softmax(1) + soft_labels.clamp(min=1e-8).log()).logsumexp(1)
    return -(log_probs * (3 * soft_labels.amax(1)).clamp(max=1)).sum()


def compute_box_loss(anchors: Tensor, offsets: Tensor, target_boxes: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of LSPN's L1 loss on offsets (Eq. 8 to 10) and an IoU loss."""
    l1_losses = (offsets - encode_offsets(anchors, target_boxes)).abs().sum(-1)
    return (weights * (l1_losses + 2 * (1 - box_iou(decode_offsets(anchors, offsets), target_boxes)))).sum()


def assign_labels(logits: Tensor, ious: Tensor, min_iou: float, iou_weight: float) -> tuple[Tensor, Tensor]:
    """Return (..., K) binary labels and loss weights from (..., K, G) IoUs with the ground truth.

    Each ground-truth box has one positive, by logit and IoU. Its duplicates are left to NMS, so they are
    down-weighted.
    """
    scores = logits.detach()[..., None] + iou_weight * ious
    best = scores.masked_fill(ious < min_iou, MASKED_LOGIT).max(-2)
    is_matched = (best.values > MASKED_LOGIT).float()
    labels = torch.zeros_like(logits).scatter_add(-1, best.indices, is_matched).clamp(max=1)
    return labels, torch.where(ious.amax(-1) > HYPERPARAMETERS.positive_iou, 0.1 + 0.9 * labels, 1)


def compute_grounding_losses(
    inputs: ModelInputs, output: ModelOutput, targets: Targets, weights: LossWeights = DEFAULT_LOSS_WEIGHTS
) -> dict[str, Tensor]:
    """Return the weighted terms of the graph network, the prediction head and the presence head."""
    graph_output, phrases, answer_boxes = output.graph_output, targets.phrase_indices, targets.answer_boxes
    anchors, presence_logits = graph_output.candidates.boxes[phrases], output.presence_logits
    ious, answer_indices = pairwise_box_iou(anchors, answer_boxes).max(2)
    soft_labels, logits = compute_soft_labels(ious), select_rows(output.logits, phrases)
    # Refinement is trained where it is used: mostly at the candidates that the model selects.
    box_weights = (ious > HYPERPARAMETERS.min_refinement_iou) * (logits.detach().softmax(1) + 0.02 * ious)
    box_weights = box_weights / (box_weights.sum(1, keepdim=True) + 0.1)
    target_boxes, is_plural = gather_rows(answer_boxes, answer_indices), targets.is_plural.float()
    losses = {
        "proposals": weights.proposals * _compute_proposal_loss(inputs, graph_output.candidates, targets),
        "candidates": weights.candidates * compute_ranking_loss(logits, soft_labels),
        "boxes": weights.boxes
        * compute_box_loss(anchors, select_rows(output.offsets, phrases), target_boxes, box_weights),
        # G³raphGround Eq. 10.
        "plural": weights.plural * bce_with_logits(output.plural_logits[phrases], is_plural, reduction="sum"),
        "present": weights.present * softplus(-presence_logits[phrases]).sum(),
        "unboxed": weights.unboxed * softplus(-presence_logits[targets.unboxed_indices]).sum(),
        "absent_labels": weights.absent_labels * softplus(presence_logits[targets.absent_indices]).sum(),
        **_compute_instance_losses(output, targets, anchors, weights),
        **_compute_hypothesis_losses(output, targets, anchors, weights),
    }
    if graph_output.auxiliary_logits:
        auxiliary_losses = [
            compute_ranking_loss(select_rows(step_logits, phrases), soft_labels)
            for step_logits in graph_output.auxiliary_logits
        ]
        losses["auxiliary"] = weights.auxiliary * torch.stack(auxiliary_losses).mean()
    if graph_output.relation_logits is not None and targets.relations is not None:
        losses["relations"] = weights.relations * _compute_relation_loss(
            inputs, graph_output.candidates, graph_output.relation_logits, targets.relations
        )
    return losses | _compute_interpretability_losses(
        inputs, graph_output.intermediates, targets, anchors, soft_labels, weights
    )


def _compute_proposal_loss(inputs: ModelInputs, candidates: Candidates, targets: Targets) -> Tensor:
    phrases, answer_boxes, accepts_any = targets.phrase_indices, targets.answer_boxes, targets.accepts_any_box
    region_boxes = inputs.images.boxes[inputs.text.phrase_image[phrases]]
    # Only a phrase that accepts any of its boxes needs the IoU with more than its first answer.
    ious = box_iou(region_boxes, answer_boxes[:, :1])
    ious[accepts_any] = pairwise_box_iou(region_boxes[accepts_any], answer_boxes[accepts_any]).amax(2)
    return compute_ranking_loss(select_rows(candidates.proposal_logits, phrases), compute_soft_labels(ious))


def _compute_instance_losses(
    output: ModelOutput, targets: Targets, anchors: Tensor, weights: LossWeights
) -> dict[str, Tensor]:
    logits = select_rows(output.instance_logits, targets.phrase_indices)
    offsets = select_rows(output.instance_offsets, targets.phrase_indices)
    ious, min_iou = pairwise_box_iou(anchors, targets.boxes), HYPERPARAMETERS.min_candidate_match_iou
    labels, label_weights = assign_labels(logits, ious, min_iou, iou_weight=10)
    best_ious, box_indices = ious.max(2)
    box_counts = targets.valid_mask.sum(1, keepdim=True)
    box_weights = (best_ious > min_iou) * (0.1 + labels) * (box_counts > 1) / box_counts
    label_losses = bce_with_logits(logits, labels, reduction="none") * label_weights / box_counts.sqrt()
    return {
        "instances": weights.instances * label_losses.sum(),
        "instance_boxes": weights.instance_boxes
        * compute_box_loss(anchors, offsets, gather_rows(targets.boxes, box_indices), box_weights),
    }


def _compute_hypothesis_losses(
    output: ModelOutput, targets: Targets, anchors: Tensor, weights: LossWeights
) -> dict[str, Tensor]:
    """Rank single boxes and instance sets by their enclosing box, and by a match of every instance."""
    phrases = targets.phrase_indices
    member_boxes = gather_rows(anchors, output.sets.members[phrases])
    valid_mask = torch.cat([torch.ones_like(anchors[..., 0]), output.sets.valid[phrases, 1:]], 1)
    merged_boxes = torch.cat([anchors, enclose_boxes_cumulative(member_boxes)[:, 1:]], 1)
    merged_labels = compute_soft_labels(pairwise_box_iou(merged_boxes, targets.answer_boxes).amax(2))
    merged_labels = merged_labels * valid_mask

    ious = pairwise_box_iou(member_boxes, targets.boxes)
    min_member_ious = ious.amax(2).cummin(1).values
    min_target_ious = ious.cummax(1).values.masked_fill(~targets.valid_mask[:, None], 1).amin(2)
    is_plural = targets.is_plural[:, None]
    set_ious = torch.minimum(min_member_ious, min_target_ious)[:, 1:]
    set_labels = ((set_ious - HYPERPARAMETERS.min_candidate_match_iou) * 20).sigmoid() * is_plural
    strict_labels = torch.cat([merged_labels[:, : anchors.shape[1]] * ~is_plural, set_labels], 1) * valid_mask
    log_probs = select_rows(output.hypothesis_log_probs, phrases)
    return {
        "merged_box": weights.merged_box * compute_ranking_loss(log_probs, merged_labels),
        "instance_set": weights.instance_set * compute_ranking_loss(log_probs, strict_labels),
    }


def _compute_relation_loss(
    inputs: ModelInputs, candidates: Candidates, relation_logits: Tensor, targets: RelationTargets
) -> Tensor:
    """Return a binary cross-entropy in which a relation's positives and negatives have equal weight."""
    subjects = inputs.graph.relation_edges.edges[targets.relation_indices, 0]
    logits, boxes = select_rows(relation_logits, targets.relation_indices), candidates.boxes[subjects]
    assert candidates.instance_scores is not None
    priors = candidates.instance_scores[subjects] + 0.02
    loss = logits.new_zeros(())
    for sign, target_boxes in ((-1, targets.positive_boxes), (1, targets.negative_boxes)):
        weights = priors * (pairwise_box_iou(boxes, target_boxes).amax(2) > HYPERPARAMETERS.positive_iou)
        loss = loss + (softplus(sign * logits) * weights / (weights.sum(1, keepdim=True) + 0.02)).sum()
    return loss


def _compute_interpretability_losses(
    inputs: ModelInputs,
    intermediates: Intermediates,
    targets: Targets,
    anchors: Tensor,
    soft_labels: Tensor,
    weights: LossWeights,
) -> dict[str, Tensor]:
    """Regularize the visualized activations. Otherwise α and A saturate at 1, and LSPN's maps are flat."""
    phrases, losses = targets.phrase_indices, {}
    if intermediates.attention is not None:  # α should be high on every object that the caption mentions.
        captions = inputs.text.phrase_caption[phrases]
        phrase, other_phrase = (captions[:, None] == captions).nonzero().unbind(1)
        ious = pairwise_box_iou(anchors[phrase], targets.boxes[other_phrase]).amax(2)
        labels = segment_sum(len(anchors), phrase, (ious > HYPERPARAMETERS.positive_iou).float()).clamp(max=1)
        logits = select_rows(intermediates.attention, phrases).logit(1e-6)
        losses["attention"] = (
            weights.attention * bce_with_logits(logits, labels, reduction="none").mean(1).sum()
        )
    if intermediates.adjacency is not None:  # An L1 penalty, so that only useful edges keep their weight.
        adjacency = intermediates.adjacency
        losses["edges"] = (
            weights.edges * adjacency + weights.edge_logits * adjacency.logit(1e-6).square()
        ).sum()
    if intermediates.enhance is not None and intermediates.combined is not None:
        map_losses = [  # Each map should peak on the answer.
            compute_ranking_loss(15 * select_rows(feature_map.float().mean(2), phrases), soft_labels)
            for feature_map in (intermediates.enhance, intermediates.combined)
        ]
        losses["maps"] = weights.maps * torch.stack(map_losses).sum()
    return losses


def compute_region_losses(
    region_head: RegionHead, targets: RegionTargets, weights: LossWeights = DEFAULT_LOSS_WEIGHTS
) -> dict[str, Tensor]:
    """Run the region head. Return its weighted terms, summed over queries, colored regions or modifiers."""
    losses = _compute_detection_losses(region_head.instance_head, targets.instances, weights)
    colors, modifiers = targets.colors, targets.modifiers
    if colors is not None:
        logits = region_head.color_head(colors.patch_features, colors.color_samples)
        losses["region_colors"] = weights.region_colors * compute_color_loss(logits, colors.constraints)
    if modifiers is not None:
        logits = region_head.modifier_head(
            modifiers.word_embeddings, modifiers.patch_features, modifiers.modifier_features
        )
        pair_losses = softplus(-modifiers.signed_weights.sign() * logits) * modifiers.signed_weights.abs()
        losses["region_modifiers"] = weights.region_modifiers * pair_losses.sum()
    return losses


def compute_color_loss(logits: Tensor, constraints: ColorConstraints) -> Tensor:
    """Return a balanced binary cross-entropy of (C, len(COLOURS)) logits.

    A region's stated colors have the same total weight as its other colors, which are weighted by their
    frequency. So a logit is a likelihood ratio without a prior.
    """
    region_indices = constraints.phrase_indices
    is_stated = segment_sum(len(logits), region_indices, constraints.accepted_colors.float()).clamp(max=1)
    negative_weights = (1 - is_stated) * (is_stated.mean(0) + 0.03)
    positive_losses = softplus(-compute_color_logits(logits[region_indices, None], constraints))
    positive_loss = (positive_losses / segment_count(len(logits), region_indices)[region_indices]).sum()
    total_weights = negative_weights.sum(1, keepdim=True).clamp(min=1e-6)
    return positive_loss + (softplus(logits) * negative_weights / total_weights).sum()


def _compute_detection_losses(
    head: InstanceHead, targets: InstanceTargets, weights: LossWeights
) -> dict[str, Tensor]:
    geometries = [vars(head.compute_geometry(image)).values() for image in targets.images]
    regions = head.encode_regions(RegionGeometry(*map(torch.stack, zip(*geometries, strict=True))))
    detections = head(regions, targets.query_embeddings, targets.class_indices, REGIONS_PER_QUERY)
    query_range = torch.arange(targets.class_indices.shape[1], device=targets.class_indices.device)
    is_query_box = targets.query_indices[:, None] == query_range[:, None]  # (I, P, G)
    ious = pairwise_box_iou(detections.boxes, targets.boxes[:, None]) * is_query_box[:, :, None]
    best_ious = ious.amax(-1)
    may_be_unlabeled = (
        (best_ious < 0.1) & (best_ious.amax(-1, keepdim=True) > 0) & ~targets.is_exhaustive[:, None, None]
    )
    query_weights = (targets.weights / is_query_box.sum(-1).clamp(min=1) ** 0.25)[..., None]
    detection_weights = torch.where(
        may_be_unlabeled, HYPERPARAMETERS.unlabeled_region_weight * query_weights, query_weights
    )

    def compute_label_loss(logits: Tensor) -> Tensor:
        labels, label_weights = assign_labels(logits, ious, HYPERPARAMETERS.positive_iou, iou_weight=6)
        return bce_with_logits(logits, labels, label_weights * detection_weights, reduction="sum")

    # Each instance trains the box regression of nearby regions, weighted by a softmax of logit and IoU.
    anchor_ious = pairwise_box_iou(regions.geometry.boxes, targets.boxes)  # (I, N, G)
    is_near = anchor_ious >= HYPERPARAMETERS.min_region_refinement_iou
    region_logits = detections.coarse_logits.new_full((*targets.class_indices.shape, is_near.shape[1]), -12)
    region_logits = region_logits.scatter(-1, detections.region_indices, detections.coarse_logits.detach())
    scores = (region_logits.mT @ is_query_box.float() + 4 * anchor_ious).float()
    box_weights = scores.masked_fill(~is_near, MASKED_LOGIT).softmax(1) * is_near
    image, region, box = (box_weights > 0.02).nonzero().unbind(1)
    box_weights = box_weights[image, region, box] * (1 + targets.is_exhaustive[image])
    anchors, offsets = regions.geometry.boxes[image, region], regions.offsets[image, region]
    is_present = is_query_box.any(-1).float()
    return {
        "region_instances": weights.region_instances * compute_label_loss(detections.logits),
        "region_coarse": weights.region_coarse * compute_label_loss(detections.coarse_logits),
        "region_presence": weights.region_presence
        * bce_with_logits(detections.presence_logits, is_present, targets.weights, reduction="sum"),
        "region_boxes": weights.region_boxes
        * compute_box_loss(anchors, offsets, targets.boxes[image, box], box_weights),
    }
