"""The parser's training samples: annotated captions, synthetic prompts and augmentation."""

import random
import string
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from grounding.datasets.formats.flickr import Mention, read_markup
from grounding.errors import GroundingError
from grounding.language.graph import CATEGORIES, NOT_VISUAL
from grounding.language.tokenizer import split_words
from grounding.language.word_lists import ARTICLES, make_word_set

# Repeated entries in these tuples are sampling weights.
_SIDES = ("left", "right")
_LOCATIONS = (
    *_SIDES * 5,
    *("middle", "center", "front", "back", "top", "bottom", "background", "foreground", "corner"),
    *(f"{prefix} {side}" for prefix in ("far", "top", "bottom", "upper", "lower") for side in _SIDES),
    *(f"{side} side" for side in _SIDES),
    *(f"{level} {side} corner" for level in ("top", "bottom") for side in _SIDES),
)
_ORDINALS = ("first", "second", "third", "2nd", "3rd", "last")
_SELECTORS = (
    *_SIDES * 5,
    *_ORDINALS,
    *("middle", "center", "front", "back", "top", "bottom", "leftmost", "rightmost", "left most"),
    *("far left", "far right", "top left", "top right", "bottom left", "bottom right", "right most"),
    *("bigger", "smaller", "taller", "shorter", "biggest", "smallest", "closest", "nearest", "farthest"),
)
_COLORS = ("red", "blue", "green", "white", "black", "yellow", "pink", "gray", "orange", "purple", "brown")
_RELATIONS = (
    *("to the left of", "to the right of", "left of", "right of", "on the left of", "on the right of"),
    *("in front of", "next to", "on top of", "closest to", "behind", "under", "above", "below", "near"),
    *("with", "with", "on", "in", "holding"),
)
_EXCLUDED_WORDS = make_word_set("of and or one two three his her their its some several")
_PHRASES_PER_SAMPLE = 6

_Phrase = tuple[str, str]
"""Text and category."""
_Segment = tuple[str, str | None]
"""Text, and its category if it is a phrase."""


@dataclass(frozen=True)
class Sample:
    """One caption. Each list has one entry for each word. The last three are the teacher's labels, if any."""

    words: list[str]
    chunks: list[str]
    """BIO labels: "B-people" begins a phrase, "I-people" continues it, and "O" is outside any."""
    tags: list[str] | None = None
    heads: list[int] | None = None
    deps: list[str] | None = None


@dataclass(frozen=True)
class ParserTrainingConfig:
    # Data.
    max_teacher_captions: int = 22_000
    """The number of captions that the teacher labels."""
    captions_per_synthetic_sample: int = 8
    list_probability: float = 0.45
    """That a synthetic sample is a list, and not a referring expression."""

    # Augmentation.
    drop_period_probability: float = 0.5
    drop_articles_probability: float = 0.15
    corrupt_sample_probability: float = 0.25
    """That a sample's words may be replaced by out-of-vocabulary words."""
    corrupt_phrase_word_probability: float = 0.3
    corrupt_other_word_probability: float = 0.08

    # Optimization.
    dropout: float = 0.1
    learning_rate: float = 0.003
    """The peak of a linear warmup and a linear decay."""
    warmup_fraction: float = 0.02
    weight_decay: float = 0.01
    teacher_batch_size: int = 32
    """The samples in a batch that have the teacher's labels."""
    chunk_batch_size: int = 64
    """The samples in a batch that train only the chunker, which is cheaper."""


DEFAULT_TRAINING_CONFIG = ParserTrainingConfig()


