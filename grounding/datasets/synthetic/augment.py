"""Caption augmentation: rewrites the captions' relations, colors and parts, also negated or falsified."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample, ParsedExample
from grounding.datasets.synthetic.absent_phrases import UBIQUITOUS_NOUNS
from grounding.datasets.synthetic.config import SYNTHETIC_CONFIG
from grounding.datasets.synthetic.expressions import group_instances_by_noun, is_same_instance, sample_up_to
from grounding.datasets.synthetic.relation_pairs import (
    InstancesByNoun,
    Landmark,
    RelationPair,
    compute_coverage,
)
from grounding.datasets.synthetic.templates import (
    PART_TEMPLATES,
    compose_example,
    remove_articles,
    sample_relation_example,
)
from grounding.language.graph import COLOURS, Node, Relation, RelationType
from grounding.language.lexicon import is_part, may_coincide, singular
from grounding.result import Box

_OPPOSITE_RELATIONS: dict[RelationType, tuple[RelationType, ...]] = {
    "front": ("behind",),
    "behind": ("front",),
    "above": ("below",),
    "below": ("above", "on"),
    "on": ("below",),
    "left": ("right",),
    "right": ("left",),
}
_CATEGORIES_WITH_PARTS = ("people", "animals", "vehicles")
_POSSESSION_VERBS = ("in", "wearing", "holding", "carrying")


class Possession(NamedTuple):
    """An object that a person wears, holds or carries."""

    text: str
    noun: str
    colors: tuple[str, ...]
    verbs: tuple[str, ...]
    """The caption's word for the relation, if it fits the templates."""


def iter_possessions(sample: ImageSample) -> Iterator[Possession]:
    for parsed, relation, subject, object_node in _iter_affirmed_relations(sample):
        if parsed.example.labels[relation.object].boxes and _is_distinctive_possession(
            relation, subject, object_node
        ):
            yield _make_possession(relation, object_node)


def augment_captions(
    sample: ImageSample, possessions: Sequence[Possession], max_count: int, random: Random
) -> list[Example]:
    """Rewrite the relations and colors of `sample`. `possessions`, from all images, supply false ones."""
    image, instances = sample.view[0], group_instances_by_noun(sample)
    person_count = len(instances.get("person", []))
    examples, possession_count = [], 0
    for parsed, relation, subject, object_node in _iter_affirmed_relations(sample):
        subject_boxes = parsed.example.labels[relation.subject].boxes
        object_boxes = parsed.example.labels[relation.object].boxes
        noun = singular(subject.head)
        if len(subject_boxes) != 1 or not object_boxes or noun != subject.head or noun not in instances:
            continue
        landmarks = (Landmark(_normalize_phrase(object_node), object_boxes),)
        if relation.link in _OPPOSITE_RELATIONS and len(instances[noun]) == 1:
            link = random.choice(_OPPOSITE_RELATIONS[relation.link])
            pair = RelationPair(noun, link, landmarks, (), subject_boxes)
            examples.append(sample_relation_example(image, pair, random))
        elif _is_distinctive_possession(relation, subject, object_node):
            noun = noun if len(instances[noun]) > 1 or person_count == 1 else "person"
            distractors = tuple(box for box in instances[noun] if not is_same_instance(box, subject_boxes[0]))
            possession = _make_possession(relation, object_node)
            if _are_valid_distractors(distractors, possession, sample):
                pair = RelationPair(noun, "has", landmarks, subject_boxes, distractors)
                for _ in range(2 if distractors else 1):
                    examples.append(sample_relation_example(image, pair, random, possession.verbs))
                possession_count += 1
    if possessions and 0 < person_count <= SYNTHETIC_CONFIG.max_people_for_false_possession:
        candidates = random.choices(possessions, k=possession_count + 1)
        examples += _iter_false_possession_examples(sample, instances, candidates, random)
    examples += _iter_color_contrast_examples(sample, random)
    return sample_up_to(examples, max_count, random)


def _are_valid_distractors(distractors: Sequence[Box], possession: Possession, sample: ImageSample) -> bool:
    """Return whether they are few, and none overlaps an object that may be `possession`."""
    return len(distractors) <= SYNTHETIC_CONFIG.max_caption_instances and all(
        compute_coverage(box, distractor) < SYNTHETIC_CONFIG.max_distractor_coverage
        for node, label in _iter_boxed_phrases(sample)
        if _may_refer_to(node, possession)
        for box in label.boxes
        for distractor in distractors
    )


def _iter_false_possession_examples(
    sample: ImageSample, instances: InstancesByNoun, candidates: Sequence[Possession], random: Random
) -> Iterator[Example]:
    """Attribute to the image's people each of `candidates` that no caption may mention."""
    nodes = [node for parsed in sample.examples for node in parsed.graph.nodes]
    person_nouns = [noun for noun, boxes in instances.items() if set(boxes) <= set(instances["person"])]
    for possession in candidates:
        if not any(_may_refer_to(node, possession) for node in nodes):
            noun = random.choice(person_nouns)
            pair = RelationPair(noun, "has", (Landmark(possession.text, ()),), (), tuple(instances[noun]))
            yield sample_relation_example(sample.view[0], pair, random, possession.verbs)


