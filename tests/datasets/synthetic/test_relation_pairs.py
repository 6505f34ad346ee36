import pytest

from grounding.datasets.synthetic.relation_pairs import find_between_pairs, find_relation_pairs
from helpers.datasets import DOG, LEFT_PERSON, RIGHT_PERSON, UMBRELLA


def get_relation_splits(instances, noun, landmark_noun):
    return {
        pair.link: (pair.positives, pair.negatives)
        for pair in find_relation_pairs(instances, noun, landmark_noun)
    }


@pytest.mark.parametrize(
    ("landmark_noun", "box", "link", "positive", "negative"),
    [
        ("umbrella", UMBRELLA, "has", LEFT_PERSON, RIGHT_PERSON),
        ("dog", DOG, "left", LEFT_PERSON, RIGHT_PERSON),
        ("dog", DOG, "right", RIGHT_PERSON, LEFT_PERSON),
        ("dog", (32, 70, 44, 100), "nearest", LEFT_PERSON, RIGHT_PERSON),
        ("dog", (32, 70, 44, 100), "farthest", RIGHT_PERSON, LEFT_PERSON),
        ("bus", (60, 0, 140, 110), "inside", RIGHT_PERSON, LEFT_PERSON),
    ],
)
def test_find_relation_pairs_splits_two_people(landmark_noun, box, link, positive, negative):
    assert get_relation_splits(
        {"person": [LEFT_PERSON, RIGHT_PERSON], landmark_noun: [box]}, "person", landmark_noun
    )[link] == ((positive,), (negative,))


def test_find_relation_pairs_skips_ambiguous_relations():
    assert "has" not in get_relation_splits(
        {"person": [LEFT_PERSON, RIGHT_PERSON], "umbrella": [(0, 0, 100, 40)]}, "person", "umbrella"
    )
    assert "nearest" not in get_relation_splits(
        {"person": [LEFT_PERSON, RIGHT_PERSON], "dog": [DOG]}, "person", "dog"
    )
    assert not get_relation_splits(
        {"person": [LEFT_PERSON, RIGHT_PERSON], "dog": [DOG, UMBRELLA]}, "person", "dog"
    )


def test_find_between_pairs_selects_middle_instance():
    instances = {"cup": [DOG, (120, 0, 130, 10)], "man": [LEFT_PERSON], "woman": [RIGHT_PERSON]}
    (pair,) = find_between_pairs(instances, "cup", "woman", "man")
    assert pair.positives == (DOG,)
