"""JSON Lines: rows of an image with a labeled caption, or with a true and a false caption."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.formats.paths import resolve_path
from grounding.datasets.formats.problems import BoxCoordinates, FileName, Problem, iter_numbered_lines
from grounding.errors import GroundingError, format_validation_error

INVENTORY = "inventory"
"""The key that marks a row whose caption lists class names."""


class RowPhrase(BaseModel):
    start: int
    end: int
    boxes: tuple[BoxCoordinates, ...] | None = None
    absent: bool = False
    text: str | None = None
    """If given, it must equal the span's text, which detects offsets in bytes or UTF-16 units."""


class ImageRow(BaseModel, extra="allow"):
    image: FileName
    """Absolute, or relative to the JSON Lines file."""


class Row(ImageRow):
    caption: str
    phrases: tuple[RowPhrase, ...] | None = None


class _CaptionPairRow(ImageRow):
    true: str
    false: str
    kind: str = ""


@dataclass(frozen=True)
class CaptionPair:
    """A true and a false caption of one image, as in SugarCrepe. Only evaluation uses them."""

    image: Path
    true: str
    false: str
    kind: str


def _parse_line[Schema: ImageRow](schema: type[Schema], line: str) -> Schema:
    try:
        return schema.model_validate_json(line)
    except ValidationError as error:
        details = format_validation_error(error).replace("at line 1 column", "at column")
        raise GroundingError(f"The row is malformed ({details}).") from error


def parse_image_row(line: str) -> ImageRow:
    return _parse_line(ImageRow, line)


def parse_row(line: str) -> Row:
    row = _parse_line(Row, line)
    for number, phrase in enumerate(row.phrases or (), 1):
        span_text = row.caption[phrase.start : phrase.end]
        if phrase.text not in (None, span_text):
            raise GroundingError(f"Phrase {number} has the text {phrase.text!r}, but spans {span_text!r}.")
        if phrase.absent and phrase.boxes:
            raise GroundingError(f'Phrase {number} is "absent", yet it has "boxes".')
    return row


def read_jsonl(path: Path) -> Iterator[Example | Problem]:
    _check_first_line(path)
    for line_number, line in iter_numbered_lines(path):
        source = f"{path}:{line_number}"
        try:
            row = parse_row(line)
        except GroundingError as error:
            yield Problem(source, str(error))
            continue
        labels = tuple(
            Label(phrase.start, phrase.end, phrase.boxes or (), absent=phrase.absent)
            for phrase in row.phrases or ()
        )
        image = resolve_path(path.parent, row.image)
        if _is_inventory(row):
            boxed_labels = tuple(label for label in labels if label.boxes)
            yield Example(image, sys.intern(row.caption), boxed_labels, source, inventory=True)
        else:
            yield Example(image, row.caption, labels, source)


def _check_first_line(path: Path) -> None:
    """Reject a file of another format with one message, instead of one for each line."""
    line_number, line = next(iter_numbered_lines(path), (0, "{}"))
    if line == "{" or not line.startswith("{"):
        raise GroundingError(
            f"'{path}' is not JSON Lines: line {line_number} is not one JSON object."
            " Other formats are detected by their suffix or directory layout."
        )


def _is_inventory(row: Row) -> bool:
    """A user's metadata may have the same key, so the phrases must also be the caption's lines."""
    if (row.model_extra or {}).get(INVENTORY) is not True:
        return False
    return row.caption.split("\n") == [row.caption[phrase.start : phrase.end] for phrase in row.phrases or ()]


def is_caption_pair_file(path: Path) -> bool:
    if path.suffix.lower() != ".jsonl":
        return False
    _, first_line = next(iter_numbered_lines(path), (0, "{}"))
    try:
        row = json.loads(first_line)
    except ValueError:
        return False
    return isinstance(row, dict) and {"true", "false"} <= row.keys() and "caption" not in row


def read_caption_pairs(path: Path) -> list[CaptionPair]:
    pairs = []
    for line_number, line in iter_numbered_lines(path):
        try:
            row = _parse_line(_CaptionPairRow, line)
        except GroundingError as error:
            raise GroundingError(f"{path}:{line_number}: {error}") from error
        pairs.append(CaptionPair(resolve_path(path.parent, row.image), row.true, row.false, row.kind))
    return pairs
