"""The YOLO reader: a label file for each image, with a normalized box or polygon per line."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from grounding.datasets.formats.annotation_files import parse_annotation_file
from grounding.datasets.formats.example import NORMALIZED_SIZE, Example, ImageAnnotation, InventoryBuilder
from grounding.datasets.formats.paths import ANNOTATION_SUFFIXES, FileMatcher, is_dataset_image
from grounding.datasets.formats.problems import Problem, iter_numbered_lines
from grounding.datasets.formats.shapes import Shape, crop_box, enclose_points, find_duplicate_polygons
from grounding.datasets.formats.yolo_layout import YoloLayout
from grounding.errors import GroundingError
from grounding.preprocessing.image_files import walk_files

logger = logging.getLogger(__name__)

_MAX_OVERSHOOT = 0.5
"""How far a value may lie outside [0, 1], as a rotated box's corner does. Pixels exceed it."""
_VISIBLE_KEYPOINT_FLAG = 2
_LABEL_LOCATIONS = "NAME.txt beside the image, or under `labels` in place of `images`"


def read_yolo(layout: YoloLayout, split: str) -> Iterator[Example | Problem]:
    """Yield an inventory for each image. An image without a label file contains none of the classes."""
    for name, source in layout.missing_sources.items():
        message = f"'{layout.names_path}' lists '{source}' for the split '{name}', which does not exist."
        if name == split:
            raise GroundingError(message)
        logger.warning("%s", message)
    label_reader, file_matcher = _LabelReader(layout), FileMatcher()
    images = list(dict.fromkeys(layout.iter_images(split)))
    unlabeled_images = []
    for image in images:
        for label_path in file_matcher.iter_annotation_files(image):
            if items := label_reader.read_file(image, label_path):
                yield from items
                break
        else:
            unlabeled_images.append(image)
            yield label_reader.build_negative(image)
    if not unlabeled_images:
        return
    if problems := list(_find_misplaced_labels(layout, unlabeled_images, file_matcher)):
        yield from problems
    elif len(unlabeled_images) == len(images):
        yield Problem(str(images[0]), f"No image of this split has a label file: {_LABEL_LOCATIONS}.")
    else:
        logger.warning(
            "%d of %d images have no label file and count as containing no class, such as '%s'.",
            len(unlabeled_images),
            len(images),
            unlabeled_images[0],
        )


def _find_misplaced_labels(
    layout: YoloLayout, unlabeled_images: Sequence[Path], file_matcher: FileMatcher
) -> Iterator[Problem]:
    """Report each image whose name matches an annotation file that belongs to no other image."""
    files = sorted(walk_files(layout.root))
    matched_paths = {
        label_path.resolve()
        for image in filter(is_dataset_image, files)
        for label_path in file_matcher.iter_annotation_files(image)
    }
    matched_paths |= {source.resolve() for sources in layout.splits.values() for source in sources}
    unmatched_by_stem = {
        file.stem.casefold(): file
        for file in files
        if file.suffix.lower() in ANNOTATION_SUFFIXES and file.resolve() not in matched_paths
    }
    for image in unlabeled_images:
        file = unmatched_by_stem.get(image.name.casefold()) or unmatched_by_stem.get(image.stem.casefold())
        if file and (file.suffix.lower() == ".txt" or parse_annotation_file(file)):
            yield Problem(
                str(image),
                f"'{file}' seems to be this image's label file, but that must be {_LABEL_LOCATIONS}."
                " Move it, or add an empty one.",
            )


class _LabelReader:
    def __init__(self, layout: YoloLayout) -> None:
        self._layout = layout
        self._inventory_builder = InventoryBuilder(list(layout.class_names.values()), layout.names_path)
        self._indices_by_id: dict[object, int] = {
            class_id: index for index, class_id in enumerate(layout.class_names)
        }
        self._indices_by_name = {
            name.strip(): index for index, name in enumerate(layout.class_names.values())
        }

    def build_negative(self, image: Path) -> Example:
        return self._inventory_builder.build_example(image, [], str(image), NORMALIZED_SIZE)

    def read_file(self, image: Path, path: Path) -> list[Example | Problem]:
        """Return nothing if `path` is an XML or JSON file that holds no annotations."""
        if path.suffix.lower() == ".txt":
            return list(self._read_lines(image, path))
        annotation = parse_annotation_file(path)
        return [self._convert_annotation(image, path, annotation)] if annotation else []

    def _read_lines(self, image: Path, path: Path) -> Iterator[Example | Problem]:
        shapes = []
        for line_number, line in iter_numbered_lines(path):
            try:
                shapes.append(_parse_label_line(line, self._layout))
            except GroundingError as error:
                yield Problem(f"{path}:{line_number}", str(error))
        duplicate_indices = find_duplicate_polygons(shapes) if self._layout.is_label_studio else set()
        boxes = [
            (self._indices_by_id[shape.class_id], shape.box)
            for index, shape in enumerate(shapes)
            if index not in duplicate_indices
        ]
        yield self._inventory_builder.build_example(image, boxes, str(path), NORMALIZED_SIZE)

    def _convert_annotation(self, image: Path, path: Path, annotation: ImageAnnotation) -> Example | Problem:
        """labelImg saves each image in the format that was selected at the time, so datasets mix them."""
        for name, _ in annotation.objects:
            if name not in self._indices_by_name:
                return Problem(str(path), f"'{self._layout.names_path.name}' has no class {name!r}.")
        boxes = [(self._indices_by_name[name], box) for name, box in annotation.objects]
        return self._inventory_builder.build_example(image, boxes, str(path), annotation.size)


def _parse_label_line(line: str, layout: YoloLayout) -> Shape:
    """Return the box or a polygon's bounds, cropped to the image. Ignore a confidence and keypoints."""
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        raise GroundingError("A label must be space-separated numbers with decimal points.") from None
    if class_id not in layout.class_names:
        known_ids = f"{min(layout.class_names, default=0)} to {max(layout.class_names, default=0)}"
        raise GroundingError(
            f"'{layout.names_path.name}' has no class {class_id:g}: its ids are {known_ids}."
        )
    if layout.has_keypoints or _has_visibility_flags(values):
        values = values[:4]
    if len(values) < 4:
        raise GroundingError("A label is a class id and then x, y, width and height, or a polygon's points.")
    if len(values) % 2:
        values.pop()  # The confidence.
    if not all(-_MAX_OVERSHOOT <= value <= 1 + _MAX_OVERSHOOT for value in values):
        raise GroundingError("A label's coordinates are fractions of the image's size, from 0 to 1.")
    if is_polygon := len(values) > 4:
        box = enclose_points(zip(values[::2], values[1::2], strict=True))
    else:
        x, y, width, height = values
        if min(width, height) < 0:
            raise GroundingError("A label's width and height cannot be negative.")
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Shape(int(class_id), crop_box(box, NORMALIZED_SIZE), is_polygon)


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Detect a box followed by (x, y, visibility) keypoints, where no `kpt_shape` declares them."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and _VISIBLE_KEYPOINT_FLAG in flags and flags <= {0, 1, 2}
