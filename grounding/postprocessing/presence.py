"""Every adjustment of the networks' presence logits, for a caption's phrases and for class names."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from grounding.backbones.base import ImageEmbedding
from grounding.language.graph import NOT_VISUAL, CaptionGraph
from grounding.modeling.inputs import ClassQueries, ModelInputs
from grounding.modeling.instance_head import Detections
from grounding.modeling.presence import TAUGHT_CLASS_CALIBRATION
from grounding.postprocessing.config import PostprocessConfig
from grounding.utils.boxes import box_area


def get_groundable_mask(image: ImageEmbedding, graph: CaptionGraph) -> np.ndarray:
    """Return (P,) false for a non-visual node, and for all nodes of a non-English caption or blank image."""
    is_visual = np.array([node.category != NOT_VISUAL for node in graph.nodes])
    return is_visual & (graph.english and not image.is_blank)


def adjust_phrase_presence(
    presence_logits: Tensor, relative_scores: Tensor, inputs: ModelInputs, config: PostprocessConfig
) -> tuple[Tensor, Tensor]:
    """Return the adjusted (P,) logits, and the (P,) log-probability that each part's whole is present.

    `relative_scores` is (P,) `compute_relative_scores` at each phrase's predicted box.
    """
    constraints, zeros = inputs.constraints, torch.zeros_like(presence_logits)
    if len(pairs := constraints.exclusive_pairs):
        # Assignment can leave a phrase with a box where nothing is detected. The penalty is tripled for
        # two phrases with one noun, whose presence logit is no evidence of a second instance.
        nouns = inputs.text.query_embeddings[:, 2]
        is_same_noun = (nouns[pairs[:, 0]] == nouns[pairs[:, 1]]).all(1)
        weights = zeros.index_fill(0, pairs.flatten(), 1).index_fill(0, pairs[is_same_noun].flatten(), 3)
        presence_logits = presence_logits - config.exclusion_penalty * weights * (1 - relative_scores) ** 2
    if not len(constraints.possessive_pairs):
        return presence_logits, zeros
    part, whole = constraints.possessive_pairs.unbind(1)
    bonus = zeros.scatter_reduce(
        0, part, config.whole_presence_bonus * presence_logits[whole].sigmoid(), "amax"
    )
    return presence_logits + bonus, zeros.index_add(0, part, logsigmoid(presence_logits[whole]))


def adjust_class_presence(
    detections: Detections, image: ImageEmbedding, config: PostprocessConfig
) -> Detections:
    """Add the class prior, and correct for tiling, as each extra view can add a false positive."""
    view_count = box_area(image.patch_boxes).sum()
    return replace(
        detections, presence_logits=detections.presence_logits + config.class_presence_bias - view_count.log()
    )


def override_taught_detections(detections: Detections, queries: ClassQueries) -> Detections:
    """Compute taught words' presence from the backbone, and shift their region logits to match it."""
    if queries.is_taught is None:
        return detections
    (image,) = queries.images
    logits = TAUGHT_CLASS_CALIBRATION.apply(image.compute_logits(queries.embeddings).amax(1))
    shift = (logits - detections.logits.amax(1)) * queries.is_taught
    return replace(
        detections,
        logits=detections.logits + shift[:, None],
        presence_logits=logits.where(queries.is_taught, detections.presence_logits),
    )
