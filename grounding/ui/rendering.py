"""Renders the page's HTML, and the data from which its script draws a result. Templates escape all text."""

from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageColor

from grounding.postprocessing.masks import compute_mask_windows
from grounding.preprocessing.image import LazyImage, load_image
from grounding.result import DEFAULT_OPACITY, Claim, Result
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.ui.corrections import build_correction_target
from grounding.ui.engine import InferenceEngine, ModelRun
from grounding.ui.schemas import (
    MAX_ANNOTATION_BYTES,
    MAX_ANNOTATION_SET_BYTES,
    MAX_IMAGE_COUNT,
    MAX_WORD_COUNT,
    Prompt,
    View,
)
from grounding.ui.text_input import format_brackets, split_at_phrases
from grounding.ui.uploads import EXAMPLES_DIRECTORY, MAX_UPLOAD_BYTES
from grounding.visualization.box_annotations import MAX_DRAWN_BOXES, MAX_DRAWN_LABELS
from grounding.visualization.instances import SAME_BOX_IOU, compute_iou_matrix
from grounding.visualization.labels import DENIED, NOT_FOUND, build_labels, rank_phrases
from grounding.visualization.style import PALETTE, get_phrase_color, get_text_color
from grounding.visualization.svg import encode_data_url


class Example(NamedTuple):
    title: str
    image_path: Path
    text: str
    mode: Literal["caption", "names"] = "caption"


EXAMPLES = [
    Example(
        "Half false",
        EXAMPLES_DIRECTORY / "astronaut.jpg",
        "A woman in a blue suit smiles next to a flag, a space shuttle and a dog.",
    ),
    Example("Relation", EXAMPLES_DIRECTORY / "chelsea.jpg", "The eye to the right of the nose."),
    Example(
        "Negation",
        EXAMPLES_DIRECTORY / "camera.jpg",
        "A man without a backpack stands behind a camera on a tripod.",
    ),
    Example("Names", EXAMPLES_DIRECTORY / "coffee.jpg", "cup, saucer, coffee, table, laptop", "names"),
    Example(
        "Plural",
        EXAMPLES_DIRECTORY / "rocket.jpg",
        "A white rocket stands between towers under the evening sky.",
    ),
]

_PHRASE_STYLES = [f"--colour: {color}; --ink: {get_text_color(color)};" for color in PALETTE]
_LABEL_WIDTH = 180
_THUMBNAIL_SIDE = 160
_MAX_OVERLAY_SIDE = 512
_MAX_UNSORTED_CLASSES = 8
"""A longer class list is sorted by score, so that the detected classes need no scrolling."""

_environment = Environment(
    loader=PackageLoader("grounding.ui"), autoescape=True, undefined=StrictUndefined, auto_reload=False
)


def render_page(engine: InferenceEngine) -> str:
    """Return the page's HTML before any result."""
    model_choices = [([name], title) for name, title in engine.titles.items()]
    model_choices.insert(len(SHIPPED_MODELS), (list(SHIPPED_MODELS), "Both"))
    settings = {
        "models": [engine.initial_model],
        "examples": [
            {"path": str(image_path), "name": image_path.name, "mode": mode, "text": text}
            for _, image_path, text, mode in EXAMPLES
        ],
        "paints": _PHRASE_STYLES,
        "maxUploadBytes": MAX_UPLOAD_BYTES,
        "opacity": DEFAULT_OPACITY,
        "mostPhotos": MAX_IMAGE_COUNT,
        "maxTrayBytes": MAX_ANNOTATION_SET_BYTES,
        "maxLabelBytes": MAX_ANNOTATION_BYTES,
        "mostWords": MAX_WORD_COUNT,
        "mostBoxes": MAX_DRAWN_BOXES,
        "mostLabels": MAX_DRAWN_LABELS,
    }
    examples = [(example, make_thumbnail_url(load_image(example.image_path))) for example in EXAMPLES]
    return _render_template("page", settings=settings, model_choices=model_choices, examples=examples)


def render_answer(engine: InferenceEngine, prompt: Prompt, runs: Sequence[ModelRun]) -> dict[str, Any]:
    """Return the `answer` reply. The script adds all that depends on the threshold or the selected phrase."""
    first_result = runs[0].result
    context = {"engine": engine, "runs": runs, "order_phrases": _order_phrases, "list_views": _list_views}
    return {
        "html": _render_template("answer", segment_caption=_segment_caption, **context),
        "inspector": _render_template("inspector", **context),
        "caption": first_result.caption,
        "marked": format_brackets(first_result) if prompt.mode in ("caption", "marked") else None,
        "size": [first_result.width, first_result.height],
        "runs": [
            {
                "model": run.model,
                "title": engine.titles[run.model],
                "threshold": run.result.threshold,
                "views": list(_list_views(run.result)),
                "phrases": _serialize_phrases(
                    run.result,
                    None if other_run is run else other_run.result,
                    prompt.mode == "lines",
                    engine.get_grounder(run.model).config.model.class_names,
                ),
            }
            for run, other_run in zip(runs, reversed(runs), strict=True)
        ],
    }


