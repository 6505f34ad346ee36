"""Recovers a JPEG file that lacks only its last bytes, which image viewers display without complaint."""

import io
import re

import numpy as np
from PIL import Image

_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_FILL_VALUE = 128
"""libjpeg's luma for a block that has no data."""
_MAX_MISSING_WIDTH = 256
_MAX_MISSING_HEIGHT = 16
"""One row of minimum coded units."""
_FINAL_LUMA_SCAN_PATTERN = re.compile(
    _START_OF_SCAN + rb"\x00\x08\x01[\x00\x01CR]..\x3f[\x00\x10]", re.DOTALL
)
"""The header of a progressive scan of the first component that reaches coefficient 63 and the lowest bit."""


def has_end_marker(content: bytes) -> bool:
    """An embedded thumbnail has its own marker, so the last one must follow the last scan."""
    return content.rfind(_END_OF_IMAGE) > content.rfind(_START_OF_SCAN)


def restore_end_marker(content: bytes) -> bytes:
    """Return `content` with the marker. Raise `OSError` if a visible part of the image is missing too."""
    restored = content + _END_OF_IMAGE
    with Image.open(io.BytesIO(restored), formats=["JPEG"]) as image:
        if image.info.get("progressive") and not _FINAL_LUMA_SCAN_PATTERN.search(content):
            raise OSError("the last scans are missing")
        image.draft("L", None)
        width, height = image.size
        last_rows = np.asarray(image.crop((0, max(0, height - _MAX_MISSING_HEIGHT - 1), width, height)))
    is_missing = np.isclose(last_rows, _FILL_VALUE, atol=1)
    if is_missing.ndim == 3:  # CMYK, which is inverted to 127.
        is_missing = is_missing.all(axis=2)
    is_wide_gap = width > _MAX_MISSING_WIDTH and is_missing[-1, -_MAX_MISSING_WIDTH:].all()
    if is_wide_gap or is_missing[:, -1].all():
        raise OSError("the last rows are missing")
    return restored
