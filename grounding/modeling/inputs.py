"""The model's input tensors, which `preprocessing.collate` builds.

Sizes: I images of N regions, C captions, P phrases, E edges, Q phrase pairs. A region is one patch of the
backbone's grid with the box that it predicts. Captions, phrases and edges are flat lists with indices to
their parents, so only regions and tokens are padded. Boxes are (x1, y1, x2, y2), normalized to [0, 1].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from grounding.backbones.base import ImageEmbedding

QUERY_COUNT = 3
"""The text queries of a phrase: its core noun phrase, its full text and its head noun."""
TOP_LOGIT_RANKS = (0, 1, 3, 7)
PHRASE_FLAG_COUNT = 5


@dataclass(frozen=True)
class TokenSequences:
    token_indices: Tensor
    """(S, T) rows of `TextInputs.token_embeddings`, right-padded."""
    lengths: Tensor
    """(S,), on the CPU."""

    def mean_pool(self, token_embeddings: Tensor) -> Tensor:
        """Return the (S, D) mean of each sequence's rows of a (V, D) table."""
        # Padding is never embedded: one long sequence would multiply the memory of all the others.
        valid_mask = torch.arange(self.token_indices.shape[1]) < self.lengths[:, None]
        sequence, position = valid_mask.nonzero().to(token_embeddings.device).unbind(1)
        tokens = torch.nn.functional.embedding(
            self.token_indices[sequence, position], token_embeddings.float()
        )
        total = tokens.new_zeros(len(self.token_indices), tokens.shape[1])
        if len(tokens):  # MPS rejects an empty index.
            total.index_add_(0, sequence, tokens)
        return total / self.lengths.to(token_embeddings.device)[:, None].clamp(min=1)


@dataclass(frozen=True)
class ImageInputs:
    patch_features: Tensor
    """(I, N, patch_dim)"""
    boxes: Tensor
    """(I, N, 4) the box that each patch predicts."""
    patch_boxes: Tensor
    """(I, N, 4) the image area of each patch."""
    valid_mask: Tensor
    """(I, N) false for padding."""
    global_features: Tensor
    """(I, patch_dim)"""
    relative_sizes: Tensor
    """(I, 2) width and height, divided by the longer side."""
    pixels: Tensor | None
    """(I, 3, H, W) uint8, for a model that trains its own image encoder."""


@dataclass(frozen=True)
class TextInputs:
    token_embeddings: Tensor
    """(V, text_dim) the embeddings of the batch's distinct tokens."""
    captions: TokenSequences
    caption_image: Tensor
    """(C,) the image index of each caption."""
    phrases: TokenSequences
    phrase_caption: Tensor
    """(P,) the caption index of each phrase."""
    phrase_token_spans: Tensor
    """(P, 2) the first and last token of each phrase's core in its caption."""
    phrases_per_image: list[int]
    query_embeddings: Tensor
    """(P, QUERY_COUNT, text_dim)"""
    phrase_flags: Tensor
    """(P, PHRASE_FLAG_COUNT) is plural, has a position word, is negated, log1p(count), count is exact."""

    @property
    def phrase_image(self) -> Tensor:
        """(P,) the image index of each phrase."""
        return self.caption_image[self.phrase_caption]

    @property
    def is_plural(self) -> Tensor:
        """(P,) whether a phrase refers to every instance."""
        return self.phrase_flags[:, 0] > 0

    @property
    def stated_counts(self) -> Tensor:
        """(P,) the minimum instance count that a phrase states, or 0."""
        return self.phrase_flags[:, 3].expm1().round()


