"""The reader of datasets that have one Pascal VOC or labelme file for each image."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grounding.datasets.formats.example import (
    DEFAULT_SPLIT,
    Example,
    ImageAnnotation,
    InventoryBuilder,
    normalize_split_name,
)
from grounding.datasets.formats.labelme import parse_labelme
from grounding.datasets.formats.paths import FileMatcher, is_dataset_image
from grounding.datasets.formats.problems import Problem
from grounding.datasets.formats.voc import parse_voc, read_voc_splits
from grounding.errors import GroundingError
from grounding.preprocessing.image_files import walk_files

logger = logging.getLogger(__name__)

_PARSERS_BY_SUFFIX = {".xml": parse_voc, ".json": parse_labelme}


@dataclass(frozen=True)
class AnnotationLayout:
    root: Path
    splits: dict[str, list[Path]]
    """Each split's XML and JSON files. Some may be of another kind, or listed but missing."""
    images: tuple[Path, ...] = ()
    """All images under `root`."""


def parse_annotation_file(path: Path) -> ImageAnnotation | None:
    """Return `None` if `path` is neither Pascal VOC nor labelme."""
    parse = _PARSERS_BY_SUFFIX.get(path.suffix.lower())
    return parse(path) if parse else None


def find_annotation_layout(path: Path) -> AnnotationLayout | None:
    """Return the layout of a directory or of one file, or `None` if `path` has another format."""
    if not path.is_dir():
        return AnnotationLayout(path, {DEFAULT_SPLIT: [path]}) if parse_annotation_file(path) else None
    files = sorted(walk_files(path))
    candidates = [file for file in files if file.suffix.lower() in _PARSERS_BY_SUFFIX]
    if not any(map(parse_annotation_file, candidates)):
        return None
    splits = read_voc_splits(files) or _group_by_split_directory(path, candidates)
    return AnnotationLayout(path, splits, tuple(filter(is_dataset_image, files)))


def _group_by_split_directory(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Files outside any split directory are training data, if there are splits."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        names = map(normalize_split_name, file.parent.relative_to(root).parts)
        splits.setdefault(next(filter(None, names), DEFAULT_SPLIT), []).append(file)
    if len(splits) > 1:
        unassigned_files = list(filter(parse_annotation_file, splits.pop(DEFAULT_SPLIT, [])))
        if unassigned_files:
            splits.setdefault("train", []).extend(unassigned_files)
    return splits


def read_annotation_files(layout: AnnotationLayout, split: str) -> Iterator[Example | Problem]:
    """Yield an inventory for each annotated image. Its classes are those of all splits, sorted."""
    split_paths = dict.fromkeys(layout.splits[split])
    annotations: dict[Path, ImageAnnotation] = {}
    for path in dict.fromkeys(path for paths in layout.splits.values() for path in paths):
        try:
            if annotation := parse_annotation_file(path):
                annotations[path] = annotation
        except GroundingError as error:
            if path in split_paths:
                yield Problem(str(path.parent), str(error))
    names = sorted({name for annotation in annotations.values() for name, _ in annotation.objects})
    class_indices = {name: index for index, name in enumerate(names)}
    inventory_builder, file_matcher = InventoryBuilder(names, layout.root), FileMatcher()
    paths_by_image: dict[Path, Path] = {}
    for path, annotation in annotations.items():
        image = file_matcher.find_image(path, annotation.image_name)
        first_path = paths_by_image.setdefault(image, path)
        if path not in split_paths:
            continue
        if first_path != path:
            yield Problem(str(path), f"'{first_path}' annotates the same image: remove one of the two.")
        boxes = [(class_indices[name], box) for name, box in annotation.objects]
        yield inventory_builder.build_example(image, boxes, str(path), annotation.size)
    annotated_images = {image.resolve() for image in paths_by_image}
    if skipped := [image for image in layout.images if image.resolve() not in annotated_images]:
        logger.warning(
            "Skipped %d image(s) without an annotation file in any split, such as '%s'.",
            len(skipped),
            skipped[0],
        )
