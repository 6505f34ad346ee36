"""The limits on a caption and its spans. The checks need no model, so they can run before one is loaded."""

import unicodedata
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral

from grounding.errors import GroundingError

MAX_CAPTION_CHARS = 4000
MAX_NORMALIZED_BYTES = 4 * MAX_CAPTION_CHARS
"""Bounds the backbone's token count: it tokenizes UTF-8 bytes after NFKC, which can expand one character
to 33 bytes. A caption that does not expand never exceeds this."""
MAX_PHRASES = 128
MAX_RELATIONS = 1024
"""Bounds the cost of relation messages. Spans that match one phrase each inherit all of its relations."""

_INVISIBLE_CHARACTERS = "\0\u200b\u200c\u200d\u2060\ufeff"


def check_caption(caption: object) -> str:
    """Return `caption` unchanged, or raise `GroundingError`."""
    if not isinstance(caption, str):
        raise GroundingError(f"The caption must be text, not {type(caption).__name__}.")
    if len(caption) > MAX_CAPTION_CHARS:
        raise GroundingError(
            f"The caption has {len(caption):,} characters, and the limit is {MAX_CAPTION_CHARS:,}."
        )
    if is_blank(caption):
        raise GroundingError("The caption is empty.")
    try:
        caption.encode("utf-8")
    except UnicodeEncodeError as error:
        raise GroundingError(
            f"The caption is not valid Unicode: character {error.start} is a lone surrogate."
        ) from None
    byte_count = len(unicodedata.normalize("NFKC", caption).encode("utf-8"))
    if byte_count > MAX_NORMALIZED_BYTES:
        raise GroundingError(
            f"The caption expands to {byte_count:,} bytes under Unicode normalization (NFKC), "
            f"and the limit is {MAX_NORMALIZED_BYTES:,}."
        )
    return caption


def check_spans(caption: str, spans: object) -> list[tuple[int, int]]:
    """Return `spans` as pairs of `int`, or raise `GroundingError`. Spans may overlap and repeat."""
    items = _take_items(spans, MAX_PHRASES + 1)
    if items is None:
        raise GroundingError(f"The spans must be a list of (start, end) pairs, not {type(spans).__name__}.")
    if not items:
        raise GroundingError("The list of spans is empty; leave it out to let the parser find the phrases.")
    if len(items) > MAX_PHRASES:
        raise GroundingError(f"There are too many spans: the limit is {MAX_PHRASES}.")
    return [_check_span(caption, span, number) for number, span in enumerate(items, 1)]


def check_phrase_count(count: int) -> None:
    if count > MAX_PHRASES:
        raise GroundingError(f"The caption has {count} phrases, and the limit is {MAX_PHRASES}.")


def check_relation_count(count: int) -> None:
    if count > MAX_RELATIONS:
        raise GroundingError(
            f"The caption's phrases have {count:,} relations, and the limit is {MAX_RELATIONS:,}: "
            "use fewer phrases, or fewer spans that repeat or overlap."
        )


def is_blank(text: str) -> bool:
    return all(character.isspace() or character in _INVISIBLE_CHARACTERS for character in text)


def _check_span(caption: str, span: object, number: int) -> tuple[int, int]:
    items = _take_items(span, 3) or []
    offsets = [int(item) for item in items if isinstance(item, Integral) and not isinstance(item, bool)]
    if not len(items) == len(offsets) == 2:
        raise GroundingError(f"Span {number} must be a (start, end) pair of integers.")
    start, end = offsets
    if not (0 <= start <= len(caption) and 0 <= end <= len(caption)):
        raise GroundingError(f"Span {number} lies outside the caption's {len(caption)} characters.")
    if start >= end:
        raise GroundingError(f"Span {number}, ({start}, {end}), is empty: it must end after it starts.")
    if is_blank(caption[start:end]):
        raise GroundingError(f"Span {number}, ({start}, {end}), holds only white space.")
    return start, end


def _take_items(value: object, max_count: int) -> list[object] | None:
    """Return the first `max_count` items of an ordered collection, or `None` for any other value."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | set | frozenset):
        return None
    try:
        return list(islice(value, max_count))
    except TypeError:  # A zero-dimensional array.
        return None
