"""Copies each caption's part of a forward pass to the host, as an `Explanation`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grounding.backbones.base import ImageEmbedding
from grounding.explanation import Explanation, Propagation
from grounding.language.graph import CaptionGraph
from grounding.language.modifiers import find_modifiers
from grounding.modeling.attribute_heads import ModifierHead, compute_color_margin, compute_modifier_features
from grounding.modeling.config import Switch
from grounding.modeling.inputs import ModelInputs
from grounding.modeling.layers import gather_rows
from grounding.modeling.outputs import Intermediates, ModelOutput
from grounding.modeling.prediction_head import MAX_INSTANCES
from grounding.postprocessing.calibration import Calibration, compute_score_factors
from grounding.postprocessing.config import PostprocessConfig
from grounding.postprocessing.decoding import Prediction
from grounding.postprocessing.detection import ClassDetections
from grounding.postprocessing.presence import get_groundable_mask
from grounding.preprocessing.collate import build_color_constraints
from grounding.preprocessing.queries import TextEmbedder
from grounding.utils.boxes import box_area, decode_offsets

_CLASS_CANDIDATE_COUNT = 32


def build_explanations(
    items: Sequence[tuple[ImageEmbedding, CaptionGraph]],
    inputs: ModelInputs,
    output: ModelOutput,
    prediction: Prediction,
    calibration: Calibration,
    off: frozenset[Switch],
    config: PostprocessConfig,
) -> Iterator[Explanation]:
    """Yield one explanation for each caption of the batch, in order."""
    graph_output = output.graph_output
    candidates, intermediates = graph_output.candidates, graph_output.intermediates
    candidate_count = candidates.region_indices.shape[1]
    hypotheses, backbone_logits = output.hypothesis_log_probs.exp(), inputs.backbone_logits.mean(1)
    count_scores = [hypotheses[:, :candidate_count].sum(1, keepdim=True), hypotheses[:, candidate_count:]]
    noun_presence, constraint_scores, certainty = map(
        _to_numpy, compute_score_factors(prediction.score_features, calibration)
    )
    node_arrays: dict[str, np.ndarray] = {
        "candidates": _to_numpy(candidates.region_indices),
        "backbone_shares": _to_numpy(backbone_logits.gather(1, candidates.region_indices).softmax(1)),
        "scores": _to_numpy(output.logits.softmax(1)),
        "instance_scores": _to_numpy(output.instance_logits.sigmoid()),
        "plural_scores": _to_numpy(output.plural_logits.sigmoid()),
        "count_scores": _to_numpy(torch.cat(count_scores, 1)),
        "certainty": certainty,
    }
    if intermediates.attention is not None:
        node_arrays["attention"] = _to_numpy(intermediates.attention)
    claim_scores = None if output.region_output is None else _ClaimScores(inputs, output, prediction, config)
    backbone_scores = _to_numpy(backbone_logits.sigmoid())
    candidate_boxes = _to_numpy(decode_offsets(candidates.boxes, output.offsets))
    boxes, counts = _to_numpy(prediction.boxes), _to_numpy(prediction.counts)
    box_scores, pairs = _to_numpy(prediction.box_logits.sigmoid()), _to_numpy(inputs.graph.pairs)
    adjacency = None if intermediates.adjacency is None else _to_numpy(intermediates.adjacency)
    propagation, weights = (
        _build_propagation(intermediates),
        _to_numpy(_compute_final_weights(output, prediction)),
    )
    steps = _to_numpy(torch.stack([candidates.log_prior, *graph_output.auxiliary_logits], 1).softmax(2))

    stop = 0
    for caption_index, (image, graph) in enumerate(items):
        nodes = slice(stop, stop := stop + len(graph.nodes))
        scale, is_groundable = np.array(image.image_size * 2, np.float64), get_groundable_mask(image, graph)
        fields: dict[str, Any] = {name: values[nodes] for name, values in node_arrays.items()}
        presence = noun_presence[nodes] * constraint_scores[nodes] * is_groundable
        if claim_scores is not None:
            presence *= [node.denial is None for node in graph.nodes]
            fields |= claim_scores.get_fields(caption_index, nodes, image, graph)
        # A single box has the phrase's score. Each box of a set has its instance score.
        rows = zip(presence, certainty[nodes], box_scores[nodes], counts[nodes], strict=True)
        yield Explanation(
            graph=graph,
            region_boxes=_to_numpy(image.boxes) * scale,
            patch_boxes=_to_numpy(image.patch_boxes) * scale,
            backbone_scores=backbone_scores[nodes, : len(image.boxes)],
            candidate_boxes=candidate_boxes[nodes] * scale,
            weights=weights[nodes, : len(image.boxes)],
            steps=tuple(steps[nodes]),
            off=off,
            predicted_boxes=tuple(
                row[:count] * scale for row, count in zip(boxes[nodes], counts[nodes], strict=True)
            ),
            box_scores=tuple(
                present * (scores[:count] if count > 1 else single[None])
                for present, single, scores, count in rows
            ),
            noun_presence=noun_presence[nodes] * is_groundable,
            presence=presence,
            is_class_name=np.zeros(len(graph.nodes), bool),
            adjacency=None if adjacency is None else _build_adjacency_matrix(pairs, adjacency, nodes),
            propagation=None if propagation is None else _slice_propagation(propagation, nodes),
            **fields,
        )


def add_modifier_logits(
    explanation: Explanation,
    head: ModifierHead,
    image: ImageEmbedding,
    candidate_weights: Tensor,
    embed: TextEmbedder,
) -> Explanation:
    """Score the caption's verbs and adjectives at the regions that have nonzero `candidate_weights`."""
    # Overlapping phrases share words, and a span has one logit: that of its last phrase.
    if not (modifiers := {modifier.span: modifier for modifier in find_modifiers(explanation.graph)}):
        return explanation
    device, nodes = candidate_weights.device, [modifier.node for modifier in modifiers.values()]
    words = embed([modifier.word for modifier in modifiers.values()]).float().to(device)
    rows, columns = candidate_weights[nodes].nonzero().unbind(1)
    regions = torch.from_numpy(explanation.candidates[nodes]).to(device)[rows, columns]
    logits = head(
        words[rows], image.patch_features[regions], compute_modifier_features(image, words[rows], regions)
    )
    means = logits.new_zeros(len(modifiers)).index_add_(
        0, rows, logits * candidate_weights[nodes][rows, columns]
    )
    return replace(explanation, modifier_logits=dict(zip(modifiers, means.tolist(), strict=True)))


