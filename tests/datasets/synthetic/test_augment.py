from random import Random

import pytest

from grounding.datasets.synthetic.augment import augment_captions, make_false_color_pairs, make_part_examples
from helpers.datasets import LEFT_PERSON, RIGHT_PERSON, load_parser, make_phrase_sample, make_sentence_sample

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_men():
    spans = [(0, 5), (9, 18), (28, 33), (37, 47)]
    boxes = [LEFT_PERSON, (5, 20, 25, 35), RIGHT_PERSON, (75, 20, 95, 35)]
    return make_sentence_sample("A man in a red hat talks to a man in a blue hat", spans, boxes)


def test_augment_captions_selects_by_possession_and_negation(two_men):
    by_caption = {
        example.caption: example
        for seed in range(10)
        for example in augment_captions(two_men, [], 20, Random(seed))
    }
    assert by_caption["the hat that is not blue"].labels[0].boxes == ((5, 20, 25, 35),)
    hat_examples = [
        example
        for caption, example in by_caption.items()
        if "red hat" in caption and len(example.labels) == 2
    ]
    negations = [load_parser().parse(example.caption).relations[0].denied for example in hat_examples]
    assert set(negations) == {True, False}
    assert [example.labels[0].boxes for example in hat_examples] == [
        (RIGHT_PERSON if is_negated else LEFT_PERSON,) for is_negated in negations
    ]


def test_false_color_pairs_use_unmentioned_color(two_men):
    false_examples = [
        example
        for seed in range(30)
        for _, example in make_false_color_pairs(two_men.examples[0], two_men, Random(seed))
    ]
    phrases = {example.caption[example.labels[0].start : example.labels[0].end] for example in false_examples}
    assert "a green hat" in phrases
    assert phrases.isdisjoint({"a red hat", "a blue hat"})


def test_part_examples_require_single_whole():
    sample = make_phrase_sample("A dog wags its tail", "A dog", "its tail")
    by_caption = {
        example.caption: example.labels[0].boxes
        for seed in range(20)
        for example in make_part_examples(sample, 2, Random(seed))
    }
    assert by_caption["the dog's tail"] == by_caption["dog tail"] == ((1, 0, 9, 9),)
    assert not make_part_examples(
        make_phrase_sample("A man bites a dog on the ear", "A man", "a dog", "the ear"), 2, Random(0)
    )
