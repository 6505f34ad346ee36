"""The COCO JSON reader, including MDETR's and GLIP's extension for grounded captions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, FiniteFloat

from grounding.datasets.formats.example import (
    DEFAULT_SPLIT,
    AnnotatedSize,
    Example,
    InventoryBuilder,
    Label,
    normalize_split_name,
)
from grounding.datasets.formats.paths import resolve_path
from grounding.datasets.formats.problems import (
    BoxCoordinates,
    FileName,
    Problem,
    read_text,
    report_read_errors,
)
from grounding.datasets.formats.shapes import Shape, crop_box, enclose_rotated_box, find_duplicate_polygons
from grounding.errors import GroundingError
from grounding.language.graph import Span
from grounding.preprocessing.image import read_image_size
from grounding.result import Box

IMAGE_DIRECTORY_KEY = "image_folder"
"""This project's key in `info`: the directory of the images, relative to the JSON file."""
_ROBOFLOW_FILE = "_annotations.coco.json"
_LABEL_STUDIO_FILE = "result.json"
_INSTANCES_PREFIX = "instances_"


class _Image(BaseModel):
    id: int | str
    file_name: FileName
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    caption: str | None = None
    dataset_name: str | None = None


class _CvatAttributes(BaseModel):
    occluded: Any = None
    """CVAT writes it for every shape."""
    rotation: FiniteFloat | None = None
    """In degrees, about the center of `bbox`, which is the rectangle before the rotation."""


def _keep_dict(value: object) -> object:
    return value if isinstance(value, dict) else {}


class _Annotation(BaseModel):
    image_id: int | str
    bbox: BoxCoordinates
    """(x, y, width, height)"""
    category_id: int | str | None = None
    tokens_positive: list[Span] | None = None
    """Character spans, despite the name."""
    iscrowd: bool = False
    segmentation: Annotated[bool, BeforeValidator(bool)] = False
    attributes: Annotated[_CvatAttributes, BeforeValidator(_keep_dict)] = _CvatAttributes()

    def compute_box(self, size: AnnotatedSize | None) -> Box | None:
        """Return (x1, y1, x2, y2), or `None` for a crowd or a zero area."""
        x, y, width, height = self.bbox
        if self.iscrowd or not (width and height):
            return None
        box = x, y, x + width, y + height
        if self.attributes.rotation and not self.segmentation:
            return crop_box(enclose_rotated_box(box, self.attributes.rotation), size)
        return box


class _Category(BaseModel):
    id: int | str
    name: str
    supercategory: Any = None


