import pytest

from helpers.language import (
    parse_both_ways,
)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("three dogs", ("three", 3, 3)),
        ("3 sheep", ("3", 3, 3)),
        ("the two men on the left", ("two", 2, 2)),
        ("twenty-one candles", ("twenty-one", 21, 21)),
        ("a couple of dogs", ("a couple", 2, 3)),
        ("both dogs", ("both", 2, 2)),
        ("several dogs", ("several", 3, None)),
        ("at least three dogs", ("at least three", 3, None)),
        ("more than two dogs", ("more than two", 3, None)),
        ("no more than two dogs", ("no more than two", 0, 2)),
        ("two or three dogs", ("two or three", 2, 3)),
        ("a group of five people", ("five", 5, 5)),
        ("two red car doors", ("two", 2, 2)),
        ("one dog", ("one", 1, 1)),
        ("one dog chases another", ("one", 1, None)),
        *(
            (caption, None)
            for caption in ("a dog", "a pair of shoes", "two pairs of shoes", "a group of men")
        ),
        *((caption, None) for caption in ("number 7", "a 5 year old", "5 year old boys", "the 7 train")),
        ("the bigger of the two dogs", None),
        ("two black and one white dog", None),
    ],
)
def test_parse_finds_count_bounds(parser, caption, expected):
    for graph in parse_both_ways(parser, caption):
        count = graph.nodes[0].count
        assert (count and (caption[slice(*count.span)], count.least, count.most)) == expected


@pytest.mark.parametrize(
    ("caption", "every", "every_with_span", "placed"),
    [
        ("person", True, False, False),
        ("red cup", True, False, False),
        ("top hat", True, False, False),
        ("person with a hat", True, False, False),
        ("the dogs", True, True, False),
        ("five skiers", True, True, False),
        ("every dog on a sofa", True, True, False),
        ("each dog", True, True, False),
        ("a person", False, False, False),
        ("his jeans", False, False, False),
        ("one of the dogs", False, False, False),
        ("the dog closest to the car", False, False, False),
        ("the closest dog to the car", False, False, False),
        ("left dog", False, False, True),
        ("red shirt left", False, False, True),
        ("the dogs on the left", False, False, True),
        ("the second person from the left", False, False, True),
        ("the bigger dog", False, False, True),
        ("the smallest of the cups", False, False, True),
        ("the leftmost cup", False, False, True),
        ("dog closest to camera", False, False, True),
    ],
)
def test_parse_sets_every_and_placed(parser, caption, every, every_with_span, placed):
    parsed_node, span_node = (graph.nodes[0] for graph in parse_both_ways(parser, caption))
    assert (parsed_node.every, span_node.every, parsed_node.placed, span_node.placed) == (
        every,
        every_with_span,
        placed,
        placed,
    )