def read_captions(flickr_directory: Path, split: str) -> list[tuple[str, list[Mention]]]:
    """Read the annotated captions of the images in `SPLIT_captions.txt`, or else in `SPLIT.txt`."""
    split_path = flickr_directory / f"{split}_captions.txt"
    if not split_path.is_file():
        split_path = flickr_directory / f"{split}.txt"
    try:
        image_ids = split_path.read_text("utf-8").split()
        paths = [flickr_directory / "Sentences" / f"{image_id}.txt" for image_id in image_ids]
        lines = [line for path in paths for line in path.read_text("utf-8").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise GroundingError(f"Cannot read the {split} captions in {flickr_directory}: {error}.") from error
    if not lines:
        raise GroundingError(f"{split_path} lists no captions.")
    return [read_markup(line) for line in lines]


def build_sample(caption: str, mentions: list[Mention]) -> Sample:
    words = split_words(caption)
    chunks = ["O"] * len(words)
    for mention in mentions:
        category = mention.types[0] if mention.types[0] in CATEGORIES else "other"
        indices = [index for index, word in enumerate(words) if mention.start <= word.start < mention.end]
        for index in indices:
            chunks[index] = f"{'B' if index == indices[0] else 'I'}-{category}"
    return Sample([word.text for word in words], chunks)


def generate_synthetic_samples(
    annotated: list[Sample],
    count: int,
    rng: random.Random,
    config: ParserTrainingConfig = DEFAULT_TRAINING_CONFIG,
) -> list[Sample]:
    """Generate lists and short referring expressions, which captions lack, from the annotated phrases."""
    frequencies = Counter(phrase for sample in annotated for phrase in _extract_short_phrases(sample))
    phrases = list(frequencies)
    nouns = [phrase for phrase in phrases if " " not in phrase[0] and frequencies[phrase] > 1] or phrases
    # The square root flattens the frequencies: listed names vary more than the phrases of captions.
    pools = [
        rng.choices(source, [frequencies[phrase] ** 0.5 for phrase in source], k=_PHRASES_PER_SAMPLE * count)
        for source in (phrases, nouns)
    ]
    samples = []
    for _ in range(count):
        generate = _generate_list if rng.random() < config.list_probability else _generate_expression
        samples.append(_join_segments(generate(rng.sample(rng.choice(pools), _PHRASES_PER_SAMPLE), rng)))
    return samples


def augment_sample(
    sample: Sample, rng: random.Random, config: ParserTrainingConfig = DEFAULT_TRAINING_CONFIG
) -> Sample:
    """Randomly drop the final period or the articles, and replace words with out-of-vocabulary ones."""
    dropped = set()
    if sample.words[-1] == "." and rng.random() < config.drop_period_probability:
        dropped.add(len(sample.words) - 1)
    if rng.random() < config.drop_articles_probability:
        dropped.update(index for index, word in enumerate(sample.words[:-1]) if word in ARTICLES)
    if dropped and len(dropped) < len(sample.words):
        sample = _drop_words(sample, dropped)
    if rng.random() < config.corrupt_sample_probability:
        words = []
        for word, chunk in zip(sample.words, sample.chunks, strict=True):
            probability = (
                config.corrupt_other_word_probability
                if chunk == "O"
                else config.corrupt_phrase_word_probability
            )
            words.append(_corrupt_word(word, rng) if len(word) > 4 and rng.random() < probability else word)
        sample = replace(sample, words=words)
    return sample


def _extract_short_phrases(sample: Sample) -> list[_Phrase]:
    """Return the simple visual phrases of up to three words, without their articles."""
    phrases: list[tuple[list[str], str]] = []
    for word, chunk in zip(sample.words, sample.chunks, strict=True):
        if chunk[0] == "B":
            phrases.append(([], chunk[2:]))
        if chunk != "O" and word not in ARTICLES:
            phrases[-1][0].append(word)
    return [
        (" ".join(words), category)
        for words, category in phrases
        if 0 < len(words) <= 3
        and category != NOT_VISUAL
        and all(word.isalpha() and word not in _EXCLUDED_WORDS for word in words)
        and words[-1] not in (*_COLORS, *_LOCATIONS)
    ]


def _generate_list(phrases: list[_Phrase], rng: random.Random) -> list[_Segment]:
    """Generate "cup , spoon , plate", "a van , a minivan and a taxi", or a single phrase."""
    article = rng.choice(("", "", "", "a ", "a ", "the "))
    separator = rng.choice((",", ",", ",", ",", ",", ";", "and"))
    last_separator = rng.choice((separator, separator, "and", "and", ", and", "or"))
    items = phrases[: rng.choice((1, 1, 2, 2, 3, 3, 4, 6))]
    segments: list[_Segment] = []
    for index, (text, category) in enumerate(items):
        if index:
            segments.append((last_separator if index == len(items) - 1 else separator, None))
        segments.append((article + text, category))
    return [*segments, (".", None)] if rng.random() < 0.3 else segments


def _generate_expression(phrases: list[_Phrase], rng: random.Random) -> list[_Segment]:
    """Generate "left guy", "man in blue on right", "second zebra from left" or "the cup near the plate"."""
    article = rng.choice(("", "the "))
    (text, category), (object_text, object_category) = phrases[:2]
    location: _Segment = (article + rng.choice(_LOCATIONS), NOT_VISUAL)
    position: list[_Segment] = [(rng.choice(("on", "on", "on", "in", "at", "to")), None), location]
    subject: _Segment = (article + text, category)
    selected_subject: _Segment = (f"{article}{rng.choice(_SELECTORS)} {text}", category)
    relation: list[_Segment] = [(rng.choice(_RELATIONS), None), (article + object_text, object_category)]
    clothing: list[_Segment] = [("in", None), (rng.choice(_COLORS), "clothing")]
    templates: list[list[_Segment]] = [
        [selected_subject],
        [selected_subject],
        [selected_subject, *rng.choice((relation, clothing))],
        [(f"{article}{rng.choice(_SELECTORS)} one", "other")],
        [subject, *position],
        [subject, *position, *relation],
        [subject, *rng.choice((relation, clothing)), *position],
        [subject, *relation],
        [(text, category), (rng.choice(_LOCATIONS), NOT_VISUAL)],
        [
            (f"{article}{rng.choice(_ORDINALS)} {text}", category),
            ("from", None),
            (article + rng.choice(_SIDES), NOT_VISUAL),
        ],
    ]
    return rng.choice(templates)


def _join_segments(segments: list[_Segment]) -> Sample:
    words, chunks = [], []
    for text, category in segments:
        for index, word in enumerate(text.split()):
            words.append(word)
            chunks.append("O" if category is None else f"{'I' if index else 'B'}-{category}")
    return Sample(words, chunks)


def _drop_words(sample: Sample, dropped: set[int]) -> Sample:
    """Remove the words at the indices `dropped`, except those that are a dependency head."""
    if sample.heads is not None:
        dropped = dropped - set(sample.heads)
    kept = [index for index in range(len(sample.words)) if index not in dropped]
    chunks = list(sample.chunks)
    for index in sorted(dropped):
        if chunks[index][0] == "B" and index + 1 < len(chunks) and chunks[index + 1][0] == "I":
            chunks[index + 1] = chunks[index]
    shortened = Sample([sample.words[index] for index in kept], [chunks[index] for index in kept])
    if sample.tags is None or sample.heads is None or sample.deps is None:
        return shortened
    return replace(
        shortened,
        tags=[sample.tags[index] for index in kept],
        heads=[kept.index(sample.heads[index]) for index in kept],
        deps=[sample.deps[index] for index in kept],
    )


def _corrupt_word(word: str, rng: random.Random) -> str:
    """Randomize the letters. A grammatical suffix is always kept, and any other suffix half of the time."""
    suffix_length = 3 if word.endswith(("s", "ing", "ed", "ly")) or rng.random() < 0.5 else 0
    stem_length = len(word) - suffix_length
    return "".join(rng.choices(string.ascii_lowercase, k=stem_length)) + word[stem_length:]
