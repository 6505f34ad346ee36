"""Collates image embeddings and caption graphs into `ModelInputs`, for training and inference."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from grounding.backbones.base import Backbone, ImageEmbedding
from grounding.language.graph import (
    COLOURS,
    NOT_VISUAL,
    RELATION_TYPES,
    CaptionGraph,
    Node,
    Relation,
    iter_same_category_edges,
    sort_coordinated_lists,
)
from grounding.language.lexicon import is_part
from grounding.modeling.inputs import (
    TOP_LOGIT_RANKS,
    ColorConstraints,
    Constraints,
    GraphInputs,
    ImageInputs,
    ModelInputs,
    PresenceFeatures,
    RelationEdges,
    TextInputs,
    TokenSequences,
)
from grounding.preprocessing.queries import PhraseQueries, QueryBuilder, TextEmbedder, embed_queries

_MASKED_RELATION_TYPES = frozenset({"left", "right", "above", "below", "nearest", "farthest"})
"""These relations' tokens are masked in the caption, so that they reach the model only along an edge.
Unmasked, "the cup to the left of the laptop" gives the leftmost cup, wherever the laptop is."""


def collate_inputs(
    samples: Sequence[tuple[ImageEmbedding, Sequence[CaptionGraph]]],
    backbone: Backbone,
    embed: TextEmbedder,
    query_builder: QueryBuilder,
    cut: Sequence[tuple[int, int]] = (),
) -> ModelInputs:
    """Build inputs on the backbone's device, whose phrases are all nodes of all graphs, in order.

    Each pair of phrase indices in `cut` gets no edge in either direction.
    """
    device = backbone.device
    images = [image.to(device) for image, _ in samples]
    graphs = [graph for _, image_graphs in samples for graph in image_graphs]
    nodes = [node for graph in graphs for node in graph.nodes]
    captions = _CaptionCollator(backbone, {frozenset(pair) for pair in cut}, query_builder.use_region_head)
    for graph in graphs:
        captions.add_graph(sort_coordinated_lists(graph.reworded or graph))
    queries = [
        [texts for graph in image_graphs for texts in query_builder.build_queries(graph)]
        for _, image_graphs in samples
    ]
    embeddings, logits, presence_features = build_presence_features(images, queries, query_builder, embed)
    region_count = max(len(image.boxes) for image in images)
    text = TextInputs(
        token_embeddings=backbone.embed_tokens(torch.tensor(list(captions.token_rows))).to(device),
        captions=_pad_tokens(captions.caption_tokens, device),
        caption_image=_to_indices([index for index, (_, group) in enumerate(samples) for _ in group], device),
        phrases=_pad_tokens(captions.phrase_tokens, device),
        phrase_caption=_to_indices(
            [index for index, graph in enumerate(graphs) for _ in graph.nodes], device
        ),
        phrase_token_spans=_to_indices(captions.core_spans, device, 2),
        phrases_per_image=presence_features.class_queries.counts_per_image,
        query_embeddings=embeddings,
        phrase_flags=torch.tensor(list(map(_compute_phrase_flags, nodes)), dtype=torch.float, device=device),
    )
    return ModelInputs(
        images=_collate_images(images, device),
        text=text,
        graph=captions.build_graph_inputs(device),
        constraints=captions.build_constraints(nodes, device),
        backbone_logits=torch.cat([pad(values, (0, region_count - values.shape[-1])) for values in logits]),
        presence_features=presence_features,
    )


def build_presence_features(
    images: Sequence[ImageEmbedding],
    queries_per_image: Sequence[Sequence[PhraseQueries]],
    query_builder: QueryBuilder,
    embed: TextEmbedder,
) -> tuple[Tensor, list[Tensor], PresenceFeatures]:
    """Score each image's queries with the backbone.

    Return the (P, QUERY_COUNT, text_dim) embeddings, each image's (P_i, QUERY_COUNT, N) logits, and the
    inputs of the presence head.
    """
    embeddings = embed_queries([texts for group in queries_per_image for texts in group], embed)
    embeddings, top_k = embeddings.to(images[0].logit_bias.device), TOP_LOGIT_RANKS[-1] + 1
    all_logits, pooled_features, global_features, top_logits = [], [], [], []
    for image, queries in zip(images, embeddings.split(list(map(len, queries_per_image))), strict=True):
        all_logits.append(logits := image.compute_logits(queries[..., : image.class_embeddings.shape[1]]))
        weights, indices = logits.mean(1).topk(top_k)
        pooled_features.append(
            (weights.softmax(1)[:, None] @ image.patch_features[indices].float()).squeeze(1)
        )
        global_features.append(image.global_feature.expand(len(queries), -1))
        top_logits.append(logits.topk(top_k).values[..., list(TOP_LOGIT_RANKS)].flatten(1))
    nouns = [[noun for _, _, noun in group] for group in queries_per_image]
    features = PresenceFeatures(
        query_embeddings=embeddings.mean(1),
        pooled_patch_features=torch.cat(pooled_features),
        global_features=torch.cat(global_features),
        top_logits=torch.cat(top_logits),
        class_queries=query_builder.build_class_queries(images, nouns, embeddings[:, 2]),
    )
    return embeddings, all_logits, features


def build_color_constraints(nodes: Sequence[Node], device: torch.device) -> ColorConstraints:
    colors = [(index, color) for index, node in enumerate(nodes) for color in node.colours]
    accepted = np.array([[name in color.shades for name in COLOURS] for _, color in colors], bool)
    return ColorConstraints(
        phrase_indices=_to_indices([index for index, _ in colors], device),
        accepted_colors=torch.from_numpy(accepted).to(device).view(-1, len(COLOURS)),
        is_negated=torch.tensor([color.denied for _, color in colors], dtype=torch.bool, device=device),
    )


def _collate_images(images: Sequence[ImageEmbedding], device: torch.device) -> ImageInputs:
    pixels = [image.pixels for image in images if image.pixels is not None]
    sizes = [[side / max(image.image_size) for side in image.image_size] for image in images]
    valid_masks = [torch.ones_like(image.logit_bias, dtype=torch.bool) for image in images]
    return ImageInputs(
        patch_features=pad_sequence([image.patch_features for image in images], batch_first=True).float(),
        boxes=pad_sequence([image.boxes for image in images], batch_first=True),
        patch_boxes=pad_sequence([image.patch_boxes for image in images], batch_first=True),
        valid_mask=pad_sequence(valid_masks, batch_first=True),
        global_features=torch.stack([image.global_feature for image in images]),
        relative_sizes=torch.tensor(sizes, device=device),
        pixels=torch.stack(pixels) if pixels else None,
    )


def _to_indices(values: Sequence[object], device: torch.device, *row_shape: int) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64)).view(-1, *row_shape).to(device)


def _pad_tokens(sequences: list[list[int]], device: torch.device) -> TokenSequences:
    lengths = list(map(len, sequences))
    tokens = np.zeros((len(sequences), max([1, *lengths])), np.int64)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    return TokenSequences(torch.from_numpy(tokens).to(device), torch.tensor(lengths, dtype=torch.long))


def _compute_phrase_flags(node: Node) -> list[float]:
    log_count = 0 if node.count is None else math.log1p(node.count.least)
    is_exact = node.count is not None and node.count.least == node.count.most
    return [node.every, node.placed, node.denial is not None, log_count, is_exact]


class _RelationRow(NamedTuple):
    edge_index: int
    subject_pair_index: int
    object_pair_index: int
    relation_type: int
    is_negated: bool
    relation_index: int


class _PartOf(NamedTuple):
    part: int
    whole: int
    is_possessive: bool


class _CaptionCollator:
    """Accumulates the tokens and edges of captions as flat lists, with batch-wide phrase indices."""

    def __init__(self, backbone: Backbone, cut: set[frozenset[int]], mask_relations: bool) -> None:
        self._tokenize, self._cut, self._mask_relations = cache(backbone.tokenize), cut, mask_relations
        self.token_rows: dict[int, int] = {}
        """The row in `TextInputs.token_embeddings` of each of the backbone's token ids."""
        self.caption_tokens: list[list[int]] = []
        self.phrase_tokens: list[list[int]] = []
        self.core_spans: list[tuple[int, int]] = []
        self._edges: list[tuple[int, int]] = []
        self._is_parsed: list[bool] = []
        self._triples: list[list[int]] = []
        self._pairs: list[tuple[int, int]] = []
        self._pair_offsets: list[int] = []
        self._relations: list[_RelationRow] = []
        self._relation_tokens: list[list[int]] = []
        self._distinct_pairs: list[tuple[int, int]] = []
        self._parts: list[_PartOf] = []

    def add_graph(self, graph: CaptionGraph) -> None:
        base = len(self.phrase_tokens)
        tokens = self._add_phrases(graph)
        self.caption_tokens.append(masked_tokens := list(tokens))
        cores = [tokens[first : last + 1] for first, last in self.core_spans[base:]]
        pair_indices = self._add_pairs(graph, base)
        for index, relation in enumerate((*graph.relations, *iter_same_category_edges(graph))):
            subject, target = relation.subject, relation.object
            relation_tokens = self._get_token_rows(self._tokenize(relation.text).ids)
            if self._mask_relations and relation.link in _MASKED_RELATION_TYPES:
                (_, last), (first, _) = sorted(
                    (self.core_spans[base + subject], self.core_spans[base + target])
                )
                for position in range(last + 1, first):
                    if tokens[position] in relation_tokens:
                        masked_tokens[position] = self._get_token_rows([0])[0]
            if (subject, target) not in pair_indices:
                continue
            is_parsed = index < len(graph.relations)
            if is_parsed and NOT_VISUAL not in (graph.nodes[subject].category, graph.nodes[target].category):
                rows = len(self._edges), pair_indices[subject, target], pair_indices[target, subject]
                self._relations.append(
                    _RelationRow(*rows, RELATION_TYPES.index(relation.link), relation.denied, index)
                )
                self._relation_tokens.append(relation_tokens)
                self._add_part(graph, relation, base)
            self._is_parsed.append(is_parsed)
            self._triples.append(cores[subject] + relation_tokens + cores[target])
            self._edges.append((base + subject, base + target))
        self._distinct_pairs += [(base + a, base + b) for a, b in graph.distinct if (a, b) in pair_indices]

    def build_graph_inputs(self, device: torch.device) -> GraphInputs:
        edges = _to_indices(self._edges, device, 2)
        relations = _to_indices(self._relations, device, len(_RelationRow._fields))
        return GraphInputs(
            edges=edges,
            is_parsed=_to_indices(self._is_parsed, device).bool(),
            triples=_pad_tokens(self._triples, device),
            pairs=_to_indices(self._pairs, device, 2),
            pair_offsets=_to_indices(self._pair_offsets, device),
            relation_edges=RelationEdges(
                edges=edges[relations[:, 0]],
                edge_indices=relations[:, 0],
                pair_indices=relations[:, 1:3].T.flatten(),
                relation_types=relations[:, 3],
                is_negated=relations[:, 4].bool(),
                tokens=_pad_tokens(self._relation_tokens, device),
                relation_indices=[row.relation_index for row in self._relations],
            ),
        )

    def build_constraints(self, nodes: Sequence[Node], device: torch.device) -> Constraints:
        # Scenery, and objects of different categories such as a man and his suit, can fill one box.
        distinct = [
            (a, b) for a, b in self._distinct_pairs if nodes[a].category == nodes[b].category != "scene"
        ]
        exclusive = [
            (a, b)
            for a, b in distinct
            if nodes[a].category in ("people", "animals") and not (nodes[a].every or nodes[b].every)
        ]
        part_flags = [is_part(node.head) and not node.placed for node in nodes]
        possessive = [row[:2] for row in self._parts if row.is_possessive and is_part(nodes[row.part].head)]
        return Constraints(
            colors=build_color_constraints(nodes, device),
            distinct_pairs=_to_indices(distinct, device, 2),
            exclusive_pairs=_to_indices(exclusive, device, 2),
            is_part=_to_indices(part_flags, device).bool(),
            part_whole_pairs=_to_indices([row[:2] for row in self._parts if part_flags[row.part]], device, 2),
            possessive_pairs=_to_indices(possessive, device, 2),
        )

    def _get_token_rows(self, token_ids: list[int]) -> list[int]:
        return [self.token_rows.setdefault(token, len(self.token_rows)) for token in token_ids]

    def _add_phrases(self, graph: CaptionGraph) -> list[int]:
        """Record each node's tokens and core span, and return the caption's tokens."""
        encoding = self._tokenize(graph.caption)
        tokens = self._get_token_rows(encoding.ids or [0])
        starts, ends = zip(*encoding.offsets or [(0, 0)], strict=True)

        def find_token_span(start: int, end: int) -> tuple[int, int]:
            first = min(bisect_right(ends, start), len(tokens) - 1)
            return first, max(first, bisect_left(starts, end) - 1)

        for node in graph.nodes:
            first, last = find_token_span(node.start, node.end)
            self.phrase_tokens.append(tokens[first : last + 1])
            self.core_spans.append(find_token_span(*node.core))
        return tokens

    def _add_pairs(self, graph: CaptionGraph, base: int) -> dict[tuple[int, int], int]:
        """Record every ordered pair of nodes that is not cut, and return the index of each."""
        order = sorted(range(len(graph.nodes)), key=lambda node: graph.nodes[node].core)
        pair_indices = {}
        for (receiver_position, receiver), (sender_position, sender) in permutations(enumerate(order), 2):
            if frozenset((base + receiver, base + sender)) not in self._cut:
                pair_indices[receiver, sender] = len(self._pairs)
                self._pairs.append((base + receiver, base + sender))
                self._pair_offsets.append(sender_position - receiver_position)
        return pair_indices

    def _add_part(self, graph: CaptionGraph, relation: Relation, base: int) -> None:
        if relation.denied or relation.link not in ("of", "has"):
            return
        is_of = relation.link == "of"
        part, whole = (relation.subject, relation.object) if is_of else (relation.object, relation.subject)
        contains_whole = graph.nodes[part].start <= graph.nodes[whole].start < graph.nodes[part].end
        self._parts.append(_PartOf(base + part, base + whole, is_of or contains_whole))
