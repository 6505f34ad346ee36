"""Resolves the paths in dataset files, and pairs images with their annotation files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath

from grounding.preprocessing.image_files import is_image_file

ANNOTATION_SUFFIXES = (".txt", ".xml", ".json")
"""YOLO, Pascal VOC and labelme, in order of precedence."""
_IMAGE_DIRECTORY_PATTERN = re.compile(r"(jpe?g|png)?_?(images?|imgs?)|photos|pictures|frames", re.IGNORECASE)
_ANNOTATION_DIRECTORY_PATTERN = re.compile(r"labels?|annotations?|xmls?|jsons?", re.IGNORECASE)


def resolve_path(directory: Path, name: str) -> Path:
    """Join `name` to `directory`. A backslash is a Windows separator, unless a file has it in its name."""
    if "\\" in name and (directory / name).exists():
        return directory / name
    return directory / name.replace("\\", "/")


def is_dataset_image(path: Path) -> bool:
    """Like `is_image_file`, but without opening the annotation files."""
    return path.suffix.lower() not in ANNOTATION_SUFFIXES and is_image_file(path)


class FileMatcher:
    """Pairs files by stem, in one directory or in parallel ones such as `images` and `labels`.

    Directory names and suffixes are case-insensitive. Each directory is listed once.
    """

    def __init__(self) -> None:
        self._index_directory = cache(_index_directory)
        self._list_paired_directories = cache(_list_paired_directories)

    def iter_annotation_files(self, image: Path) -> Iterator[Path]:
        """Yield the candidates for `image`, best first. Those of `a.png` include `a.png.txt` and `a.txt`."""
        directories = self._list_paired_directories(
            image.parent, _IMAGE_DIRECTORY_PATTERN, _ANNOTATION_DIRECTORY_PATTERN
        )
        files = self._list_files(directories, image.name, image.stem)
        return (file for suffix in ANNOTATION_SUFFIXES for file in files if file.suffix.lower() == suffix)

    def find_image(self, annotation_path: Path, stated_name: str) -> Path:
        """Prefer the annotation file's stem to `stated_name`, which is stale after files are renamed."""
        directory, stem = annotation_path.parent.absolute(), annotation_path.stem
        directories = self._list_paired_directories(
            directory, _ANNOTATION_DIRECTORY_PATTERN, _IMAGE_DIRECTORY_PATTERN
        )
        stated_path, stated_base = resolve_path(directory, stated_name or stem), PureWindowsPath(stated_name)
        candidates = [stated_path] if stated_path.is_file() else []
        candidates += self._list_files(directories, stem, stated_base.stem)
        candidates += (root / stem for root in directories if (root / stem).is_file())
        return min(
            filter(is_dataset_image, candidates),
            key=lambda image: (stem not in (image.stem, image.name), image.name != stated_base.name),
            default=stated_path,
        )

    def _list_files(self, directories: list[Path], *stems: str) -> list[Path]:
        return [
            file
            for directory in directories
            for stem in stems
            for file in self._index_directory(directory).get(_normalize_stem(stem), ())
        ]


def _list_paired_directories(
    directory: Path, source_pattern: re.Pattern[str], target_pattern: re.Pattern[str]
) -> list[Path]:
    """Return `directory` with each source component replaced by a target, itself, and its target children."""
    parallel_directories = [
        sibling / directory.relative_to(ancestor)
        for ancestor in (directory, *directory.parents)
        if source_pattern.fullmatch(ancestor.name)
        for sibling in _list_entries(ancestor.parent)
        if target_pattern.fullmatch(sibling.name)
    ]
    children = [child for child in _list_entries(directory) if target_pattern.fullmatch(child.name)]
    return [*parallel_directories, directory, *children]


def _index_directory(directory: Path) -> dict[str, list[Path]]:
    files_by_stem = defaultdict(list)
    for file in _list_entries(directory):
        files_by_stem[_normalize_stem(file.stem)].append(file)
    return files_by_stem


def _list_entries(directory: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(directory.iterdir())
    return []


def _normalize_stem(stem: str) -> str:
    """macOS stores accented names decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", stem)
