"""Converts the shapes of labeling tools to axis-aligned boxes."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from grounding.datasets.formats.example import AnnotatedSize
from grounding.result import Box

Point = tuple[float, float]

_MIN_POLYGON_COVERAGE = 0.8
"""The fraction of a polygon's bounding box that lies inside the rectangle of the same object."""
_MIN_RECTANGLE_FILL = 0.25
"""The fraction of a rectangle's area that the bounding box of all its polygons has."""


class Shape(NamedTuple):
    class_id: Hashable
    box: Box | None
    is_polygon: bool


def enclose_points(points: Iterable[Point]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_boxes(boxes: Iterable[Box]) -> Box:
    return enclose_points(corner for x1, y1, x2, y2 in boxes for corner in ((x1, y1), (x2, y2)))


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the bounding box of `box` after a rotation about its center."""
    x1, y1, x2, y2 = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    half_width = ((x2 - x1) * cosine + (y2 - y1) * sine) / 2
    half_height = ((x2 - x1) * sine + (y2 - y1) * cosine) / 2
    center_x, center_y = (x1 + x2) / 2, (y1 + y2) / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height


def crop_box(box: Box, size: AnnotatedSize | None) -> Box | None:
    """Return the part of `box` inside an image of `size`, or `None` if it has no area."""
    return _intersect_boxes(box, (0, 0, size.width, size.height) if size else box)


def find_duplicate_polygons(shapes: Sequence[Shape]) -> set[int]:
    """Return the indices of the polygons that outline an object which also has a rectangle.

    Label Studio imports a COCO annotation as one rectangle, and one unlinked polygon for each component.
    """
    polygons_by_class: dict[Hashable, dict[int, Box]] = defaultdict(dict)
    for index, shape in enumerate(shapes):
        if shape.is_polygon and shape.box:
            polygons_by_class[shape.class_id][index] = shape.box
    duplicate_indices: set[int] = set()
    for class_id, rectangle, is_polygon in shapes:
        if is_polygon or not rectangle:
            continue
        covered = {
            index: box
            for index, box in polygons_by_class[class_id].items()
            if _compute_area(_intersect_boxes(box, rectangle)) >= _MIN_POLYGON_COVERAGE * _compute_area(box)
        }
        min_area = _MIN_RECTANGLE_FILL * _compute_area(rectangle)
        if covered and _compute_area(enclose_boxes(covered.values())) >= min_area:
            duplicate_indices.update(covered)
    return duplicate_indices


def _intersect_boxes(first: Box, second: Box) -> Box | None:
    x1, y1 = max(first[0], second[0]), max(first[1], second[1])
    x2, y2 = min(first[2], second[2]), min(first[3], second[3])
    return (x1, y1, x2, y2) if x1 < x2 and y1 < y2 else None


def _compute_area(box: Box | None) -> float:
    return (box[2] - box[0]) * (box[3] - box[1]) if box else 0.0
