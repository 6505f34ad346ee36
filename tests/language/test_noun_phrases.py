import pytest

from helpers.language import (
    PHRASE_CASES,
    assert_valid_graph,
    format_relation_types,
    get_phrase_texts,
    parse_both_ways,
)


@pytest.mark.parametrize(("caption", "expected"), PHRASE_CASES)
def test_parse_finds_phrases(parser, caption, expected):
    graph = parser.parse(caption)
    assert_valid_graph(graph, caption)
    assert get_phrase_texts(graph) == expected


@pytest.mark.parametrize("subject", ["the man", "the dog", "a teapot"])
@pytest.mark.parametrize(
    "position",
    [
        *("on the left", "on the right", "in the middle", "in the background", "in the foreground"),
        *("in front", "on top", "at the bottom", "in the corner", "on the left side", "on the far right"),
        *("in the top left corner", "on the right of the picture"),
    ],
)
def test_location_is_context_node(parser, subject, position):
    preposition, location = position.split(" ", 1)
    graph = parser.parse(f"{subject} {position}")
    assert get_phrase_texts(graph) == [subject]
    assert [(node.text, node.category) for node in graph.nodes[1:]] == [(location, "notvisual")]
    assert [(edge.subject, edge.text, edge.object) for edge in graph.relations] == [(0, preposition, 1)]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a nurse looks at the camera", ["people", "notvisual"]),
        ("a man with a camera", ["people", "other"]),
        ("a camera", ["other"]),
        ("the camera on the ground", ["other", "scene"]),
        ("goats having fun", ["animals", "notvisual"]),
        ("a picture of a horse", ["notvisual", "animals"]),
        ("a girl in a jacket plays a violin on a bus", ["people", "clothing", "instruments", "vehicles"]),
    ],
)
def test_parse_assigns_categories(parser, caption, expected):
    assert [node.category for node in parser.parse(caption).nodes] == expected


@pytest.mark.parametrize(
    ("caption", "part", "whole", "relation"),
    [
        ("the ear of the dog", "the ear", "the dog", "ear of dog"),
        ("the dog's ear", "ear", "the dog", "dog has ear"),
        ("cup handle", "handle", "cup", "cup has handle"),
        ("the front wheel of the motorcycle", "the front wheel", "the motorcycle", "wheel of motorcycle"),
    ],
)
def test_part_is_phrase_and_whole_is_context_node(parser, caption, part, whole, relation):
    for graph in parse_both_ways(parser, caption):
        assert get_phrase_texts(graph) == [caption]
        assert (caption[slice(*graph.nodes[0].core)], graph.nodes[1].text) == (part, whole)
        assert format_relation_types(graph) == {relation}


@pytest.mark.parametrize("caption", ["a cup of tea", "a head of lettuce", "a glass door", "a steering wheel"])
def test_phrase_without_part_has_no_context_node(parser, caption):
    assert [node.text for node in parser.parse(caption).nodes] == [caption]


@pytest.mark.parametrize("caption", ["hot dog", "a hot dog", "a boy eats two hot dogs"])
def test_compound_overrides_category_of_last_word(parser, caption):
    node = parser.parse(caption).nodes[-1]
    assert (node.head.removesuffix("s"), node.category) == ("hot dog", "other")
