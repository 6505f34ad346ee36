"""Estimates a request's cost in seconds for the scheduler, from its text and its images' headers.

An estimate assumes that nothing is cached, since an entry can be evicted before the request runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from grounding.errors import GroundingError
from grounding.language.validation import check_caption
from grounding.postprocessing.merge import split_lines
from grounding.preprocessing.image import read_image_size
from grounding.preprocessing.tiling import compute_windows
from grounding.ui.corrections import apply_corrections
from grounding.ui.result_cache import ResultCache
from grounding.ui.schemas import (
    MAX_IMAGE_COUNT,
    AnnotationSet,
    AnswerRequest,
    DatasetUpload,
    FigureRequest,
    FileRequest,
    ImageMessage,
    Message,
    Prompt,
    ResultRequest,
    TeachRequest,
)
from grounding.ui.text_input import parse_brackets, split_class_names
from grounding.ui.uploads import resolve_upload_path


@dataclass(frozen=True)
class CostConfig:
    """Seconds for each unit of work on a slow CPU. `benchmarks/worst_case.py` measures the extremes."""

    per_view: float = 0.35
    """One backbone pass, over an image or a tile."""
    per_megapixel: float = 0.02
    """Decoding, resizing or encoding pixels."""
    per_character: float = 0.0007
    """Parsing, embedding and grounding text, for each model."""
    per_caption: float = 0.04
    """The fixed cost of a caption or an independent line, for each model."""
    per_example: float = 0.05
    """One image of a support set or of an annotation set."""
    per_box: float = 0.002
    """One box to crop, or to fit a word to."""
    per_mask: float = 0.15
    """SAM's decoder. Its image encoder is not counted, as every request in the masks queue needs it."""


COSTS = CostConfig()


def estimate_request_seconds(message: Message, cache: ResultCache) -> float:
    """Estimate a message from the page. Invalid text raises `GroundingError`, so it waits in no queue."""
    match message:
        case AnswerRequest():
            return _estimate_prompt_seconds(message.prompt, len(message.models))
        case FileRequest(file_type="crops" | "cut-outs"):
            return _estimate_boxes_seconds(message, cache, needs_masks=message.file_type == "cut-outs")
        case FigureRequest():
            return _estimate_prompt_seconds(message.prompt)
        case ResultRequest():
            return _estimate_boxes_seconds(message, cache, needs_masks=True)
        case TeachRequest():
            examples = [example for support_set in message.support_sets for example in support_set.examples]
            paths = {example.image_path for example in examples}
            fit_seconds = sum(COSTS.per_example + COSTS.per_box * len(example.boxes) for example in examples)
            return fit_seconds + sum(map(estimate_encoding_seconds, paths))
        case AnnotationSet():
            sizes = (_read_size(image.image_path) for image in message.images)
            return sum(COSTS.per_example + _estimate_pixel_seconds(size) for size in sizes)
        case DatasetUpload():
            return MAX_IMAGE_COUNT * COSTS.per_example
        case ImageMessage():
            return _estimate_pixel_seconds(_read_size(message.image_path))
    return 0.0


def estimate_encoding_seconds(image_path: object, closer: bool = False) -> float:
    """Estimate decoding an image and running the backbone on it and its tiles."""
    size = _read_size(image_path)
    view_count = 0 if size is None else len(compute_windows(size, closer))
    return _estimate_pixel_seconds(size) + COSTS.per_view * view_count


def estimate_captions_seconds(captions: Sequence[str]) -> float:
    return sum(COSTS.per_caption + COSTS.per_character * len(caption) for caption in captions)


def estimate_class_names_seconds(class_names: Sequence[str]) -> float:
    return estimate_captions_seconds([", ".join(class_names)])


def _estimate_prompt_seconds(prompt: Prompt, model_count: int = 1) -> float:
    match prompt.mode:
        case "names":
            text_seconds = estimate_class_names_seconds(split_class_names(prompt.text))
        case "lines":
            text_seconds = estimate_captions_seconds(split_lines(prompt.text))
        case "marked":
            text_seconds = estimate_captions_seconds([parse_brackets(prompt.text)[0]])
        case "caption":
            text_seconds = estimate_captions_seconds([check_caption(prompt.text)])
    return estimate_encoding_seconds(prompt.image_path, prompt.closer) + model_count * text_seconds


def _estimate_boxes_seconds(request: ResultRequest, cache: ResultCache, needs_masks: bool) -> float:
    """Estimate crops or masks. Only the result has the boxes, so an uncached one counts as unbounded."""
    prompt_seconds = _estimate_prompt_seconds(request.prompt)
    if (run := cache.get_cached_run(request.prompt, request.model)) is None:
        return math.inf
    result = apply_corrections(run.result.with_threshold(request.threshold), request.corrections)
    sizes = [(x2 - x1, y2 - y1) for phrase in result.phrases for x1, y1, x2, y2 in phrase.boxes]
    per_box = COSTS.per_mask if needs_masks else COSTS.per_box
    return prompt_seconds + sum(per_box + _estimate_pixel_seconds(size) for size in sizes)


def _estimate_pixel_seconds(size: tuple[float, float] | None) -> float:
    return 0.0 if size is None else COSTS.per_megapixel * math.prod(size) / 10**6


def _read_size(image_path: object) -> tuple[int, int] | None:
    """Return `None` for an image that the handler refuses. This error would reveal the server's path."""
    path = resolve_upload_path(image_path)
    try:
        return None if path is None else read_image_size(path)
    except GroundingError:
        return None
