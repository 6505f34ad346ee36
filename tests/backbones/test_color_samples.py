import numpy as np
import pytest
import torch
from PIL import Image

from grounding.backbones.color_samples import is_blank, is_grayscale, sample_colors
from grounding.storage.resources import ASSETS
from helpers.models import make_random_embedding

SEPIA = (1, 0.88, 0.7)


def load_pixels(name, rgb_factors=None):
    """`rgb_factors` converts the image to monochrome, and scales its channels."""
    image = Image.open(ASSETS / f"{name}.jpg").convert("RGB").resize((640, 640))
    if rgb_factors is None:
        return np.array(image)
    return (np.array(image.convert("L"))[..., None] * rgb_factors).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "rgb_factors", "expected"),
    [("camera", None, True), ("coffee", SEPIA, True), ("coffee", None, False), ("chelsea", None, False)],
)
def test_is_grayscale_accepts_gray_and_sepia(name, rgb_factors, expected):
    boxes = make_random_embedding(0, side=20).boxes
    assert is_grayscale(sample_colors(load_pixels(name, rgb_factors), boxes)) is expected


def test_sample_colors_reads_inside_each_box():
    pixels = np.zeros((40, 80, 3), np.uint8)
    pixels[:20, 40:] = 255
    lightness = sample_colors(pixels, torch.tensor([[0.55, 0, 1, 0.45], [0, 0.55, 0.45, 1]]))[..., 0]
    assert (lightness[0].min(), lightness[1].max()) == (255, 0)


def test_is_blank_requires_no_edge_anywhere():
    gradient = np.broadcast_to(np.linspace(0, 255, 640)[:, None, None], (640, 640, 3))
    pixels = (gradient + np.random.default_rng(0).normal(0, 3, gradient.shape)).clip(0, 255).astype(np.uint8)
    assert is_blank(pixels)
    pixels[300:306, 300:306] = 90  # A small object, such as a distant bird.
    assert not is_blank(pixels)
    assert not is_blank(load_pixels("coffee") // 12)
