import pytest

from helpers.language import (
    COCO_NAMES,
    get_phrase_texts,
)


@pytest.mark.parametrize(
    ("caption", "expected_phrases", "is_list"),
    [
        ("Is there a bicycle in this picture?", ["a bicycle"], False),
        ("Please give the bounding box of the spoon in this image.", ["the spoon"], True),
        ("How many people are there?", ["people"], True),
        ("How many red cars are in the picture?", ["red cars"], True),
        ("find all surfboards", ["all surfboards"], True),
        ("Count the people in the image. Thanks!", ["the people"], True),
        ("Detect: person, traffic light", ["person", "traffic light"], True),
        ("Can you find the man with a hat, please?", ["the man", "a hat"], False),
        ("Which person is holding an umbrella?", ["person", "an umbrella"], False),
        ("Are there any dogs on the sofa?", ["dogs", "the sofa"], False),
        ("Draw a box around the tallest giraffe", ["the tallest giraffe"], False),
        ("cup/spoon/saucer", ["cup", "spoon", "saucer"], True),
        ("teddy_bear; Fire Hydrant\n- t-shirt", ["teddy_bear", "Fire Hydrant", "t-shirt"], True),
        ("1. cat\n2. dog", ["cat", "dog"], True),
        ("cup, spoon and fork", ["cup", "spoon", "fork"], True),
        ("top, skirt, zorblat", ["top", "skirt", "zorblat"], True),
        ("black and white cat", ["black and white cat"], True),
        ("give way sign", ["give way sign"], True),
        ("red, white and blue flag", ["red, white and blue flag"], False),
        ("big, fluffy dog", ["big, fluffy dog"], False),
        ("box of donuts", ["box of donuts"], False),
        ("a cat, a dog", ["a cat", "a dog"], False),
        ("the cat", ["the cat"], False),
        ("left dog", ["left dog"], False),
        ("five skiers", ["five skiers"], False),
        ("cat, no dog", ["cat", "no dog"], False),
        ("dog chases cat", ["dog", "cat"], False),
        ("man riding horse", ["man", "horse"], False),
        ("people walking", ["people"], False),
    ],
)
def test_parse_strips_requests_and_detects_lists(parser, caption, expected_phrases, is_list):
    graph = parser.parse(caption)
    assert (get_phrase_texts(graph), graph.listed) == (expected_phrases, is_list)


@pytest.mark.parametrize("separator", [" . ", ", ", "\n"])
def test_long_list_has_one_node_for_each_name(parser, separator):
    caption = separator.join(COCO_NAMES)
    graph = parser.parse(caption)
    assert graph.listed
    assert [node.text for node in graph.nodes] == COCO_NAMES
    assert all(node.every and not node.colours for node in graph.nodes)
    assert not parser.parse(caption, [(0, 6)]).listed
