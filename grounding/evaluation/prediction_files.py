"""Reads a predictions file: JSON Lines, COCO results, or a COCO dataset whose annotations have scores."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError

from grounding.datasets.formats.coco import IMAGE_DIRECTORY_KEY
from grounding.datasets.formats.paths import resolve_path
from grounding.datasets.formats.problems import (
    BoxCoordinates,
    FileName,
    iter_numbered_lines,
    read_text,
    report_read_errors,
)
from grounding.errors import GroundingError, format_validation_error
from grounding.evaluation.coco_index import (
    CocoAnnotation,
    CocoFile,
    CocoImage,
    CocoIndex,
    normalize_class_name,
)
from grounding.language.graph import Span


class PredictedPhrase(BaseModel):
    start: int
    end: int
    boxes: list[BoxCoordinates] | None = None
    box_scores: list[FiniteFloat] | None = None
    """Without them, each box has the score 1."""
    score: FiniteFloat | None = None
    """The phrase's own score, which the threshold applies to."""
    text: str | None = None


class PredictionRow(BaseModel):
    image: FileName
    caption: str
    phrases: list[PredictedPhrase] = []
    inventory: Any = False
    """`True` if each phrase is a class name."""
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    model: Any = None
    threshold: Any = None


class Prediction(NamedTuple):
    source: str
    """The location for error messages."""
    image_path: Path
    row: PredictionRow


def read_predictions(path: Path, coco_index: CocoIndex | None) -> list[Prediction]:
    """Detect the format from the content. `coco_index` gives the ids of COCO results their meaning."""
    _, first_line = next(iter_numbered_lines(path), (0, ""))
    if first_line.startswith("["):
        predictions = list(_read_coco_results(path, coco_index))
    elif not first_line.startswith("{"):
        raise GroundingError(f"'{path}' is {'not JSON Lines or COCO JSON' if first_line else 'empty'}.")
    elif _is_jsonl_row(first_line) or (path.suffix.lower() == ".jsonl" and first_line != "{"):
        predictions = list(_read_jsonl(path))
    else:
        predictions = list(_read_coco_dataset(path))
    for prediction in predictions:
        for number, phrase in enumerate(prediction.row.phrases, 1):
            if problem := _find_phrase_problem(phrase, prediction.row.caption):
                raise GroundingError(f"{prediction.source}: Phrase {number} {problem}.")
    _check_pixel_coordinates(path, predictions)
    return predictions


def _is_jsonl_row(line: str) -> bool:
    try:
        return "annotations" not in json.loads(line)
    except ValueError:
        return False


def _read_jsonl(path: Path) -> Iterator[Prediction]:
    for line_number, line in iter_numbered_lines(path):
        source = f"{path}:{line_number}"
        try:
            row = PredictionRow.model_validate_json(line)
        except ValidationError as error:
            raise GroundingError(
                f"{source}: The row is malformed ({format_validation_error(error)})."
            ) from error
        yield Prediction(source, resolve_path(path.parent, row.image), row)


def _read_coco_results(path: Path, index: CocoIndex | None) -> Iterator[Prediction]:
    """Yield a row for every image of the dataset, since the format omits those with no detection."""
    if index is None:
        raise GroundingError(
            f"'{path}' is COCO results, whose image_id and category_id need a COCO detection file as --data."
            " For other data, write the predictions as JSON Lines."
        )
    with report_read_errors(path):
        annotations = TypeAdapter(list[CocoAnnotation]).validate_json(read_text(path))
    groups = _group_by_image(path, annotations, list(index.images), index.class_names, "--data")
    for image_id, (image_path, image) in index.images.items():
        row = _build_class_row(image, groups[image_id], index.class_names)
        yield Prediction(f"{path}, image {image_id}", image_path, row)


def _read_coco_dataset(path: Path) -> Iterator[Prediction]:
    """The file's ids are its own, so images are identified by file name, and classes by name."""
    with report_read_errors(path):
        coco = CocoFile.model_validate_json(read_text(path))
    has_captions = _has_grounded_captions(coco)
    class_names = coco.class_names
    image_ids = [image.id for image in coco.images]
    groups = _group_by_image(
        path, coco.annotations, image_ids, None if has_captions else class_names, "the file"
    )
    stated_directory = coco.info.get(IMAGE_DIRECTORY_KEY) if isinstance(coco.info, dict) else None
    directory = path.parent / str(stated_directory or "")
    for image in coco.images:
        if has_captions:
            row = _build_caption_row(image, groups[image.id])
        else:
            row = _build_class_row(image, groups[image.id], class_names)
        yield Prediction(f"{path}, image {image.id}", resolve_path(directory, image.file_name), row)


