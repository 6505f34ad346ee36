"""Validates the keyword arguments of `Result.annotate`, `Result.plot` and `Result.plot_caption`."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict, Unpack

import numpy as np
from matplotlib.colors import to_hex, to_rgba

from grounding.errors import GroundingError
from grounding.result import Result
from grounding.visualization.labels import check_phrase, format_list
from grounding.visualization.style import get_phrase_color

MAX_LINE_WIDTH, MAX_TRUE_BOXES = 100, 500
_MAX_LISTED_TEXTS = 8


class DrawingOptions(TypedDict, total=False):
    """A phrase is given as its index in `Result.phrases`, or as its text."""

    phrases: int | str | Iterable[int | str] | None
    """The phrases to draw. The default is all."""
    colors: str | Sequence[Any] | Mapping[Any, Any] | None
    """One color, a list with a color for each of `phrases`, or a dict from phrase to color."""
    line_width: float | None
    """Of a box, in pixels for `annotate` and in points for a figure."""
    masks: bool
    """Whether to fill each box's segmentation mask. It downloads SAM 2.1 once."""
    true_boxes: Mapping[Any, Any] | Sequence[Any] | np.ndarray | None
    """Drawn dashed: a dict from phrase to its (x1, y1, x2, y2) boxes in pixels, or boxes without a phrase."""
    device: str
    """The device that computes `masks`."""


@dataclass(frozen=True)
class AnnotationStyle:
    """Validated `DrawingOptions` for one result."""

    phrases: frozenset[int]
    colors: Sequence[str]
    """A hex color for each of `Result.phrases`."""
    line_width: float | None
    has_masks: bool
    true_boxes: Mapping[int | None, np.ndarray]
    """(n, 4) boxes for some of `phrases`. The key `None` has the boxes without a phrase."""
    device: str


def build_annotation_style(result: Result, **options: Unpack[DrawingOptions]) -> AnnotationStyle:
    """Resolve `options` against `result`. Raise `GroundingError` for an invalid name or value."""
    if unknown_names := sorted(options.keys() - DrawingOptions.__optional_keys__):
        expected_names = ", ".join(DrawingOptions.__annotations__)
        raise GroundingError(f"`{unknown_names[0]}` is not a drawing option. They are: {expected_names}.")
    line_width, has_masks = options.get("line_width"), options.get("masks", False)
    if line_width is not None and not (_is_number(line_width) and 0 < line_width <= MAX_LINE_WIDTH):
        raise _make_error("line_width", f"a number above 0 and at most {MAX_LINE_WIDTH}", line_width)
    if not isinstance(has_masks, bool | np.bool_):
        raise _make_error("masks", "True or False", has_masks)
    selection = _select_phrases(result, options.get("phrases"))
    phrases = frozenset(index for indices in selection for index in indices)
    true_boxes = _resolve_true_boxes(result, options.get("true_boxes"))
    return AnnotationStyle(
        phrases=phrases,
        colors=_resolve_colors(result, options.get("colors"), selection),
        line_width=None if line_width is None else float(line_width),
        has_masks=bool(has_masks),
        true_boxes={key: boxes for key, boxes in true_boxes.items() if key is None or key in phrases},
        device=options.get("device", "cpu"),
    )


