import pytest

from grounding.language.graph import (
    iter_same_category_edges,
    sort_coordinated_lists,
)


def test_to_networkx_keeps_nodes_and_edges(parser):
    graph = parser.parse("the man on the left").to_networkx()
    assert list(graph.nodes(data="asked")) == [(0, True), (1, False)]
    assert list(graph.edges(data="text")) == [(0, 1, "on")]


def test_shift_spans_moves_every_span(parser):
    caption = "a man without two red hats"
    node = parser.parse(caption).nodes[1].shift_spans(3)
    spans = (node.start, node.end), node.core, node.colours[0].span, node.count.span, node.denial
    expected = ["two red hats", "two red hats", "red", "two", "without two red hats"]
    assert [f"...{caption}"[slice(*span)] for span in spans] == expected


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a van, a minivan and a taxi", "a minivan, a taxi and a van"),
        ("A woman with a scarf and a bag.", "A woman with a bag and a scarf."),
        ("A woman in a hat and a boy in a cap", "A woman in a hat and a boy in a cap"),
        ("A woman hands a man a book", "A woman hands a man a book"),
    ],
)
def test_sort_coordinated_lists_sorts_only_lists_and_updates_spans(parser, caption, expected):
    graph = parser.parse(caption)
    sorted_graph = sort_coordinated_lists(graph)
    assert sorted_graph.caption == expected
    assert [sorted_graph.caption[node.start : node.end] for node in sorted_graph.nodes] == [
        node.text for node in graph.nodes
    ]


def test_same_category_edges_skip_related_pairs(parser):
    graph = parser.parse("A woman hugs a boy. A man sits on a bench.")
    pairs = [
        (graph.nodes[edge.subject].head, graph.nodes[edge.object].head)
        for edge in iter_same_category_edges(graph)
    ]
    assert pairs == [("woman", "man"), ("boy", "man")]