@dataclass(frozen=True)
class RelationEdges:
    """The T parsed relations between two visual phrases."""

    edges: Tensor
    """(T, 2) subject and object."""
    edge_indices: Tensor
    """(T,) into `GraphInputs.edges`."""
    pair_indices: Tensor
    """(2 T,) into `GraphInputs.pairs`, in the order of `directed_edges`."""
    relation_types: Tensor
    """(T,) into `RELATION_TYPES`."""
    is_negated: Tensor
    """(T,)"""
    tokens: TokenSequences
    relation_indices: list[int]
    """The index of each in its caption's `CaptionGraph.relations`."""

    @property
    def directed_edges(self) -> Tensor:
        """(2 T, 2) receiver and sender: first to each subject, then to each object."""
        return torch.cat([self.edges, self.edges.flip(1)])


@dataclass(frozen=True)
class GraphInputs:
    edges: Tensor
    """(E, 2) subject and object."""
    is_parsed: Tensor
    """(E,) false for an edge that only joins two phrases of one category."""
    triples: TokenSequences
    """The subject, relation and object tokens of each edge."""
    pairs: Tensor
    """(Q, 2) receiver and sender: every ordered pair of a caption's phrases."""
    pair_offsets: Tensor
    """(Q,) the sender's position in the caption minus the receiver's, counted in phrases."""
    relation_edges: RelationEdges


@dataclass(frozen=True)
class ColorConstraints:
    """The U colors that phrases assert or negate."""

    phrase_indices: Tensor
    """(U,)"""
    accepted_colors: Tensor
    """(U, len(COLOURS)) true for the color classes that the color word covers."""
    is_negated: Tensor
    """(U,)"""

    def deduplicate(self) -> tuple["ColorConstraints", Tensor]:
        """Return the distinct rows, and the (U,) index of each row among them."""
        bits = torch.cat([self.accepted_colors, self.is_negated[:, None]], 1).long()
        powers, stride = 2 ** torch.arange(bits.shape[1], device=bits.device), 2 ** bits.shape[1]
        keys, inverse = (self.phrase_indices * stride + (bits * powers).sum(1)).unique(return_inverse=True)
        flags = (keys[:, None] & powers) > 0
        return ColorConstraints(keys // stride, flags[:, :-1], flags[:, -1]), inverse


@dataclass(frozen=True)
class Constraints:
    """The caption's constraints on the predicted boxes."""

    colors: ColorConstraints
    distinct_pairs: Tensor
    """(D, 2) phrases of one category that refer to different objects."""
    exclusive_pairs: Tensor
    """(R, 2) the distinct pairs of two singular people or two singular animals."""
    is_part: Tensor
    """(P,) whether a phrase names a part and has no position word: "an ear", not "the left ear"."""
    part_whole_pairs: Tensor
    """(W, 2) a phrase with `is_part`, and the phrase of its whole."""
    possessive_pairs: Tensor
    """(O, 2) a part and the whole that names it: "the dog's left ear", not "a man with a beard"."""


@dataclass(frozen=True)
class ClassQueries:
    """The P noun queries of the region head, grouped by image."""

    images: list[ImageEmbedding]
    counts_per_image: list[int]
    embeddings: Tensor
    """(P, text_dim)"""
    class_indices: Tensor
    """(P,) into `ModelConfig.class_names`, or -1."""
    is_taught: Tensor | None = None
    """(P,) true for a taught word that is not in `ModelConfig.class_names`. `None` if there is none."""


@dataclass(frozen=True)
class PresenceFeatures:
    """The inputs of the presence head. None depends on the rest of the caption."""

    query_embeddings: Tensor
    """(P, text_dim) the mean over a phrase's queries."""
    pooled_patch_features: Tensor
    """(P, patch_dim) the softmax-weighted mean over the top-scoring patches."""
    global_features: Tensor
    """(P, patch_dim)"""
    top_logits: Tensor
    """(P, QUERY_COUNT * len(TOP_LOGIT_RANKS)) each query's backbone logits at those ranks."""
    class_queries: ClassQueries


@dataclass(frozen=True)
class ModelInputs:
    images: ImageInputs
    text: TextInputs
    graph: GraphInputs
    constraints: Constraints
    backbone_logits: Tensor
    """(P, QUERY_COUNT, N)"""
    presence_features: PresenceFeatures
