"""The format-independent records: `Example`, which readers yield, and `ResultRecord`, which writers take."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from grounding.errors import GroundingError
from grounding.language.class_names import check_names, normalize_text
from grounding.result import Box

# How far a box may exceed its image's border, because of rounding or 1-based pixel coordinates.
BOX_TOLERANCE_PIXELS = 2
_BOX_TOLERANCE_FRACTION = 0.01

DEFAULT_SPLIT = "default"
"""The only split of a dataset that has no splits. The name is CVAT's."""
_SPLIT_NAME_PATTERN = re.compile(r"(train|val|test)(ing|id|idation)?(20\d\d)?", re.IGNORECASE)


class AnnotatedSize(NamedTuple):
    """The image size that an annotation file's box coordinates refer to."""

    width: float
    height: float


NORMALIZED_SIZE = AnnotatedSize(1, 1)


class ImageAnnotation(NamedTuple):
    """The content of one image's Pascal VOC or labelme file."""

    image_name: str
    size: AnnotatedSize | None
    objects: list[tuple[str, Box | None]]
    """Each object's class name and box, which is `None` for a zero area."""


@dataclass(frozen=True, slots=True)
class Label:
    """The ground truth of the phrase `caption[start:end]`."""

    start: int
    end: int
    boxes: tuple[Box, ...]
    """(x1, y1, x2, y2) in pixels of the upright image. Without any, the phrase is context and not scored."""
    categories: tuple[str, ...] = ()
    """The dataset's phrase types, if it has any."""
    absent: bool = False
    """Whether the image is known not to contain the phrase."""
    distractors: tuple[Box, ...] = ()
    """Same-class instances that the caption excludes: for "the person with an umbrella", those without."""
    accepts_any_box: bool = False
    """Whether any one of `boxes` is correct, as for "a person", instead of all of them together."""


@dataclass(frozen=True, slots=True)
class Example:
    """A labeled caption of one image."""

    image: Path
    caption: str
    labels: tuple[Label, ...]
    source: str = ""
    """The location for error messages, as "file:line"."""
    inventory: bool = False
    """Whether the caption lists a dataset's class names, one per line, and the labels are exhaustive.

    A class with no label is then absent. A label with no box is a class that occurs only as a crowd.
    """
    annotated_size: AnnotatedSize | None = None
    """Set if the format states one. Validation rescales the boxes to the image, and clears it."""

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(label.start, label.end) for label in self.labels]


class InventoryBuilder:
    """Builds a detection dataset's examples, which share one caption of all its class names.

    Classes with the same normalized name, such as `teddy_bear` and `Teddy bear`, are merged.
    """

    def __init__(self, class_names: Sequence[str], path: Path) -> None:
        try:
            names = check_names(class_names) if class_names else []
        except GroundingError as error:
            raise GroundingError(f"The classes of '{path}' cannot be used. {error}") from error
        first_spellings: dict[str, str] = {}
        names = [first_spellings.setdefault(normalize_text(name), name) for name in names]
        spans_by_name: dict[str, tuple[int, int]] = {}
        start = 0
        for name in dict.fromkeys(names):
            spans_by_name[name] = start, start + len(name)
            start += len(name) + 1
        self._caption = "\n".join(spans_by_name)
        self._class_spans = [spans_by_name[name] for name in names]

    def build_example(
        self,
        image: Path,
        annotations: Iterable[tuple[int, Box | None]],
        source: str,
        annotated_size: AnnotatedSize | None,
    ) -> Example:
        """`annotations` are (class index, box) pairs. The box is `None` for a crowd or a zero area."""
        boxes_by_span: dict[tuple[int, int], list[Box]] = {}
        for class_index, box in annotations:
            boxes_by_span.setdefault(self._class_spans[class_index], []).extend([box] if box else [])
        labels = tuple(Label(*span, tuple(boxes_by_span[span])) for span in sorted(boxes_by_span))
        return Example(image, self._caption, labels, source, inventory=True, annotated_size=annotated_size)


def clip_box(box: Box, size: tuple[int, int], tolerance_fraction: float = _BOX_TOLERANCE_FRACTION) -> Box:
    """Clip `box` to an image of `size`.

    Raise `GroundingError` if it is degenerate, or outside by over `tolerance_fraction` of the longer side.
    """
    (x1, y1, x2, y2), (width, height) = box, size
    if not (x1 < x2 and y1 < y2):
        raise GroundingError(f"The box {list(box)} has no area: a box is [x1, y1, x2, y2].")
    if max(x2, y2) <= 1 and (x2 - x1) * (y2 - y1) < 1:
        raise GroundingError(f"The box {list(box)} is smaller than a pixel: give pixels, not fractions.")
    overshoot = max(-x1, -y1, x2 - width, y2 - height)
    if overshoot <= 0:
        return box
    clipped = max(x1, 0.0), max(y1, 0.0), min(x2, float(width)), min(y2, float(height))
    tolerance = max(BOX_TOLERANCE_PIXELS, tolerance_fraction * max(size))
    if overshoot > tolerance or clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
        raise GroundingError(f"The box {list(box)} reaches outside its {width} × {height} image.")
    return clipped


def normalize_split_name(name: str) -> str | None:
    """Map a name such as `Train`, `valid` or `val2017` to train, val or test, and any other to `None`."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name)
    return match[1].lower() if match else None


ResultRecord = dict[str, Any]
"""`Result.to_dict()`. With masks, each phrase also has `polygons`: for each box, one per component."""
RecordSource = Callable[[], Iterable[tuple[str, ResultRecord]]]
"""Returns a new iterable of (file name, record) at each call, so that writers can stream several passes."""


class Instance(NamedTuple):
    """One predicted box of a `ResultRecord`."""

    phrase: dict[str, Any]
    box: list[float]
    score: float
    polygons: list[list[float]] | None


def iter_instances(record: ResultRecord) -> Iterator[Instance]:
    for phrase in record["phrases"]:
        polygons_per_box = phrase.get("polygons") or [None] * len(phrase["boxes"])
        for box, score, polygons in zip(phrase["boxes"], phrase["box_scores"], polygons_per_box, strict=True):
            yield Instance(phrase, box, score, polygons)
