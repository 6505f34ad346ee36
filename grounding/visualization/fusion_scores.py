"""Figures that compare final and backbone scores: over a phrase's candidates, and at one point."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from numbers import Real
from typing import NamedTuple

import numpy as np

from grounding.errors import GroundingError
from grounding.result import Result
from grounding.visualization.canvas import Canvas, Point
from grounding.visualization.figure import Figure, Panel
from grounding.visualization.instances import (
    compute_backbone_box_scores,
    find_source_candidates,
    get_box_scores,
    get_final_scores,
    get_node_boxes,
    is_multi_instance,
)
from grounding.visualization.labels import (
    NOT_FOUND,
    check_phrase,
    format_limit_note,
    format_missing_notes,
    format_subtitle,
    get_missing_reason,
    get_node_window,
    quote_phrase,
    quote_with_status,
)
from grounding.visualization.panels import (
    BAR_HEIGHT,
    COLUMN_WIDTH,
    MAX_COLUMNS,
    MAX_ROWS,
    Bar,
    BarGroup,
    build_bar_panel,
    build_matrix_panel,
    draw_bar,
    draw_crop,
    get_display_size,
)
from grounding.visualization.style import NEUTRAL_COLOR, get_phrase_color

_MAX_CANDIDATE_CROPS, _MAX_INSTANCE_CROPS = 5, 12
_CROP_ROW_HEIGHT, _HEADER_HEIGHT = 58, 38


class _ScoredCrop(NamedTuple):
    candidate: int | None
    box: np.ndarray
    heading: str
    backbone_score: float
    final_score: float


def plot_scores(result: Result, phrase: int = 0) -> Figure:
    phrase = check_phrase(result, phrase)
    if is_multi_instance(result, phrase):
        crop_panel = _build_instance_panel(result, phrase)
        scoring = "This phrase may have several boxes, so each has an independent probability."
    else:
        crop_panel = _build_candidate_panel(result, phrase)
        scoring = (
            "Both scores are a softmax over the phrase's candidates, so they sum to 1 even without a match."
            " Several candidates often cover one object; the prediction is the box that overlaps the most"
            " probability mass."
        )
    return Figure(
        "Which region each phrase chose",
        f"The backbone proposes {result.explanation.candidates.shape[1]} candidate regions for each phrase,"
        f" and the model rescores them. {scoring} An empty matrix entry is a region that is not among that"
        " phrase's candidates.",
        [crop_panel, _build_confidence_panel(result, phrase), _build_region_matrix(result, phrase)],
        format_subtitle(result, phrase),
    )


def _build_candidate_panel(result: Result, phrase: int) -> Panel:
    """Show the best candidates by final score, always including the backbone's best."""
    explanation = result.explanation
    backbone_scores, final_scores = explanation.backbone_shares[phrase], explanation.scores[phrase]
    candidates = (-final_scores).argsort()[:_MAX_CANDIDATE_CROPS].tolist()
    if (backbone_best := int(backbone_scores.argmax())) not in candidates:
        candidates[-1] = backbone_best
    crops = []
    for index in candidates:
        old_rank, new_rank = (
            int((scores > scores[index]).sum()) + 1 for scores in (backbone_scores, final_scores)
        )
        box, heading = explanation.candidate_boxes[phrase, index], f"rank {old_rank} → {new_rank}"
        crops.append(_ScoredCrop(index, box, heading, backbone_scores[index], final_scores[index]))
    return _build_crop_panel(
        f"Best candidates for {quote_with_status(result, phrase)}", result, phrase, crops
    )


def _build_instance_panel(result: Result, phrase: int) -> Panel:
    boxes = get_node_boxes(result, phrase)
    backbone_scores = compute_backbone_box_scores(result, phrase, boxes)
    final_scores = get_box_scores(result, phrase)
    noun, heading = ("box", "Boxes") if result.phrases[phrase].found else ("candidate", "Best candidates")
    crops = [
        _ScoredCrop(None, box, f"{noun} {index + 1}", backbone_scores[index], final_scores[index])
        for index, box in enumerate(boxes[:_MAX_INSTANCE_CROPS])
    ]
    notes = [format_limit_note(len(crops), len(boxes), "boxes")]
    return _build_crop_panel(
        f"{heading} for {quote_with_status(result, phrase)}", result, phrase, crops, notes
    )


