"""Loads a dataset: detects its format from its path, reads it, and validates it before any encoding."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from grounding.datasets.formats.annotation_files import find_annotation_layout, read_annotation_files
from grounding.datasets.formats.box_csv import read_box_csv
from grounding.datasets.formats.coco import find_coco_splits, read_coco
from grounding.datasets.formats.csv import CSV_SUFFIXES
from grounding.datasets.formats.example import (
    BOX_TOLERANCE_PIXELS,
    DEFAULT_SPLIT,
    NORMALIZED_SIZE,
    AnnotatedSize,
    Example,
    clip_box,
)
from grounding.datasets.formats.flickr import list_flickr_splits, read_flickr
from grounding.datasets.formats.jsonl import read_jsonl
from grounding.datasets.formats.problems import Problem, format_problems
from grounding.datasets.formats.referit import list_referit_splits, read_referit
from grounding.datasets.formats.yolo import read_yolo
from grounding.datasets.formats.yolo_layout import find_yolo_layout
from grounding.errors import GroundingError
from grounding.language.validation import check_caption, check_spans
from grounding.preprocessing.image import read_image_size
from grounding.result import Box
from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)

# Coordinates are percentages if this many boxes, on images of at least this side, all stay within 100.
_PERCENT_MIN_BOXES = 3
_PERCENT_MIN_SIDE = 200
_MAX_OVERSHOOT_FRACTION = 0.1
"""Of the image's longer side. A box further outside indicates another scale or coordinate convention."""

ImageSize = tuple[int, int]


def read_examples(path: Path, split: str | None = None) -> list[Example]:
    """Read and validate `split` (train by default), or all of a dataset that has no splits."""
    with log_duration(logger, "Read the dataset %s", path):
        examples = validate_examples(_read_split(path, split or "train"))
    if not any(map(_has_supervision, examples)):
        raise GroundingError(f"'{path}' holds no phrase with \"boxes\".")
    return examples


def read_labeled_examples(path: Path, split: str | None, default_split: str) -> list[Example]:
    """Read the examples that have a box or an absent phrase, from `split` or else `default_split`."""
    examples = read_examples(path, split or default_split)
    return [example for example in examples if example.inventory or _has_supervision(example)]


def list_splits(path: Path) -> tuple[str, ...]:
    """Return the split names, which are empty for a dataset that has no splits."""
    splits = tuple(_find_split_readers(path))
    return () if splits == (DEFAULT_SPLIT,) else splits


def _has_supervision(example: Example) -> bool:
    return any(label.boxes or label.absent for label in example.labels)


def _read_split(path: Path, split: str) -> Iterator[Example | Problem]:
    readers = _find_split_readers(path)
    if not readers:
        raise GroundingError(
            f"The directory '{path}' is neither Flickr30k Entities (Sentences, Annotations and split lists),"
            " ReferIt Game (referit_bbox.json), YOLO (data.yaml or classes.txt), Pascal VOC, labelme nor an"
            " export in COCO's format: for other data, pass the .jsonl, .json or .csv file."
        )
    if list(readers) == [DEFAULT_SPLIT]:
        split = DEFAULT_SPLIT
    if split not in readers:
        raise GroundingError(f"'{path}' has no split '{split}': use {', '.join(readers)}.")
    return readers[split]()


def _find_split_readers(path: Path) -> dict[str, Callable[[], Iterator[Example | Problem]]]:
    """Detect the format, and return a reader for each split."""
    if splits := list_flickr_splits(path):
        return {split: partial(read_flickr, path, split) for split in splits}
    if splits := list_referit_splits(path):
        return {split: partial(read_referit, path, split) for split in splits}
    if files := find_coco_splits(path):
        return {split: partial(read_coco, file) for split, file in files.items()}
    if layout := find_yolo_layout(path):
        return {split: partial(read_yolo, layout, split) for split in layout.splits}
    if annotation_layout := find_annotation_layout(path):
        return {
            split: partial(read_annotation_files, annotation_layout, split)
            for split in annotation_layout.splits
        }
    if path.is_dir():
        return {}
    suffix = path.suffix.lower()
    if suffix == ".xml":
        raise GroundingError(
            f"'{path}' is not Pascal VOC, whose root element is <annotation>: export it as VOC or COCO."
        )
    if suffix == ".zip":
        raise GroundingError(f"'{path}' is an archive: unpack it, and pass the directory.")
    if suffix in CSV_SUFFIXES:
        return {DEFAULT_SPLIT: partial(read_box_csv, path)}
    return {DEFAULT_SPLIT: partial(read_coco if suffix == ".json" else read_jsonl, path)}


