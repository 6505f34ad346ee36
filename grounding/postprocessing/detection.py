"""Detects every instance of each class name. The names have no relations, so no graph network runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from grounding.backbones.base import ImageEmbedding
from grounding.errors import GroundingError
from grounding.language.class_names import build_class_node
from grounding.language.lexicon import category, may_coincide
from grounding.modeling.attribute_heads import compute_color_margin, min_color_log_prob
from grounding.modeling.inputs import ClassQueries
from grounding.modeling.instance_head import Detections
from grounding.modeling.region_head import RegionFeatures, RegionHead
from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG, PostprocessConfig
from grounding.postprocessing.nms import batched_nms
from grounding.postprocessing.presence import adjust_class_presence, override_taught_detections
from grounding.preprocessing.collate import build_color_constraints
from grounding.preprocessing.queries import QueryBuilder, TextEmbedder, embed_queries
from grounding.utils.boxes import pairwise_box_iou

_LONG_LIST_SIZE = 200
"""From this many names on, each is scored at a quarter of the regions, which bounds the time."""


@dataclass(frozen=True)
class ClassDetections:
    """The top J regions of P class names. Boxes are normalized to [0, 1]."""

    backbone_logits: np.ndarray
    """(P, N)"""
    region_indices: np.ndarray
    """(P, J)"""
    boxes: np.ndarray
    """(P, J, 4)"""
    noun_scores: np.ndarray
    """(P, J) the probability that a box is an instance of the noun, in any color."""
    scores: np.ndarray
    """(P, J) that it is an instance and has the name's colors."""
    kept_indices: list[np.ndarray]
    """For each name, the indices among the J that NMS kept, best first. Never empty."""
    noun_presence: np.ndarray
    """(P,) the probability that the image contains the noun, in any color."""
    presence: np.ndarray
    """(P,) that it contains the noun in the name's colors. An upper bound of `scores`."""
    color_logits: np.ndarray | None
    """(N, len(COLOURS)), if a name has a color and the image is not grayscale."""