def _build_crop_panel(
    title: str, result: Result, phrase: int, crops: Sequence[_ScoredCrop], notes: Sequence[str] = ()
) -> Panel:
    color = get_phrase_color(phrase)

    def draw(canvas: Canvas) -> None:
        for row, crop in enumerate(crops):
            with canvas.open_group((0, row * _CROP_ROW_HEIGHT), data_candidate=crop.candidate):
                draw_crop(canvas, result, crop.box, 70, _CROP_ROW_HEIGHT - 6)
                canvas.draw_text((78, 8), crop.heading, alpha=0.7)
                draw_bar(canvas, Bar("backbone", crop.backbone_score, NEUTRAL_COLOR), (78, 17))
                draw_bar(canvas, Bar("final", crop.final_score, color), (78, 17 + BAR_HEIGHT))

    return Panel(title, len(crops) * _CROP_ROW_HEIGHT - 6, draw, notes)


def _get_confidence_sections(result: Result, phrase: int) -> dict[str, dict[str, float]]:
    """Map each section's heading to the names and values of its bars."""
    explanation, prediction = result.explanation, result.phrases[phrase]
    if explanation.is_class_name[phrase]:
        return {"The score of the best box": {"score": prediction.score}}
    count_scores, box_count = explanation.count_scores[phrase], len(prediction.boxes)
    outcome = f"{box_count} {'box' if box_count == 1 else 'boxes'} predicted" if box_count else "if present"
    return {
        "From the text only": {"plural (β)": explanation.plural_scores[phrase]},
        f"With the image: {outcome}": {
            "one box": count_scores[0],
            "two boxes": count_scores[1:2].sum(),
            "more": count_scores[2:].sum(),
        },
        "Score = presence × localization": {
            "presence": explanation.presence[phrase],
            "localization": explanation.certainty[phrase],
            "score": prediction.score,
        },
    }


def _build_confidence_panel(result: Result, phrase: int) -> Panel:
    sections, row_height = _get_confidence_sections(result, phrase), BAR_HEIGHT + 2

    def draw(canvas: Canvas) -> None:
        y = 0
        for heading, bars in sections.items():
            canvas.draw_text((0, y + 8), heading, alpha=0.7)
            for name, value in bars.items():
                y += row_height
                draw_bar(canvas, Bar(name, value, get_phrase_color(phrase)), (0, y), name_width=80)
            y += 2 * row_height

    notes = format_missing_notes(result, [phrase])
    if get_missing_reason(result, phrase) == NOT_FOUND and result.phrases[phrase].score < result.threshold:
        notes.append(f"Its score is below the threshold of {result.threshold:.3f}.")
    height = row_height * (sum(len(bars) + 2 for bars in sections.values()) - 1)
    return Panel(f"Count and score for {quote_phrase(result.explanation.graph, phrase)}", height, draw, notes)


def select_matrix_regions(result: Result, phrase: int) -> list[int]:
    """Return the matrix columns: the regions of the phrase's boxes, then nearby nodes' best, round-robin."""
    explanation, ranked_regions = result.explanation, {}
    nodes = get_node_window(explanation.graph, phrase, MAX_ROWS)
    for node in sorted(nodes, key=lambda node: abs(node - phrase)):
        if is_multi_instance(result, node):
            ranking = find_source_candidates(result, node)
        else:
            ranking = (-explanation.scores[node]).argsort()
        ranked_regions[node] = explanation.candidates[node, ranking].tolist()
    predicted_regions = ranked_regions[phrase][: len(get_node_boxes(result, phrase))]
    interleaved = (region for region in chain(*zip_longest(*ranked_regions.values())) if region is not None)
    return list(dict.fromkeys([*predicted_regions, *interleaved]))[:MAX_COLUMNS]


