"""Finds the image files in a directory tree."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from grounding.preprocessing.image import FORMATS

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif"),
    *(".avif", ".tif", ".tiff", ".bmp", ".gif"),
)
# Pillow opens these camera raw files as TIFF, and decodes only their thumbnail.
_RAW_SUFFIXES = (".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".pef", ".sr2", ".srw")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def walk_files(root: Path, is_excluded: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yield the non-hidden files under `root`, in arbitrary order. Follow symlinks, except in a cycle."""

    def walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        resolved_directory = directory.resolve()
        if resolved_directory in ancestors:
            return
        with os.scandir(directory) as entries:
            for entry in entries:
                path = Path(entry.path)
                if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES or is_excluded(path):
                    continue
                if entry.is_dir():
                    yield from walk_directory(path, ancestors | {resolved_directory})
                else:
                    yield path

    return walk_directory(root, frozenset())


def is_image_file(path: Path) -> bool:
    """Check the suffix first, so that a corrupt image is reported and not skipped, and then the header."""
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        return True
    if suffix in _RAW_SUFFIXES or not path.is_file():
        return False
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
