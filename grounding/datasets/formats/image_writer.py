"""Writes an export's images, so that every loader decodes the pixels that the boxes refer to.

Pillow's `open` ignores an orientation tag, and OpenCV applies that of EXIF but not that of XMP. They
agree only on a file that has no such tag.
"""

import io
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from grounding.datasets.formats.export_manifest import ExportManifest
from grounding.preprocessing.image import FORMATS, LazyImage
from grounding.utils.files import report_write_errors

_LOSSY_QUALITY = 95
_PASSTHROUGH_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png", "WEBP": ".webp", "BMP": ".bmp"}
_TRANSPOSING_ORIENTATIONS = range(2, 9)
_PNG_METADATA_MARKERS = (b"eXIf", b"XML:com.adobe.xmp", b"Raw profile type exif")
_JPEG_START_OF_SCAN, _JPEG_END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


class EncodedImage(NamedTuple):
    content: bytes
    suffix: str


def has_orientation_tag(path: Path) -> bool:
    """Return whether EXIF or XMP metadata rotates or flips the image. An unreadable file has no tag."""
    with (
        suppress(OSError, SyntaxError, ValueError, IndexError, struct.error, Image.DecompressionBombError),
        Image.open(path, formats=FORMATS) as image,
    ):
        if image.format == "PNG":  # `getexif` decodes all pixels, to find the chunks that follow them.
            content = path.read_bytes()
            if not any(marker in content for marker in _PNG_METADATA_MARKERS):
                return False
        return image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
    return False


def encode_portable_image(image: LazyImage, source_path: Path) -> EncodedImage:
    """Return the file's own bytes if all loaders decode them alike, and otherwise an upright JPEG."""
    suffix = _PASSTHROUGH_SUFFIXES.get(image.passthrough_format or "")
    if suffix and isinstance(content := image.content, bytes) and not has_orientation_tag(source_path):
        is_truncated = suffix == ".jpg" and (
            content.rfind(_JPEG_END_OF_IMAGE) < content.rfind(_JPEG_START_OF_SCAN)
        )
        if not is_truncated:
            return EncodedImage(content, suffix)
    return EncodedImage(_encode_pixels(image, "JPEG"), ".jpg")


def encode_upright_image(image: LazyImage, source_path: Path) -> bytes:
    """Return the upright pixels without metadata, in the format that the suffix of `source_path` names."""
    image_format = Image.registered_extensions().get(source_path.suffix.lower())
    return _encode_pixels(image, image_format if image_format and image_format in FORMATS else "JPEG")


def _encode_pixels(image: LazyImage, image_format: str) -> bytes:
    options = {} if image_format == "TIFF" else {"quality": _LOSSY_QUALITY}
    buffer = io.BytesIO()
    image.decode().save(buffer, image_format, **options)
    return buffer.getvalue()


def write_image_directory(directory: Path, images: Iterable[tuple[str, bytes | Path]]) -> None:
    """Replace the previous export in `directory` with each (relative path, content or file to link)."""
    remove_image_directory(directory)
    manifest = ExportManifest(directory)
    with report_write_errors(directory):
        manifest.clear_entries()
    for name, source in images:
        path = directory / name
        with report_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                raise FileExistsError("no batch wrote the existing file")
            manifest.append_entry(name)
            if isinstance(source, bytes):
                path.write_bytes(source)
                continue
            try:
                path.hardlink_to(source.resolve())
            except OSError:  # Another file system, or one without hard links.
                path.write_bytes(source.read_bytes())


def remove_image_directory(directory: Path) -> None:
    """Remove the files that `write_image_directory` wrote, and the directories that become empty."""
    manifest = ExportManifest(directory)
    if not manifest.path.exists():
        return
    with report_write_errors(directory):
        for name in manifest.iter_entries():
            path = directory / name
            if path.resolve().is_relative_to(directory.resolve()):
                path.unlink(missing_ok=True)
    for subdirectory, _, _ in directory.walk(top_down=False):
        with suppress(OSError):
            if subdirectory == directory and list(directory.iterdir()) == [manifest.path]:
                manifest.path.unlink()
            subdirectory.rmdir()
