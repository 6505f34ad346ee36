"""`grounding evaluate --predictions`: pairs a file's predictions with the labels. No model is loaded."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample, parse_class_names
from grounding.errors import GroundingError
from grounding.evaluation.coco_index import CocoIndex, compute_box_scale, normalize_class_name
from grounding.evaluation.image_lookup import pair_images
from grounding.evaluation.matching import (
    PHRASE_CLASS,
    CrowdBoxes,
    DetectionRecord,
    PhraseRecord,
    make_box_array,
)
from grounding.evaluation.prediction_files import Prediction, read_predictions
from grounding.evaluation.scoring import Scores, score_records

_MAX_ASPECT_RATIO_ERROR = 0.05
_MAX_LISTED_NAMES = 5

_RowKey = tuple[Path, str | None]
"""The data's image path, with the caption, or with `None` for a class list."""


@dataclass(frozen=True)
class FileEvaluation:
    scores: Scores
    model: str
    """The name that all rows state, or else the file's."""
    notes: list[str]
    """Messages for the user about predictions or labels that have no counterpart."""


class _ScoredPhrase(NamedTuple):
    start: int
    end: int
    text: str
    boxes: np.ndarray
    """(n, 4) in pixels of the data's image."""
    box_scores: np.ndarray
    score: float | None


def evaluate_predictions(
    path: Path,
    examples: Sequence[Example],
    coco_index: CocoIndex | None = None,
    threshold: float | None = None,
) -> FileEvaluation:
    """Score the file at `path`. Without `threshold` every box counts. A label with no row is a miss."""
    predictions = read_predictions(path, coco_index)
    phrases_by_key, unpaired = _group_phrases(predictions, examples)
    if not phrases_by_key:
        raise GroundingError(_describe_mismatch(path, predictions, examples))
    min_score = -math.inf if threshold is None else threshold
    inventories = {example.image: example for example in examples if example.inventory}
    crowd_boxes = coco_index.crowd_boxes if coco_index else {}
    detections, unknown_names = _build_detection_records(inventories, phrases_by_key, crowd_boxes)
    captioned = [example for example in examples if not example.inventory]
    phrases = _build_phrase_records(captioned, phrases_by_key, min_score)

    notes = _list_notes(predictions, unpaired, examples, phrases_by_key, unknown_names)
    names = {row.model if isinstance(row.model, str) else "" for _, _, row in predictions}
    model = (names.pop() if len(names) == 1 else "") or path.name
    return FileEvaluation(score_records(phrases, detections, min_score, min_score), model, notes)


def _get_example_key(example: Example) -> _RowKey:
    return example.image, None if example.inventory else example.caption.strip()


def _group_phrases(
    predictions: Sequence[Prediction], examples: Sequence[Example]
) -> tuple[dict[_RowKey, list[_ScoredPhrase]], list[Prediction]]:
    """Return the predicted phrases for each labeled key that has a row, and the rows that have no labels."""
    image_pairs = pair_images(
        (prediction.image_path for prediction in predictions),
        dict.fromkeys(example.image for example in examples),
    )
    labeled_keys = set(map(_get_example_key, examples))
    phrases_by_key: dict[_RowKey, list[_ScoredPhrase]] = {}
    class_list_sources: dict[tuple[Path, str], str] = {}
    unpaired = []
    for prediction in predictions:
        row, image_path = prediction.row, image_pairs.get(prediction.image_path, Path())
        key: _RowKey = image_path, row.caption.strip()
        if key not in labeled_keys and row.inventory is True:
            key = image_path, None
        if key not in labeled_keys:
            unpaired.append(prediction)
            continue
        if key[1] is None and row.caption:
            first_source = class_list_sources.setdefault((image_path, row.caption), prediction.source)
            if first_source != prediction.source:
                raise GroundingError(
                    f"{prediction.source}: The image and its classes repeat those of {first_source}."
                )
        phrases_by_key.setdefault(key, []).extend(_convert_phrases(prediction, image_path))
    return phrases_by_key, unpaired


def _convert_phrases(prediction: Prediction, image_path: Path) -> list[_ScoredPhrase]:
    """Rescale the boxes to the image, and make the spans index the stripped caption."""
    row = prediction.row
    scale = compute_box_scale(image_path, row.width, row.height)
    if row.phrases and not math.isclose(scale[0], scale[1], rel_tol=_MAX_ASPECT_RATIO_ERROR):
        raise GroundingError(
            f"{prediction.source}: The boxes are for {row.width:g} × {row.height:g} pixels,"
            f" which is not the aspect ratio of '{image_path}'."
        )
    offset, phrases = _count_leading_spaces(row.caption), []
    for phrase in row.phrases:
        boxes = make_box_array(phrase.boxes or ()) * scale
        box_scores = np.array(phrase.box_scores or [1] * len(boxes), np.float64)
        start, end, text = phrase.start - offset, phrase.end - offset, row.caption[phrase.start : phrase.end]
        phrases.append(_ScoredPhrase(start, end, text, boxes, box_scores, phrase.score))
    return phrases


def _count_leading_spaces(caption: str) -> int:
    return len(caption) - len(caption.lstrip())


