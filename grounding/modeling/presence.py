"""Predicts whether an image contains a phrase's object. Neither paper has this."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from grounding.modeling.inputs import QUERY_COUNT, TOP_LOGIT_RANKS, PresenceFeatures
from grounding.modeling.layers import build_mlp, init_zeros

TAUGHT_DECISION_LOGIT = -3.0
"""The backbone logit at which a taught word's score is about the default threshold."""
_REGION_FEATURE_DIM = 7


class TaughtCalibration(NamedTuple):
    """Maps a taught word's highest backbone logit to its presence logit.

    Teaching calibrates that logit against background images. The trained heads have only seen text
    embeddings, and would add an error for each word, so they only select and refine the boxes.
    """

    slope: float
    shift: float

    def apply(self, max_backbone_logits: Tensor) -> Tensor:
        return self.slope * (max_backbone_logits - TAUGHT_DECISION_LOGIT) + self.shift


TAUGHT_PHRASE_CALIBRATION = TaughtCalibration(slope=1.6, shift=-1.15)
TAUGHT_CLASS_CALIBRATION = TaughtCalibration(slope=1.3, shift=-1.25)


class PresenceHead(nn.Module):
    """Its inputs are the phrase and the image only, so the rest of the caption cannot bias it."""

    def __init__(
        self, patch_dim: int, text_dim: int, width: int, dropout: float, use_region_head: bool
    ) -> None:
        super().__init__()
        self.region_proj = init_zeros(nn.Linear(_REGION_FEATURE_DIM, width + 1)) if use_region_head else None
        self.query_proj = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(text_dim, width), nn.Dropout1d(dropout)
        )
        self.patch_proj = nn.Sequential(nn.Dropout(dropout), nn.Linear(patch_dim, width))
        self.global_proj = nn.Sequential(nn.Dropout(dropout), nn.Linear(patch_dim, width // 2))
        self.logit_proj = nn.Linear(QUERY_COUNT * len(TOP_LOGIT_RANKS), width)
        self.classifier = build_mlp(3 * width + width // 2, width, 1)
        init_zeros(self.classifier[-1])

    def forward(self, features: PresenceFeatures, region_presence_logits: Tensor | None) -> Tensor:
        """Return (P,) logits, as a residual to the backbone's highest logit."""
        query = self.query_proj(features.query_embeddings * features.query_embeddings.shape[-1] ** 0.5)
        patch, image = (
            self.patch_proj(features.pooled_patch_features),
            self.global_proj(features.global_features),
        )
        scores = self.logit_proj(features.top_logits / 2 + 2)
        base_logits = features.top_logits[:, :: len(TOP_LOGIT_RANKS)].mean(1)
        if self.region_proj is not None and region_presence_logits is not None:
            logits = region_presence_logits.clamp(-8, 4)
            is_known = (features.class_queries.class_indices >= 0).float()
            columns = [logits + 1, 4 * logits.sigmoid() - 2, logits - base_logits - 2]
            region = self.region_proj(torch.stack([*columns, *(is_known * c for c in columns), is_known], -1))
            scores, base_logits = scores + region[:, 1:], base_logits + 2 * region[:, 0].float()
        joint = torch.cat(
            [scores + patch, scores + query, query * patch, query[:, : image.shape[1]] * image], -1
        )
        return base_logits + 4 + self.classifier(joint).squeeze(-1).float()


def override_taught_presence(presence_logits: Tensor, features: PresenceFeatures) -> Tensor:
    """Return the (P,) `presence_logits`, with those of taught words computed from the backbone alone."""
    if (is_taught := features.class_queries.is_taught) is None:
        return presence_logits
    max_noun_logits = features.top_logits[:, -len(TOP_LOGIT_RANKS)]
    return torch.where(is_taught, TAUGHT_PHRASE_CALIBRATION.apply(max_noun_logits), presence_logits)