def build_class_explanation(
    image: ImageEmbedding, graph: CaptionGraph, detections: ClassDetections, config: PostprocessConfig
) -> Explanation:
    """Explain class names. A name's candidates are its instances, then its next best regions."""
    scale, rows = np.array(image.image_size * 2, np.float64), np.arange(len(graph.nodes))[:, None]
    ranking = detections.scores.copy()
    for row, kept in enumerate(detections.kept_indices):
        ranking[row, kept] += 1
    columns = np.argsort(-ranking, axis=1, kind="stable")[:, :_CLASS_CANDIDATE_COUNT]
    regions, scores = detections.region_indices[rows, columns], detections.scores[rows, columns]
    weights = np.zeros_like(detections.backbone_logits)
    weights[rows, detections.region_indices] = detections.scores
    color_scores = color_claim_scores = None
    if detections.color_logits is not None:
        # Use the colors of the top box or, if no box has the stated colors, of the noun's top box.
        has_match = scores[:, 0] >= config.contradicted_threshold
        best = np.where(has_match, columns[:, 0], detections.noun_scores.argmax(1))
        logits = torch.from_numpy(detections.color_logits[detections.region_indices[rows[:, 0], best]])
        constraints = build_color_constraints(graph.nodes, logits.device)
        margins = compute_color_margin(logits[constraints.phrase_indices, None], constraints)[:, 0]
        boundaries = np.cumsum([len(node.colours) for node in graph.nodes])[:-1]
        color_scores = _to_numpy(logits.sigmoid())
        color_claim_scores = tuple(np.split(_to_numpy(margins.sigmoid()), boundaries))
    return Explanation(
        graph=graph,
        region_boxes=_to_numpy(image.boxes) * scale,
        patch_boxes=_to_numpy(image.patch_boxes) * scale,
        backbone_scores=_to_numpy(torch.from_numpy(detections.backbone_logits).sigmoid()),
        candidates=regions,
        candidate_boxes=detections.boxes[rows, columns] * scale,
        backbone_shares=_to_numpy(torch.from_numpy(detections.backbone_logits[rows, regions]).softmax(1)),
        scores=scores / scores.sum(1, keepdims=True).clip(min=1e-12),
        instance_scores=scores,
        weights=weights,
        is_class_name=np.ones(len(scores), bool),
        plural_scores=np.zeros(len(scores)),
        count_scores=np.zeros((len(scores), MAX_INSTANCES)),
        predicted_boxes=tuple(
            detections.boxes[row, kept] * scale for row, kept in enumerate(detections.kept_indices)
        ),
        box_scores=tuple(detections.scores[row, kept] for row, kept in enumerate(detections.kept_indices)),
        noun_presence=detections.noun_presence,
        presence=detections.presence,
        certainty=np.ones(len(scores), np.float32),
        color_scores=color_scores,
        color_claim_scores=color_claim_scores,
    )


