"""`Result`, which `Grounder.ground` and `Grounder.detect` return, and its phrases and claims."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, Unpack

import numpy as np
from PIL import Image

from grounding.errors import GroundingError
from grounding.explanation import Explanation
from grounding.language.graph import Relation
from grounding.preprocessing.image import LazyImage
from grounding.utils.extras import require_extra

if TYPE_CHECKING:
    from grounding.visualization.figure import Figure
    from grounding.visualization.options import DrawingOptions

Box = tuple[float, float, float, float]
"""(x1, y1, x2, y2) in pixels of the upright, full-size image."""
ClaimKind = Literal["thing", "colour", "count", "relation", "negation"]
Verdict = Literal["supported", "contradicted", "unchecked"]

DEFAULT_OPACITY = 0.6


def compute_enclosing_box(boxes: Sequence[Box]) -> Box:
    x1, y1, x2, y2 = zip(*boxes, strict=True)
    return min(x1), min(y1), max(x2), max(y2)


def check_threshold(threshold: float) -> float:
    """Return `threshold` as a float, or raise `GroundingError`."""
    if not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
        raise GroundingError(f"The threshold must be a number from 0 to 1, not {threshold!r}.")
    return float(threshold)


@dataclass(frozen=True)
class Phrase:
    text: str
    """Always `caption[start:end]`."""
    start: int
    end: int
    category: str
    score: float
    """The probability that the object is present and `box` is correct. For a class name, only the former."""
    found: bool
    boxes: list[Box]
    """One for each instance, best first; empty if not found."""
    box: Box | None
    """The box that encloses `boxes`."""
    box_scores: list[float] = field(default_factory=list)
    """For each of `boxes`, the probability that it is an instance."""
    denied: bool = False
    """Whether the caption negates the object, in which case it is expected not to be found."""
    track_ids: list[int] | None = None
    """For each of `boxes`, the id of its object throughout the video. `None` for a still image."""

    def apply_threshold(self, threshold: float, per_box: bool) -> "Phrase":
        """Drop all boxes if `score` is below `threshold`. `per_box` also filters each box but the best."""
        if self.score < threshold or not self.boxes:
            track_ids = self.track_ids and []
            return replace(self, found=False, boxes=[], box=None, box_scores=[], track_ids=track_ids)
        count = max(1, sum(score >= threshold or not per_box for score in self.box_scores))
        boxes = self.boxes[:count]
        return replace(
            self,
            boxes=boxes,
            box=compute_enclosing_box(boxes),
            box_scores=self.box_scores[:count],
            track_ids=self.track_ids and self.track_ids[:count],
        )


class DetectionArrays(NamedTuple):
    """All N boxes of a result, in the order of its phrases."""

    xyxy: np.ndarray
    """(N, 4) float32, in pixels."""
    confidence: np.ndarray
    """(N,) float32: each box's own score."""
    class_id: np.ndarray
    """(N,) int64: the index of the box's phrase."""
    class_name: np.ndarray
    """(N,) str: the text of the box's phrase."""


