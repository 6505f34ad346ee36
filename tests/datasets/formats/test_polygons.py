import numpy as np
import pytest
from pycocotools import mask as coco_mask

from grounding.datasets.formats.polygons import compute_polygon_area, join_polygons, mask_to_polygons


def test_polygons_keep_edges_holes_and_components():
    mask = np.zeros((80, 100), bool)
    mask[10:70, 20:60] = mask[30:40, 90:100] = True
    mask[30:50, 30:50] = False
    polygons = mask_to_polygons(mask[10:, 20:], 20, 10, 100)
    assert len(polygons) == 2
    assert sum(map(compute_polygon_area, polygons)) == pytest.approx(mask.sum(), rel=0.02)
    for segmentation in (polygons, [join_polygons(polygons)]):
        decoded = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(segmentation, 80, 100))).astype(bool)
        assert (decoded & mask).sum() / (decoded | mask).sum() > 0.98
    points = np.reshape(join_polygons(polygons), (-1, 2))
    assert (*points.min(0), *points.max(0)) == (20, 10, 100, 70)


def test_single_pixel_mask_has_unit_area():
    assert compute_polygon_area(*mask_to_polygons(np.ones((1, 1), bool), 0, 0, 100)) == 1


def test_empty_mask_falls_back_to_its_window():
    assert compute_polygon_area(*mask_to_polygons(np.zeros((5, 100), bool), 0, 0, 100)) == 500
