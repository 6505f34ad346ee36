"""A user's corrections: results with their boxes, and the text that identifies a corrected phrase."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

from PIL import Image

from grounding.datasets.formats.example import clip_box
from grounding.language.class_names import normalize_text, strip_leading_words
from grounding.language.lexicon import common_nouns, singular
from grounding.language.taught import extract_class_name
from grounding.language.word_lists import DETERMINERS, make_word_set
from grounding.result import Box, Phrase, Result, compute_enclosing_box
from grounding.visualization.box_annotations import annotate_image
from grounding.visualization.labels import check_phrase, quote_phrase
from grounding.visualization.options import DrawingOptions

_CORRECTED_NOTE = (
    "The phrases marked as corrected are the user's. The claims and the support are the model's own."
)
_DETERMINERS_AND_QUANTIFIERS = DETERMINERS | make_word_set("all every each any")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CorrectedResult(Result):
    """For annotated images, masks and exports. A figure explains the model, so it takes the `Result`."""

    corrections: Mapping[int, list[Box]]
    """By phrase index. A phrase without boxes is absent from the image."""

    @cached_property
    def phrases(self) -> list[Phrase]:
        phrases = list(super().phrases)
        for index, boxes in self.corrections.items():
            box = compute_enclosing_box(boxes) if boxes else None
            phrases[index] = replace(phrases[index], found=bool(boxes), boxes=boxes, box=box, box_scores=[])
        return phrases

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        for index, boxes in self.corrections.items():
            scores = {"score": None, "box_scores": [None] * len(boxes)}
            data["phrases"][index] |= {**scores, "corrected": True, "absent": not boxes}
        return data | {"notes": [*self.notes, _CORRECTED_NOTE]}

    def annotate(self, **options: Unpack[DrawingOptions]) -> Image.Image:
        names = ", ".join(quote_phrase(self.explanation.graph, index) for index in sorted(self.corrections))
        return annotate_image(self, [f"Corrected by the user: {names}."], **options)


def apply_corrections(result: Result, corrections: Mapping[int, Sequence[Box]]) -> Result:
    """Replace the boxes of the phrases in `corrections`. Raise `GroundingError` for a bad index or box."""
    if not corrections:
        return result
    image_size = result.width, result.height
    clipped = {
        check_phrase(result, index): [clip_box(box, image_size) for box in boxes]
        for index, boxes in corrections.items()
    }
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return CorrectedResult(**values, corrections=clipped)


class CorrectionTarget(TypedDict):
    """The text that a correction applies to, and the word that it could teach. Browsers store these keys."""

    caption: str
    """The whole caption, or only the class name or the line, so that its correction applies in any list."""
    start: int
    end: int
    listed: bool
    """Whether the phrase is a class name, which asks for every instance."""
    word: str
    """The class name: "torque wrench" in "two red torque wrenches"."""
    said: str
    """The phrase with its modifiers, normalized like `word`. Without "a red cup", a cup may be present."""
    common: bool
    """Whether the models know `word` without teaching."""


def build_correction_target(
    result: Result, index: int, has_independent_lines: bool, class_names: Collection[str]
) -> CorrectionTarget:
    """Describe the phrase `index`. `class_names` are the classes that the model was trained on."""
    graph, is_class_name = result.explanation.graph, bool(result.explanation.is_class_name[index])
    node = graph.nodes[index]
    text = graph.caption[slice(*node.core)] if is_class_name else node.text
    caption, start = (text, 0) if is_class_name or has_independent_lines else (graph.caption, node.start)
    description = strip_leading_words(_DETERMINERS_AND_QUANTIFIERS, normalize_text(text))
    name = description if is_class_name else normalize_text(extract_class_name(graph.caption, node))
    word = normalize_text(node.taught) if node.taught and name == node.head else singular(name)
    return CorrectionTarget(
        caption=caption,
        start=start,
        end=start + len(text),
        listed=is_class_name,
        word=word,
        said=word if name == description else singular(description),
        common=word in class_names or word in common_nouns(),
    )
