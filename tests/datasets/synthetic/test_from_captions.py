"""The synthetic examples that are derived from an image's labeled captions."""

from pathlib import Path
from random import Random

import pytest

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample, ParsedExample, normalize_target_boxes
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler
from grounding.datasets.synthetic.expressions import (
    find_position_words,
    flip_example,
    group_instances_by_noun,
    make_examples,
)
from grounding.language.parser import Parser
from grounding.preprocessing.queries import QueryBuilder

LEFT, MIDDLE, RIGHT = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)


@pytest.fixture(scope="module")
def make_sample():
    parser = Parser.load()

    def make_sample(file_name, caption, boxes_by_phrase):
        labels = tuple(
            Label(caption.index(text), caption.index(text) + len(text), tuple(boxes))
            for text, boxes in boxes_by_phrase.items()
        )
        graph = parser.parse(caption, [(label.start, label.end) for label in labels])
        parsed = ParsedExample(Example(Path(file_name), caption, labels), graph)
        return ImageSample((Path(file_name), False), (parsed,) * 3)

    return make_sample


def test_find_position_words_selects_unambiguous_boxes():
    assert dict(find_position_words([RIGHT, LEFT, MIDDLE])) == {
        "left": LEFT,
        "middle": MIDDLE,
        "right": RIGHT,
    }
    assert dict(find_position_words([LEFT, (1, 0, 11, 10)])) == {}
    assert dict(find_position_words([LEFT, (0, 0, 20, 30)]))["big"] == (0, 0, 20, 30)


def test_expressions_name_side_of_their_box(make_sample):
    sample = make_sample("a.jpg", "Two dogs chase a ball", {"Two dogs": [RIGHT, LEFT], "a ball": [MIDDLE]})
    assert group_instances_by_noun(sample) == {"dog": [RIGHT, LEFT], "ball": [MIDDLE]}
    examples = [
        example
        for example in make_examples(sample, Random(0))
        if "left" in example.caption or "right" in example.caption
    ]
    assert len(examples) == 4
    for example in examples:
        assert example.labels[0].boxes == ((LEFT,) if "left" in example.caption else (RIGHT,))


def test_horizontal_flip_swaps_words_and_boxes():
    example = flip_example(Example(Path("a.jpg"), "Left of a bright cup", (Label(8, 20, (LEFT,)),)))
    (label,) = example.labels
    assert example.caption == "right of a bright cup"
    assert example.caption[label.start : label.end] == "a bright cup"
    assert normalize_target_boxes(label.boxes, (50, 10), True)[0].tolist() == pytest.approx([0.8, 0, 1, 1])


def test_absent_phrases_exclude_what_image_may_contain(make_sample):
    samples = [
        make_sample("a.jpg", "A man walks a dog", {"A man": [LEFT], "a dog": [RIGHT]}),
        make_sample(
            "b.jpg",
            "A girl in a hat rides a bicycle",
            {"A girl": [LEFT], "a hat": [MIDDLE], "a bicycle": [RIGHT]},
        ),
        make_sample("c.jpg", "The dogs are just puppies", {"The dogs": [LEFT], "puppies": [LEFT]}),
    ]
    phrases = AbsentPhraseSampler(samples, QueryBuilder()).sample_phrases(samples[0], 20, Random(0))
    assert {text for _, text, _ in phrases} == {"a bicycle"}