class _CocoFile(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []
    info: Annotated[dict[str, Any], BeforeValidator(_keep_dict)] = {}


def find_coco_splits(directory: Path) -> dict[str, Path]:
    """Return each split's JSON file in the layouts of COCO, CVAT, Roboflow and Label Studio, or nothing."""
    pattern = f"{_INSTANCES_PREFIX}*.json"
    files = [*directory.glob(f"annotations/{pattern}"), *directory.glob(pattern)]
    files_by_name = {file.stem.removeprefix(_INSTANCES_PREFIX): file for file in files}
    files_by_name |= {file.parent.name: file for file in directory.glob(f"*/{_ROBOFLOW_FILE}")}
    split_counts = Counter(map(normalize_split_name, files_by_name))
    splits = {}
    for name, file in sorted(files_by_name.items()):
        split = normalize_split_name(name)
        # With both train2014 and train2017, each keeps its full name.
        splits[split if split and split_counts[split] == 1 else name] = file
    if splits:
        return splits
    for name in (_ROBOFLOW_FILE, _LABEL_STUDIO_FILE):
        if (directory / name).is_file():
            return {DEFAULT_SPLIT: directory / name}
    return {}


def read_coco(path: Path) -> Iterator[Example | Problem]:
    """Yield the captions that have boxes if the file has `tokens_positive`, and otherwise inventories."""
    with report_read_errors(path):
        coco = _CocoFile.model_validate_json(read_text(path))
    _clear_mask_crowd_flags(coco.annotations)
    annotations_by_image: dict[int | str, list[_Annotation]] = {}
    for image in coco.images:
        if image.id in annotations_by_image:
            yield Problem(f"{path}, image {image.id}", "Two images have this id.")
        annotations_by_image[image.id] = []
    has_captions = any(annotation.tokens_positive is not None for annotation in coco.annotations)
    categories = [] if has_captions else _list_class_categories(coco)
    class_indices = {category.id: index for index, category in enumerate(categories)}
    if len(class_indices) < len(categories):
        yield Problem(str(path), "Two categories have the same id.")
    for number, annotation in enumerate(coco.annotations, 1):
        source = f"{path}, annotation {number}"
        if annotation.image_id not in annotations_by_image:
            yield Problem(source, f"No image has the id {annotation.image_id!r}.")
        elif not has_captions and annotation.category_id not in class_indices:
            yield Problem(source, f"No category has the id {annotation.category_id!r}.")
        else:
            annotations_by_image[annotation.image_id].append(annotation)

    inventory_builder = InventoryBuilder([category.name for category in categories], path)
    is_label_studio = coco.info.get("contributor") == "Label Studio"
    directories = _list_image_directories(path)
    if isinstance(stated_directory := coco.info.get(IMAGE_DIRECTORY_KEY), str):
        directories.insert(0, path.parent / stated_directory)
    for image in coco.images:
        annotations, source = annotations_by_image[image.id], f"{path}, image {image.id}"
        image_path = _resolve_image_path(image.file_name, directories, is_label_studio)
        size = AnnotatedSize(image.width, image.height) if image.width and image.height else None
        if is_label_studio:
            size = _correct_label_studio_size(image_path, size, annotations)
            annotations = _drop_duplicate_polygons(annotations)
        if not has_captions:
            boxes = [
                (class_indices[annotation.category_id], annotation.compute_box(size))
                for annotation in annotations
                if annotation.category_id in class_indices
            ]
            yield inventory_builder.build_example(image_path, boxes, source, size)
        elif labels := _build_caption_labels(image, annotations, size):
            yield Example(image_path, image.caption or "", labels, source, annotated_size=size)


def _clear_mask_crowd_flags(annotations: Sequence[_Annotation]) -> None:
    """CVAT sets `iscrowd` on every mask to mark run-length encoding. So does any file of crowds alone."""
    has_only_crowds = all(annotation.iscrowd for annotation in annotations)
    for annotation in annotations:
        if annotation.segmentation and (has_only_crowds or annotation.attributes.occluded is not None):
            annotation.iscrowd = False


def _correct_label_studio_size(
    image_path: Path, size: AnnotatedSize | None, annotations: Sequence[_Annotation]
) -> AnnotatedSize | None:
    """Return the upright size, and rescale the polygons' boxes to it in place.

    Label Studio states the size before EXIF rotation, and scales polygons by it, but not rectangles.
    """
    with suppress(GroundingError):  # Validation reports an unreadable image.
        width, height = read_image_size(image_path)
        if size and width != height and (size.width > size.height) != (width > height):
            ratio = size.height / size.width
            for annotation in (annotation for annotation in annotations if annotation.segmentation):
                x, y, box_width, box_height = annotation.bbox
                annotation.bbox = x * ratio, y / ratio, box_width * ratio, box_height / ratio
            return AnnotatedSize(size.height, size.width)
    return size


def _drop_duplicate_polygons(annotations: Sequence[_Annotation]) -> list[_Annotation]:
    shapes = [
        Shape(annotation.category_id, annotation.compute_box(None), annotation.segmentation)
        for annotation in annotations
    ]
    duplicate_indices = find_duplicate_polygons(shapes)
    return [annotation for index, annotation in enumerate(annotations) if index not in duplicate_indices]


def _list_class_categories(coco: _CocoFile) -> list[_Category]:
    """Drop the unused root category that Roboflow adds for the project."""
    used_ids = {annotation.category_id for annotation in coco.annotations}
    supercategories = [category.supercategory for category in coco.categories]
    return [
        category
        for category in coco.categories
        if category.id in used_ids
        or not (category.supercategory == "none" and category.name in supercategories)
    ]


def _list_image_directories(path: Path) -> list[Path]:
    """Return the possible roots of `file_name`, most likely first. The format does not specify one."""
    parent, split = path.parent, path.stem.removeprefix(_INSTANCES_PREFIX)
    directories = [parent, parent / "images", parent / "images" / split, parent / split]
    if parent.resolve().name == "annotations":
        root = parent.resolve().parent
        directories += [root / "images" / split, root / split, root / "images"]
    return [directory for directory in directories if directory.is_dir()]


def _resolve_image_path(file_name: str, directories: list[Path], is_label_studio: bool) -> Path:
    """Label Studio may write an image's path on the server, although it exports the file to `images`."""
    names = [file_name, PureWindowsPath(file_name).name] if is_label_studio else [file_name]
    candidates = [resolve_path(directory, name) for name in names for directory in directories]
    return next((path for path in candidates if path.exists()), candidates[0])


def _build_caption_labels(
    image: _Image, annotations: Sequence[_Annotation], size: AnnotatedSize | None
) -> tuple[Label, ...]:
    caption = image.caption or ""
    grounded_boxes = [
        (box, annotation.tokens_positive or [])
        for annotation in annotations
        if (box := annotation.compute_box(size))
    ]
    if (image.dataset_name or "").startswith(("refcoco", "refexp")) and len(grounded_boxes) == 1:
        # Only the words around the head noun are marked, but the box belongs to the whole expression.
        start, end = len(caption) - len(caption.lstrip()), len(caption.rstrip())
        return (Label(start, end, (grounded_boxes[0][0],)),)
    boxes_by_span: dict[Span, list[Box]] = {}
    for box, spans in grounded_boxes:
        for span in _merge_adjacent_spans(caption, spans):
            boxes_by_span.setdefault(span, []).append(box)
    return tuple(Label(*span, tuple(boxes_by_span[span])) for span in sorted(boxes_by_span))


def _merge_adjacent_spans(caption: str, spans: list[Span]) -> list[Span]:
    """Spans with only whitespace between them form one phrase. The others are separate mentions."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < end and not caption[merged[-1][1] : start].strip():
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
