"""The figure of the papers: the image over its caption, with each phrase in the color of its boxes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple
from unicodedata import bidirectional

from grounding.result import Result
from grounding.visualization.canvas import Canvas
from grounding.visualization.figure import PANEL_WIDTH, Figure
from grounding.visualization.labels import format_limit_note, format_subtitle
from grounding.visualization.options import AnnotationStyle
from grounding.visualization.panels import CHIP_HEIGHT, build_result_panel, draw_chip
from grounding.visualization.text_layout import MAX_LINE_CHARACTERS, measure_text, normalize_line

MAX_CAPTION_LINES = 16
_LINE_HEIGHT, _IMAGE_GAP, _PHRASE_PADDING = CHIP_HEIGHT + 2, 8, 6


class TextRun(NamedTuple):
    """Consecutive characters of one line that belong to one phrase, or to none."""

    phrase: int | None
    text: str
    left: float
    width: float


def plot_caption(result: Result, style: AnnotationStyle) -> Figure:
    owners = _assign_characters(result, style)
    line_spans = _wrap_caption(result.caption, owners)
    lines = [_lay_out_line(result.caption, owners, span) for span in line_spans]
    if _is_right_to_left(result.caption):
        lines = [[run._replace(left=PANEL_WIDTH - run.left - run.width) for run in line] for line in lines]
    # Boxes need labels unless the caption shows each found phrase in a distinct color.
    found_phrases = {index for index in style.phrases if result.phrases[index].found}
    shown_phrases = found_phrases & {run.phrase for line in lines for run in line}
    has_labels = len({style.colors[index] for index in shown_phrases}) < len(found_phrases)
    panel = build_result_panel("", result, style=style, has_labels=has_labels)
    caption_top = panel.height + _IMAGE_GAP

    def draw(canvas: Canvas) -> None:
        panel.draw_body(canvas)
        for row, line in enumerate(lines):
            top = caption_top + row * _LINE_HEIGHT
            for phrase, text, left, width in line:
                if phrase is None:
                    canvas.draw_text((left, top + CHIP_HEIGHT / 2), text)
                else:
                    draw_chip(canvas, result, phrase, text, (left, top), style.colors[phrase], width)

    shown_length = line_spans[-1].stop if line_spans else 0
    limit_note = format_limit_note(shown_length, len(result.caption.rstrip()), "characters")
    height = caption_top + len(lines) * _LINE_HEIGHT
    caption_panel = replace(panel, height=height, draw_body=draw, notes=[*panel.notes, limit_note])
    return Figure("Phrases of the caption", "", [caption_panel], format_subtitle(result))


def _assign_characters(result: Result, style: AnnotationStyle) -> list[int | None]:
    """Return, for each character of the caption, the shortest selected phrase that contains it."""
    owners: list[int | None] = [None] * len(result.caption)
    for index in sorted(style.phrases, key=lambda index: (-len(result.phrases[index].text), index)):
        phrase = result.phrases[index]
        owners[phrase.start : phrase.end] = [index] * (phrase.end - phrase.start)
    return owners


def _wrap_caption(caption: str, owners: Sequence[int | None]) -> list[range]:
    """Return the character indices of up to `MAX_CAPTION_LINES` lines, breaking at spaces if possible."""

    def is_within_panel(span: range) -> bool:
        if len(span) > MAX_LINE_CHARACTERS:
            return False
        return all(run.left + run.width <= PANEL_WIDTH for run in _lay_out_line(caption, owners, span))

    def iterate_segments() -> Iterator[range]:
        for word in re.finditer(r"\S+", caption):
            span = range(*word.span())
            yield from [span] if is_within_panel(span) else (range(index, index + 1) for index in span)

    lines: list[range] = []
    for segment in iterate_segments():
        if lines and is_within_panel(longer_line := range(lines[-1].start, segment.stop)):
            lines[-1] = longer_line
        elif len(lines) < MAX_CAPTION_LINES:
            lines.append(segment)
        else:
            break
    return lines


def _lay_out_line(caption: str, owners: Sequence[int | None], span: range) -> list[TextRun]:
    """Split `caption` at the indices `span` into runs, from left to right."""
    runs, left, space_width = [], 0.0, measure_text(" ")
    for phrase, indices in groupby(span, owners.__getitem__):
        raw_text = "".join(caption[index] for index in indices)
        left += space_width * raw_text[0].isspace()
        if text := normalize_line(raw_text):
            width = measure_text(text) + (0 if phrase is None else _PHRASE_PADDING)
            runs.append(TextRun(phrase, text, left, width))
            left += width + space_width * raw_text[-1].isspace()
    return runs


def _is_right_to_left(text: str) -> bool:
    """Return whether the first character with a strong direction is right-to-left."""
    strong_directions = (direction for direction in map(bidirectional, text) if direction in ("L", "R", "AL"))
    return next(strong_directions, "L") != "L"