def _has_grounded_captions(coco: CocoFile) -> bool:
    """A caption that only lists the categories, as from `Result.to_coco` after `detect`, does not count."""
    if all(annotation.tokens_positive is None for annotation in coco.annotations):
        return False
    class_names = set(coco.class_names.values())
    captions = {image.caption or "" for image in coco.images}
    return any(set(map(normalize_class_name, caption.split("\n"))) != class_names for caption in captions)


def _group_by_image(
    path: Path,
    annotations: Sequence[CocoAnnotation],
    image_ids: Sequence[str],
    class_names: dict[str, str] | None,
    id_owner: str,
) -> dict[str, list[CocoAnnotation]]:
    """Reject unknown ids, which indicate another numbering and would give wrong metrics."""
    groups: dict[str, list[CocoAnnotation]] = {image_id: [] for image_id in image_ids}
    for number, annotation in enumerate(annotations, 1):
        source = f"{path}, entry {number}"
        if annotation.image_id not in groups:
            raise GroundingError(f"{source}: No image of {id_owner} has the id {annotation.image_id}.")
        if class_names is not None and annotation.category_id not in class_names:
            raise GroundingError(f"{source}: No category of {id_owner} has the id {annotation.category_id}.")
        groups[annotation.image_id].append(annotation)
    return groups


def _build_class_row(
    image: CocoImage, annotations: Sequence[CocoAnnotation], class_names: dict[str, str]
) -> PredictionRow:
    annotations_by_name = defaultdict(list)
    for annotation in annotations:
        annotations_by_name[class_names[annotation.category_id or ""]].append(annotation)
    groups, start = {}, 0
    for name, group in annotations_by_name.items():
        groups[start, start + len(name)] = group
        start += len(name) + 1
    return _build_row(image, "\n".join(annotations_by_name), groups, is_inventory=True)


def _build_caption_row(image: CocoImage, annotations: Sequence[CocoAnnotation]) -> PredictionRow:
    groups = defaultdict(list)
    for annotation in annotations:
        for span in annotation.tokens_positive or ():
            groups[span].append(annotation)
    return _build_row(image, image.caption or "", groups, is_inventory=False)


def _build_row(
    image: CocoImage, caption: str, groups: dict[Span, list[CocoAnnotation]], is_inventory: bool
) -> PredictionRow:
    phrases = [
        PredictedPhrase(
            start=start,
            end=end,
            boxes=[annotation.box for annotation in group],
            box_scores=[annotation.score for annotation in group],
        )
        for (start, end), group in groups.items()
    ]
    return PredictionRow(
        image=image.file_name,
        caption=caption,
        phrases=phrases,
        inventory=is_inventory,
        width=image.width,
        height=image.height,
    )


def _find_phrase_problem(phrase: PredictedPhrase, caption: str) -> str | None:
    boxes, span_text = phrase.boxes or [], caption[phrase.start : phrase.end]
    if not 0 <= phrase.start < phrase.end <= len(caption):
        return f"spans {phrase.start} to {phrase.end}, outside the caption's {len(caption)} characters"
    if phrase.text not in (None, span_text):
        return f"has the text {phrase.text!r}, but spans {span_text!r}"
    if phrase.box_scores is not None and len(phrase.box_scores) != len(boxes):
        return f"has {len(boxes)} boxes and {len(phrase.box_scores)} box_scores"
    for x1, y1, x2, y2 in boxes:
        if x2 < x1 or y2 < y1:
            return f"has a box of negative size: as [x1, y1, x2, y2] it is {[x1, y1, x2, y2]}"
    return None


def _check_pixel_coordinates(path: Path, predictions: Sequence[Prediction]) -> None:
    phrases = (phrase for prediction in predictions for phrase in prediction.row.phrases)
    largest = max((max(box) for phrase in phrases for box in phrase.boxes or ()), default=None)
    if largest is not None and 0 < largest < 2:
        raise GroundingError(
            f"No box coordinate in '{path}' exceeds {largest:g}: give pixels, not fractions."
        )
