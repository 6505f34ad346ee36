"""Negative sampling: phrases that an image does not contain, drawn from other images' captions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from grounding.datasets.samples import ImageSample
from grounding.datasets.synthetic.config import SYNTHETIC_CONFIG
from grounding.language.graph import NOT_VISUAL
from grounding.language.lexicon import is_kind_of, may_coincide, singular
from grounding.language.word_lists import make_word_set
from grounding.preprocessing.queries import PhraseQueries, QueryBuilder
from grounding.result import Box
from grounding.storage.resources import get_cache_directory
from grounding.utils.files import write_atomically

UBIQUITOUS_NOUNS = make_word_set("""
    shirt t-shirt tshirt top pants jeans shorts shoe clothes clothing outfit attire jacket coat sweater suit
    uniform sneaker boot sock gear dress hair hand arm head face something thing item object blouse sleeve
""")
"""Most people have these, so captions that omit them do not imply their absence."""
_VAGUE_NOUNS = make_word_set("one other thing something object item area background side top")
_RARELY_MENTIONED_CATEGORIES = frozenset({"scene", "bodyparts"})
_BLANK_IMAGE_COUNT = 48
_BLANK_IMAGE_SIDE = 256


class AbsentPhraseSampler:
    """Samples phrases that are absent from an image with `has_sentences` or an inventory.

    A phrase is rejected if any caption has its head noun or a synonym, which is a noun that labels the same
    box in some image. An image with people also rejects people, clothing and body parts, and one with
    animals rejects body parts. Objects that no caption mentions remain as false negatives.
    """

    def __init__(
        self,
        samples: Sequence[ImageSample],
        query_builder: QueryBuilder,
        synonym_samples: Sequence[ImageSample] = (),
    ) -> None:
        """Phrases come from `samples`. `synonym_samples` contribute only synonyms."""
        synthetic_count = SYNTHETIC_CONFIG.absent_pool_synthetic_examples
        self._pool = [
            (query_builder.build_queries(parsed.graph)[index], singular(node.head), node.category)
            for sample in samples
            if sample.has_sentences
            for parsed in sample.examples + sample.synthetic_examples[:synthetic_count]
            for index, node, _ in parsed.iter_boxed_labels()
            if node.category != NOT_VISUAL and singular(node.head) not in _VAGUE_NOUNS
        ]
        self._pool_by_category: dict[str, list[tuple[PhraseQueries, str]]] = defaultdict(list)
        for queries, noun, category in self._pool:
            if category not in _RARELY_MENTIONED_CATEGORIES and noun not in UBIQUITOUS_NOUNS:
                self._pool_by_category[category].append((queries, noun))
        self._synonyms = _collect_synonyms([*samples, *synonym_samples])

    def sample_phrases(
        self, sample: ImageSample, count: int, random: Random, things_only: bool = False
    ) -> list[PhraseQueries]:
        """Return up to `count` phrases. `things_only` excludes scene phrases, which captions often omit."""
        if not (self._pool and sample.has_sentences):
            return []
        words = _collect_words(sample)
        categories = {node.category for parsed in sample.examples for node in parsed.graph.nodes}
        excluded_categories = {"scene"} if things_only else set()
        if categories & {"people", "clothing"}:
            excluded_categories |= {"people", "clothing", "bodyparts"}
        elif "animals" in categories:
            excluded_categories.add("bodyparts")
        candidates = random.choices(self._pool, k=count * SYNTHETIC_CONFIG.absent_oversampling)
        return [
            queries
            for queries, noun, category in candidates
            if category not in excluded_categories
            and noun not in words
            and self._synonyms[noun].isdisjoint(words)
        ][:count]

    def sample_hard_negatives(self, sample: ImageSample, count: int, random: Random) -> list[PhraseQueries]:
        """Return up to `count` phrases of the image's categories: "a woman" among men, "a cat" beside a dog.

        For an inventory, return hyponyms of its absent classes: "a boy" where there is no person.
        """
        if not self._pool:
            return []
        if absent_names := sample.absent_names:
            present_names = sample.instances
            candidates = random.choices(self._pool, k=count * SYNTHETIC_CONFIG.absent_oversampling)
            return [
                queries
                for queries, noun, _ in candidates
                if any(is_kind_of(noun, name) for name in absent_names)
                and not any(may_coincide(noun, name) for name in present_names)
            ][:count]
        nodes = [node for parsed in sample.examples for node in parsed.graph.nodes]
        categories = [node.category for node in nodes if node.category in self._pool_by_category]
        if not (categories and sample.has_sentences):
            return []
        words = _collect_words(sample)
        person_nouns = {node.head for node in nodes if node.category == "people"}
        negatives = []
        for category in random.choices(categories, k=count * SYNTHETIC_CONFIG.hard_negative_oversampling):
            queries, noun = random.choice(self._pool_by_category[category])
            if category == "people":  # A person has so many synonyms that only sex and age discriminate.
                may_be_present = any(may_coincide(noun, other) for other in person_nouns)
            else:
                may_be_present = not self._synonyms[noun].isdisjoint(words)
            if not may_be_present and noun not in words:
                negatives.append(queries)
        return negatives[:count]

    def sample_any(self, count: int, random: Random) -> list[PhraseQueries]:
        """Return unfiltered phrases, for a blank image."""
        return [queries for queries, _, _ in random.choices(self._pool, k=count)] if self._pool else []


def _collect_synonyms(samples: Sequence[ImageSample]) -> defaultdict[str, set[str]]:
    """Map each noun to the nouns that label the same boxes in some image."""
    synonyms: defaultdict[str, set[str]] = defaultdict(set)
    for sample in samples:
        nouns_by_boxes: dict[tuple[Box, ...], set[str]] = defaultdict(set)
        for parsed in sample.examples:
            for _, node, label in parsed.iter_boxed_labels():
                nouns_by_boxes[label.boxes].add(singular(node.head))
        for nouns in nouns_by_boxes.values():
            for noun in nouns:
                synonyms[noun] |= nouns
    return synonyms


def _collect_words(sample: ImageSample) -> set[str]:
    """Return the singular of every word and every head noun in the captions."""
    graphs = [parsed.graph for parsed in sample.examples]
    words = {word for graph in graphs for word in re.findall(r"\w+", graph.caption.lower())}
    return set(map(singular, words | {node.head for graph in graphs for node in graph.nodes}))


def get_blank_images() -> list[Path]:
    """Write flat colors, gradients and noise to the cache directory, and return their paths."""
    random, paths = np.random.default_rng(0), []
    for index in range(_BLANK_IMAGE_COUNT):
        channel_count = 1 if index % 2 else 3
        is_gradient, is_vertical = index % 3 == 2, index % 4 < 2
        noise_std = (0, 0, 0, 4, 60)[index % 5]
        start_color, end_color = random.uniform(-60, 315, (2, channel_count))
        ramp = np.linspace(0, float(is_gradient), _BLANK_IMAGE_SIDE)[:, None, None]
        ramp = ramp * np.ones((1, _BLANK_IMAGE_SIDE, 3))
        pixels = start_color + (end_color - start_color) * (ramp if is_vertical else ramp.transpose(1, 0, 2))
        pixels = pixels + random.normal(0, noise_std, pixels.shape)
        paths.append(get_cache_directory("blanks") / f"{index}.png")
        with write_atomically(paths[-1]) as temporary_path:
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(temporary_path, compress_level=1)
    return paths
