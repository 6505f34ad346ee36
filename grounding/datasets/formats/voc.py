"""Parses Pascal VOC's XML files and split lists, as labelImg, CVAT, Roboflow and Label Studio write them."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from grounding.datasets.formats.example import (
    AnnotatedSize,
    ImageAnnotation,
    normalize_split_name,
)
from grounding.datasets.formats.paths import resolve_path
from grounding.datasets.formats.problems import iter_numbered_lines, report_read_errors
from grounding.datasets.formats.shapes import crop_box, enclose_points, enclose_rotated_box
from grounding.result import Box

_CLASS_LIST_LINE_PATTERN = re.compile(r".+\s(-1|0|1)")
"""A list such as `cat_train.txt` is no split: it has a presence flag after each image id."""


def parse_voc(path: Path) -> ImageAnnotation | None:
    """Return `None` for another kind of XML file.

    Coordinates are read as they are: the format is 1-based, but most tools write 0-based values.
    """
    with report_read_errors(path):
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            return None
        width, height = (_parse_number(root, f"size/{side}", default="0") for side in ("width", "height"))
        size = AnnotatedSize(width, height) if width and height else None
        objects = [(_parse_name(element), _parse_box(element, size)) for element in root.iterfind("object")]
    return ImageAnnotation(root.findtext("filename", "").strip(), size, objects)


def _parse_name(element: ElementTree.Element) -> str:
    if name := element.findtext("name", "").strip():
        return name
    raise ValueError("an <object> has no <name>")


def _parse_box(element: ElementTree.Element, size: AnnotatedSize | None) -> Box | None:
    x1, y1, x2, y2 = (_parse_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    box = enclose_points([(x1, y1), (x2, y2)])
    if degrees := _parse_number(element, "attributes/attribute[name='rotation']/value", default="0"):
        return crop_box(enclose_rotated_box(box, degrees), size)
    return crop_box(box, None)


def _parse_number(element: ElementTree.Element, tag_path: str, default: str = "") -> float:
    text = element.findtext(tag_path, "").strip() or default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"<{tag_path}> must be a number, not {text!r}")
    return value


def read_voc_splits(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Return each split's XML paths, from the lists in `ImageSets/Main` among `files`."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        if file.parent.parts[-2:] != ("ImageSets", "Main") or file.suffix != ".txt":
            continue
        lines = [line for _, line in iter_numbered_lines(file)]
        if all(_CLASS_LIST_LINE_PATTERN.fullmatch(line) for line in lines):
            continue
        directory = file.parents[2] / "Annotations"
        paths = splits.setdefault(normalize_split_name(file.stem) or file.stem, [])
        paths += (_find_annotation_file(directory, image_id) for image_id in lines)
    if "trainval" in splits and "train" not in splits:
        val_paths = set(splits.get("val", ()))
        splits["train"] = [path for path in splits["trainval"] if path not in val_paths]
    return splits


def _find_annotation_file(directory: Path, image_id: str) -> Path:
    """Some lists have an image's file name instead of its stem."""
    path = resolve_path(directory, f"{image_id}.xml")
    unsuffixed_path = path.with_stem(Path(path.stem).stem)
    return unsuffixed_path if unsuffixed_path.exists() and not path.exists() else path
