from random import Random

from grounding.datasets.synthetic.expressions import (
    HELD_OUT_CLASSES,
    filter_prominent_instances,
    group_instances_by_noun,
    make_count_examples,
    make_relation_examples,
)
from grounding.datasets.synthetic.templates import NEGATED_RELATION_TEMPLATES, RELATION_TEMPLATES
from grounding.evaluation.caption_probes import RELATION_PAIRS
from helpers.datasets import IMAGE, LEFT_PERSON, RIGHT_PERSON, UMBRELLA, make_phrase_sample


def test_relation_examples_exclude_held_out_templates_and_classes():
    training_templates = {
        template
        for templates_by_link in (RELATION_TEMPLATES, NEGATED_RELATION_TEMPLATES)
        for templates in templates_by_link.values()
        for template in templates
    }
    assert training_templates.isdisjoint(
        template for *_, unseen in RELATION_PAIRS.values() for template in unseen
    )
    instances = {
        "person": [LEFT_PERSON, RIGHT_PERSON],
        "umbrella": [UMBRELLA],
        "skateboard": [(70, 90, 100, 100)],
    }
    captions = [
        example.caption
        for seed in range(20)
        for example in make_relation_examples(IMAGE, instances, ["suitcase"], 8, Random(seed))
    ]
    assert any("umbrella" in caption for caption in captions)
    assert not any(name in caption for caption in captions for name in HELD_OUT_CLASSES)


def test_count_examples_keep_instances_for_too_high_count():
    by_caption = {
        example.caption: example.labels[0]
        for seed in range(60)
        for example in make_count_examples(IMAGE, {"dog": [LEFT_PERSON, RIGHT_PERSON]}, Random(seed))
    }
    assert by_caption["two dogs"].boxes == by_caption["three dogs"].boxes == (LEFT_PERSON, RIGHT_PERSON)
    assert (by_caption["a dog"].accepts_any_box, by_caption["all dogs"].accepts_any_box) == (True, False)


def test_filter_prominent_instances_drops_background_and_small_nouns():
    instances = {"person": [LEFT_PERSON, (0, 0, 2, 2)], "cup": [(0, 0, 6, 6), (9, 9, 13, 13)]}
    assert filter_prominent_instances(instances, (100, 100)) == {"person": [LEFT_PERSON]}


def test_group_instances_by_noun_order_is_independent_of_hash_seed():
    for noun in ("man", "woman", "boy", "girl", "child", "worker", "player", "lady"):
        sample = make_phrase_sample(f"a {noun} sleeps", f"a {noun}")
        assert list(group_instances_by_noun(sample)) == [noun, "person"]
