import pytest

from grounding.language.colours import colours_in
from grounding.language.graph import (
    COLOURS,
)
from grounding.language.lexicon import read_data_lines
from helpers.language import (
    format_shades,
    parse_both_ways,
)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a white horse", "white"),
        ("a dark blue car", "blue"),
        ("a navy jacket", "blue"),
        ("a silver car", "grey/white"),
        ("a reddish brown cow", "red/brown"),
        ("a red-colored car", "red"),
        ("a black and white cat", "black white"),
        ("a black-and-white cat", "black white"),
        ("a red or blue cup", "red/blue"),
        ("an orange cat", "orange"),
        ("an olive jacket", "green/brown"),
        ("a yellow jacket", "yellow"),
        ("a black cat", "black"),
        ("the blue one", "blue"),
        ("red shirt left", "red"),
        ("a bunch of red flowers", "red"),
        ("the car is red", "red"),
        ("the car is dark blue", "blue"),
        ("Is the car red?", "red"),
        ("the car next to the bus is red", "red"),
        ("the man's shirt is blue", "blue"),
        ("the cat that is not orange", "!orange"),
        ("the shirt is not red but blue", "!red blue"),
        ("the dog with a red collar", ""),
        ("the brown dog's ear", ""),
        *(
            (caption, "")
            for caption in ("a red-haired girl", "a blue eyed cat", "a white man", "black woman")
        ),
        *((caption, "") for caption in ("an orange", "the orange", "orange juice", "an orange slice")),
        *((caption, "") for caption in ("a black bear", "white wine", "green beans", "olive oil")),
        *((caption, "") for caption in ("a Red Sox cap", "a Blue Jays cap")),
    ],
)
def test_parse_finds_colors(parser, caption, expected):
    for graph in parse_both_ways(parser, caption):
        assert format_shades(graph.nodes[0].colours) == expected


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a man in red", "red"),
        ("a man in orange", "orange"),
        ("a cat that isn't dark grey", "isn't dark grey"),
    ],
)
def test_color_span_covers_its_words(parser, caption, expected):
    (color,) = parser.parse(caption).nodes[-1].colours
    assert caption[slice(*color.span)] == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("red cup", "red"),
        ("Dark_Blue_Car", "blue"),
        ("cup with a red handle", ""),
        *((name, "") for name in ("orange", "black bear", "white man", "", "?")),
    ],
)
def test_colours_in_reads_class_name(name, expected):
    assert format_shades(colours_in(name)) == expected


def test_color_names_cover_exactly_the_color_classes():
    assert {shade for line in read_data_lines("colors.txt") for shade in line.split()[1:]} == set(COLOURS)
