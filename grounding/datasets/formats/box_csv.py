"""The reader of CSV files with one row for each box, as `batch --csv` and Roboflow write them."""

import filecmp
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, FiniteFloat, ValidationError

from grounding.datasets.formats.csv import read_csv
from grounding.datasets.formats.example import AnnotatedSize, Example, InventoryBuilder, Label
from grounding.datasets.formats.paths import resolve_path
from grounding.datasets.formats.problems import FileName, Problem
from grounding.datasets.formats.shapes import crop_box
from grounding.errors import GroundingError, format_validation_error
from grounding.language.graph import Span
from grounding.result import Box

logger = logging.getLogger(__name__)

_COORDINATE_COLUMNS = ("x1", "y1", "x2", "y2")
_COLUMNS_BY_HEADER = {
    **{column: column for column in ("image", "caption", "width", "height", "name", *_COORDINATE_COLUMNS)},
    **dict(zip(("xmin", "ymin", "xmax", "ymax"), _COORDINATE_COLUMNS, strict=True)),
    "filename": "image",
    "class": "name",
    "label": "name",
}
_DECIMAL_COMMA_PATTERN = re.compile(r"-?\d+,(?!\d{3}$)\d+")
"""Before exactly three digits, a comma may separate thousands."""


def _normalize_number(cell: str) -> str | None:
    text = cell.strip()
    return text.replace(",", ".") if _DECIMAL_COMMA_PATTERN.fullmatch(text) else text or None


_Number = Annotated[FiniteFloat | None, BeforeValidator(_normalize_number)]


class _Row(BaseModel):
    image: FileName
    caption: str = ""
    width: _Number = None
    height: _Number = None
    name: Annotated[str, BeforeValidator(str.strip)]
    x1: _Number
    y1: _Number
    x2: _Number
    y2: _Number


@dataclass
class _RowGroup:
    """The rows of one image and caption."""

    source: str
    size: AnnotatedSize | None
    boxes_by_name: dict[str, list[Box]] = field(default_factory=dict)


def read_box_csv(path: Path) -> Iterator[Example | Problem]:
    """Yield a labeled caption for each image and caption, or an inventory where there is no caption."""
    groups: dict[tuple[str, str], _RowGroup] = {}
    for row_number, cells in read_csv(path, _COLUMNS_BY_HEADER):
        if isinstance(cells, Problem):
            yield cells
            continue
        if missing_columns := [column for column in ("name", *_COORDINATE_COLUMNS) if column not in cells]:
            raise GroundingError(f"'{path}' has no boxes: it lacks the columns {', '.join(missing_columns)}.")
        source = f"{path}:{row_number}"
        try:
            _add_row(groups, _Row.model_validate(cells), source)
        except ValidationError as error:
            yield Problem(source, f"The row is malformed ({format_validation_error(error)}).")
        except GroundingError as error:
            yield Problem(source, str(error))

    directory = _find_image_directory(path, list(dict.fromkeys(image_name for image_name, _ in groups)))
    class_groups = (group for (_, caption), group in groups.items() if not caption)
    names = sorted({name for group in class_groups for name in group.boxes_by_name})
    class_indices = {name: index for index, name in enumerate(names)}
    inventory_builder = InventoryBuilder(names, path)
    for (image_name, caption), group in groups.items():
        image = resolve_path(directory, image_name)
        if not caption:
            annotations = [
                (class_indices[name], box) for name, boxes in group.boxes_by_name.items() for box in boxes
            ]
            yield inventory_builder.build_example(image, annotations, group.source, group.size)
            continue
        try:
            if labels := _build_caption_labels(caption, group):
                yield Example(image, caption, labels, group.source, annotated_size=group.size)
        except GroundingError as error:
            yield Problem(group.source, str(error))


def _add_row(groups: dict[tuple[str, str], _RowGroup], row: _Row, source: str) -> None:
    size = AnnotatedSize(row.width, row.height) if row.width and row.height else None
    group = groups.setdefault((row.image, row.caption), _RowGroup(source, size))
    coordinates = [value for value in (row.x1, row.y1, row.x2, row.y2) if value is not None]
    if not (row.name or coordinates):
        return
    if not row.name or len(coordinates) < len(_COORDINATE_COLUMNS):
        raise GroundingError("A row needs a name and x1, y1, x2 and y2, or none of them.")
    x1, y1, x2, y2 = coordinates
    if x1 > x2 or y1 > y2:
        raise GroundingError(f"The box {coordinates} has no area: x2 and y2 must exceed x1 and y1.")
    boxes = group.boxes_by_name.setdefault(row.name, [])
    if box := crop_box((x1, y1, x2, y2), None):
        boxes.append(box)


def _build_caption_labels(caption: str, group: _RowGroup) -> tuple[Label, ...]:
    """Locate each name in `caption`, longest first, so that "a man" is not matched inside "a man's hat"."""
    boxes_by_span: dict[Span, list[Box]] = {}
    for name in sorted(group.boxes_by_name, key=len, reverse=True):
        words = r"\s+".join(map(re.escape, name.split()))
        matches = [match.span() for match in re.finditer(rf"(?<!\w){words}(?!\w)", caption)]
        if not matches:
            raise GroundingError(f"The name {name!r} does not occur in the caption.")
        spans = [
            (start, end)
            for start, end in matches
            if not any(other_start <= start and end <= other_end for other_start, other_end in boxes_by_span)
        ]
        if len(spans or matches) > 1:
            logger.warning(
                "%s: Skipped %r, which occurs more than once in the caption: JSON Lines keeps the spans.",
                group.source,
                name,
            )
        else:
            boxes_by_span[(spans or matches)[0]] = group.boxes_by_name[name]
    return tuple(Label(*span, tuple(boxes_by_span[span])) for span in sorted(boxes_by_span))


def _find_image_directory(path: Path, image_names: Sequence[str]) -> Path:
    """`batch` writes names relative to its input directory, which the file does not record.

    Try the file's directory, and then the directories up to two levels below it or beside it.
    """
    parent = path.parent.resolve()
    if not image_names or any(resolve_path(parent, name).is_file() for name in image_names):
        return path.parent
    for root, pattern in ((parent, "*/"), (parent, "*/*/"), (parent.parent, "*/")):
        directories = [
            directory
            for directory in sorted(root.glob(pattern))
            if os.access(directory, os.X_OK)
            and all(resolve_path(directory, name).is_file() for name in image_names)
        ]
        for other in directories[1:]:
            pairs = ((resolve_path(directories[0], name), resolve_path(other, name)) for name in image_names)
            if not all(filecmp.cmp(*pair) for pair in pairs):
                raise GroundingError(
                    f"The images of '{path}' may be in '{directories[0]}' or in '{other}':"
                    " move the file into the directory of its images."
                )
        if directories:
            return directories[0]
    raise GroundingError(
        f"No directory near '{path}' has all its images, such as '{image_names[0]}':"
        " move the file into the directory of its images."
    )
