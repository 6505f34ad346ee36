import io
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw

from grounding.backbones.sam import load_sam
from grounding.postprocessing.masks import compute_crops, compute_masks
from grounding.preprocessing.image import load_image
from grounding.storage.resources import ASSETS

pytestmark = pytest.mark.slow

WIDTH, HEIGHT = 4000, 3000
DISC_BOX, TRIANGLE_BOX = (400.5, 600.2, 1600.5, 1800.9), (2400, 300, 3600, 2700)


def draw_disc_mask():
    mask = Image.new("1", (WIDTH, HEIGHT))
    ImageDraw.Draw(mask).ellipse(DISC_BOX, 1)
    return mask


def draw_triangle_mask():
    mask = Image.new("1", (WIDTH, HEIGHT))
    ImageDraw.Draw(mask).polygon([(2400, 2700), (3000, 300), (3600, 2700)], 1)
    return mask


def compute_mask_iou(first, second):
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)


@pytest.fixture(scope="module")
def image():
    """A disc and a triangle, in a JPEG whose EXIF orientation rotates it."""
    upright, file, exif = Image.new("RGB", (WIDTH, HEIGHT), "wheat"), io.BytesIO(), Image.Exif()
    upright.paste("navy", mask=draw_disc_mask())
    upright.paste("red", mask=draw_triangle_mask())
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(file, "JPEG", exif=exif)
    return load_image(file)


def make_result(image, *boxes_per_phrase):
    phrases = [SimpleNamespace(boxes=boxes) for boxes in boxes_per_phrase]
    return SimpleNamespace(image=image, width=WIDTH, height=HEIGHT, phrases=phrases)


def test_compute_masks_segments_all_boxes_from_one_encoding(image, monkeypatch):
    sam = load_sam(torch.device("cpu"))
    encode_spy = Mock(wraps=sam._encode)
    monkeypatch.setattr(sam, "_encode", encode_spy)
    shifted_boxes = [(400 - shift, 600, 1600, 1800) for shift in range(4)]
    result = make_result(image, [DISC_BOX, *shifted_boxes], [], [TRIANGLE_BOX])
    (disc, *_), no_masks, (triangle,) = compute_masks(result)
    assert encode_spy.call_count == 1
    assert no_masks == []
    assert (disc.shape, disc.dtype) == ((HEIGHT, WIDTH), bool)
    assert compute_mask_iou(disc, np.asarray(draw_disc_mask())) > 0.97
    assert compute_mask_iou(triangle, np.asarray(draw_triangle_mask())) > 0.95


def test_cut_out_is_crop_with_mask_as_alpha(image):
    result = make_result(image, [DISC_BOX])
    [[crop]], [[cut_out]], [[mask]] = (
        compute_crops(result),
        compute_crops(result, True),
        compute_masks(result),
    )
    assert (crop.mode, crop.size, cut_out.mode) == ("RGB", (1201, 1201), "RGBA")
    assert crop.getpixel((600, 600)) == pytest.approx((0, 0, 128), abs=4)
    assert cut_out.convert("RGB") == crop
    assert np.array_equal(np.asarray(cut_out)[..., 3], mask[600:1801, 400:1601] * 255)


def test_compute_masks_allocates_each_mask_on_access(image):
    compute_masks(make_result(image, [DISC_BOX]))
    tracemalloc.start()
    try:
        [masks] = compute_masks(make_result(image, [DISC_BOX] * 100))
        assert len(masks) == 100
        assert all(mask[1200, 1000] for mask in masks[90:])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * WIDTH * HEIGHT


def test_boxes_and_crops_do_not_import_sam():
    program = f"""
import sys, grounding
result = grounding.Grounder.load(device="cpu").ground({str(ASSETS / "chelsea.jpg")!r}, "a cat", threshold=0)
print(result.crops()[0][0].mode, "grounding.backbones.sam" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["RGB", "False"]
