"""Pairs the image paths of a predictions file with a dataset's, even if the file is from another machine."""

import filecmp
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from grounding.datasets.formats.export_manifest import MANIFEST_NAME
from grounding.errors import GroundingError

_DIGEST_PATTERN = re.compile(r"-[0-9a-f]+(?=\.[^.]+$)")
"""What `batch --coco` may append to the stem of an upright copy."""


def pair_images(predicted_paths: Iterable[Path], data_paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each predicted path to the data's path of the same image, if there is one.

    The same file is preferred. Otherwise, the paths with the most equal trailing components are paired.
    """
    by_resolved_path = {path.resolve(): path for path in data_paths}
    by_name = defaultdict(list)
    for path in by_resolved_path.values():
        by_name[_list_reversed_parts(path)[0]].append(path)

    pairs: dict[Path, Path] = {}
    unpaired = []
    for path in dict.fromkeys(predicted_paths):
        if data_path := by_resolved_path.get(path.resolve()):
            pairs[path] = data_path
        else:
            unpaired.append(path)
    exact_paths = set(pairs.values())
    claims: dict[Path, list[Path]] = defaultdict(list)
    for path in unpaired:
        candidates = _list_candidates(path, by_name)
        if candidates and not exact_paths.issuperset(candidates):
            claims[_choose_closest_path(path, candidates)].append(path)
    for data_path, paths in claims.items():
        if data_path not in exact_paths:
            pairs[_choose_closest_path(data_path, paths)] = data_path
    return pairs


def _list_candidates(path: Path, by_name: dict[str, list[Path]]) -> list[Path]:
    """Return the data's files of the same name. An existing file must also be a copy of the data's."""
    name = _list_reversed_parts(path)[0]
    candidates = by_name.get(name, [])
    if not path.is_file():
        return candidates
    if any((parent / MANIFEST_NAME).is_file() for parent in path.parents):  # An export may re-encode.
        return candidates or by_name.get(_DIGEST_PATTERN.sub("", name), [])
    return [candidate for candidate in candidates if filecmp.cmp(path, candidate, shallow=False)]


def _choose_closest_path(path: Path, candidates: list[Path]) -> Path:
    lengths = [_count_equal_trailing_parts(path, candidate) for candidate in candidates]
    closest = [other for other, length in zip(candidates, lengths, strict=True) if length == max(lengths)]
    if len(closest) > 1:
        raise GroundingError(
            f"The image '{path}' could be '{closest[0]}' or '{closest[1]}':"
            " give the predictions' image paths relative to their file, or absolute."
        )
    return closest[0]


def _count_equal_trailing_parts(first: Path, second: Path) -> int:
    pairs = zip(_list_reversed_parts(first), _list_reversed_parts(second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _list_reversed_parts(path: Path) -> list[str]:
    """macOS stores accented names decomposed, and other systems composed."""
    return [unicodedata.normalize("NFC", part) for part in reversed(path.absolute().parts)]
