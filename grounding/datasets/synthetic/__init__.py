"""Generates synthetic training and evaluation examples from a dataset's labels."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from grounding.datasets.formats.example import Example
from grounding.datasets.samples import ImageSample, SampleBuilder
from grounding.datasets.synthetic.augment import (
    Possession,
    augment_captions,
    iter_possessions,
    make_false_color_examples,
    make_part_examples,
)
from grounding.datasets.synthetic.config import SYNTHETIC_CONFIG
from grounding.datasets.synthetic.expressions import (
    filter_prominent_instances,
    group_instances_by_noun,
    make_count_examples,
    make_examples,
    make_position_examples,
    make_relation_examples,
    sample_up_to,
    to_single_phrase,
)
from grounding.preprocessing.image import read_image_size


class _GeneratedExamples(NamedTuple):
    with_spans: list[Example]
    """The parser is given their labels' spans."""
    without_spans: list[Example]
    """The parser finds their phrases, as it does for a user's caption."""


def add_synthetic_examples(
    samples: Sequence[ImageSample], sample_builder: SampleBuilder, relations: bool
) -> list[ImageSample]:
    """Return `samples` with their `synthetic_examples`, seeded by each image's file name.

    Without `relations`, captioned images get only what a model without a region head can learn from.
    """
    possessions = [
        possession
        for sample in samples
        if relations and sample.has_sentences
        for possession in iter_possessions(sample)
    ]
    generated = [_generate_examples(sample, possessions, relations) for sample in samples]
    with_spans = iter(
        sample_builder.parse_examples([example for group in generated for example in group.with_spans])
    )
    without_spans = iter(
        sample_builder.parse_without_spans(
            [example for group in generated for example in group.without_spans]
        )
    )
    augmented_samples = []
    for sample, group in zip(samples, generated, strict=True):
        parsed = [next(with_spans) for _ in group.with_spans]
        parsed += filter(None, (next(without_spans) for _ in group.without_spans))
        augmented_samples.append(replace(sample, synthetic_examples=tuple(parsed)))
    return augmented_samples


def build_evaluation_samples(examples: Sequence[Example], sample_builder: SampleBuilder) -> list[ImageSample]:
    """Build the samples to evaluate on. An inventory has no captions, so it gets synthetic ones."""
    samples = sample_builder.build_samples(examples)
    inventories = [sample for sample in samples if sample.inventory]
    augmented = iter(add_synthetic_examples(inventories, sample_builder, relations=True))
    return [
        replace(sample, examples=sample.examples + next(augmented).synthetic_examples)
        if sample.inventory
        else sample
        for sample in samples
    ]


def _generate_examples(
    sample: ImageSample, possessions: Sequence[Possession], use_relations: bool
) -> _GeneratedExamples:
    random = Random(sample.view[0].name)
    if sample.inventory is not None:
        return _generate_from_inventory(sample, random)
    if not sample.has_sentences:
        return _GeneratedExamples([], [])
    if not use_relations:
        return _GeneratedExamples(make_examples(sample, random), [])
    return _generate_from_captions(sample, possessions, random)


def _generate_from_inventory(sample: ImageSample, random: Random) -> _GeneratedExamples:
    image, config = sample.view[0], SYNTHETIC_CONFIG
    instances = filter_prominent_instances(sample.instances, read_image_size(image))
    counts = make_count_examples(image, instances or sample.instances, random)
    relations = make_relation_examples(
        image, instances, sample.absent_names, config.inventory_relation_examples, random
    )
    with_spans = make_position_examples(image, instances, config.inventory_position_examples, random)
    with_spans += map(to_single_phrase, relations[: config.inventory_single_phrase_examples])
    return _GeneratedExamples(
        with_spans, relations + sample_up_to(counts, config.inventory_count_examples, random)
    )


def _generate_from_captions(
    sample: ImageSample, possessions: Sequence[Possession], random: Random
) -> _GeneratedExamples:
    image, config = sample.view[0], SYNTHETIC_CONFIG
    expressions = make_examples(sample, random)
    instances = {
        noun: boxes
        for noun, boxes in group_instances_by_noun(sample).items()
        if len(boxes) <= config.max_caption_instances
    }
    if "man" in instances:
        instances.pop("person", None)
    without_spans = augment_captions(sample, possessions, config.caption_augmented_examples, random)
    without_spans += make_relation_examples(image, instances, (), config.caption_relation_examples, random)
    with_spans = sample_up_to(expressions, config.caption_expression_examples, random)
    with_spans += make_false_color_examples(sample, config.caption_false_color_examples, random)
    without_spans += make_part_examples(sample, config.caption_part_examples, random)
    return _GeneratedExamples(with_spans, without_spans)