def _make_error(parameter: str, expected: str, value: object) -> GroundingError:
    return GroundingError(f"`{parameter}` must be {expected}, not {reprlib.repr(value)}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _select_phrases(result: Result, phrases: Any) -> list[list[int]]:
    """Return, for each entry of `phrases`, the indices that it selects."""
    if phrases is None:
        phrases = range(len(result.phrases))
    elif isinstance(phrases, str | bytes) or not np.iterable(phrases):
        phrases = [phrases]
    return [_find_phrase_indices(result, phrase, "phrases") for phrase in phrases]


def _find_phrase_indices(result: Result, phrase: Any, parameter: str) -> list[int]:
    """Return the index `phrase`, or the indices of all phrases with that text, ignoring case."""
    if isinstance(phrase, Integral) and not isinstance(phrase, bool):
        try:
            return [check_phrase(result, int(phrase))]
        except GroundingError as error:
            raise GroundingError(f"`{parameter}`: {error}") from None
    if not isinstance(phrase, str):
        raise GroundingError(f"`{parameter}`: A phrase is an index or a text, not {reprlib.repr(phrase)}.")
    texts = [entry.text for entry in result.phrases]
    if indices := [index for index, text in enumerate(texts) if text.casefold() == phrase.casefold()]:
        return indices
    listed_texts = format_list(list(map(repr, texts[:_MAX_LISTED_TEXTS])), len(texts))
    raise GroundingError(f"`{parameter}`: {reprlib.repr(phrase)} is none of the phrases {listed_texts}.")


def _resolve_colors(result: Result, colors: Any, selection: Sequence[list[int]]) -> list[str]:
    if colors is None:
        colors = {}
    if isinstance(colors, Mapping):
        selection = [_find_phrase_indices(result, phrase, "colors") for phrase in colors]
        colors = list(colors.values())
    elif isinstance(colors, str) or not np.iterable(colors):
        colors = [colors] * len(selection)
    elif (colors := list(colors)) and all(map(_is_number, colors)):
        colors = [tuple(colors)] * len(selection)
    if len(colors) < len(selection):
        raise GroundingError(
            f"`colors` needs a color for each of {len(selection)} phrases, not {len(colors)}."
        )
    resolved_colors = [get_phrase_color(index) for index in range(len(result.phrases))]
    for indices, color in zip(selection, map(_parse_color, colors), strict=False):
        for index in indices:
            resolved_colors[index] = color
    return resolved_colors


def _parse_color(color: Any) -> str:
    """Return the hex code of an opaque Matplotlib color, or of RGB integers of which one exceeds 1."""
    try:
        channels = np.asarray(color)
        is_8_bit = np.issubdtype(channels.dtype, np.integer) and channels.max() > 1
        rgba = to_rgba(tuple(channels / 255) if is_8_bit else color)
    except (TypeError, ValueError):
        rgba = None
    if rgba is None or rgba[3] != 1:
        raise _make_error("colors", "opaque colors such as 'red', '#0072B2' or (255, 0, 0)", color)
    return to_hex(rgba)


def _resolve_true_boxes(result: Result, true_boxes: Any) -> dict[int | None, np.ndarray]:
    resolved_boxes: dict[int | None, np.ndarray] = {}
    if isinstance(true_boxes, Mapping):
        for phrase, boxes in true_boxes.items():
            indices = _find_phrase_indices(result, phrase, "true_boxes")
            resolved_boxes |= dict.fromkeys(indices, _parse_boxes(result, boxes))
    elif true_boxes is not None:
        resolved_boxes[None] = _parse_boxes(result, true_boxes)
    if (box_count := sum(map(len, resolved_boxes.values()))) > MAX_TRUE_BOXES:
        raise GroundingError(f"`true_boxes` may have at most {MAX_TRUE_BOXES} boxes, not {box_count:,}.")
    return resolved_boxes


def _parse_boxes(result: Result, value: Any) -> np.ndarray:
    """Return one box or a list of boxes as an (n, 4) array, clipped to the image."""
    try:
        boxes = np.asarray(value, float)
        is_valid_shape = boxes.size == 0 or (boxes.ndim in (1, 2) and boxes.shape[-1] == 4)
    except (TypeError, ValueError):
        is_valid_shape = False
    if not is_valid_shape:
        raise _make_error("true_boxes", "(x1, y1, x2, y2) boxes, or a dict from phrase to boxes", value)
    boxes, size = boxes.reshape(-1, 4), (result.width, result.height)
    clipped_boxes = boxes.clip(0, size * 2)
    is_valid = np.isfinite(boxes).all(1) & (clipped_boxes[:, :2] < clipped_boxes[:, 2:]).all(1)
    if not is_valid.all():
        expected = f"boxes with x1 < x2 and y1 < y2 that overlap the {size[0]} × {size[1]} image"
        raise _make_error("true_boxes", expected, boxes[~is_valid][0].tolist())
    if boxes.size and boxes.max() <= 1 < min(size):
        raise _make_error("true_boxes", "in pixels rather than normalized", boxes[0].tolist())
    return clipped_boxes
