"""Converts masks to polygons. A polygon is a flat list, x1, y1, x2, y2, ..., in pixels."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

_MIN_AREA_FRACTION = 0.005
"""A component or a hole below this fraction of the largest component's area is dropped."""
_TOLERANCE_PIXELS = 0.75
_MASK_RESOLUTION = 1024
"""Masks are predicted at this resolution, so the tolerance scales up for larger images."""


def mask_to_polygons(mask: np.ndarray, left: int, top: int, longest_side: int) -> list[list[float]]:
    """Return one polygon for each connected component, with its holes joined to it.

    `mask` is a crop whose origin is (`left`, `top`) in the image. An empty mask gives the crop's
    rectangle, since the output formats cannot mix boxes with polygons.
    """
    import cv2

    if not mask.any():
        mask = np.ones_like(mask)
    # Contours pass through pixel centers, so trace the grid of pixel corners.
    pixels = mask.view(np.uint8)
    padded = np.pad(pixels, ((0, 1), (0, 1)))
    kernel = np.ones((2, 2), np.uint8)
    corners = cv2.dilate(padded, kernel)
    contours, hierarchy = cv2.findContours(corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    min_area = _MIN_AREA_FRACTION * max(map(cv2.contourArea, contours))
    tolerance = _TOLERANCE_PIXELS * max(1, longest_side / _MASK_RESOLUTION)
    rings_by_component: dict[int, list[list[float]]] = {}
    for index, contour in enumerate(contours):
        if cv2.contourArea(contour) >= min_area:
            simplified = cv2.approxPolyDP(contour, tolerance, closed=True)
            ring = (simplified if len(simplified) >= 3 else contour)[:, 0] + (left, top)
            parent = hierarchy[0, index, 3]
            rings_by_component.setdefault(index if parent < 0 else parent, []).append(ring.ravel().tolist())
    return [join_polygons(rings) for rings in rings_by_component.values()]


def join_polygons(polygons: Sequence[list[float]]) -> list[float]:
    """Join `polygons` into one with zero-width bridges."""
    rings = (np.reshape(polygon, (-1, 2)) for polygon in polygons)
    return reduce(_bridge_rings, rings).ravel().tolist()


def compute_polygon_area(polygon: list[float]) -> float:
    """Apply the shoelace formula."""
    x, y = np.reshape(polygon, (-1, 2)).T
    previous_x, previous_y = np.roll(x, 1), np.roll(y, 1)
    doubled_area = x @ previous_y - y @ previous_x
    return abs(float(doubled_area)) / 2


def _bridge_rings(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Splice two (N, 2) rings at their closest pair of vertices."""
    x_offsets, y_offsets = first[:, :1] - second[:, 0], first[:, 1:] - second[:, 1]
    distances = np.hypot(x_offsets, y_offsets)
    first_index, second_index = divmod(int(distances.argmin()), len(second))
    arcs = [first[: first_index + 1], second[second_index:], second[: second_index + 1], first[first_index:]]
    return np.concatenate(arcs)
