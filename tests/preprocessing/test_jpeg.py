import io

import numpy as np
import pytest
from PIL import Image

from grounding import GroundingError
from grounding.preprocessing.image import load_image
from grounding.storage.resources import ASSETS


def encode_jpeg(mode, is_progressive):
    file = io.BytesIO()
    with Image.open(ASSETS / "coffee.jpg") as image:
        resized = image.resize((150, 100))
    # `convert` leaves the black channel empty, and its scan would be shorter than the truncation.
    converted = (
        Image.merge(mode, [*resized.split(), resized.convert("L")])
        if mode == "CMYK"
        else resized.convert(mode)
    )
    converted.save(file, "JPEG", progressive=is_progressive)
    return file.getvalue()


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("missing_byte_count", [1, 2, 20])
def test_decode_accepts_jpeg_without_last_bytes(mode, is_progressive, missing_byte_count):
    content = encode_jpeg(mode, is_progressive)
    image = load_image(content[:-missing_byte_count])
    actual, expected = (np.asarray(source.decode(), float) for source in (image, load_image(content)))
    assert np.abs(actual - expected)[:80].max() < 16
    assert image.passthrough_format is None


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_decode_rejects_jpeg_without_second_half(mode, is_progressive):
    content = encode_jpeg(mode, is_progressive)
    with pytest.raises(GroundingError, match="cut short"):
        load_image(content[: len(content) // 2]).decode()
