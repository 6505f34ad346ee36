"""Measures, truncates and wraps text in the fonts of `fonts.py`. Widths are in points."""

import textwrap
from functools import cache, lru_cache
from itertools import groupby
from unicodedata import category, east_asian_width, normalize

from anyascii import anyascii
from PIL import ImageFont

from grounding.visualization.fonts import (
    BOLD_FONT_PATH,
    REGULAR_FONT_PATH,
    find_fallback_font,
    load_primary_characters,
)

FONT_SIZE = 12
MAX_LINE_CHARACTERS = 200
"""A limit on the width is not enough, since some characters have zero width."""
_MEASUREMENT_FONT_SIZE = 100


def transliterate(text: str) -> str:
    """Replace characters that DejaVu Sans lacks with ASCII, for a renderer without font fallback."""
    return "".join(map(_transliterate_character, text))


def replace_missing_glyphs(text: str) -> str:
    """Transliterate only the characters that neither DejaVu Sans nor a fallback font has."""
    return "".join(
        character if find_fallback_font(character) else _transliterate_character(character)
        for character in text
    )


def _transliterate_character(character: str) -> str:
    if character in load_primary_characters():
        return character
    is_mark_or_format = category(character).startswith(("M", "Cf"))
    return anyascii(character) or ("" if is_mark_or_format else "�")


@cache
def _load_measurement_font(path: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, _MEASUREMENT_FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(4096)
def measure_text(text: str, font_size: float = FONT_SIZE, is_bold: bool = False) -> float:
    """Return a width that fits `text` both in an export's fonts and in a browser's fallback fonts."""
    primary_path = BOLD_FONT_PATH if is_bold else REGULAR_FONT_PATH
    export_length = sum(
        _load_measurement_font(font.path if font else primary_path).getlength("".join(characters))
        for font, characters in groupby(replace_missing_glyphs(text), find_fallback_font)
    )
    wide_count = sum(east_asian_width(character) in "WF" for character in text)
    primary_length = _load_measurement_font(primary_path).getlength(text)
    browser_width = primary_length / _MEASUREMENT_FONT_SIZE + 0.6 * wide_count
    return max(export_length / _MEASUREMENT_FONT_SIZE, browser_width) * font_size


def normalize_line(text: str) -> str:
    """Collapse line breaks, whitespace and characters that are invalid in XML into single spaces."""
    characters = (
        " " if category(character) == "Cc" or character in "\ufffe\uffff" else character
        for character in normalize("NFC", text)
    )
    return " ".join("".join(characters).split())


def is_within_width(line: str, width: float, font_size: float = FONT_SIZE) -> bool:
    return len(line) <= MAX_LINE_CHARACTERS and measure_text(line, font_size) <= width


def truncate_text(text: str, width: float, font_size: float = FONT_SIZE) -> str:
    """Return `text` as one line, cut off with an ellipsis if it is wider than `width`."""
    line = normalize_line(text)
    if is_within_width(line, width, font_size):
        return line
    prefix = line[: MAX_LINE_CHARACTERS - 1]
    while len(prefix) > 1 and (excess := measure_text(f"{prefix}…", font_size) - width) > 0:
        prefix = prefix[: max(1, len(prefix) - 1 - int(excess / font_size / 3))]
    return f"{prefix.rstrip()}…"


def wrap_text(text: str, width: float, max_lines: int, is_bold: bool = False) -> list[str]:
    """Wrap `text` to `width`. If it needs more than `max_lines`, the last line ends in an ellipsis."""
    text, line_length = normalize_line(text), int(width / (0.45 * FONT_SIZE))
    while True:
        lines = textwrap.wrap(text, line_length, max_lines=max_lines, placeholder="…")
        if line_length < 4 or all(measure_text(line, FONT_SIZE, is_bold) <= width for line in lines):
            return lines
        line_length = int(0.95 * line_length)
