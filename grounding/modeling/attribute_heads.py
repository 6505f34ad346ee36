"""Heads that classify a region's color, and score a verb or adjective for it. Neither paper has them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from grounding.backbones.base import ImageEmbedding
from grounding.backbones.color_samples import COLOR_GRID_SIZE
from grounding.language.graph import COLOURS
from grounding.modeling.inputs import ColorConstraints
from grounding.modeling.layers import MASKED_LOGIT, build_mlp, init_zeros, segment_sum

_PIXEL_FEATURE_DIM = 32
_POOLING_HEAD_COUNT = 2
_MODIFIER_FEATURE_DIM = 3
_SECONDARY_COLOR_OFFSET = 1.4
"""Added to the logit of a phrase's secondary color, which covers less of the object."""


class ColorHead(nn.Module):
    """Attention-pools a region's color samples, with weights predicted from its patch features."""

    def __init__(self, patch_dim: int, width: int, dropout: float) -> None:
        super().__init__()
        self.patch_proj = nn.Sequential(nn.Dropout(2 * dropout), nn.Linear(patch_dim, width // 2), nn.GELU())
        self.pixel_proj = nn.Linear(6, _PIXEL_FEATURE_DIM)
        self.spatial_attention = nn.Linear(width // 2, _POOLING_HEAD_COUNT * COLOR_GRID_SIZE**2)
        self.color_query = init_zeros(nn.Linear(width // 2, _PIXEL_FEATURE_DIM))
        self.classifier = build_mlp(
            width // 2 + _POOLING_HEAD_COUNT * _PIXEL_FEATURE_DIM, width, len(COLOURS)
        )

    def forward(self, patch_features: Tensor, color_samples: Tensor) -> Tensor:
        """Map (N, patch_dim) and (N, S, 3) CIELAB bytes to (N, len(COLOURS)) multi-label logits."""
        lab = color_samples.float() - 128
        lightness, ab = lab[..., :1] / 50, lab[..., 1:]
        chroma = ab.square().sum(-1, keepdim=True).sqrt_()
        pixels = torch.cat([lightness, ab / 16, (chroma / 3).log1p() * 2 - 2, 3 * ab / (chroma + 6)], -1)
        states = self.patch_proj(patch_features.float())
        pixel_features = self.pixel_proj(pixels).relu_()
        # The second pooling head also attends by color, which lets it skip the background.
        by_position, by_color = (
            self.spatial_attention(states).unflatten(1, (_POOLING_HEAD_COUNT, -1)).unbind(1)
        )
        by_color = by_color + (self.color_query(states)[:, None] @ pixel_features.mT)[:, 0]
        pooled = torch.stack([by_position, by_color], 1).softmax(-1) @ pixel_features
        return self.classifier(torch.cat([states, 4 * pooled.flatten(1)], -1)).float()


def compute_color_logits(logits: Tensor, constraints: ColorConstraints) -> Tensor:
    """Map (U, N, len(COLOURS)) color logits to the (U, N) logits that each constraint is satisfied."""
    accepted = logits.masked_fill(~constraints.accepted_colors[:, None], MASKED_LOGIT).amax(2)
    return torch.where(constraints.is_negated[:, None], -accepted, accepted)


def compute_color_margin(logits: Tensor, constraints: ColorConstraints) -> Tensor:
    """Return `compute_color_logits`, lowered by the lead of the best color that the phrase does not state.

    Claims use it, so that a brown horse with some white in its box is not "white".
    """
    phrases, phrase_rows = constraints.phrase_indices.unique(return_inverse=True)
    asserted = (constraints.accepted_colors & ~constraints.is_negated[:, None]).float()
    is_stated = (
        segment_sum(len(phrases), phrase_rows, asserted)[phrase_rows] > 0
    ) | constraints.accepted_colors
    best_stated, best_other = (
        logits.masked_fill(mask[:, None], MASKED_LOGIT).amax(2) for mask in (~is_stated, is_stated)
    )
    satisfied = compute_color_logits(logits, constraints)
    stated = torch.minimum(satisfied + _SECONDARY_COLOR_OFFSET, best_stated)
    margin = 0.85 * stated - 0.5 * (best_other - stated).relu()
    return torch.where(constraints.is_negated[:, None], 0.85 * satisfied, margin)


def sum_color_log_probs(logits: Tensor, constraints: ColorConstraints, phrase_count: int) -> Tensor:
    """Map (U, ...) logits to the (P, ...) log-probability of all of a phrase's constraints."""
    return segment_sum(phrase_count, constraints.phrase_indices, logsigmoid(logits).clamp(min=-6))


def min_color_log_prob(logits: Tensor, constraints: ColorConstraints, phrase_count: int) -> Tensor:
    """Like `sum_color_log_probs`, with the minimum. Scores use it, as a phrase's colors are correlated."""
    indices = constraints.phrase_indices.view(-1, *[1] * (logits.ndim - 1)).expand_as(logits)
    log_probs = logits.new_zeros(phrase_count, *logits.shape[1:])
    return log_probs.scatter_reduce(0, indices, logsigmoid(logits), "amin") if len(indices) else log_probs


def compute_modifier_features(image: ImageEmbedding, words: Tensor, region_indices: Tensor) -> Tensor:
    """Return (W, 3) backbone logits of (W, text_dim) words: at each word's region, maximum and mean."""
    logits = image.compute_logits(words)
    at_region = logits.gather(1, region_indices[:, None])[:, 0]
    return torch.stack([at_region + 7, logits.amax(1) + 4, logits.mean(1) + 9], 1) / 2


class ModifierHead(nn.Module):
    """Scores a verb or adjective for a region. It has no global image features, on which it overfits."""

    def __init__(self, patch_dim: int, text_dim: int, width: int, dropout: float) -> None:
        super().__init__()
        self.word_proj = nn.Sequential(nn.Dropout(dropout), nn.Linear(text_dim, width))
        self.patch_proj = nn.Sequential(nn.Dropout(2 * dropout), nn.Linear(patch_dim, width))
        self.feature_proj = nn.Linear(_MODIFIER_FEATURE_DIM, width)
        self.skip = init_zeros(nn.Linear(_MODIFIER_FEATURE_DIM, 1))
        self.classifier = build_mlp(2 * width, width, 1)

    def forward(self, words: Tensor, patch_features: Tensor, modifier_features: Tensor) -> Tensor:
        """Map (W, text_dim), (W, patch_dim) and `compute_modifier_features` to (W,) logits.

        Training balances true and false words, so a logit is a likelihood ratio without a prior.
        """
        word_states = self.word_proj(words * words.shape[-1] ** 0.5)
        product = word_states * self.patch_proj(patch_features.float())
        joint = torch.cat([product, word_states + self.feature_proj(modifier_features)], -1)
        logits = self.skip(modifier_features) + self.classifier(joint)
        return logits[:, 0].float() + product.float().sum(1) / 16
