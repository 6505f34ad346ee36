"""Collects a dataset's labels by class name, and fits taught words to them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from grounding.datasets.formats.example import Example
from grounding.datasets.samples import SampleBuilder
from grounding.errors import GroundingError
from grounding.few_shot.config import POSITIVE_LOGIT
from grounding.few_shot.fit import fit_word
from grounding.few_shot.support_set import build_negative_sample, build_support_sample
from grounding.language.graph import NOT_VISUAL
from grounding.language.lexicon import category, may_coincide
from grounding.language.taught import TaughtWord, check_word_name, extract_class_name
from grounding.language.vocabulary import TaughtVocabulary, normalize_spelling
from grounding.result import Box

MAX_IMAGES_PER_GROUP = 200
"""For one word, each of: positive images, negative images, other classes' images and unlabeled images."""


@dataclass
class ClassLabels:
    name: str
    boxes: dict[Path, list[Box]] = field(default_factory=dict)
    absent: dict[Path, None] = field(default_factory=dict)
    """The ordered set of images that are known not to contain the class."""
    is_class: bool = False
    """Whether the name is a class of an inventory, and not only a phrase's noun."""


def list_labeled_names(examples: Sequence[Example], sample_builder: SampleBuilder) -> list[str]:
    """Return the class names and labeled phrases' nouns: "torque wrench" for "two old torque wrenches"."""
    class_lists = dict.fromkeys(example.caption for example in examples if example.inventory)
    class_names = dict.fromkeys(name for caption in class_lists for name in caption.split("\n"))
    candidates = list(class_names)
    for parsed in sample_builder.parse_examples([example for example in examples if not example.inventory]):
        for node, label in zip(parsed.graph.nodes, parsed.example.labels, strict=False):
            if (label.boxes or label.absent) and (node.category != NOT_VISUAL or not category(node.head)):
                candidates.append(node.taught or extract_class_name(parsed.example.caption, node))
    names_by_key: dict[str, str] = {}
    for candidate in sorted(dict.fromkeys(candidates), key=len):  # A singular precedes its plural.
        with suppress(GroundingError):  # Words such as "it" and "red" cannot be taught.
            name = check_word_name(candidate)
            names_by_key.setdefault(normalize_spelling(name).key, name)

    def is_plural_of_other(name: str) -> bool:
        """A dictionary cannot singularize "xr200s", but the data may have "XR-200"."""
        return len(name) > 1 and name.endswith("s") and normalize_spelling(name[:-1]).key in names_by_key

    names = [name for name in names_by_key.values() if name in class_names or not is_plural_of_other(name)]
    return sorted(names, key=str.lower)


def gather_class_labels(
    names: Iterable[str], examples: Sequence[Example], sample_builder: SampleBuilder
) -> list[ClassLabels]:
    """Return the labels of each of `names`, matching any spelling in `examples`."""
    vocabulary = TaughtVocabulary(
        TaughtWord(name=name, placeholder_noun="gadget", embedding="") for name in names
    )
    labels_by_name = {word.name: ClassLabels(word.name) for word in vocabulary.words}
    classes_by_caption: dict[str, dict[str, ClassLabels]] = {}
    for example in (example for example in examples if example.inventory):
        caption = example.caption
        if caption not in classes_by_caption:
            words = ((name, vocabulary.find_word(name)) for name in caption.split("\n"))
            classes_by_caption[caption] = {name: labels_by_name[word.name] for name, word in words if word}
        boxes_by_name = {caption[label.start : label.end]: label.boxes for label in example.labels}
        for name, class_labels in classes_by_caption[caption].items():
            class_labels.is_class = True
            _add_label(class_labels, example.image, boxes_by_name.get(name, ()), name not in boxes_by_name)

    captioned = [example for example in examples if not example.inventory]
    requests = [(example.caption, example.spans) for example in captioned]
    graphs = vocabulary.parse(requests, sample_builder.text_cache.parse)
    for example, graph in zip(captioned, graphs, strict=True):
        for node, label in zip(graph.nodes, example.labels, strict=False):
            if node.taught:
                # An absent "red cup" or "cup on the left" does not imply that "cup" is absent.
                is_bare = node.core == (node.start, node.end) and vocabulary.find_word(node.text) is not None
                _add_label(labels_by_name[node.taught], example.image, label.boxes, label.absent and is_bare)
    for class_labels in labels_by_name.values():
        class_labels.absent = {
            image: None for image in class_labels.absent if image not in class_labels.boxes
        }
    return list(labels_by_name.values())


def _add_label(class_labels: ClassLabels, image: Path, boxes: Sequence[Box], is_absent: bool) -> None:
    if boxes:
        class_labels.boxes.setdefault(image, []).extend(boxes)
    elif is_absent:
        class_labels.absent[image] = None


def teach_from_labels(
    target: ClassLabels,
    all_labels: Sequence[ClassLabels],
    images: Sequence[Path],
    sample_builder: SampleBuilder,
) -> TaughtWord:
    """Fit a word to `target`, with the boxes of the other classes in `all_labels` as negatives.

    Each of `images` that has no label for `target` is a weak negative, unless the word scores high in it.
    """
    cache, embed_phrases = sample_builder.image_cache, sample_builder.text_cache.embed_phrases
    previous_word = sample_builder.query_builder.vocabulary.find_word(target.name)
    negative_boxes: dict[Path, list[Box]] = defaultdict(list)
    for other in all_labels:
        if other is not target and _are_distinct_classes(target.name, other.name):
            for image in (image for image in other.boxes if image not in target.absent):
                negative_boxes[image] += set(other.boxes[image]) - set(target.boxes.get(image, ()))
    samples = [
        *(
            build_support_sample(cache[image, False], target.boxes[image])
            for image in _limit_images(target.boxes)
        ),
        *(
            build_support_sample(cache[image, False], [], lacks=True)
            for image in _limit_images(target.absent)
        ),
        *(
            build_negative_sample(cache[image, False], negative_boxes[image])
            for image in _limit_images(negative_boxes)
        ),
    ]
    word = fit_word(target.name, samples, previous_word, embed_phrases)

    embedding = samples[0].negatives.logit_bias.new_tensor(word.vector)
    unlabeled_images = (image for image in images if image not in target.boxes and image not in target.absent)
    unlabeled = (build_support_sample(cache[image, False], []) for image in _limit_images(unlabeled_images))
    weak_negatives = [
        sample for sample in unlabeled if sample.negatives.compute_logits(embedding).max() < POSITIVE_LOGIT
    ]
    if weak_negatives:
        word = fit_word(target.name, samples + weak_negatives, previous_word, embed_phrases)
    return word


def _are_distinct_classes(first: str, second: str) -> bool:
    """Two names that are both outside the lexicon count as distinct."""
    return not (category(first) or category(second)) or not may_coincide(first, second)


def _limit_images(images: Iterable[Path]) -> Iterator[Path]:
    return islice(images, MAX_IMAGES_PER_GROUP)
