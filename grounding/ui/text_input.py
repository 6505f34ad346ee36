r"""The syntax of the page's text fields: lists of class names, and captions with phrases in brackets.

In "[A man] in [a red hat]", each pair of brackets is a phrase. `\[` is a literal bracket.
"""

import re

from grounding.errors import GroundingError
from grounding.language.class_names import check_names
from grounding.language.validation import check_caption, check_phrase_count, is_blank
from grounding.result import Result

_NAME_SEPARATOR = re.compile(r"[,;\r\n]|\s\.\s|\.$")
_SPECIAL_CHARACTER = re.compile(r"[][\\]")
_TOKEN = re.compile(r"\\[][\\]|.", re.DOTALL)
_UNBALANCED_MESSAGE = "Put each phrase in one pair of square brackets, with none inside another."


def split_class_names(text: str) -> list[str]:
    """Split at commas, semicolons, isolated periods and line breaks, and drop repeated names."""
    items = [item for item in _NAME_SEPARATOR.split(text) if item.replace("_", "").strip()]
    if not items:
        raise GroundingError("Type the names of the things to find, such as “cup, spoon”.")
    unique_names: dict[str, str] = {}
    for name in check_names(items):
        unique_names.setdefault(name.lower(), name)
    return list(unique_names.values())


def split_at_phrases(result: Result) -> list[tuple[str, int | None]]:
    """Return the caption's segments in order, each with its phrase index, or `None` between phrases."""
    segments: list[tuple[str, int | None]] = []
    offset = 0
    for index, phrase in sorted(enumerate(result.phrases), key=lambda item: item[1].start):
        if phrase.start >= offset:
            segments += [(result.caption[offset : phrase.start], None), (phrase.text, index)]
            offset = phrase.end
    return [*segments, (result.caption[offset:], None)]


def format_brackets(result: Result) -> str:
    """Return the caption with each phrase in brackets. This is the inverse of `parse_brackets`."""
    escaped = ((_SPECIAL_CHARACTER.sub(r"\\\g<0>", text), index) for text, index in split_at_phrases(result))
    return "".join(text if index is None else f"[{text}]" for text, index in escaped)


def parse_brackets(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Return the caption without brackets, and the character spans of its phrases."""
    characters: list[str] = []
    spans, start = [], None
    for token in _TOKEN.findall(text):
        if token == "[" and start is None:
            start = len(characters)
        elif token == "]" and start is not None:
            spans.append((start, len(characters)))
            start = None
        elif token in "[]":
            raise GroundingError(_UNBALANCED_MESSAGE)
        else:
            characters.append(token[-1])
    if start is not None or not spans:
        raise GroundingError(_UNBALANCED_MESSAGE)
    caption = "".join(characters)
    if any(is_blank(caption[start:end]) for start, end in spans):
        raise GroundingError("One pair of square brackets has no words in it: fill it or remove it.")
    check_phrase_count(len(spans))
    return check_caption(caption), spans
