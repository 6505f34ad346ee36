"""The target tensors of a training step. Boxes are (x1, y1, x2, y2), normalized to [0, 1].

G is the largest number of ground-truth boxes in a row. Rows are padded with empty boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from torch import Tensor

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.samples import ImageSample, normalize_target_boxes
from grounding.modeling.inputs import ColorConstraints, PresenceFeatures
from grounding.result import Box


class LoadedSample(NamedTuple):
    """An item of the training dataset, from which the targets are built."""

    sample: ImageSample
    embedding: ImageEmbedding
    """On the CPU."""
    rng: Random
    """Draws all of this sample's random choices in one epoch."""

    def normalize_boxes(self, boxes: Sequence[Box]) -> Tensor:
        """Convert labeled pixel boxes to an (n, 4) tensor, flipped if the sample is."""
        return normalize_target_boxes(boxes, self.embedding.image_size, self.sample.view[1])


@dataclass(frozen=True)
class RelationTargets:
    """The V relations that are known to be true or false of some instances of their subject."""

    relation_indices: Tensor
    """(V,) into `RelationEdges.edges`."""
    positive_boxes: Tensor
    """(V, G, 4) the instances of which the relation is true."""
    negative_boxes: Tensor
    """(V, G, 4) those of which it is false."""


@dataclass(frozen=True)
class Targets:
    """The graph network's targets. T phrases of the batch have boxes."""

    phrase_indices: Tensor
    """(T,) into the batch's phrases."""
    boxes: Tensor
    """(T, G, 4)"""
    valid_mask: Tensor
    """(T, G) false for padding."""
    enclosing_boxes: Tensor
    """(T, 4)"""
    accepts_any_box: Tensor
    """(T,) whether each box alone is a correct answer."""
    absent_indices: Tensor
    """The batch's phrases whose noun is labeled as absent."""
    unboxed_indices: Tensor
    """The batch's phrases that are present and have no box, which are mostly scenery."""
    relations: RelationTargets | None
    absent_features: PresenceFeatures | None
    """Sampled phrases that are absent from their images. They are not among the batch's phrases."""

    @property
    def is_plural(self) -> Tensor:
        """(T,) whether the answer consists of several boxes."""
        return (self.valid_mask.sum(1) > 1) & ~self.accepts_any_box

    @property
    def answer_boxes(self) -> Tensor:
        """(T, G, 4) the boxes that are each a correct single-box answer."""
        return self.boxes.where(self.accepts_any_box[:, None, None], self.enclosing_boxes[:, None])


@dataclass(frozen=True)
class InstanceTargets:
    """The instance head's targets for P queries in each of I images. A query without a box is absent."""

    images: list[ImageEmbedding]
    """All have the same number of regions."""
    query_embeddings: Tensor
    """(I, P, text_dim)"""
    class_indices: Tensor
    """(I, P) into `ModelConfig.class_names`, or -1."""
    weights: Tensor
    """(I, P) higher for rare classes, and zero for padding."""
    boxes: Tensor
    """(I, G, 4)"""
    query_indices: Tensor
    """(I, G) the query of each box, or -1 for padding."""
    is_exhaustive: Tensor
    """(I,) whether every instance of each query has a box."""


@dataclass(frozen=True)
class ColorTargets:
    """The C regions whose colors the captions state."""

    patch_features: Tensor
    """(C, patch_dim)"""
    color_samples: Tensor
    """(C, S, 3)"""
    constraints: ColorConstraints
    """Its `phrase_indices` index the C regions."""


@dataclass(frozen=True)
class ModifierTargets:
    """W pairs of a region and a verb or adjective that is true or false of its object."""

    word_embeddings: Tensor
    """(W, text_dim)"""
    patch_features: Tensor
    """(W, patch_dim)"""
    modifier_features: Tensor
    """(W, 3) from `compute_modifier_features`."""
    signed_weights: Tensor
    """(W,) negative for a false word."""


@dataclass(frozen=True)
class RegionTargets:
    """The region head's targets."""

    instances: InstanceTargets
    colors: ColorTargets | None
    modifiers: ModifierTargets | None