def _build_region_matrix(result: Result, phrase: int) -> Panel:
    explanation = result.explanation
    nodes, regions = (
        get_node_window(explanation.graph, phrase, MAX_ROWS),
        select_matrix_regions(result, phrase),
    )
    scores = np.full((len(nodes), len(explanation.region_boxes)), np.nan)
    for row, node in enumerate(nodes):
        scores[row, explanation.candidates[node]] = get_final_scores(result, node)

    def draw_header(canvas: Canvas, column: int) -> None:
        with canvas.open_group(tooltip=f"region {regions[column]}"):
            box = explanation.region_boxes[regions[column]]
            draw_crop(canvas, result, box, COLUMN_WIDTH - 2, _HEADER_HEIGHT)

    notes = []
    if any(is_multi_instance(result, node) for node in nodes):
        notes.append("A phrase that may have several boxes scores each region independently.")
    title = f"Final scores of {len(regions)} of the best regions"
    return build_matrix_panel(title, result, nodes, scores[:, regions], draw_header, _HEADER_HEIGHT, notes)


def plot_place(result: Result, x: float, y: float) -> Figure:
    """Plot each phrase's scores at (`x`, `y`), in pixels of the upright, full-size image."""
    is_numeric = isinstance(x, Real) and isinstance(y, Real)
    if not (is_numeric and 0 <= x <= result.width and 0 <= y <= result.height):
        raise GroundingError(
            f"The point x={x!r}, y={y!r} must lie in the image, which is {result.width} × {result.height}."
        )
    nodes = range(len(result.phrases))
    final_scores = [_compute_final_point_score(result, node, (x, y)) for node in nodes]
    ranking = sorted(nodes, key=lambda node: (bool(get_missing_reason(result, node)), -final_scores[node]))
    groups = []
    for node in ranking[:MAX_ROWS]:
        final_bar = Bar("final", final_scores[node], get_phrase_color(node))
        backbone_bar = Bar("backbone", _compute_backbone_point_score(result, node, (x, y)), NEUTRAL_COLOR)
        groups.append(BarGroup(node, get_missing_reason(result, node), [final_bar, backbone_bar]))
    width, height = get_display_size(result)
    data_scale = result.width / width

    def draw(canvas: Canvas) -> None:
        with canvas.open_group(class_="gv-place"):
            canvas.draw_image(result.image, (0, 0, width, height))
            with canvas.open_group((x / data_scale, y / data_scale)):
                for color, line_width in (("black", 5), ("white", 2.5)):
                    canvas.draw_rectangle((-7, -7, 7, 7), radius=7, line_width=line_width, edgecolor=color)

    return Figure(
        "Which phrases match at a point",
        "“Final” is the phrase's presence probability, times the final softmax summed over the candidates"
        " whose boxes contain the point. “Backbone” is the backbone's highest score, from 0 to 1, among all"
        " its boxes that contain the point. For a phrase with several boxes, or a class name, both are those"
        " of its best box at the point, and 0 outside its boxes.",
        [
            Panel(f"At x = {x:.0f}, y = {y:.0f}", max(1, height), draw, data_scale=data_scale),
            build_bar_panel("Found phrases first, by final score", result, groups),
        ],
        format_subtitle(result),
    )


def _compute_final_point_score(result: Result, node: int, point: Point) -> float:
    if is_multi_instance(result, node):
        is_containing = _find_containing_boxes(get_node_boxes(result, node), point)
        return get_box_scores(result, node)[is_containing].max(initial=0)
    explanation = result.explanation
    is_containing = _find_containing_boxes(explanation.candidate_boxes[node], point)
    return explanation.presence[node] * explanation.scores[node, is_containing].sum()


def _compute_backbone_point_score(result: Result, node: int, point: Point) -> float:
    if is_multi_instance(result, node):
        boxes = get_node_boxes(result, node)
        containing_boxes = boxes[_find_containing_boxes(boxes, point)]
        return compute_backbone_box_scores(result, node, containing_boxes).max(initial=0)
    is_containing = _find_containing_boxes(result.explanation.region_boxes, point)
    return result.explanation.backbone_scores[node, is_containing].max(initial=0)


def _find_containing_boxes(boxes: np.ndarray, point: Point) -> np.ndarray:
    """Return a (n,) mask of the (n, 4) `boxes` that contain `point`."""
    return np.asarray(((boxes[:, :2] <= point) & (boxes[:, 2:] >= point)).all(1))
