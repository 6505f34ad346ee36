"""Parses labelme's JSON files, which AnyLabeling also writes."""

import math
import re
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat

from grounding.datasets.formats.example import AnnotatedSize, ImageAnnotation
from grounding.datasets.formats.problems import FileName, read_text, report_read_errors
from grounding.datasets.formats.shapes import crop_box, enclose_boxes, enclose_points
from grounding.result import Box

_SHAPES_KEY_PATTERN = re.compile(rb'"shapes"\s*:')
_COCO_KEY_PATTERN = re.compile(rb'"annotations"\s*:')
_SHAPE_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


class _Shape(BaseModel):
    label: str
    points: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=1)
    shape_type: str | None = None
    group_id: int | None = None

    @property
    def box(self) -> Box:
        if self.shape_type != "circle":
            return enclose_points(self.points)
        (x, y), radius = self.points[0], math.dist(self.points[0], self.points[-1])
        return x - radius, y - radius, x + radius, y + radius


class _LabelmeFile(BaseModel):
    shapes: list[_Shape]
    image_name: FileName = Field(alias="imagePath")
    width: FiniteFloat | None = Field(None, alias="imageWidth")
    height: FiniteFloat | None = Field(None, alias="imageHeight")


def is_labelme_file(path: Path) -> bool:
    """Search for the key without parsing, so that a damaged file is reported and not skipped."""
    with report_read_errors(path):
        content = path.read_bytes()
    return bool(_SHAPES_KEY_PATTERN.search(content)) and not _COCO_KEY_PATTERN.search(content)


def parse_labelme(path: Path) -> ImageAnnotation | None:
    """Return `None` for another kind of JSON file. Shapes with one label and `group_id` are one object."""
    if not is_labelme_file(path):
        return None
    with report_read_errors(path):
        content = _LabelmeFile.model_validate_json(read_text(path))
    size = AnnotatedSize(content.width, content.height) if content.width and content.height else None
    boxes_by_object: dict[tuple[str, str], list[Box]] = {}
    for index, shape in enumerate(content.shapes):
        if shape.shape_type not in _SHAPE_TYPES_WITHOUT_AREA and shape.label not in _RESERVED_LABELS:
            object_id = f"shape {index}" if shape.group_id is None else f"group {shape.group_id}"
            boxes_by_object.setdefault((shape.label, object_id), []).append(shape.box)
    objects = [(name, crop_box(enclose_boxes(boxes), size)) for (name, _), boxes in boxes_by_object.items()]
    return ImageAnnotation(content.image_name, size, objects)
