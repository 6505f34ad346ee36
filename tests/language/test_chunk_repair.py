import pytest

from helpers.language import (
    COCO_NAMES,
)


@pytest.mark.parametrize(
    ("preposition", "relation_type"),
    [
        ("to the left of", "left"),
        ("closest to", "nearest"),
        ("farthest from", "farthest"),
        ("furthest away from", "farthest"),
    ],
)
def test_spatial_preposition_separates_any_two_class_names(parser, preposition, relation_type):
    pairs = list(zip(COCO_NAMES, COCO_NAMES[37:] + COCO_NAMES[:37], strict=True))
    for pair, graph in zip(
        pairs, parser.parse_many((f"the {a} {preposition} the {b}", None) for a, b in pairs), strict=True
    ):
        assert [node.text for node in graph.nodes] == [f"the {name}" for name in pair]
        assert [(edge.subject, edge.link, edge.object) for edge in graph.relations] == [(0, relation_type, 1)]
        assert not any(node.placed or node.colours for node in graph.nodes)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("the torque wrenches next to the hammer", "the torque wrenches"),
        ("three paint brushes in a jar", "three paint brushes"),
        ("two cable ties on a desk", "two cable ties"),
        ("the dog paddles in a lake", "the dog"),
        ("the water falls over rocks", "the water"),
    ],
)
def test_plural_noun_is_distinguished_from_verb(parser, caption, expected):
    assert parser.parse(caption).nodes[0].text == expected
