"""Open-vocabulary instance detection: rescores the backbone's logits. Neither paper has this.

A class-agnostic network compares a region with the regions that overlap it, and with its best negative
noun. A class in `ModelConfig.class_names` also has a learned embedding, which affects no other query.

Training stacks several images, which adds a leading dimension to every shape here.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from grounding.backbones.base import ImageEmbedding
from grounding.modeling.layers import build_mlp, init_zeros
from grounding.utils.boxes import (
    box_area,
    box_intersection,
    decode_offsets,
    encode_offsets,
    get_center_and_size,
)

PROMPT_SCALE = 0.02
_HIDDEN_DIM = 32
_BOX_FEATURE_DIM = 13
_SCORE_FEATURE_DIM = 13
_TOP_LOGIT_COUNT = 6
_LOGIT_OFFSET = 1.5
"""The backbone's logits are about this much lower than calibrated ones."""


@dataclass(frozen=True)
class RegionGeometry:
    """Features of an image's N regions that need no trained parameter."""

    patch_features: Tensor
    """(N, patch_dim)"""
    global_feature: Tensor
    """(patch_dim,)"""
    boxes: Tensor
    """(N, 4)"""
    class_embeddings: Tensor
    """(N, text_dim)"""
    logit_bias: Tensor
    """(N,)"""
    negative_logits: Tensor
    """(N,) the backbone's highest logit over the negative nouns."""
    negative_embeddings: Tensor
    """(N, text_dim) the embedding of that noun."""
    overlap_weights: Tensor
    """(2, N, N) soft indicators that two boxes are duplicates, and that the first is inside the second."""
    box_features: Tensor
    """(N, _BOX_FEATURE_DIM)"""


@dataclass(frozen=True)
class RegionStates:
    """The text-independent activations of the instance head for one image."""

    geometry: RegionGeometry
    states: Tensor
    """(N, width)"""
    global_state: Tensor
    """(width // 2,)"""
    offsets: Tensor
    """(N, 4) from a region's box to its instance."""
    refined_boxes: Tensor
    """(N, 4)"""


@dataclass(frozen=True)
class Detections:
    """The top J regions for each of P queries, before NMS."""

    region_indices: Tensor
    """(P, J)"""
    coarse_logits: Tensor
    """(P, J) the first-stage logits that selected the regions."""
    logits: Tensor
    """(P, J) that a region is an instance."""
    boxes: Tensor
    """(P, J, 4)"""
    presence_logits: Tensor
    """(P,) that the image has an instance, whether or not one of the regions covers it."""


