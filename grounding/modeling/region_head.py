"""Scores regions for each phrase's noun and colors, before the graph network. Neither paper has this."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from grounding.backbones.base import ImageEmbedding
from grounding.language.graph import COLOURS
from grounding.modeling.attribute_heads import (
    ColorHead,
    ModifierHead,
    compute_color_logits,
    compute_color_margin,
    sum_color_log_probs,
)
from grounding.modeling.config import ModelConfig
from grounding.modeling.inputs import ClassQueries, ModelInputs
from grounding.modeling.instance_head import Detections, InstanceHead, RegionStates
from grounding.modeling.layers import MASKED_LOGIT
from grounding.modeling.outputs import RegionOutput
from grounding.postprocessing.nms import compute_soft_nms_weights

REGIONS_PER_QUERY = 48
MIN_REGION_LOGIT = -12.0
"""The logit of a region outside a query's top `REGIONS_PER_QUERY`."""


@dataclass(frozen=True)
class RegionFeatures:
    """Text-independent region features of one image, which can be cached across requests."""

    states: RegionStates
    color_logits: Tensor | None
    """(N, len(COLOURS)). `None` for a grayscale image, and if colors were not requested."""


type RegionFeaturesByImage = Mapping[ImageEmbedding, RegionFeatures]


class RegionHead(nn.Module):
    """The instance, color and modifier heads. They have losses of their own, and pass on no gradient."""

    def __init__(self, config: ModelConfig, patch_dim: int, text_dim: int) -> None:
        super().__init__()
        self.instance_head = InstanceHead(
            patch_dim, text_dim, config.width, len(config.class_names), config.negative_count, config.dropout
        )
        self.color_head = ColorHead(patch_dim, config.width, config.dropout)
        self.modifier_head = ModifierHead(patch_dim, text_dim, config.width, config.dropout)

    @torch.no_grad()
    def compute_region_features(self, image: ImageEmbedding, with_colors: bool = True) -> RegionFeatures:
        states = self.instance_head.encode_regions(self.instance_head.compute_geometry(image))
        if image.is_grayscale or not with_colors:
            return RegionFeatures(states, None)
        return RegionFeatures(states, self.color_head(image.patch_features, image.color_samples))

    @torch.no_grad()
    def detect_instances(self, queries: ClassQueries, region_features: RegionFeaturesByImage) -> Detections:
        """Return the top regions of every query, concatenated over the images."""
        top_k = min(REGIONS_PER_QUERY, *(len(image.boxes) for image in queries.images))
        groups = zip(
            queries.images,
            queries.embeddings.split(queries.counts_per_image),
            queries.class_indices.split(queries.counts_per_image),
            strict=True,
        )
        per_image = [
            self.instance_head(region_features[image].states, embeddings, class_indices, top_k)
            for image, embeddings, class_indices in groups
        ]
        return Detections(*map(torch.cat, zip(*(vars(part).values() for part in per_image), strict=True)))

    @torch.no_grad()
    def forward(
        self, inputs: ModelInputs, region_features: RegionFeaturesByImage, use_colors: bool
    ) -> RegionOutput:
        """Without `use_colors`, or in a grayscale image, every color constraint is satisfied."""
        queries, phrase_image = inputs.presence_features.class_queries, inputs.text.phrase_image
        features = [region_features[image] for image in queries.images]
        detections = self.detect_instances(queries, region_features)

        constraints, inverse = inputs.constraints.colors.deduplicate()
        constraint_image = phrase_image[constraints.phrase_indices]
        color_logits = inputs.images.boxes.new_zeros(*inputs.images.valid_mask.shape, len(COLOURS))
        for index in set(constraint_image.tolist()):
            if (image_logits := features[index].color_logits) is not None:
                color_logits[index, : len(image_logits)] = image_logits
        has_colors = [use_colors and image_features.color_logits is not None for image_features in features]
        is_checked = torch.tensor(has_colors, device=phrase_image.device)[constraint_image, None]
        satisfied, margins = (
            torch.where(is_checked, compute(color_logits[constraint_image], constraints), -MASKED_LOGIT)[
                inverse
            ]
            for compute in (compute_color_logits, compute_color_margin)
        )
        color_log_probs = sum_color_log_probs(satisfied, inputs.constraints.colors, len(phrase_image))

        logits, indices = detections.logits.clamp(min=MIN_REGION_LOGIT), detections.region_indices
        scores = logits.sigmoid() * compute_soft_nms_weights(detections.boxes, logits)
        scores = scores * color_log_probs.gather(1, indices).exp()
        boxes = pad_sequence(
            [image_features.states.refined_boxes for image_features in features], batch_first=True
        )
        return RegionOutput(
            logits=torch.full_like(color_log_probs, MIN_REGION_LOGIT).scatter(1, indices, logits),
            instance_scores=torch.zeros_like(color_log_probs).scatter(1, indices, scores),
            presence_logits=detections.presence_logits,
            boxes=boxes[phrase_image],
            color_log_probs=color_log_probs,
            color_margins=margins,
            color_logits=color_logits,
        )