def _rank_boxes(phrases: Sequence[_ScoredPhrase]) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the boxes and scores of `phrases` in descending score order, and the presence score."""
    boxes = np.concatenate([make_box_array(), *(phrase.boxes for phrase in phrases)])
    scores = np.concatenate([np.empty(0), *(phrase.box_scores for phrase in phrases)])
    order = np.argsort(-scores, kind="stable")
    stated_scores = [phrase.score for phrase in phrases if phrase.score is not None]
    return boxes[order], scores[order], max(stated_scores or scores.tolist(), default=0.0)


def _build_detection_records(
    inventories: dict[Path, Example],
    phrases_by_key: dict[_RowKey, list[_ScoredPhrase]],
    crowd_boxes: CrowdBoxes,
) -> tuple[list[DetectionRecord], set[str]]:
    """Also return the predicted class names that the data does not have."""
    records, unknown_names, has_known_name = [], set(), False
    for image_path, inventory in inventories.items():
        instances = ImageSample((image_path, False), (), inventory=inventory).instances
        phrases_by_name = defaultdict(list)
        for phrase in phrases_by_key.get((image_path, None), ()):
            phrases_by_name[normalize_class_name(phrase.text)].append(phrase)
        class_names = {normalize_class_name(name): name for name in parse_class_names(inventory.caption)}
        unknown_names |= phrases_by_name.keys() - class_names.keys()
        for normalized_name, name in class_names.items():
            phrases = phrases_by_name.get(normalized_name, [])
            has_known_name |= bool(phrases)
            if phrases or name in instances:
                target_boxes = make_box_array(instances.get(name, ()))
                crowds = crowd_boxes.get((image_path, name), make_box_array())
                records.append(DetectionRecord(image_path, name, target_boxes, *_rank_boxes(phrases), crowds))
    if unknown_names and not has_known_name:
        raise GroundingError(f"No predicted class is a class of --data: {_format_names(unknown_names)}.")
    return records, unknown_names


def _build_phrase_records(
    examples: Sequence[Example], phrases_by_key: dict[_RowKey, list[_ScoredPhrase]], threshold: float
) -> list[PhraseRecord]:
    """If a dataset repeats a caption of an image, its occurrences pair with the rows in order."""
    records = []
    occurrence_counts: Counter[tuple[_RowKey, int, int]] = Counter()
    for example in examples:
        key, offset = _get_example_key(example), _count_leading_spaces(example.caption)
        for label in (label for label in example.labels if label.boxes or label.absent):
            start, end = label.start - offset, label.end - offset
            candidates = _find_closest_phrases(phrases_by_key.get(key, []), start, end)
            index = min(occurrence_counts[key, start, end], len(candidates) - 1)
            occurrence_counts[key, start, end] += 1
            records.append(_build_phrase_record(example, label, candidates[index : index + 1], threshold))
    return records


def _find_closest_phrases(phrases: list[_ScoredPhrase], start: int, end: int) -> list[_ScoredPhrase]:
    """Return the phrases at the span that shares the most characters with the label, the shortest first."""

    def rank_span(phrase: _ScoredPhrase) -> tuple[int, int]:
        return min(phrase.end, end) - max(phrase.start, start), phrase.start - phrase.end

    closest = max(phrases, key=rank_span, default=None)
    if closest is None or rank_span(closest)[0] <= 0:
        return []
    return [phrase for phrase in phrases if (phrase.start, phrase.end) == (closest.start, closest.end)]


def _build_phrase_record(
    example: Example, label: Label, phrases: list[_ScoredPhrase], threshold: float
) -> PhraseRecord:
    """`phrases` has the label's prediction, if there is one."""
    boxes, scores, presence = _rank_boxes(phrases)
    is_per_box = all(phrase.score is None for phrase in phrases)
    detections = DetectionRecord(
        example.image,
        PHRASE_CLASS,
        make_box_array(label.boxes),
        boxes,
        scores,
        presence,
        is_thresholded_per_box=is_per_box,
    )
    answer_size = max(1, int((scores >= threshold).sum())) if is_per_box else len(boxes)
    answer = torch.from_numpy(boxes[:answer_size])
    return PhraseRecord(example.caption, label, label.categories, detections, answer)


def _describe_mismatch(path: Path, predictions: Sequence[Prediction], examples: Sequence[Example]) -> str:
    example = examples[0]
    expected = '"inventory": true' if example.inventory else f"the caption {example.caption!r}"
    message = f"No row of '{path}' matches --data, which starts with '{example.image}' and needs {expected}."
    if predictions:
        message += f" The first row is for '{predictions[0].image_path}'."
    return message


def _list_notes(
    predictions: Sequence[Prediction],
    unpaired: Sequence[Prediction],
    examples: Sequence[Example],
    phrases_by_key: dict[_RowKey, list[_ScoredPhrase]],
    unknown_names: set[str],
) -> list[str]:
    notes = []
    if missing := [example for example in examples if _get_example_key(example) not in phrases_by_key]:
        notes.append(
            f"Examples with no prediction count as misses: {len(missing):,} of {len(examples):,},"
            f" such as {missing[0].source}."
        )
    if unpaired:
        notes.append(
            f"Rows that match no example are not scored: {len(unpaired):,} of {len(predictions):,},"
            f" such as {unpaired[0].source}."
        )
    if unknown_names:
        notes.append(f"Classes that --data does not have are not scored: {_format_names(unknown_names)}.")
    if any(isinstance(row.threshold, float) and row.threshold > 0 for _, _, row in predictions):
        notes.append(
            "The file lacks the boxes below its threshold, which lowers accuracy and AP:"
            " write it with `batch --threshold 0`, and pass the threshold to `evaluate`."
        )
    return notes


def _format_names(names: set[str]) -> str:
    listed = ", ".join(map(repr, sorted(names)[:_MAX_LISTED_NAMES]))
    remaining_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {remaining_count:,} more" if remaining_count > 0 else listed
