"""The image loader: converts any supported source to oriented RGB, or raises `GroundingError`."""

import hashlib
import io
import os
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from grounding.errors import GroundingError
from grounding.preprocessing.jpeg import has_end_marker, restore_end_marker
from grounding.preprocessing.pixel_formats import (
    convert_to_opaque,
    convert_to_srgb,
    convert_to_uint8,
    has_16_bit_color,
    load_pixels,
)

if TYPE_CHECKING:
    from torch import Tensor

pillow_heif.register_heif_opener()
# An editor's XMP history can exceed the default of 1 MB for one chunk. The limit on their total remains.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

MAX_BYTES = 200_000_000
MAX_PIXELS = 120_000_000
MIN_SIDE = 8
MAX_SIDE = 65_535
FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF")

_DEFAULT_NAME = "The image"
_PIXEL_LIMIT_MESSAGE = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels"
# `Path` collapses "//" to "/", and a dataset's directory may precede the URL.
_URL_PATTERN = re.compile(r"(^|/)((https?|ftp|s3|gs):|data:image)/", re.IGNORECASE)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, eq=False)
class LazyImage:
    """An image that is decoded on demand, at the resolution that is needed, with EXIF orientation applied."""

    content: bytes | Image.Image = field(repr=False)
    """The encoded file, or an RGB image that is already oriented."""
    name: str = _DEFAULT_NAME
    """The subject of error messages."""

    @cached_property
    def content_hash(self) -> str:
        if isinstance(self.content, bytes):
            return hashlib.sha256(self.content).hexdigest()
        return f"{hashlib.sha256(self.content.tobytes()).hexdigest()}-{self.content.width}"

    @cached_property
    def size(self) -> tuple[int, int]:
        """The full width and height, in pixels."""
        if not isinstance(self.content, bytes):
            return self.content.size
        with _open_image(io.BytesIO(self.content), self.name) as image:
            return _orient_size(image.size, _read_orientation(image))

    @property
    def passthrough_format(self) -> str | None:
        """The file's format if it is complete, 8-bit, opaque and not rotated, or else `None`."""
        if not isinstance(self.content, bytes):
            return None
        with _open_image(io.BytesIO(self.content), self.name) as image:
            if image.mode not in ("RGB", "L") or image.has_transparency_data or has_16_bit_color(image):
                return None
            if image.format == "JPEG" and not has_end_marker(self.content):
                return None
            return None if _read_orientation(image) in _TRANSPOSE_BY_ORIENTATION else image.format

    def decode(self, at_least: tuple[int, int] | None = None) -> Image.Image:
        """Return a new RGB image. A JPEG may be decoded faster at a reduced size of `at_least` or more."""
        return convert_to_srgb(self._decode_pixels(at_least))

    def resize(self, size: tuple[int, int]) -> Image.Image:
        """Return a new RGB image of `size`, without preserving the aspect ratio."""
        resized = self._decode_pixels(size).resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0)
        return convert_to_srgb(resized)

    def make_preview(self, longest_side: int = 1280) -> Image.Image:
        """Return a new RGB image with the same aspect ratio, downscaled if it exceeds `longest_side`."""
        scale = min(1.0, longest_side / max(self.size))
        width, height = (max(1, round(side * scale)) for side in self.size)
        return self.resize((width, height))

    def _decode_pixels(self, min_size: tuple[int, int] | None) -> Image.Image:
        if not isinstance(self.content, bytes):
            return self.content
        with _open_image(io.BytesIO(self.content), self.name) as image:
            try:
                return _load_oriented(image, min_size)
            except OSError:
                if image.format not in ("JPEG", "MPO"):
                    raise
            with _open_image(io.BytesIO(restore_end_marker(self.content)), self.name) as restored:
                return _load_oriented(restored, min_size)


type ImageSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray | Tensor | LazyImage


def load_image(source: ImageSource) -> LazyImage:
    """Load a path, an open file or its bytes, a PIL image, an (H, W, 3) RGB array or a (3, H, W) tensor."""
    if isinstance(source, LazyImage):
        return source
    if isinstance(source, str | os.PathLike):
        with _open_file(Path(source)) as (file, name):
            return LazyImage(file.read(), name)
    if hasattr(source, "read"):
        source = _read_stream(cast(BinaryIO, source))
    if isinstance(source, bytes | bytearray):
        _check_byte_count(len(source), _DEFAULT_NAME)
        return LazyImage(bytes(source))
    torch = sys.modules.get("torch")  # No tensor can exist unless PyTorch is already imported.
    if torch and isinstance(source, torch.Tensor):
        source = _convert_tensor_to_array(source)
    if isinstance(source, np.ndarray):
        source = _convert_array_to_image(source)
    if not isinstance(source, Image.Image):
        raise GroundingError(
            "The image must be a path, an open file, bytes, a PIL image, an RGB array or a tensor,"
            f" not {type(source).__name__}."
        )
    _check_image_size(source.size, _DEFAULT_NAME)
    with _report_decoding_errors(_DEFAULT_NAME):
        return LazyImage(convert_to_srgb(_load_oriented(source)))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return `load_image(path).size`, reading only the file's header."""
    with _open_file(path) as (file, name), _open_image(file, name) as image:
        return _orient_size(image.size, _read_orientation(image))


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[BinaryIO, str]]:
    """Yield the open file, and its name for error messages."""
    name = f"The image '{path}'"
    if _URL_PATTERN.search(path.as_posix()) and not os.path.exists(path):  # noqa: PTH110, as it never raises.
        raise GroundingError("The image is a URL, and images are not downloaded: save it as a file.")
    try:
        path = path.expanduser()
        if not path.is_file():
            raise GroundingError(f"{name} {'is not a file' if path.exists() else 'does not exist'}.")
        _check_byte_count(path.stat().st_size, name)
        with path.open("rb") as file:
            yield file, name
    except (OSError, RuntimeError) as error:
        raise GroundingError(f"{name} cannot be read: {getattr(error, 'strerror', error)}.") from error


