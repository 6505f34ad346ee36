import pytest

from grounding.language.graph import (
    RELATION_TYPES,
)
from grounding.language.lexicon import read_data_lines
from helpers.language import (
    format_relation_types,
    parse_both_ways,
)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a man in a coat", "man has coat"),
        ("a man dressed in black", "man has black"),
        ("girl red shirt", "girl has shirt"),
        ("a man carrying a box", "man has box"),
        ("a man with an umbrella", "man has umbrella"),
        ("a man with a dog", "man near dog"),
        ("a cat in a box", "cat inside box"),
        ("a man standing in a kitchen", "man inside kitchen"),
        ("a hat worn by a man", "hat of man"),
        ("a cup on a table", "cup on table"),
        ("a cat on top of a piano", "cat on piano"),
        ("a cat sitting on a chair", "cat touches chair"),
        ("a horse ridden by a girl", "horse touches girl"),
        ("a cow grazing beside a fence", "cow near fence"),
        ("a cup on the right side of a laptop", "cup right laptop"),
        ("a lamp hanging over a table", "lamp above table"),
        ("the cat directly under the table", "cat below table"),
        ("a man standing in front of a bus", "man front bus"),
        ("a man behind a bus", "man behind bus"),
        ("the closest person to the horse", "person nearest horse"),
        ("the cup between the laptop and the mouse", "cup between laptop, cup between mouse"),
        ("a man talking on a phone", "man other phone"),
        ("a boy looking at a dog", "boy other dog"),
        ("a man on the left", "man other left"),
    ],
)
def test_parse_classifies_relations(parser, caption, expected):
    for graph in parse_both_ways(parser, caption):
        assert format_relation_types(graph) == set(expected.split(", "))


def test_templates_cover_exactly_the_relation_types():
    assert {line.split()[0] for line in read_data_lines("relation_templates.txt")} == set(RELATION_TYPES)
