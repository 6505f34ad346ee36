from itertools import pairwise

import pytest
import torch
from PIL import Image

from grounding.preprocessing.image import LazyImage
from grounding.preprocessing.tiling import FULL_WINDOW, compute_keep_mask, compute_windows, crop_windows


@pytest.mark.parametrize(("width", "height"), [(4000, 1000), (300, 2000), (36_000, 32), (2300, 1000)])
def test_compute_windows_covers_elongated_image_with_overlap(width, height):
    windows = compute_windows((width, height))[1:]
    spans = [(x1, x2) if width > height else (y1, y2) for x1, y1, x2, y2 in windows]
    assert 2 <= len(spans) <= 40
    assert (spans[0][0], spans[-1][1]) == pytest.approx((0, 1))
    assert all(next_start < end for (_, end), (next_start, _) in pairwise(spans))


@pytest.mark.parametrize("size", [(19_200, 360), (360, 19_200)])
def test_crop_windows_keeps_resolution_and_shape_of_long_panorama(size, caplog):
    _, *crops = crop_windows(LazyImage(Image.new("RGB", size)), compute_windows(size))
    assert all(min(crop.size) == 360 and max(crop.size) <= 2.25 * 360 + 2 for crop in crops)
    assert not caplog.records


def test_compute_windows_limits_view_count():
    assert len(compute_windows((60_000, 32), closer=True)) == 1 + 40 + 4 * 10


def test_crop_windows_warns_above_max_window_count(caplog):
    crop_windows(LazyImage(Image.new("RGB", (3600, 32))), compute_windows((3600, 32)))
    assert "more than 54 times as long" in caplog.text


def test_compute_keep_mask_drops_truncated_boxes_and_large_boxes_in_tiles():
    small, large, truncated = (0.4, 0.4, 0.5, 0.5), (0.2, 0.2, 0.8, 0.8), (0.9, 0.4, 1, 0.5)
    boxes = torch.tensor([small, large, truncated])
    tile, sliding_window = compute_windows((800, 600), closer=True)[1], compute_windows((4000, 1000))[1]
    assert compute_keep_mask(boxes, tile).tolist() == [True, False, False]
    assert compute_keep_mask(boxes, sliding_window).tolist() == [True, True, False]
    assert compute_keep_mask(boxes, FULL_WINDOW).all()


def test_compute_windows_skips_strip_thinner_than_one_patch():
    assert len(compute_windows((60_000, 31))) == 1 < len(compute_windows((60_000, 32)))
