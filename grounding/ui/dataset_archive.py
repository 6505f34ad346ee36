"""Writes an annotation set as a ZIP file, and reads one back."""

import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import PurePath, PurePosixPath
from zipfile import BadZipFile, ZipFile

from pydantic import ValidationError

from grounding.datasets.formats.example import clip_box
from grounding.datasets.formats.jsonl import INVENTORY, Row, RowPhrase
from grounding.errors import GroundingError, format_validation_error
from grounding.result import Box
from grounding.ui.downloads import MAX_ARCHIVE_BYTES, ArchiveMember, build_archive, encode_image, slugify
from grounding.ui.schemas import Annotation, AnnotationSet
from grounding.ui.uploads import open_uploads

MAX_IMAGE_SIDE = 1600
"""The backbone uses no higher resolution, and a full annotation set then fits in one archive."""
LABELS_FILE = "labels.jsonl"
"""Every correction, with its caption."""
WORDS_FILE = "words.jsonl"
"""The examples of the selected and the taught words, under the user's names."""
MANIFEST_FILE = "annotation-set.json"
"""The `AnnotationSet`, with the archive's image paths and pixel coordinates."""


def build_dataset_archive(annotation_set: AnnotationSet) -> bytes:
    """Zip the three label files and the images, which are upright and have no metadata."""
    return build_archive(_iter_members(annotation_set), "remove some images")


def read_dataset_archive(content: bytes) -> tuple[AnnotationSet, list[bytes]]:
    """Return the annotation set and its images' files. They may be in a directory, if zipped again."""
    try:
        with ZipFile(io.BytesIO(content)) as archive:
            paths = (PurePosixPath(name) for name in archive.namelist())
            manifest_path = next((path for path in paths if path.name == MANIFEST_FILE), None)
            if manifest_path is None:
                raise GroundingError(
                    f"The ZIP file has no {MANIFEST_FILE}: choose one from “Download the data set”."
                )
            (manifest,) = _read_members(archive, [manifest_path])
            annotation_set = AnnotationSet.model_validate_json(manifest)
            image_paths = [manifest_path.parent / image.image_path for image in annotation_set.images]
            return annotation_set, _read_members(archive, image_paths)
    except ValidationError as error:
        raise GroundingError(f"{MANIFEST_FILE} is invalid: {format_validation_error(error)}.") from error
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise GroundingError("The ZIP file is damaged or encrypted.") from error


def _read_members(archive: ZipFile, paths: Sequence[PurePosixPath]) -> list[bytes]:
    names = [str(path) for path in paths]
    if missing_names := set(names) - set(archive.namelist()):
        raise GroundingError(f"The ZIP file has no '{min(missing_names)}'.")
    sizes = [archive.getinfo(name).file_size for name in names]
    if sum(sizes) > MAX_ARCHIVE_BYTES:
        raise GroundingError(f"The data set exceeds the limit of {MAX_ARCHIVE_BYTES // 2**20} MB.")
    contents = []
    for name, size in zip(names, sizes, strict=True):
        with archive.open(name) as member:
            # An unbounded read inflates all data, whatever its stated size.
            contents.append(member.read(size))
    return contents


def _iter_members(annotation_set: AnnotationSet) -> Iterator[ArchiveMember]:
    images = []
    originals = open_uploads(item.image_path for item in annotation_set.images)
    for number, item in enumerate(annotation_set.images, 1):
        original = originals[item.image_path]
        resized = original.make_preview(MAX_IMAGE_SIDE)
        path = f"images/{number:02}-{slugify(PurePath(item.name).stem) or 'photograph'}.jpg"
        annotations = tuple(
            _scale_boxes(annotation, original.size, resized.size) for annotation in item.annotations
        )
        images.append(item.model_copy(update={"image_path": path, "annotations": annotations}))
        yield path, encode_image(resized)
    yield (
        LABELS_FILE,
        _encode_rows(row for image in images for row in _build_rows(image.image_path, image.annotations)),
    )
    word_rows = [
        row for image in images for row in _build_rows(image.image_path, _merge_examples(image.annotations))
    ]
    if word_rows:
        yield WORDS_FILE, _encode_rows(word_rows)
    manifest = annotation_set.model_copy(update={"images": tuple(images)})
    yield MANIFEST_FILE, manifest.model_dump_json(by_alias=True).encode()


def _encode_rows(rows: Iterable[Row]) -> bytes:
    return "".join(f"{row.model_dump_json(exclude_defaults=True)}\n" for row in rows).encode()


def _merge_examples(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return one class-name annotation for each word that has an example in `annotations`."""
    boxes_by_name: dict[str, list[Box]] = {}
    for annotation in annotations:
        if annotation.is_example and annotation.word_name:
            boxes_by_name.setdefault(annotation.word_name, []).extend(annotation.boxes)
    return [
        Annotation(caption=name, start=0, end=len(name), listed=True, boxes=tuple(boxes))
        for name, boxes in boxes_by_name.items()
    ]


def _scale_boxes(annotation: Annotation, old_size: tuple[int, int], new_size: tuple[int, int]) -> Annotation:
    boxes = [
        tuple(
            round(coordinate * new_side / old_side, 2)
            for coordinate, old_side, new_side in zip(
                clip_box(box, old_size), old_size * 2, new_size * 2, strict=True
            )
        )
        for box in annotation.boxes
    ]
    return annotation.model_copy(update={"boxes": tuple(boxes)})


def _build_rows(image_name: str, annotations: Sequence[Annotation]) -> Iterator[Row]:
    """Yield one row for each caption, and one for all class names."""
    phrases_by_caption: dict[str, list[RowPhrase]] = {}
    for annotation in sorted(annotations, key=lambda annotation: annotation.start):
        if not annotation.is_class_name:
            phrase = _build_row_phrase(annotation.start, annotation.end, annotation.boxes)
            phrases_by_caption.setdefault(annotation.caption, []).append(phrase)
    for caption, phrases in phrases_by_caption.items():
        yield Row(image=image_name, caption=caption, phrases=tuple(phrases))
    if classes := [annotation for annotation in annotations if annotation.is_class_name]:
        starts = accumulate((len(annotation.caption) + 1 for annotation in classes), initial=0)
        phrases = [
            _build_row_phrase(start, start + len(annotation.caption), annotation.boxes)
            for annotation, start in zip(classes, starts, strict=False)
        ]
        caption = "\n".join(annotation.caption for annotation in classes)
        yield Row(image=image_name, caption=caption, phrases=tuple(phrases), **{INVENTORY: True})


def _build_row_phrase(start: int, end: int, boxes: Sequence[Box]) -> RowPhrase:
    return RowPhrase(start=start, end=end, boxes=tuple(boxes) or None, absent=not boxes)
