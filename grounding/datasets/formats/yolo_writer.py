"""The YOLO writer: a label file for each image, with a normalized box or polygon per line."""

import hashlib
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, cycle
from pathlib import Path
from typing import NamedTuple

import yaml

from grounding.datasets.formats.example import ResultRecord, iter_instances
from grounding.datasets.formats.export_manifest import ExportManifest
from grounding.datasets.formats.image_writer import EncodedImage
from grounding.datasets.formats.polygons import join_polygons
from grounding.utils.files import report_write_errors, write_atomically

logger = logging.getLogger(__name__)

SPLIT_LIST_NAMES = ("train.txt", "val.txt")
YOLO_ENTRY_NAMES = ("images", "labels", "data.yaml", *SPLIT_LIST_NAMES)
"""The entries that `write_yolo` creates in its output directory."""
_ULTRALYTICS_CACHE_NAME = "labels.cache"
_MAX_STEM_BYTES = 200
_UNPORTABLE_CHARACTER_PATTERN = re.compile(r'[\\:*?"<>|\x00-\x1f\x85\u2028\u2029]')
"""Invalid in a Windows file name, or a line break in a split list."""


class _ExportedImage(NamedTuple):
    file_name: str
    content_digest: bytes
    has_boxes: bool


def write_yolo(
    directory: Path,
    records: Iterable[tuple[str, EncodedImage, ResultRecord]],
    class_names: Mapping[str, str],
    val_fraction: float,
) -> None:
    """Write `images`, `labels`, the split lists and, last, `data.yaml` from each (name, image, record).

    `class_names` maps each phrase's text to its class name.
    """
    names = list(dict.fromkeys(class_names.values()))
    class_ids = {text: names.index(name) for text, name in class_names.items()}
    manifest, exported_images = ExportManifest(directory), []
    with report_write_errors(directory):
        _remove_previous_export(directory, manifest)
        manifest.clear_entries()
        for subdirectory in ("images", "labels"):
            (directory / subdirectory).mkdir(exist_ok=True)
        for name, image, record in records:
            image_path, label_path = _find_unused_paths(directory, name, image.suffix)
            label_text = "".join(_format_label_lines(record, class_ids))
            manifest.append_entry(image_path.name)
            image_path.write_bytes(image.content)  # Not a link: Ultralytics may rewrite a JPEG.
            label_path.write_text(label_text, encoding="utf-8")
            content_digest = hashlib.sha256(image.content).digest()
            exported_images.append(_ExportedImage(image_path.name, content_digest, bool(label_text)))
        if val_digests := _select_val_digests(exported_images, val_fraction):
            _write_split_lists(directory, manifest, exported_images, val_digests)
        elif val_fraction:
            logger.warning("'%s' has too few images to split, so `val` repeats `train`.", directory)
    _write_config(directory / "data.yaml", names, is_split=bool(val_digests))


def _select_val_digests(images: Sequence[_ExportedImage], val_fraction: float) -> set[bytes]:
    """Split by content, so that identical files share a split and renaming a file does not move it.

    The images with boxes and those without are split separately, so that each split has boxes.
    """
    if not val_fraction:
        return set()
    positive_digests = {image.content_digest for image in images if image.has_boxes}
    negative_digests = {image.content_digest for image in images} - positive_digests
    val_digests: set[bytes] = set()
    for digests in (positive_digests, negative_digests):
        val_count = max(round(val_fraction * len(digests)), 0 if val_digests else 1)
        min_train_count = 0 if digests is negative_digests and positive_digests else 1
        val_digests.update(sorted(digests)[: min(val_count, len(digests) - min_train_count)])
    return val_digests


def _write_split_lists(
    directory: Path, manifest: ExportManifest, images: Sequence[_ExportedImage], val_digests: set[bytes]
) -> None:
    """Ultralytics resolves a line against the list's directory only if it starts with "./"."""
    for list_name, is_val in zip(SPLIT_LIST_NAMES, (False, True), strict=True):
        manifest.append_entry(list_name)
        with (directory / list_name).open("w", encoding="utf-8") as file:
            for image in images:
                if (image.content_digest in val_digests) == is_val:
                    file.write(f"./images/{image.file_name}\n")


def _write_config(path: Path, names: list[str], is_split: bool) -> None:
    """Quote every class name: PyYAML would leave `1e3` and `None` plain, which Ultralytics converts."""
    train_source, val_source = SPLIT_LIST_NAMES if is_split else ("images", "images")
    names_yaml = yaml.safe_dump(
        names, default_style='"', default_flow_style=True, allow_unicode=True, width=math.inf
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            f"train: {train_source}\nval: {val_source}\nnc: {len(names)}\nnames: {names_yaml}",
            encoding="utf-8",
        )


def _format_label_lines(record: ResultRecord, class_ids: Mapping[str, int]) -> Iterator[str]:
    for phrase, (x1, y1, x2, y2), _, polygons in iter_instances(record):
        values = join_polygons(polygons) if polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        sides = cycle((record["width"], record["height"]))
        coordinates = (f"{value / side:.7f}" for value, side in zip(values, sides, strict=False))
        yield f"{class_ids[phrase['text']]} {' '.join(coordinates)}\n"


def _find_unused_paths(directory: Path, name: str, suffix: str) -> tuple[Path, Path]:
    """Return an image and a label path, flattened as most tools expect. `a.jpg` and `a.png` get two stems."""
    path = Path(name)
    stem = "_".join(part for part in path.with_suffix("").parts if part not in ("..", path.anchor))
    stem = _UNPORTABLE_CHARACTER_PATTERN.sub("_", stem)
    stem = stem.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore").lstrip(".") or "image"
    stems = chain([stem], (f"{stem}-{number}" for number in count(2)))
    pairs = (
        (directory / "images" / f"{stem}{suffix}", directory / "labels" / f"{stem}.txt") for stem in stems
    )
    return next(pair for pair in pairs if not any(file.exists() for file in pair))


def _remove_previous_export(directory: Path, manifest: ExportManifest) -> None:
    """A manifest entry is the name of a split list, or of an image, which implies its label file."""
    if not manifest.path.exists():
        return
    for name in ("data.yaml", _ULTRALYTICS_CACHE_NAME):
        (directory / name).unlink(missing_ok=True)
    for entry in manifest.iter_entries():
        if entry in SPLIT_LIST_NAMES:
            (directory / entry).unlink(missing_ok=True)
        else:
            (directory / "images" / Path(entry).name).unlink(missing_ok=True)
            (directory / "labels" / f"{Path(entry).stem}.txt").unlink(missing_ok=True)
