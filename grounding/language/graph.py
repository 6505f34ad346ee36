"""The linguistic graph of LSPN §3.1: a caption's phrases and the relations between them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, get_args

from grounding.language.english import is_english

if TYPE_CHECKING:
    import networkx as nx

NOT_VISUAL = "notvisual"
CATEGORIES: tuple[str, ...] = (
    "people",
    "clothing",
    "bodyparts",
    "animals",
    "vehicles",
    "instruments",
    "scene",
    "other",
    NOT_VISUAL,
)
COLOURS = ("black", "white", "grey", "brown", "red", "orange", "yellow", "green", "blue", "purple", "pink")
"""The color classes of the models."""

Span = tuple[int, int]
"""A half-open range of character offsets in the caption."""

RelationType = Literal[
    "other",  # A relation that the models cannot verify: "watching", "talking to".
    "has",  # The subject wears, holds or carries the object, or the object is a part of it.
    "of",  # The inverse of "has": "the ear of the dog", "a hat worn by a man".
    "on",
    "touches",  # A verb that implies contact: "riding", "petting", "sitting on".
    "inside",
    "near",
    "left",
    "right",
    "above",
    "below",
    "front",
    "behind",
    "between",
    "nearest",
    "farthest",
]
RELATION_TYPES: tuple[RelationType, ...] = get_args(RelationType)

_LIST_SEPARATOR_PATTERN = re.compile(r"\s*(?:[,;.&\n]|and|or)(?:[\s,;.&]|and|or)*", re.IGNORECASE)
_EDGE_CATEGORIES = ("people", "animals", "clothing")
_MAX_CATEGORY_EDGES_PER_NODE = 4
"""Keeps the number of same-category edges linear in the number of phrases."""


@dataclass(frozen=True)
class ColorAttribute:
    """A color that the caption asserts or negates for an object."""

    span: Span
    """The color's words, including any negation: "dark blue", "not orange"."""
    shades: tuple[str, ...]
    """The members of `COLOURS` that satisfy it: one for "navy", two for "turquoise"."""
    denied: bool = False


@dataclass(frozen=True)
class Count:
    """The inclusive bounds on the number of instances that a phrase states."""

    span: Span
    least: int
    most: int | None
    """`None` if there is no upper bound: "several", "at least three"."""


@dataclass(frozen=True)
class Node:
    """A phrase. All ranges are half-open character offsets in the caption."""

    start: int
    end: int
    text: str
    """Always `caption[start:end]`."""
    category: str
    """One of `CATEGORIES`."""
    core: Span
    """The head noun's phrase: "the woman" in "the woman in a red coat". `(start, end)` in a simple phrase."""
    head: str
    """The head noun in lower case, which may be a compound: "hot dog"."""
    colours: tuple[ColorAttribute, ...] = ()
    """A conjunction: "a black and white cat" has two."""
    count: Count | None = None
    every: bool = False
    """Whether it refers to all instances: a bare noun, a plural, "every", "each" or "all"."""
    placed: bool = False
    """Whether position, order or size selects the instance: "on the left", "second", "bigger"."""
    denial: Span | None = None
    """If the caption says that the object is absent, the range from the negation through the phrase."""
    taught: str = ""
    """The name of the taught word that is its head noun, if any."""

    def shift_spans(self, offset: int) -> Node:
        """Return a copy with `offset` added to all character offsets."""

        def shift_span(span: Span) -> Span:
            return span[0] + offset, span[1] + offset

        return replace(
            self,
            start=self.start + offset,
            end=self.end + offset,
            core=shift_span(self.core),
            colours=tuple(replace(color, span=shift_span(color.span)) for color in self.colours),
            count=self.count and replace(self.count, span=shift_span(self.count.span)),
            denial=self.denial and shift_span(self.denial),
        )


@dataclass(frozen=True)
class Relation:
    """A directed edge. `subject` and `object` are node indices."""

    subject: int
    object: int
    text: str
    link: RelationType = field(default="other", compare=False, repr=False)
    """The relation type, ignoring negation: "without" is "has"."""
    denied: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True)
