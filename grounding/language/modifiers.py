"""Finds the verbs and adjectives that modify each node, other than those that `Node` has a field for."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from grounding.language import word_lists as lists
from grounding.language.graph import NOT_VISUAL, CaptionGraph, Node, Span
from grounding.language.lexicon import is_inflected_verb, lookup_entry

_WORD_PATTERN = re.compile(r"\w[\w-]*")
_NON_MODIFIERS = (
    lists.FUNCTION_WORDS
    | lists.SELECTORS
    | lists.FILLERS
    | lists.FILLER_ADVERBS
    | lists.make_word_set("all every each other close outside please thanks thank show can could would will")
)


class Modifier(NamedTuple):
    """One word that describes an object's appearance or action."""

    node: int
    """The index of the node that it modifies."""
    span: Span
    word: str
    """In lower case."""


@lru_cache(maxsize=64)
def find_modifiers(graph: CaptionGraph) -> Sequence[Modifier]:
    """Return the modifiers in caption order: "sits" and "wooden" in "a man sits on a wooden bench".

    Negated phrases and relations have none. Words of position and possession are not modifiers.
    """
    caption, nodes = graph.caption, graph.nodes
    order = sorted(range(len(nodes)), key=lambda index: nodes[index].core)
    matches = [(index, span) for index in order for span in find_adjectives(caption, nodes[index])]
    parsed_spans = {span for node in nodes for span in (*_get_attribute_spans(node), node.denial) if span}
    parsed_mask = _mask_spans(caption, parsed_spans)
    first_incoming = {edge.object: edge for edge in reversed(graph.relations)}
    for index, next_index in zip(order, [*order[1:], None], strict=True):
        edge = None if next_index is None else first_incoming.get(next_index)
        end = len(caption) if next_index is None else nodes[next_index].core[0]
        clause_subject = index
        while clause_subject in first_incoming:
            parent = first_incoming[clause_subject].subject
            if nodes[parent].core >= nodes[clause_subject].core:
                break
            clause_subject = parent
        for match in _WORD_PATTERN.finditer(caption, nodes[index].core[1], end):
            text = match[0].lower()
            if text in lists.NEGATIONS or caption[match.start() - 1] in "'’":
                break
            node_index = clause_subject
            if edge is not None and match[0] in edge.text.split():
                if edge.denied or edge.link in ("has", "of"):
                    continue
                node_index = edge.subject
            if _is_modifier(text) and not any(parsed_mask[match.start() : match.end()]):
                matches.append((node_index, match.span()))
    return [
        Modifier(index, span, caption[slice(*span)].lower())
        for index, span in sorted(matches, key=lambda match: match[1])
        if nodes[index].category != NOT_VISUAL and not nodes[index].denial
    ]


def find_adjectives(caption: str, node: Node) -> list[Span]:
    """Return the adjectives before the head noun: "wooden" in "two brown wooden benches"."""
    attribute_mask, spans = _mask_spans(caption, _get_attribute_spans(node)), []
    for match in list(_WORD_PATTERN.finditer(caption, *node.core))[:-1]:
        text, (start, end) = match[0].lower(), match.span()
        if text in node.head.split():
            break
        entry = lookup_entry(text)
        is_adjective = "-" in text or entry.adjective >= max(1, entry.noun)
        if is_adjective and text not in _NON_MODIFIERS and not any(attribute_mask[start:end]):
            spans.append((start, end))
    return spans


def find_noun_start(caption: str, node: Node) -> int:
    """Return the offset in the node's core that follows its adjectives, colors and count."""
    core_start, core_end = node.core
    spans = find_adjectives(caption, node) + _get_attribute_spans(node)
    return max((end for _, end in spans if core_start < end < core_end), default=core_start)


def _is_modifier(word: str) -> bool:
    """Return whether `word` is a verb or an adjective that is not only spatial."""
    if word in _NON_MODIFIERS:
        return False
    entry = lookup_entry(word)
    return is_inflected_verb(word) or entry.verb + entry.adjective > entry.noun / 2


def _mask_spans(caption: str, spans: Iterable[Span]) -> bytearray:
    """Return 1 for each character of `caption` that is in one of `spans`, and 0 for the others."""
    mask = bytearray(len(caption))
    for start, end in spans:
        mask[start:end] = b"\1" * (end - start)
    return mask


def _get_attribute_spans(node: Node) -> list[Span]:
    return [color.span for color in node.colours] + ([node.count.span] if node.count else [])
