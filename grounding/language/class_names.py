"""Validates and normalizes class names, which bypass the parser."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, islice

from grounding.errors import GroundingError
from grounding.language.colours import colours_in
from grounding.language.graph import CaptionGraph, Node
from grounding.language.lexicon import add_article, category, get_head_noun, singular
from grounding.language.word_lists import make_word_set

MAX_NAMES = 1500
MAX_NAME_CHARS = 200
_DETERMINERS = make_word_set("a an the all every each any some")
_USAGE_NOTE_PATTERN = re.compile(r"(?<=\S) ?\( ?(?:for|of|from|to|used|part of) [^()]*\)$", re.IGNORECASE)


def check_names(names: Iterable[str]) -> list[str]:
    """Return the names with single spaces for underscores and white space, or raise `GroundingError`."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise GroundingError('The names must be a list, such as ["person", "cell phone"].')
    name_list = list(islice(names, MAX_NAMES + 1))
    if not 0 < len(name_list) <= MAX_NAMES:
        raise GroundingError(f"Give from 1 to {MAX_NAMES:,} names.")
    for number, name in enumerate(name_list, 1):
        if not isinstance(name, str):
            raise GroundingError(f"Name {number} must be text, not {type(name).__name__}.")
        if len(name) > MAX_NAME_CHARS:
            raise GroundingError(f"Name {number} is longer than the limit of {MAX_NAME_CHARS} characters.")
        if not name.replace("_", "").strip():
            raise GroundingError(f"Name {number} is empty.")
    return [" ".join(name.replace("_", " ").split()) for name in name_list]


@lru_cache(maxsize=2**12)
def build_class_node(name: str) -> Node:
    """Build the node of a class name. Its spans index `name`."""
    span, colors = (0, len(name)), colours_in(strip_usage_note(name))
    return Node(*span, name, category(name) or "other", span, get_head_noun(name), colors, every=True)


def build_names_graph(names: list[str], build_node: Callable[[str], Node] = build_class_node) -> CaptionGraph:
    """Build a graph with one node for each checked name. Its caption has one name on each line."""
    starts = accumulate((len(name) + 1 for name in names), initial=0)
    nodes = tuple(build_node(name).shift_spans(start) for name, start in zip(names, starts, strict=False))
    return CaptionGraph("\n".join(names), nodes, (), len(nodes), listed=True)


def normalize_text(text: str) -> str:
    """Normalize case and spacing, which no backbone distinguishes, so that equal texts share cache keys."""
    return " ".join(text.lower().split())


@lru_cache(maxsize=2**16)
def build_noun_query(name: str) -> str:
    """Convert "All Surfboards" to "a surfboard": the backbone is far more accurate with the article."""
    return add_article(singular(strip_determiners(normalize_text(name.replace("_", " ")))))


def strip_colors(name: str) -> str:
    """Return the part of `name` after its last color."""
    return name[max((color.span[1] for color in build_class_node(name).colours), default=0) :]


def strip_usage_note(name: str) -> str:
    """Convert "bucket (for horses)" to "bucket": the note names another object, which the backbone detects.

    Other parentheses select a sense or a subclass, and are kept: "mouse (animal)", "car (damaged)".
    """
    return _USAGE_NOTE_PATTERN.sub("", name)


def strip_determiners(name: str) -> str:
    return strip_leading_words(_DETERMINERS, name)


def strip_leading_words(stop_words: frozenset[str], text: str) -> str:
    """Remove `stop_words` from the start of `text`. The last word is always kept."""
    words = text.split()
    while len(words) > 1 and words[0].lower() in stop_words:
        del words[0]
    return " ".join(words)