@torch.no_grad()
def detect_classes(
    region_head: RegionHead | None,
    image: ImageEmbedding,
    names: Sequence[str],
    query_builder: QueryBuilder,
    embed: TextEmbedder,
    region_features: RegionFeatures | None = None,
    config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG,
) -> ClassDetections:
    """Without `region_head`, use the backbone's scores and boxes. `region_features` may be precomputed."""
    device, prompts = image.logit_bias.device, list(map(query_builder.build_class_prompt, names))
    embeddings = embed_queries([[prompt] for prompt in prompts], embed)[:, 0].to(device)
    queries = query_builder.build_class_queries([image], [prompts], embeddings)
    nodes = list(map(query_builder.vocabulary.build_name_node, names))
    constraints, _ = build_color_constraints(nodes, device).deduplicate()
    has_colors, region_count = bool(len(constraints.phrase_indices)), len(image.boxes)
    top_k = max(2 * config.max_boxes_per_class if len(names) < _LONG_LIST_SIZE else 0, region_count // 4)
    top_k, color_logits = min(top_k, region_count), None
    if region_head is None:
        detections = _detect_with_backbone(queries, top_k)
    else:
        features = region_features or region_head.compute_region_features(image, has_colors)
        detections = region_head.instance_head(features.states, embeddings, queries.class_indices, top_k)
        detections = adjust_class_presence(detections, image, config)
        color_logits = features.color_logits if has_colors else None
    detections = override_taught_detections(detections, queries)

    color_scores = torch.ones_like(detections.logits)
    if color_logits is not None:
        margins = compute_color_margin(
            color_logits[detections.region_indices[constraints.phrase_indices]], constraints
        )
        color_scores = min_color_log_prob(margins, constraints, len(names)).exp()
    # A class can be surely present though no box is confident, so its top box competes with that score.
    top_logits, top_indices = detections.logits.max(1, keepdim=True)
    top_logits = torch.maximum(top_logits, detections.presence_logits[:, None])
    raised = detections.logits.scatter(1, top_indices, top_logits).sigmoid()
    restore_factors = _to_numpy(detections.logits.sigmoid() / raised.clamp(min=1e-30))
    boxes, raised = detections.boxes.cpu(), raised.cpu() * (not image.is_blank)
    indices, valid_mask = batched_nms(
        boxes, raised, config.nms_iou, config.max_boxes_per_class, config.min_box_score
    )
    kept = [row[mask] for row, mask in zip(indices.numpy(), valid_mask.numpy(), strict=True)]

    noun_scores = raised.numpy()
    _rescore_competing_classes(names, boxes, noun_scores, kept, _are_exclusive_classes, config)
    full_scores = noun_scores * _to_numpy(color_scores)
    if color_logits is not None:
        _rescore_competing_classes(names, boxes, full_scores, kept, _have_exclusive_colors, config)
    noun_presence, presence = (
        np.array([row[row_indices].max() for row, row_indices in zip(values, kept, strict=True)])
        for values in (noun_scores, full_scores)
    )
    scores = full_scores * restore_factors
    return ClassDetections(
        backbone_logits=_to_numpy(image.compute_logits(embeddings)),
        region_indices=_to_numpy(detections.region_indices),
        boxes=boxes.numpy(),
        noun_scores=noun_scores * restore_factors,
        scores=scores,
        kept_indices=[row[np.argsort(-scores[name, row], kind="stable")] for name, row in enumerate(kept)],
        noun_presence=noun_presence,
        presence=presence,
        color_logits=None if color_logits is None else _to_numpy(color_logits),
    )


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _detect_with_backbone(queries: ClassQueries, top_k: int) -> Detections:
    (image,) = queries.images
    if not image.class_embeddings.shape[1]:
        raise GroundingError("This model's backbone does not match names to regions: use `ground`.")
    logits, indices = image.compute_logits(queries.embeddings).topk(top_k)
    return Detections(indices, logits, logits, image.boxes[indices], logits[:, 0])


def _rescore_competing_classes(
    names: Sequence[str],
    boxes: Tensor,
    scores: np.ndarray,
    kept_indices: list[np.ndarray],
    are_exclusive: Callable[[str, str], bool],
    config: PostprocessConfig,
) -> None:
    """Where exclusive classes share a box, multiply the lower score by (1 - the higher)², in place.

    The product is below 0.15, and so below the default threshold. Two low scores barely change.
    """
    rows = np.repeat(np.arange(len(kept_indices)), list(map(len, kept_indices)))
    columns = np.concatenate(kept_indices)
    order = np.argsort(-scores[rows, columns], kind="stable")[: config.max_competing_boxes]
    order = order[scores[rows[order], columns[order]] >= config.min_competing_score]
    rows, columns = rows[order], columns[order]
    competing_boxes, initial_scores = boxes[rows, columns], scores[rows, columns]
    overlaps = (pairwise_box_iou(competing_boxes, competing_boxes) > config.competition_iou).triu(1).numpy()
    box_names, is_active = [names[row] for row in rows], np.ones(len(rows), bool)
    for higher, name in enumerate(box_names):
        for lower in np.flatnonzero(overlaps[higher] & is_active).tolist() if is_active[higher] else ():
            if are_exclusive(name, box_names[lower]):
                is_active[lower] = False
                scores[rows[lower], columns[lower]] *= (1 - initial_scores[higher]) ** 2


@lru_cache(maxsize=2**16)
def _are_exclusive_classes(first: str, second: str) -> bool:
    """Only names with one category or one last word ("teddy bear", "bear") can be exclusive.

    Objects of different categories can fill one box, as a coat and its wearer do.
    """
    are_similar = category(first) == category(second) or first.split()[-1] == second.split()[-1]
    return are_similar and not may_coincide(first, second)


@lru_cache(maxsize=2**12)
def _get_asserted_colors(name: str) -> frozenset[str]:
    return frozenset(
        shade for color in build_class_node(name).colours if not color.denied for shade in color.shades
    )


def _have_exclusive_colors(first: str, second: str) -> bool:
    first_colors, second_colors = _get_asserted_colors(first), _get_asserted_colors(second)
    are_disjoint = bool(first_colors and second_colors) and first_colors.isdisjoint(second_colors)
    return are_disjoint and may_coincide(first, second)
