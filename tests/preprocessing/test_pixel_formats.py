import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin, TiffImagePlugin

from grounding import GroundingError
from grounding.preprocessing.image import load_image

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


def encode_16_bit(pixels, bit_count, suffix):
    samples = (pixels / 255 * (2**bit_count - 1)).round().astype(np.uint16)
    samples[..., :3] = samples[..., 2::-1].copy()
    return cv2.imencode(suffix, samples)[1].tobytes()


def encode_png_with_text(byte_count):
    file, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", " " * byte_count, zip=True)
    Image.fromarray(PIXELS).save(file, "PNG", pnginfo=info)
    return file.getvalue()


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_decode_scales_color_in_16_bit_samples(bit_count, suffix):
    content = encode_16_bit(PIXELS, bit_count, suffix)
    for source in (content, Image.open(io.BytesIO(content))):
        assert np.array_equal(load_image(source).decode(), PIXELS)
    assert load_image(content).passthrough_format is None


def test_decode_scales_12_bit_alpha():
    alpha = np.full((12, 16, 1), 255, np.uint8)
    alpha[0] = 0
    decoded = np.asarray(load_image(encode_16_bit(np.dstack([PIXELS, alpha]), 12, ".png")).decode())
    assert (decoded[0] == 255).all() and np.array_equal(decoded[1:], PIXELS[1:])


def test_decode_rejects_planar_12_bit_tiff():
    offsets, byte_counts = [8 + 128 * plane for plane in range(3)], [128] * 3
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update(
        {256: 8, 257: 8, 258: (16,) * 3, 262: 2, 273: offsets, 277: 3, 278: 8, 279: byte_counts, 284: 2}
    )
    content = b"II*\0" + struct.pack("<I", 8) + tags.tobytes(8) + b"\x0f" * 1024
    with pytest.raises(GroundingError, match="saved as interleaved"):
        load_image(content).decode()


def test_decode_scales_10_bit_grayscale():
    samples = (PIXELS[..., 0] / 255 * 1023).round().astype(np.uint16)
    decoded = load_image(cv2.imencode(".png", samples)[1].tobytes()).decode()
    assert np.array_equal(np.asarray(decoded)[..., 0], PIXELS[..., 0])


def test_decode_accepts_png_metadata_up_to_limit():
    assert np.array_equal(load_image(encode_png_with_text(3 * 2**20)).decode(), PIXELS)
    with pytest.raises(GroundingError, match="limit of 64 MiB of metadata"):
        load_image(encode_png_with_text(65 * 2**20)).decode()
