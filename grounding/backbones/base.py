"""The `Backbone` protocol and its output types."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from grounding.preprocessing.image import LazyImage


@dataclass(frozen=True, eq=False)
class ImageEmbedding:
    """The text-independent features of an image's N patches. Boxes are (x1, y1, x2, y2) in [0, 1]."""

    patch_features: Tensor
    """(N, patch_dim)"""
    boxes: Tensor
    """(N, 4) the box that each patch predicts, which the models use as its anchor."""
    patch_boxes: Tensor
    """(N, 4) the image area of each patch."""
    global_feature: Tensor
    """(patch_dim,) the feature of the whole image."""
    class_embeddings: Tensor
    """(N, text_dim) the weights of `compute_logits`, or (N, 0) for a backbone that does not score text."""
    logit_bias: Tensor
    """(N,)"""
    image_size: tuple[int, int]
    """Width and height of the full-size image after EXIF orientation, in pixels."""
    pixels: Tensor | None = None
    """(3, H, W) uint8. Replaces `patch_features` for a model that trains its own image encoder."""
    color_samples: Tensor | None = None
    """(N, S, 3) uint8 CIELAB samples on a grid over each of `boxes`."""
    is_grayscale: bool = False
    """Whether the image has no color information."""
    is_blank: bool = False
    """Whether the image has no edges."""

    def compute_logits(self, queries: Tensor) -> Tensor:
        """Map (..., text_dim) text embeddings to the backbone's (..., N) zero-shot logits."""
        return queries @ self.class_embeddings.float().T + self.logit_bias

    def to(self, device: torch.device) -> "ImageEmbedding":
        """Return a copy on `device`, or `self` if it is there already, as caches key on its identity."""
        if self.logit_bias.to(device) is self.logit_bias:
            return self
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **tensors)


@dataclass(frozen=True, eq=False, kw_only=True)
class PrecomputedEmbedding(ImageEmbedding):
    """The embedding of a tiled image that was encoded on another device than the model's."""

    attention: list[np.ndarray]
    """`Backbone.compute_attention` on that device: at another precision, a tile may keep other patches."""


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    """Rows of the backbone's token embedding table."""
    offsets: list[tuple[int, int]]
    """The character span of each token."""


class Backbone(Hashable, Protocol):
    """An image and text encoder. An output never depends on the other inputs of its batch."""

    identity: str
    """Identifies the weights and every setting that changes the features. Caches and checkpoints store it."""
    device: torch.device
    patch_dim: int
    text_dim: int

    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        """Return one embedding for each image. `closer` adds the patches of tiles."""
        ...

    def compute_attention(self, image: LazyImage, closer: bool = False) -> list[Tensor]:
        """Return the (n, n) patch-to-patch attention weights of each window, on the CPU.

        The windows' patches, concatenated, are those of the image's embedding. A row sums to less than 1,
        as the class token's column is dropped. A CNN returns an empty list.
        """
        ...

    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        """Return (len(texts), text_dim) L2-normalized embeddings."""
        ...

    def tokenize(self, text: str) -> Tokens:
        """Tokenize without truncation, and without start and end tokens."""
        ...

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return the (..., text_dim) context-free embeddings of token `ids`, on the CPU."""
        ...


def make_grid_boxes(columns: int, rows: int) -> Tensor:
    """Return the (rows * columns, 4) normalized boxes of a grid's patches, in row-major order."""
    y, x = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    return torch.stack([x / columns, y / rows, (x + 1) / columns, (y + 1) / rows], -1).flatten(0, 1)