@dataclass(frozen=True)
class Claim:
    """One statement that the caption makes about the image."""

    kind: ClaimKind
    start: int
    end: int
    text: str
    """Always `caption[start:end]`."""
    verdict: Verdict
    score: float
    """The probability that the statement is true."""
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """One caption grounded in one image. Methods import their heavy dependencies at first use."""

    caption: str
    model: str
    threshold: float
    width: int
    height: int
    raw_phrases: tuple[Phrase, ...]
    """`phrases` at a threshold of 0. In a video, at the threshold that it was tracked with."""
    relations: list[Relation]
    """The relations between two of `phrases`. `explanation.graph` also has those to context nodes."""
    claims: list[Claim]
    """In caption order. They do not depend on the threshold."""
    notes: tuple[str, ...]
    """Messages for the user, such as that the caption is not English."""
    closer: bool
    """Whether the image was also encoded in tiles."""
    image: LazyImage
    explanation: Explanation
    attention_provider: Callable[[], list[np.ndarray]]
    """Returns `Backbone.compute_attention` for the image. Only heat maps call it."""
    frame_index: int | None = None
    """In a video, the frame's index from 0. `claims` and `explanation` are the latest key frame's."""
    timestamp: float | None = None
    """In a video, the seconds since the first frame."""

    @cached_property
    def phrases(self) -> list[Phrase]:
        rows = zip(self.raw_phrases, self.explanation.is_class_name.tolist(), strict=False)
        return [phrase.apply_threshold(self.threshold, is_class_name) for phrase, is_class_name in rows]

    @property
    def support(self) -> float:
        """The probability that the whole caption is true of the image."""
        return math.prod((claim.score for claim in self.claims), start=1.0) if self.claims else 0.0

    def with_threshold(self, threshold: float) -> Self:
        """Return a copy with another threshold. No forward pass runs."""
        return replace(self, threshold=check_threshold(threshold))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data, with the attribute names as keys."""
        frame = {"frame_index": self.frame_index, "timestamp": self.timestamp}
        return {
            **({} if self.frame_index is None else frame),
            "caption": self.caption,
            "model": self.model,
            "width": self.width,
            "height": self.height,
            "threshold": self.threshold,
            "phrases": [_serialize_phrase(phrase) for phrase in self.phrases],
            "relations": [{"subject": r.subject, "object": r.object, "text": r.text} for r in self.relations],
            "claims": [asdict(claim) for claim in self.claims],
            "support": self.support,
            "notes": list(self.notes),
        }

    def to_arrays(self) -> DetectionArrays:
        """Return the boxes of all found phrases as NumPy arrays."""
        phrases = self.phrases
        class_ids = np.repeat(np.arange(len(phrases)), [len(phrase.boxes) for phrase in phrases])
        return DetectionArrays(
            xyxy=np.array([box for phrase in phrases for box in phrase.boxes], np.float32).reshape(-1, 4),
            confidence=np.array([score for phrase in phrases for score in phrase.box_scores], np.float32),
            class_id=class_ids,
            class_name=np.array([phrase.text for phrase in phrases], str)[class_ids],
        )

    def to_supervision(self, masks: bool = False, device: str = "cpu") -> Any:
        """Return `to_arrays` as `supervision.Detections`, with `tracker_id` in a video.

        With `masks`, it also has the (N, height, width) array of `self.masks(device)`.
        """
        with require_extra("supervision"):
            from supervision import Detections

        arrays = self.to_arrays()
        track_ids = [track_id for phrase in self.phrases for track_id in phrase.track_ids or ()]
        mask_array = None
        if masks:
            mask_list = [mask for phrase_masks in self.masks(device) for mask in phrase_masks]
            mask_array = np.array(mask_list, bool).reshape(-1, self.height, self.width)
        return Detections(
            xyxy=arrays.xyxy,
            mask=mask_array,
            confidence=arrays.confidence,
            class_id=arrays.class_id,
            tracker_id=None if self.frame_index is None else np.array(track_ids, int),
            data={"class_name": arrays.class_name},
        )

    def to_coco(self, file_name: str = "image.jpg") -> dict[str, Any]:
        """Return COCO JSON with MDETR's `caption` and `tokens_positive`. Class names become categories."""
        from grounding.datasets.formats.coco_writer import to_coco

        return to_coco(self, file_name)

    def masks(self, device: str = "cpu") -> list[Sequence[np.ndarray]]:
        """Return, for each phrase, a (height, width) bool array for each box. Downloads SAM 2.1 once."""
        from grounding.postprocessing.masks import compute_masks

        return compute_masks(self, device)

    def crops(self, cut_out: bool = False, device: str = "cpu") -> list[Sequence[Image.Image]]:
        """Return, for each phrase, a crop of each box. With `cut_out`, it is transparent outside the mask."""
        from grounding.postprocessing.masks import compute_crops

        return compute_crops(self, cut_out, device)

    def heatmap(self, phrase: int = 0) -> np.ndarray:
        """Return the phrase's (height, width) heat map in [0, 1], whether or not it was found."""
        from grounding.visualization.heatmap import compute_heatmap

        return compute_heatmap(self, phrase)

    def annotate(self, **options: "Unpack[DrawingOptions]") -> Image.Image:
        """Return the full-size image with the boxes and their labels.

        `options` are `phrases`, `colors`, `line_width`, `masks`, `true_boxes` and `device`.
        """
        from grounding.visualization.box_annotations import annotate_image

        return annotate_image(self, (), **options)

    def plot(self, **options: "Unpack[DrawingOptions]") -> "Figure":
        """Plot the boxes and scores, with the `options` of `annotate`. `save` writes PNG, SVG or PDF."""
        from grounding.visualization.options import build_annotation_style
        from grounding.visualization.result_plot import plot_result

        return plot_result(self, build_annotation_style(self, **options))

    def plot_caption(self, **options: "Unpack[DrawingOptions]") -> "Figure":
        """Plot the image over its caption, each phrase in its box's color, with `annotate`'s `options`."""
        from grounding.visualization.caption_plot import plot_caption
        from grounding.visualization.options import build_annotation_style

        return plot_caption(self, build_annotation_style(self, **options))

    def plot_graph(self, phrase: int = 0) -> "Figure":
        """Plot the parsed phrases and relations; for a long caption, those near `phrase`."""
        from grounding.visualization.caption_graph import plot_graph

        return plot_graph(self, phrase)

    def plot_scores(self, phrase: int = 0) -> "Figure":
        """Plot the phrase-region matrix, and one phrase's candidates before and after the graph network."""
        from grounding.visualization.fusion_scores import plot_scores

        return plot_scores(self, phrase)

    def plot_heatmap(
        self, phrase: int = 0, cells: bool = False, opacity: float = DEFAULT_OPACITY
    ) -> "Figure":
        """Plot `heatmap` over the image. With `cells`, maps show each patch's raw value."""
        from grounding.visualization.result_plot import plot_heatmap
        from grounding.visualization.style import Overlay

        return plot_heatmap(self, phrase, Overlay(cells, opacity))

    def plot_steps(self, phrase: int = 0, cells: bool = False, opacity: float = DEFAULT_OPACITY) -> "Figure":
        """Plot the phrase's candidate weights at each stage, from the backbone to the final scores."""
        from grounding.visualization.steps import plot_steps
        from grounding.visualization.style import Overlay

        return plot_steps(self, phrase, Overlay(cells, opacity))

    def plot_attention(
        self, phrase: int = 0, cells: bool = False, opacity: float = DEFAULT_OPACITY
    ) -> "Figure":
        """Plot G³raphGround's visual graph, its attention α and the edge weights A."""
        from grounding.visualization.message_passing import plot_attention
        from grounding.visualization.style import Overlay

        return plot_attention(self, phrase, Overlay(cells, opacity))

    def plot_propagation(
        self, phrase: int = 0, cells: bool = False, opacity: float = DEFAULT_OPACITY
    ) -> "Figure":
        """Plot LSPN's maps S, R and C, its messages and its confidence."""
        from grounding.visualization.message_passing import plot_propagation
        from grounding.visualization.style import Overlay

        return plot_propagation(self, phrase, Overlay(cells, opacity))

    def plot_place(self, x: float, y: float) -> "Figure":
        """Plot each phrase's score at the pixel (`x`, `y`)."""
        from grounding.visualization.fusion_scores import plot_place

        return plot_place(self, x, y)

    def plot_changes(self, after: "Result", phrase: int = 0) -> "Figure":
        """Plot this result next to `after`, from `Grounder.what_if`."""
        from grounding.visualization.result_plot import plot_changes

        return plot_changes(self, after, phrase)

    def _repr_html_(self) -> str:
        return self.plot()._repr_html_()

    def __repr__(self) -> str:
        return f"Result(model={self.model!r}, phrases={self.phrases!r}, relations={self.relations!r})"


def _serialize_phrase(phrase: Phrase) -> dict[str, Any]:
    fields = {
        **vars(phrase),
        "boxes": list(map(list, phrase.boxes)),
        "box": phrase.box and list(phrase.box),
        "box_scores": list(phrase.box_scores),
        "track_ids": list(phrase.track_ids or ()),
    }
    if phrase.track_ids is None:
        del fields["track_ids"]
    return fields
