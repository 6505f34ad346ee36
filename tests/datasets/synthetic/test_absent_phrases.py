from random import Random

import pytest

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler
from grounding.preprocessing.queries import QueryBuilder
from helpers.datasets import DOG, IMAGE, make_phrase_sample


@pytest.mark.slow
def test_hard_negatives_are_absent_and_share_category():
    samples = [
        make_phrase_sample(f"{subject} stands next to {landmark}", subject, landmark)
        for subject, landmark in (("a man", "a dog"), ("a woman", "a cat"), ("a worker", "a bicycle"))
    ]
    sampler = AbsentPhraseSampler(samples, QueryBuilder())
    assert {text for text, _, _ in sampler.sample_hard_negatives(samples[0], 40, Random(0))} == {
        "a woman",
        "a cat",
    }
    inventory = Example(IMAGE, "cat\nperson", (Label(0, 3, (DOG,)),), inventory=True)
    negatives = sampler.sample_hard_negatives(
        ImageSample((IMAGE, False), (), inventory=inventory), 40, Random(0)
    )
    assert {text for text, _, _ in negatives} == {"a man", "a woman", "a worker"}
