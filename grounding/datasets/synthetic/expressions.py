"""Generates referring expressions from labeled boxes: by position, size, relation and count.

They cover what captions rarely contain and users often write. Two labeled dogs give "the dog on the left",
"the bigger dog" and "two dogs". "A man in a red hat" gives the phrases "man in red hat" and "red hat".
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, permutations
from pathlib import Path
from random import Random

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample
from grounding.datasets.synthetic.config import SYNTHETIC_CONFIG
from grounding.datasets.synthetic.relation_pairs import (
    HELD_CLASSES,
    WORN_CLASSES,
    InstancesByNoun,
    Landmark,
    RelationPair,
    compute_area,
    compute_intersection,
    find_between_pairs,
    find_relation_pairs,
)
from grounding.datasets.synthetic.templates import (
    NUMBER_WORDS,
    POSITION_TEMPLATES,
    add_indefinite_article,
    compose_example,
    fill_position_template,
    pluralize,
    remove_articles,
    sample_relation_example,
    swap_left_right,
)
from grounding.language.lexicon import singular
from grounding.language.word_lists import make_word_set
from grounding.result import Box

HELD_OUT_CLASSES = frozenset(
    {"tennis racket", "skateboard", "suitcase", "wine glass", "sheep", "tv", "bench", "bus"}
)
"""Excluded from synthetic relations, so that evaluation can measure generalization to unseen classes."""
_NON_INSTANCE_NOUNS = make_word_set("one other group crowd couple family team band")
_INFORMAL_NOUNS = {"man": "guy", "boy": "guy", "person": "one"}
_COUNT_ERRORS = (1, 1, 2)


def sample_up_to[Item](items: Sequence[Item], max_count: int, random: Random) -> list[Item]:
    return random.sample(items, min(max_count, len(items)))


def is_same_instance(first: Box, second: Box) -> bool:
    """Return whether the IoU exceeds 0.5."""
    return 3 * compute_intersection(first, second) > compute_area(first) + compute_area(second)


def group_instances_by_noun(sample: ImageSample) -> InstancesByNoun:
    """Return the distinct instances of each noun in the captions. All people also count as "person"."""
    instances: InstancesByNoun = defaultdict(list)
    for parsed in sample.examples:
        for _, node, label in parsed.iter_boxed_labels():
            noun = singular(node.head)
            # One box for a plural, or several for a singular, is a group.
            is_group = (noun != node.head) != (len(label.boxes) > 1) or " of " in node.text
            if is_group or node.category == "scene" or not noun.isalpha() or noun in _NON_INSTANCE_NOUNS:
                continue
            for name in (noun, "person") if node.category == "people" and noun != "person" else (noun,):
                instances[name] += [
                    box
                    for box in label.boxes
                    if not any(is_same_instance(box, other) for other in instances[name])
                ]
    return instances


def filter_prominent_instances(instances: InstancesByNoun, image_size: tuple[int, int]) -> InstancesByNoun:
    """Drop background instances, and then each noun that has an instance below `min_area_fraction`."""
    min_area = SYNTHETIC_CONFIG.min_area_fraction * image_size[0] * image_size[1]
    prominent: InstancesByNoun = {}
    for noun, boxes in instances.items():
        background_area = max(map(compute_area, boxes)) / SYNTHETIC_CONFIG.background_area_ratio
        foreground = [box for box in boxes if compute_area(box) > background_area]
        if min(map(compute_area, foreground)) >= min_area:
            prominent[noun] = foreground
    return prominent


def find_position_words(boxes: list[Box]) -> Iterator[tuple[str, Box]]:
    """Yield each key of `POSITION_TEMPLATES` that unambiguously selects one of two or more `boxes`."""
    by_x = sorted(boxes, key=lambda box: box[0] + box[2])
    rows = {"left": by_x, "right": by_x[::-1]}
    for side, row in rows.items():
        if _are_separated(row[0], row[1], axis=0):
            yield side, row[0]
            if len(row) > 2 and _are_separated(row[1], row[2], axis=0):
                yield "middle" if len(row) == 3 else f"second {side}", row[1]
                if len(row) > 3 and _are_separated(row[2], row[3], axis=0):
                    yield f"third {side}", row[2]
    by_y = sorted(boxes, key=lambda box: box[1] + box[3])
    for level, column in (("top", by_y), ("bottom", by_y[::-1])):
        if _are_separated(column[0], column[1], axis=1):
            yield level, column[0]
            for side, row in rows.items():
                if row[0] == column[0] and _are_separated(row[0], row[1], axis=0):
                    yield f"{level} {side}", row[0]
    by_area = sorted(boxes, key=compute_area)
    if compute_area(by_area[-1]) > SYNTHETIC_CONFIG.min_size_ratio * compute_area(by_area[-2]):
        yield "big", by_area[-1]
        if by_area[-1][3] >= max(box[3] for box in boxes):
            yield "front", by_area[-1]
    if compute_area(by_area[1]) > SYNTHETIC_CONFIG.min_size_ratio * compute_area(by_area[0]):
        yield "small", by_area[0]
        if by_area[0][3] <= min(box[3] for box in boxes):
            yield "back", by_area[0]


def _are_separated(first: Box, second: Box, axis: int) -> bool:
    """Return whether the centers differ by the margin along `axis`, and neither box spans the other."""
    margin = (SYNTHETIC_CONFIG.horizontal_position_margin, SYNTHETIC_CONFIG.vertical_position_margin)[axis]
    (low, high), (other_low, other_high) = first[axis::2], second[axis::2]
    offset, extent = abs(low + high - other_low - other_high), high - low + other_high - other_low
    return offset > margin * extent and (low < other_low) == (high < other_high)


def make_position_examples(
    image: Path, instances: InstancesByNoun, max_count: int, random: Random
) -> list[Example]:
    """Return examples that select one instance of a noun by its position, order or size."""
    config = SYNTHETIC_CONFIG
    candidates = [
        (noun, position, box)
        for noun, boxes in instances.items()
        if 2 <= len(boxes) <= config.max_position_instances
        for position, box in find_position_words(boxes)
        for _ in range(2 if position in ("left", "right") else 1)
    ]
    examples = []
    for noun, position, box in sample_up_to(candidates, max_count, random):
        if random.random() < config.informal_noun_probability:
            noun = _INFORMAL_NOUNS.get(noun, noun)
        template = random.choice(POSITION_TEMPLATES[position])
        is_single_phrase = random.random() < config.single_phrase_probability
        examples.append(fill_position_template(image, template, noun, box, is_single_phrase))
    return examples


def make_relation_examples(
    image: Path, instances: InstancesByNoun, absent_names: Sequence[str], max_count: int, random: Random
) -> list[Example]:
    """Return examples in which only a relation or a negation selects the instances.

    `absent_names` implies exhaustive labels, which also allow relations that hold for all instances or none.
    """
    config = SYNTHETIC_CONFIG
    nouns = [
        noun
        for noun, boxes in instances.items()
        if len(boxes) <= config.max_relation_instances and noun not in HELD_OUT_CLASSES
    ]

    def draw_sort_key(noun_pair: tuple[str, ...]) -> float:
        """Prefer subjects that have distractors, and people."""
        subject = noun_pair[0]
        penalty = config.single_instance_penalty if len(instances[subject]) == 1 else 1
        return random.random() * penalty / (2 if subject == "person" else 1)

    noun_pairs = sorted(permutations(nouns, 2), key=draw_sort_key)[: config.max_noun_pairs]
    pairs = [pair for noun_pair in noun_pairs for pair in find_relation_pairs(instances, *noun_pair)]
    if len(nouns) > 2:
        for _ in range(config.between_attempts):
            pairs += find_between_pairs(instances, *random.sample(nouns, 3))
    absent_objects = sorted((WORN_CLASSES | HELD_CLASSES).intersection(absent_names) - HELD_OUT_CLASSES)
    if not absent_names:
        pairs = [pair for pair in pairs if pair.is_contrastive]
    elif "person" in nouns and absent_objects:
        landmark = Landmark(random.choice(absent_objects), ())
        if random.random() < config.absent_object_probability:
            pairs.append(RelationPair("person", "has", (landmark,), (), tuple(instances["person"])))
    if not pairs:
        return []
    weights = [
        (config.contrastive_weight if pair.is_contrastive else 1)
        * (config.possession_weight if pair.link == "has" else 1)
        for pair in pairs
    ]
    sampled_pairs = random.choices(pairs, weights, k=min(max_count, 2 * len(pairs)))
    examples = (
        sample_relation_example(image, pair, random, _get_possession_verbs(pair)) for pair in sampled_pairs
    )
    return list(dict.fromkeys(examples))


def _get_possession_verbs(pair: RelationPair) -> tuple[str, ...]:
    if pair.link != "has" or pair.noun != "person":
        return ()
    if pair.landmarks[0].noun in WORN_CLASSES:
        return ("wearing",)
    return ("holding", "carrying") if pair.landmarks[0].noun in HELD_CLASSES else ("riding",)


def make_count_examples(image: Path, instances: InstancesByNoun, random: Random) -> list[Example]:
    """Return one example for each noun: any instance, all instances, or a count that may be too high."""
    config, examples = SYNTHETIC_CONFIG, []
    for noun, boxes in instances.items():
        count, plural, draw = len(boxes), pluralize(noun), random.random()
        indefinite_cutoff = (
            config.indefinite_single_cutoff if count == 1 else config.indefinite_multiple_cutoff
        )
        is_indefinite = draw < indefinite_cutoff or count + max(_COUNT_ERRORS) >= len(NUMBER_WORDS)
        if is_indefinite:
            text = add_indefinite_article(noun)
        elif draw < config.universal_cutoff:
            text = random.choice([f"all {plural}", f"the {plural}", f"every {noun}", f"all the {plural}"])
        else:
            error = random.choice(_COUNT_ERRORS) if draw > config.true_count_cutoff else 0
            text = f"{NUMBER_WORDS[count + error]} {plural}"
        label = Label(0, 0, tuple(boxes), accepts_any_box=is_indefinite)
        examples.append(compose_example(image, [(text, label)]))
    return examples


def make_examples(sample: ImageSample, random: Random) -> list[Example]:
    """Return position examples, and long expressions and single phrases cut from the captions."""
    image, config = sample.view[0], SYNTHETIC_CONFIG
    examples = make_position_examples(
        image, group_instances_by_noun(sample), config.caption_position_examples, random
    )
    phrases = [
        (node.text, label) for parsed in sample.examples for _, node, label in parsed.iter_boxed_labels()
    ]
    for excerpts in (list(_iter_long_expressions(sample)), phrases):
        for text, label in sample_up_to(excerpts, config.caption_excerpt_examples, random):
            text = (
                remove_articles(text) if random.random() < config.article_drop_probability else text
            ).lower()
            examples.append(Example(image, text, (Label(0, len(text), label.boxes),)))
    return examples


def _iter_long_expressions(sample: ImageSample) -> Iterator[tuple[str, Label]]:
    """Yield the text from a subject through its object, with the subject's label: "a man in a red hat"."""
    for parsed in sample.examples:
        for index, subject, label in parsed.iter_boxed_labels():
            for relation in parsed.graph.relations:
                object_node = parsed.graph.nodes[relation.object]
                is_short = object_node.end - subject.end < SYNTHETIC_CONFIG.max_expression_chars
                if relation.subject == index and subject.end < object_node.start and is_short:
                    yield parsed.graph.caption[subject.start : object_node.end], label


def to_single_phrase(example: Example) -> Example:
    """Extend the first label over the whole caption, as referring expression datasets do."""
    return replace(example, labels=(replace(example.labels[0], end=len(example.caption)),))


def flip_example(example: Example) -> Example:
    """Swap "left" and "right" for the mirrored image. The boxes stay in the file's coordinates."""
    boundaries = sorted({0, len(example.caption), *(offset for span in example.spans for offset in span)})
    caption, new_offsets = "", {0: 0}
    for start, end in pairwise(boundaries):
        caption += swap_left_right(example.caption[start:end])
        new_offsets[end] = len(caption)
    labels = tuple(
        replace(label, start=new_offsets[label.start], end=new_offsets[label.end]) for label in example.labels
    )
    return replace(example, caption=caption, labels=labels)