def validate_examples(items: Iterable[Example | Problem]) -> list[Example]:
    """Return the examples with rescaled and clipped boxes, or raise one error that lists the problems."""
    examples, problems = [], []
    image_sizes: dict[Path, ImageSize | None] = {}
    large_image_examples: list[Example] = []
    for item in items:
        if isinstance(item, Problem):
            problems.append(item)
            continue
        try:
            if item.image not in image_sizes:
                image_sizes[item.image] = None  # An unreadable image is reported only once.
                image_sizes[item.image] = read_image_size(item.image)
            _validate_caption(item)
            if size := image_sizes[item.image]:
                examples.append(_fit_boxes_to_image(item, size))
                if max(item.annotated_size[:2] if item.annotated_size else size) >= _PERCENT_MIN_SIDE:
                    large_image_examples.append(item)
        except GroundingError as error:
            problems.append(Problem(item.source, str(error)))
    if _has_percent_coordinates(large_image_examples):
        message = "No box coordinate exceeds 100, so the boxes seem to be in percent: give pixels."
        problems.append(Problem(large_image_examples[0].source, message))
    if problems:
        raise GroundingError(format_problems(problems))
    return examples


def _validate_caption(example: Example) -> None:
    if example.inventory:
        return
    check_caption(example.caption)
    if not example.labels:
        raise GroundingError('The caption has no "phrases".')
    check_spans(example.caption, example.spans)


def _has_percent_coordinates(examples: list[Example]) -> bool:
    distinct_boxes: set[Box] = set()
    for box in (box for example in examples for label in example.labels for box in label.boxes):
        if max(box) > 100 + BOX_TOLERANCE_PIXELS:
            return False
        distinct_boxes.add(box)
    return len(distinct_boxes) >= _PERCENT_MIN_BOXES


def _fit_boxes_to_image(example: Example, size: ImageSize) -> Example:
    scale_x = scale_y = 1.0
    if example.annotated_size and any(label.boxes for label in example.labels):
        scale_x, scale_y = _compute_scale(example.annotated_size, size)

    def fit_box(box: Box) -> Box:
        x1, y1, x2, y2 = box
        return clip_box(
            (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y), size, _MAX_OVERSHOOT_FRACTION
        )

    labels = tuple(replace(label, boxes=tuple(map(fit_box, label.boxes))) for label in example.labels)
    return replace(example, labels=labels, annotated_size=None)


def _compute_scale(annotated: AnnotatedSize, size: ImageSize) -> tuple[float, float]:
    """Return the x and y factors from `annotated` to `size`. Only an equal aspect ratio proves a resize."""
    if annotated is NORMALIZED_SIZE:
        return size
    stated_size = annotated.width, annotated.height
    width, height = stated_size
    tolerance = max(width + height, sum(size))  # Each side of the smaller image may be off by a pixel.
    if min(width, height) > 0 and abs(width * size[1] - height * size[0]) <= tolerance:
        return size[0] / width, size[1] / height
    is_rotated = stated_size[::-1] == size
    cause = "was rotated by 90°" if is_rotated else "was cropped, padded or stretched"
    raise GroundingError(
        f"The boxes are for {annotated.width:g} × {annotated.height:g} pixels, but the upright image has"
        f" {size[0]} × {size[1]}: it {cause} after it was labeled."
    )