def _iter_color_contrast_examples(sample: ImageSample, random: Random) -> Iterator[Example]:
    """For two instances of different colors, yield "the red shirt" and "the shirt that is not blue"."""
    colors_by_noun: dict[str, dict[Box, set[str]]] = {}
    for node, label in _iter_boxed_phrases(sample):
        is_singular_noun = node.head not in COLOURS and node.head == singular(node.head)
        if len(label.boxes) == 1 and node.colours and is_singular_noun:
            colors_by_box = colors_by_noun.setdefault(node.head, {})
            colors_by_box.setdefault(label.boxes[0], set()).update(_get_affirmed_colors(node))
    for noun, colors_by_box in colors_by_noun.items():
        if len(colors_by_box) != 2:
            continue
        (target, colors), (distractor, distractor_colors) = random.sample(list(colors_by_box.items()), 2)
        has_contrast = colors and distractor_colors and colors.isdisjoint(distractor_colors)
        if has_contrast and not is_same_instance(target, distractor):
            image, label = sample.view[0], Label(0, 0, (target,))
            yield compose_example(image, [(f"the {min(colors)} {noun}", label)])
            yield compose_example(image, [(f"the {noun}", label), f"that is not {min(distractor_colors)}"])


def make_false_color_pairs(
    parsed: ParsedExample, sample: ImageSample, random: Random
) -> Iterator[tuple[Example, Example]]:
    """Yield the true and a false caption for each boxed phrase of one color, with only that phrase's label.

    The false color is one that no caption of `sample` gives to such an object.
    """
    caption = parsed.example.caption
    for _, node, label in parsed.iter_boxed_labels():
        if len(node.colours) != 1:
            continue
        start, end = node.colours[0].span
        if caption[start:end].lower() not in COLOURS:
            continue
        mentioned_colors = {
            color
            for other_example in sample.examples
            for other_node in other_example.graph.nodes
            if may_coincide(other_node.head, node.head)
            for color in _get_affirmed_colors(other_node)
        }
        if unused_colors := [color for color in COLOURS if color not in mentioned_colors]:
            color = random.choice(unused_colors)
            label_end = label.end + len(color) - (end - start)
            false_label = Label(label.start, label_end, (), absent=True, distractors=label.boxes)
            yield (
                replace(parsed.example, labels=(label,)),
                replace(
                    parsed.example, caption=caption[:start] + color + caption[end:], labels=(false_label,)
                ),
            )


def make_false_color_examples(sample: ImageSample, max_count: int, random: Random) -> list[Example]:
    """Return phrases with a false color, half of them without the rest of their caption."""
    false_examples = [
        example for parsed in sample.examples for _, example in make_false_color_pairs(parsed, sample, random)
    ]
    examples = []
    for example in sample_up_to(false_examples, max_count, random):
        (label,) = example.labels
        phrase_only = compose_example(example.image, [(example.caption[label.start : label.end], label)])
        examples.append(random.choice((example, phrase_only)))
    return examples


def make_part_examples(sample: ImageSample, max_count: int, random: Random) -> list[Example]:
    """Return phrases such as "the dog's tail", from captions with a boxed part and one possible whole."""
    examples = []
    for parsed in sample.examples:
        wholes = [node for node in parsed.graph.nodes if node.category in _CATEGORIES_WITH_PARTS]
        if len(wholes) != 1 or wholes[0].head != singular(wholes[0].head):
            continue
        has_body = wholes[0].category != "vehicles"
        for _, node, label in parsed.iter_boxed_labels():
            if is_part(node.head) and has_body == (node.category == "bodyparts"):
                text = random.choice(PART_TEMPLATES).format(wholes[0].head, node.head)
                examples.append(compose_example(sample.view[0], [(text, label)]))
    return sample_up_to(examples, max_count, random)


def _iter_boxed_phrases(sample: ImageSample) -> Iterator[tuple[Node, Label]]:
    return ((node, label) for parsed in sample.examples for _, node, label in parsed.iter_boxed_labels())


def _iter_affirmed_relations(sample: ImageSample) -> Iterator[tuple[ParsedExample, Relation, Node, Node]]:
    """Yield each relation that is not negated, with its example, subject and object."""
    for parsed in sample.examples:
        nodes = parsed.graph.nodes
        for relation in parsed.graph.asked_relations:
            if not relation.denied:
                yield parsed, relation, nodes[relation.subject], nodes[relation.object]


def _normalize_phrase(node: Node) -> str:
    return remove_articles(node.text).lower()


def _get_affirmed_colors(node: Node) -> tuple[str, ...]:
    return tuple(color for attribute in node.colours if not attribute.denied for color in attribute.shades)


def _make_possession(relation: Relation, node: Node) -> Possession:
    verb = relation.text.lower()
    verbs = (verb,) if verb in _POSSESSION_VERBS else ()
    return Possession(_normalize_phrase(node), singular(node.head), _get_affirmed_colors(node), verbs)


def _is_distinctive_possession(relation: Relation, subject: Node, node: Node) -> bool:
    """Return whether a person has the object `node`, and it is a simple phrase that few people match."""
    if relation.link != "has" or subject.category != "people":
        return False
    max_word_count = (2 if " " in node.head else 1) + 2 * len(node.colours)
    is_simple = len(_normalize_phrase(node).split()) <= max_word_count and node.count is None
    is_common = singular(node.head) in UBIQUITOUS_NOUNS or node.category in ("bodyparts", "people", "scene")
    return is_simple and node.head not in COLOURS and (bool(node.colours) or not is_common)


def _may_refer_to(node: Node, possession: Possession) -> bool:
    """Return whether `node` shares a color with `possession`, or has a compatible noun and no other color."""
    if not set(possession.colors).isdisjoint(_get_affirmed_colors(node)):
        return True
    has_other_color = bool(possession.colors and node.colours)
    return may_coincide(node.head, possession.noun) and not has_other_color and node.category != "people"