class CaptionGraph:
    """A parsed caption.

    `nodes[:asked]` are the phrases to ground: the given spans in their order, or else the parser's phrases
    in caption order. `nodes[asked:]` are context nodes.
    """

    caption: str
    nodes: tuple[Node, ...]
    relations: tuple[Relation, ...]
    asked: int
    distinct: tuple[tuple[int, int], ...] = ()
    """Pairs of nodes that cannot be the same object: "a man and a woman", "a dog chases another dog"."""
    listed: bool = False
    """Whether the caption only lists class names: "cup, red spoon", "find all dogs". A `core` is a name."""
    reworded: CaptionGraph | None = field(default=None, repr=False)
    """If the caption has taught words, the graph of the caption with their placeholder nouns."""

    @cached_property
    def english(self) -> bool:
        return is_english((self.reworded or self).caption)

    @property
    def asked_relations(self) -> list[Relation]:
        """The relations that involve no context node."""
        return [edge for edge in self.relations if max(edge.subject, edge.object) < self.asked]

    def to_networkx(self) -> nx.DiGraph:
        """Convert to a graph of node indices with `text`, `category` and `asked`. Edges have `text`."""
        import networkx as nx

        graph = nx.DiGraph()
        for index, node in enumerate(self.nodes):
            graph.add_node(index, text=node.text, category=node.category, asked=index < self.asked)
        for relation in self.relations:
            graph.add_edge(relation.subject, relation.object, text=relation.text)
        return graph


def iter_same_category_edges(graph: CaptionGraph) -> Iterator[Relation]:
    """Yield an edge from each node to the following nodes of its category that it has no relation with.

    "A man and a woman" has no relation, but the box of one is evidence against that box for the other.
    """
    related_pairs = {frozenset((relation.subject, relation.object)) for relation in graph.relations}
    order = _sort_node_indices(graph)
    for category in _EDGE_CATEGORIES:
        members = [index for index in order if graph.nodes[index].category == category]
        for next_position, source in enumerate(members, 1):
            for target in members[next_position : next_position + _MAX_CATEGORY_EDGES_PER_NODE]:
                if frozenset((source, target)) not in related_pairs:
                    yield Relation(source, target, "and another")


def sort_coordinated_lists(graph: CaptionGraph) -> CaptionGraph:
    """Sort each list in the caption alphabetically, keeping the node indices.

    This gives the models the same input for "a hat and a bag" and "a bag and a hat".
    """
    caption, nodes = graph.caption, list(graph.nodes)
    for members in _iter_coordinated_lists(graph):
        slots = [graph.nodes[index] for index in members]
        separators = [graph.caption[left.end : right.start] for left, right in pairwise(slots)]
        sorted_members = sorted(members, key=lambda index: nodes[index].text.lower())
        text = ""
        for index, separator in zip(sorted_members, [*separators, ""], strict=True):
            node = nodes[index]
            nodes[index] = node.shift_spans(slots[0].start + len(text) - node.start)
            text += node.text + separator
        caption = caption[: slots[0].start] + text + caption[slots[-1].end :]
    return replace(graph, caption=caption, nodes=tuple(nodes))


def _iter_coordinated_lists(graph: CaptionGraph) -> Iterator[list[int]]:
    """Yield runs of adjacent nodes that have the same relations and only list separators between them."""
    roles: list[set[tuple[int, str, bool]]] = [set() for _ in graph.nodes]
    for relation in graph.relations:
        roles[relation.subject].add((relation.object, relation.text, True))
        roles[relation.object].add((relation.subject, relation.text, False))
    run: list[int] = []
    for index in _sort_node_indices(graph):
        node = graph.nodes[index]
        if sum(other.start < node.end and node.start < other.end for other in graph.nodes) > 1:
            continue  # It overlaps another node, such as a longer given span.
        gap = graph.caption[graph.nodes[run[-1]].end : node.start] if run else ""
        if not (gap and _LIST_SEPARATOR_PATTERN.fullmatch(gap) and roles[index] == roles[run[-1]]):
            if len(run) > 1:
                yield run
            run = []
        run.append(index)
    if len(run) > 1:
        yield run


def _sort_node_indices(graph: CaptionGraph) -> list[int]:
    return sorted(range(len(graph.nodes)), key=lambda index: graph.nodes[index].start)
