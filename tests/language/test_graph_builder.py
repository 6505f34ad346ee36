from unittest.mock import Mock

import pytest

from grounding.errors import GroundingError
from grounding.language import graph_builder
from grounding.language.validation import (
    MAX_PHRASES,
    MAX_RELATIONS,
)
from helpers.language import (
    find_spans,
    format_edges,
    get_phrase_texts,
)


@pytest.mark.parametrize(
    ("caption", "core", "head", "context"),
    [
        ("the woman in a red coat holding a dog", "the woman", "woman", ["a red coat", "a dog"]),
        ("second zebra from left", "second zebra", "zebra", ["left"]),
        ("a photo of a goat", "a goat", "goat", ["a photo"]),
        ("a group of Monks.", "a group of Monks.", "monks", []),
        ("a man's hat", "hat", "hat", ["a man"]),
    ],
)
def test_span_of_whole_expression_is_one_node(parser, caption, core, head, context):
    graph = parser.parse(caption, [(0, len(caption))])
    assert get_phrase_texts(graph) == [caption]
    assert (caption[slice(*graph.nodes[0].core)], graph.nodes[0].head) == (core, head)
    assert [node.text for node in graph.nodes[1:]] == context
    assert format_edges(graph) == format_edges(parser.parse(caption))


def test_spans_keep_order_and_inherit_edges(parser):
    caption = "a tall man in a red hat feeds a goat"
    graph = parser.parse(caption, find_spans(caption, "hat", "tall man", "hat", "feeds"))
    assert [node.text for node in graph.nodes] == ["hat", "tall man", "hat", "feeds", "a goat"]
    assert graph.asked == 4
    assert {(edge.subject, edge.text, edge.object) for edge in graph.relations} == {
        (1, "in", 0),
        (1, "in", 2),
        (1, "feeds", 4),
    }


@pytest.mark.parametrize(
    ("caption", "texts", "expected"),
    [
        ("a gull on the side of a boat", ["a gull", "a boat"], {"gull on the side of boat"}),
        ("a cup of tea", ["a cup", "tea"], {"cup of tea"}),
    ],
)
def test_relation_text_adapts_to_spans(parser, caption, texts, expected):
    assert format_edges(parser.parse(caption, find_spans(caption, *texts))) == expected


def test_context_node_count_is_limited(parser):
    graph = parser.parse("cat, " * 600, [(0, 3)])
    assert (graph.asked, len(graph.nodes)) == (1, 1 + MAX_PHRASES)


@pytest.mark.parametrize(
    ("caption", "is_distinct"),
    [
        ("a man and a woman", True),
        ("a man and a skier", True),
        ("a dog chases another dog", True),
        ("the man on the left and the man on the right", True),
        ("horse . cow", True),
        ("red cup . blue cup", True),
        ("dog, animal", False),
        ("man, skier", False),
        ("an animal and a dog", False),
        ("the man is a chef", False),
        ("a man, a chef, holds a pan", False),
        ("A man sits. The man smiles.", False),
    ],
)
def test_parse_finds_distinct_pairs(parser, caption, is_distinct):
    assert ((0, 1) in parser.parse(caption).distinct) == is_distinct


def test_spans_may_inherit_max_relations(parser):
    graph = parser.parse("a man near a dog", [(0, 5), (11, 16)] * 32)
    assert len(graph.relations) == MAX_RELATIONS


@pytest.mark.parametrize(
    ("caption", "spans", "relation_count"),
    [
        ("a man near a dog", [(0, 5)] * 25 + [(11, 16)] * 41, "1,025"),
        ("a man near a dog", [(0, 5), (11, 16)] * 64, "4,096"),
        ("a man holds " + " and ".join(["a cup"] * 9), [(0, 5), (2, 5)] * 64, "1,152"),
    ],
    ids=["one over", "identical", "overlapping, with context nodes"],
)
def test_too_many_relations_are_rejected_before_they_are_built(
    parser, monkeypatch, caption, spans, relation_count
):
    monkeypatch.setattr(graph_builder, "Relation", spy := Mock())
    with pytest.raises(GroundingError, match=f"{relation_count} relations, and the limit is 1,024"):
        parser.parse(caption, spans)
    spy.assert_not_called()