class _ClaimScores:
    """The `Explanation` fields that need a region head, for a whole batch."""

    def __init__(
        self, inputs: ModelInputs, output: ModelOutput, prediction: Prediction, config: PostprocessConfig
    ) -> None:
        regions, indices = output.region_output, output.graph_output.candidates.region_indices
        assert regions is not None and prediction.color_logits is not None
        edges, relation_logits = inputs.graph.relation_edges, prediction.relation_logits
        colors = regions.color_logits[inputs.text.phrase_image[:, None], indices].sigmoid()
        self._color_scores = _to_numpy((colors * prediction.candidate_weights[..., None]).sum(1))
        self._constraint_scores = _to_numpy(prediction.color_logits.sigmoid())
        self._constraint_phrases = _to_numpy(inputs.constraints.colors.phrase_indices)
        self._relation_scores = None if relation_logits is None else _to_numpy(relation_logits.sigmoid())
        self._relation_captions = _to_numpy(inputs.text.phrase_caption[edges.edges[:, 0]])
        self._relation_indices = np.array(edges.relation_indices, int)
        scores, top = regions.instance_scores.topk(min(config.max_counted_instances, regions.logits.shape[1]))
        self._detections = _to_numpy(torch.stack([scores, box_area(gather_rows(regions.boxes, top))], -1))

    def get_fields(
        self, caption_index: int, nodes: slice, image: ImageEmbedding, graph: CaptionGraph
    ) -> dict[str, Any]:
        relation_scores, in_caption = (
            np.full(len(graph.relations), np.nan),
            self._relation_captions == caption_index,
        )
        if self._relation_scores is not None:
            relation_scores[self._relation_indices[in_caption]] = self._relation_scores[in_caption]
        fields = {"relation_scores": relation_scores, "detections": tuple(self._detections[nodes])}
        if image.is_grayscale or not any(node.colours for node in graph.nodes):
            return fields
        claim_scores = tuple(
            self._constraint_scores[self._constraint_phrases == node]
            for node in range(nodes.start, nodes.stop)
        )
        return fields | {"color_scores": self._color_scores[nodes], "color_claim_scores": claim_scores}


def _compute_final_weights(output: ModelOutput, prediction: Prediction) -> Tensor:
    """Return (P, N) `Explanation.weights`."""
    candidates, regions = output.graph_output.candidates, output.region_output
    is_set = prediction.counts[:, None] > 1
    scores = torch.where(is_set, output.instance_logits.sigmoid(), output.logits.softmax(1))
    weights = torch.zeros_like(candidates.proposal_logits).scatter(1, candidates.region_indices, scores)
    if regions is not None:  # An expanded plural has the region head's boxes, and so its scores.
        for node in (prediction.counts > prediction.candidate_weights.count_nonzero(1)).nonzero()[:, 0]:
            is_predicted = regions.boxes[node, :, None] == prediction.boxes[node, : prediction.counts[node]]
            weights[node] = regions.instance_scores[node] * is_predicted.all(2).any(1)
    return weights


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _mask_edges(edges: np.ndarray, nodes: slice) -> np.ndarray:
    return (edges[:, 0] >= nodes.start) & (edges[:, 0] < nodes.stop)


def _build_adjacency_matrix(pairs: np.ndarray, weights: np.ndarray, nodes: slice) -> np.ndarray:
    mask = _mask_edges(pairs, nodes)
    matrix = np.zeros((nodes.stop - nodes.start,) * 2, np.float32)
    matrix[tuple((pairs[mask] - nodes.start).T)] = weights[mask]
    return matrix


def _build_propagation(maps: Intermediates) -> Propagation | None:
    if maps.enhance is None or maps.relational is None or maps.combined is None or maps.edges is None:
        return None
    enhance, relational, combined = (
        _to_numpy(values.mean(-1)) for values in (maps.enhance, maps.relational, maps.combined)
    )
    to_subject, to_object = (
        None if messages is None else _to_numpy(messages.mean(-1))
        for messages in (maps.to_subject, maps.to_object)
    )
    return Propagation(enhance, relational, combined, _to_numpy(maps.edges), to_subject, to_object)


def _slice_propagation(maps: Propagation, nodes: slice) -> Propagation:
    mask = _mask_edges(maps.edges, nodes)
    to_subject, to_object = (
        None if messages is None else messages[mask] for messages in (maps.to_subject, maps.to_object)
    )
    edges = maps.edges[mask] - nodes.start
    return Propagation(
        maps.enhance[nodes], maps.relational[nodes], maps.combined[nodes], edges, to_subject, to_object
    )