class InstanceHead(nn.Module):
    negative_embeddings: Tensor

    def __init__(
        self, patch_dim: int, text_dim: int, width: int, class_count: int, negative_count: int, dropout: float
    ) -> None:
        super().__init__()
        self.register_buffer("negative_embeddings", torch.zeros(negative_count, text_dim))
        self.patch_proj = nn.Sequential(nn.Dropout(1.5 * dropout), nn.Linear(patch_dim, width), nn.GELU())
        self.box_proj = nn.Linear(_BOX_FEATURE_DIM, width)
        self.context_mlp, self.norm = build_mlp(2 * width, width, width), nn.LayerNorm(width)
        self.global_proj = nn.Sequential(nn.Dropout(2 * dropout), nn.Linear(patch_dim, width // 2))
        self.box_regressor = build_mlp(width, width, 4)
        self.objectness = init_zeros(nn.Linear(width, 1 + _HIDDEN_DIM))
        self._class_embedding_sizes = (text_dim, width, width // 2, _HIDDEN_DIM)
        self.class_embeddings = nn.Embedding(1 + class_count, sum(self._class_embedding_sizes), padding_idx=0)
        self.shared_prompt = nn.Parameter(torch.zeros(text_dim))
        self.query_proj = init_zeros(nn.Linear(text_dim, _HIDDEN_DIM))
        self.query_dropout = nn.Dropout1d(2 * dropout)
        self.score_proj = nn.Linear(_SCORE_FEATURE_DIM, _HIDDEN_DIM)
        self.box_hidden_proj = nn.Linear(_BOX_FEATURE_DIM, _HIDDEN_DIM)
        self.classifier = build_mlp(_HIDDEN_DIM, _HIDDEN_DIM, 1)
        self.presence_mlp = build_mlp(_HIDDEN_DIM + _TOP_LOGIT_COUNT, _HIDDEN_DIM, 1)
        for layer in (
            self.class_embeddings,
            self.box_regressor[-1],
            self.classifier[-1],
            self.presence_mlp[-1],
        ):
            init_zeros(layer)

    @torch.no_grad()
    def compute_geometry(self, image: ImageEmbedding) -> RegionGeometry:
        """Box sizes are measured in patches, so a tile's regions have the same scale as a full image's."""
        boxes, class_embeddings = image.boxes, image.class_embeddings.float()
        negative_logits, negative_indices = (class_embeddings @ self.negative_embeddings.T).max(1)
        negative_logits = negative_logits.float() + image.logit_bias
        column_major = boxes.T.contiguous().T  # Each coordinate is contiguous, which vectorizes.
        intersections = box_intersection(column_major[:, None], column_major)
        areas = box_area(boxes).clamp(min=1e-6)
        is_duplicate = (
            (intersections / (areas[:, None] + areas - intersections)).mul_(4).sub_(1.5).clamp_(0, 1)
        )
        is_inside = intersections.div_(areas[:, None]).mul_(5).sub_(3.5).clamp_(0, 1).mul_(1 - is_duplicate)
        with torch.autocast(boxes.device.type, enabled=False):
            votes = (0.7 * negative_logits).exp()[:, None]
            voted_boxes = (is_duplicate @ (votes * boxes)) / (is_duplicate @ votes).clamp(min=1e-9)
        center, size = get_center_and_size(boxes)
        patch_center, patch_size = get_center_and_size(image.patch_boxes)
        box_features = [
            (size / patch_size).log().clamp(min=-3) - 1,
            2 * (patch_center - center) / (size + patch_size),
            (size * size.new_tensor(image.image_size)).log().clamp(min=0) / 2 - 2,
            (-50 * torch.minimum(boxes[:, :2], 1 - boxes[:, 2:])).exp(),
            5 * encode_offsets(boxes, voted_boxes).clamp(-0.5, 0.5),
            negative_logits[:, None] / 2 + 1.5,
        ]
        return RegionGeometry(
            patch_features=image.patch_features.float(),
            global_feature=image.global_feature,
            boxes=boxes,
            class_embeddings=class_embeddings,
            logit_bias=image.logit_bias,
            negative_logits=negative_logits,
            negative_embeddings=self.negative_embeddings[negative_indices],
            overlap_weights=torch.stack([is_duplicate, is_inside]),
            box_features=torch.cat(box_features, 1),
        )

    def encode_regions(self, geometry: RegionGeometry) -> RegionStates:
        """Mix each region's state with those of its duplicates and containers, and refine its box."""
        states = self.patch_proj(geometry.patch_features) + self.box_proj(geometry.box_features)
        is_duplicate, is_inside = geometry.overlap_weights.unbind(-3)
        weights = (0.5 * geometry.negative_logits).exp()[..., None, :] * is_duplicate.add(
            is_inside, alpha=0.2
        )
        context = weights @ states / weights.sum(-1, keepdim=True).clamp(min=1e-9)
        states = self.norm(states + self.context_mlp(torch.cat([states, context], -1))).float()
        offsets = self.box_regressor(states).float() / 4
        global_state = self.global_proj(geometry.global_feature).float()
        return RegionStates(geometry, states, global_state, offsets, decode_offsets(geometry.boxes, offsets))

    def forward(
        self, regions: RegionStates, queries: Tensor, class_indices: Tensor, top_k: int
    ) -> Detections:
        """Score the `top_k` regions for (P, text_dim) `queries`. `class_indices` is -1 for a novel class."""
        with torch.autocast(queries.device.type, enabled=False):
            geometry, is_known = regions.geometry, (class_indices >= 0).float()[..., None]
            prompt, region_weight, global_weight, class_hidden = self.class_embeddings(
                class_indices + 1
            ).split(self._class_embedding_sizes, -1)
            objectness = self.objectness(regions.states)
            prompted = queries + PROMPT_SCALE * prompt + 0.01 * self.shared_prompt
            backbone_logits = prompted @ geometry.class_embeddings.mT + geometry.logit_bias[..., None, :]
            class_logits = region_weight @ regions.states.mT + global_weight @ regions.global_state[..., None]
            coarse = (
                backbone_logits + 0.2 * class_logits + is_known * objectness[..., None, :, 0] + _LOGIT_OFFSET
            )
            top_coarse, indices = coarse.topk(min(top_k, coarse.shape[-1]))

            score_features = _compute_score_features(
                geometry, queries, backbone_logits.detach(), coarse.detach(), indices, is_known
            )
            query_hidden = self.query_dropout(self.query_proj(queries * 3).flatten(0, -2))
            query_hidden = class_hidden + query_hidden.view_as(class_hidden)
            region_hidden = self.box_hidden_proj(geometry.box_features) + objectness[..., 1:]
            hidden = self.score_proj(score_features) + _gather_regions(region_hidden, indices)
            hidden = (hidden + query_hidden[..., None, :]).relu()
            logits = top_coarse + 2 * self.classifier(hidden).squeeze(-1)

            top_logits = logits.topk(_TOP_LOGIT_COUNT).values
            pooled = (logits.softmax(-1)[..., None] * hidden).sum(-2)
            residual = self.presence_mlp(torch.cat([pooled, top_logits.clamp(min=-9) / 2 + 1], -1)).squeeze(
                -1
            )
        boxes = _gather_regions(regions.refined_boxes.detach(), indices)
        return Detections(indices, top_coarse, logits, boxes, top_logits[..., 0] + 0.7 + 2 * residual)


def _gather_regions(values: Tensor, indices: Tensor) -> Tensor:
    """Gather (P, J, D) from (N, D) `values` at (P, J) `indices`."""
    flat = indices.flatten(-2)[..., None]
    return values.gather(-2, flat.expand(*flat.shape[:-1], values.shape[-1])).view(*indices.shape, -1)


@torch.no_grad()
def _compute_score_features(
    geometry: RegionGeometry,
    queries: Tensor,
    backbone_logits: Tensor,
    coarse_logits: Tensor,
    indices: Tensor,
    is_known: Tensor,
) -> Tensor:
    """Return (P, J, _SCORE_FEATURE_DIM). `indices` are in descending order of `coarse_logits`."""
    logits = coarse_logits.gather(-1, indices)
    max_logit, (is_duplicate, is_inside) = logits[..., :1], geometry.overlap_weights.unbind(-3)
    mass = (coarse_logits - max_logit).clamp(min=-20).exp()
    overlapping = [
        (mass @ weights).gather(-1, indices) for weights in (is_duplicate, is_inside, is_inside.mT)
    ]
    relative_mass = (torch.stack(overlapping, -1) + 1e-4).log() - (logits - max_logit).clamp(min=-9)[
        ..., None
    ]
    margin = (backbone_logits - geometry.negative_logits[..., None, :]).gather(-1, indices).clamp(-6, 2) / 2
    columns = [
        logits.clamp(min=-10) / 2 + 1,
        backbone_logits.gather(-1, indices).clamp(min=-10) / 2 + 1.5,
        (logits - max_logit).clamp(min=-8) / 2 + 1,
        (logits == max_logit).float(),
        max_logit / 2,
        mass.sum(-1, keepdim=True).log() - 1,
        margin,
        margin[..., :1],
        3 * (queries @ geometry.negative_embeddings.mT).gather(-1, indices) - 2,
        is_known,
    ]
    return torch.cat([torch.stack(torch.broadcast_tensors(*columns), -1), relative_mass.clamp(-4, 4) / 2], -1)