def _read_stream(file: BinaryIO) -> bytes:
    """Read from the start of `file`, as Pillow does, and stop once `MAX_BYTES` is exceeded."""
    content = io.BytesIO()
    try:
        with suppress(AttributeError, OSError):  # The stream is not seekable.
            file.seek(0)
        while content.tell() <= MAX_BYTES and (block := file.read(2**20)):
            content.write(block)
    except (TypeError, UnicodeDecodeError) as error:
        raise GroundingError('The image file is open as text: open it with "rb".') from error
    except (OSError, ValueError) as error:
        raise GroundingError("The image file is closed or cannot be read.") from error
    return content.getvalue()


def _convert_tensor_to_array(tensor: "Tensor") -> np.ndarray:
    if tensor.ndim == 4 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim == 3 and len(tensor) in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    if tensor.ndim != 2 and tensor.shape[2:] not in ((1,), (3,), (4,)):
        raise GroundingError(
            f"An image tensor must have shape (3, height, width), not {tuple(tensor.shape)}."
        )
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _convert_array_to_image(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise GroundingError(
            f"An image array must be numeric with shape (height, width, 3), not {array.dtype} {array.shape}."
        )
    _check_image_size((array.shape[1], array.shape[0]), _DEFAULT_NAME)
    return Image.fromarray(convert_to_uint8(array))


def _load_oriented(image: Image.Image, min_size: tuple[int, int] | None = None) -> Image.Image:
    """Decode `image`, apply its EXIF orientation, and make it opaque. A JPEG may shrink to `min_size`."""
    orientation = _read_orientation(image)
    if min_size:
        image.draft("RGB", _orient_size(min_size, orientation))
    image, transpose = load_pixels(image), _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return convert_to_opaque(image if transpose is None else image.transpose(transpose))


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied. Pillow applies a TIFF's itself."""
    if image.format == "TIFF":
        return 1
    try:
        # `PngImageFile.getexif` would decode all pixels to search for an EXIF chunk that belongs before them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, IndexError, struct.error):  # Corrupt metadata leaves the pixels usable.
        return 1
    return orientation if isinstance(orientation, int) else 1


def _orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in (5, 6, 7, 8) else size


def _check_byte_count(byte_count: int, name: str) -> None:
    if byte_count == 0:
        raise GroundingError(f"{name} is an empty file.")
    if byte_count > MAX_BYTES:
        raise GroundingError(f"{name} is larger than the limit of {MAX_BYTES // 10**6} MB.")


def _check_image_size(size: tuple[int, int], name: str) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise GroundingError(f"{name} {_PIXEL_LIMIT_MESSAGE}.")
    if max(size) > MAX_SIDE:
        raise GroundingError(f"{name} is {width:,} × {height:,}, and a side's limit is {MAX_SIDE:,} pixels.")
    if min(size) < MIN_SIDE:
        raise GroundingError(f"{name} is too small: {width} × {height}, and a side needs {MIN_SIDE} pixels.")


@contextmanager
def _open_image(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    with _report_decoding_errors(name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `MAX_PIXELS` is the limit.
            image = Image.open(file, formats=FORMATS)
        _check_image_size(image.size, name)
        yield image


@contextmanager
def _report_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise GroundingError(
            f"{name} is not a readable JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF file."
        ) from error
    except Image.DecompressionBombError as error:
        raise GroundingError(f"{name} {_PIXEL_LIMIT_MESSAGE}.") from error
    except MemoryError as error:
        raise GroundingError(f"{name} does not fit into this machine's free memory.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:
        if "MAX_TEXT" in str(error):
            limit = PngImagePlugin.MAX_TEXT_MEMORY // 2**20
            raise GroundingError(f"{name} has more than the limit of {limit} MiB of metadata.") from error
        raise GroundingError(f"{name} is damaged or cut short.") from error
