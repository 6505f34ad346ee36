"""Region embeddings of generic images: the negatives that a taught word should not match.

`tools/build_background.py` writes the file. It has no pixels and no labels, and serves every model.
"""

import json
import logging
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import normalize

from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)

BACKGROUND_FILE = Path(__file__).with_name("background.safetensors")
PLACEHOLDER_NOUNS = {
    "other": "gadget",
    "people": "person",
    "animals": "animal",
    "vehicles": "vehicle",
    "clothing": "garment",
}
"""For each category that the parser treats specially, a noun that it always parses correctly."""


@dataclass(frozen=True)
class Background:
    """N images, each represented by its C most informative regions."""

    basis: Tensor
    """(R, text_dim) orthonormal rows that span nearly all of the backbone's class embeddings."""
    class_embeddings: Tensor
    """(N, C, R) in that basis."""
    logit_bias: Tensor
    """(N, C)"""
    noun_embeddings: Tensor
    """(W, R) the text embeddings of the common nouns."""
    noun_categories: Tensor
    """(W,) indices into `PLACEHOLDER_NOUNS`."""
    mean_noun_embedding: Tensor
    """(text_dim,)"""
    image_names: tuple[str, ...]
    """The images' file names, so that a benchmark can exclude them."""

    def compute_logits(self, embedding: Tensor) -> Tensor:
        """Return the backbone's (N, C) logits for a (text_dim,) query embedding."""
        return self.class_embeddings @ (self.basis @ embedding) + self.logit_bias

    @cached_property
    def unit_embeddings(self) -> Tensor:
        """(N * C, R) the normalized class embeddings."""
        return normalize(self.class_embeddings.flatten(0, 1))

    @cached_property
    def covariance(self) -> Tensor:
        """(R, R) of `unit_embeddings`."""
        return self.unit_embeddings.T.cov()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """The (R,) first and (R, R) second moments of the class embeddings."""
        embeddings = self.class_embeddings.flatten(0, 1)
        return embeddings.mean(0), embeddings.T @ embeddings / len(embeddings)

    def compute_bias_direction(self, ridge: float) -> Tensor:
        """Return the (text_dim,) vector that, added to a query, raises every region's logit by about 1."""
        mean, second_moment = self._moments
        return torch.linalg.solve(second_moment + ridge * torch.eye(len(self.basis)), mean) @ self.basis


@cache
def load_background() -> Background:
    with log_duration(logger, "Loaded the few-shot background"), safe_open(BACKGROUND_FILE, "pt") as file:
        int8_embeddings, scales = file.get_tensor("codes"), file.get_tensor("steps")
        return Background(
            basis=file.get_tensor("basis").float(),
            class_embeddings=int8_embeddings.float() * scales.float(),
            logit_bias=file.get_tensor("bias").float(),
            noun_embeddings=file.get_tensor("nouns").float(),
            noun_categories=file.get_tensor("kinds").long(),
            mean_noun_embedding=file.get_tensor("noun").float(),
            image_names=tuple(json.loads(file.metadata()["photographs"])),
        )