def make_thumbnail_url(image: LazyImage) -> str:
    return encode_data_url(np.asarray(image.make_preview(_THUMBNAIL_SIDE)))


def render_mask_overlays(result: Result, device: str) -> list[list[str]]:
    """Return, for each phrase, a data URL for each box: its cropped mask, in the phrase's color."""
    return [
        [_render_mask_overlay(mask, get_phrase_color(index)) for _, mask in windows]
        for index, windows in enumerate(compute_mask_windows(result, device))
    ]


def _render_mask_overlay(mask: np.ndarray, color: str) -> str:
    alpha = Image.fromarray(mask).convert("L")
    alpha.thumbnail((_MAX_OVERLAY_SIDE, _MAX_OVERLAY_SIDE))
    overlay = Image.new("RGB", alpha.size, ImageColor.getrgb(color))
    overlay.putalpha(alpha)
    return encode_data_url(np.asarray(overlay))


def _render_template(name: str, **context: object) -> str:
    return _environment.get_template(f"{name}.html").render(get_phrase_style=_get_phrase_style, **context)


def _get_phrase_style(index: int) -> str:
    return _PHRASE_STYLES[index % len(_PHRASE_STYLES)]


def _list_views(result: Result) -> dict[View, str]:
    """Return the result's views with their tab titles. A class list has few, as no graph network ran."""
    explanation = result.explanation
    if explanation.is_class_name.all():
        return {"heatmap": "Heat map", "scores": "Scores", "place": "What is here?"}
    views: dict[View, str] = {
        "heatmap": "Heat map",
        "steps": "Step by step",
        "scores": "Fusion scores",
        "graph": "Caption graph",
    }
    if explanation.attention is not None:
        views["attention"] = "Attention (α)"
    if explanation.propagation is not None:
        views["propagation"] = "Propagation (S, R, C)"
    return views | {"place": "What is here?", "what_if": "What if?"}


def _order_phrases(result: Result) -> Sequence[int]:
    """Return the phrase indices in display order."""
    if len(result.phrases) > _MAX_UNSORTED_CLASSES and result.explanation.is_class_name.all():
        return rank_phrases(result)
    return range(len(result.phrases))


def _segment_caption(result: Result) -> list[tuple[list[tuple[str, Claim | None]], int | None]]:
    """Like `split_at_phrases`, with each text split into spans by the unsupported claim on it, if any."""
    character_claims: list[Claim | None] = [None] * len(result.caption)
    # A later claim overwrites an earlier one, so a contradicted claim has priority, and then a narrow one.
    for claim in sorted(result.claims, key=lambda c: (c.verdict == "contradicted", c.start - c.end)):
        unsupported_claim = None if claim.verdict == "supported" else claim
        character_claims[claim.start : claim.end] = [unsupported_claim] * (claim.end - claim.start)
    characters = zip(result.caption, character_claims, strict=True)
    segments = []
    for text, phrase_index in split_at_phrases(result):
        groups = groupby(islice(characters, len(text)), key=lambda item: item[1])
        spans = [("".join(character for character, _ in group), claim) for claim, group in groups]
        segments.append((spans, phrase_index))
    return segments


def _serialize_phrases(
    result: Result, other_result: Result | None, has_independent_lines: bool, class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the phrases at a threshold of 0.

    `partners` has, for each box, the index of the first matching box in `other_result`, or -1.
    """
    labels = build_labels(result.explanation.graph, range(len(result.raw_phrases)), _LABEL_WIDTH)
    items = []
    for index, phrase in enumerate(result.raw_phrases):
        item = {
            "text": phrase.text,
            "label": labels[index],
            "score": phrase.score,
            "boxes": np.round(phrase.boxes, 1).tolist(),
            "boxScores": phrase.box_scores,
            "listed": bool(result.explanation.is_class_name[index]),
            "denied": phrase.denied,
            "whyNone": DENIED if phrase.denied else NOT_FOUND,
            "wording": build_correction_target(result, index, has_independent_lines, class_names),
        }
        if other_result:
            is_match = compute_iou_matrix(phrase.boxes, other_result.raw_phrases[index].boxes) > SAME_BOX_IOU
            item["partners"] = np.where(is_match.any(1), is_match.argmax(1), -1).tolist()
        items.append(item)
    return items
