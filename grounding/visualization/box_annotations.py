"""Lays out and draws a result's boxes and labels, on a panel or on the full-size image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from PIL import Image

from grounding.result import Result
from grounding.utils.boxes import box_area
from grounding.utils.files import write_atomically
from grounding.visualization.canvas import AxesCanvas, Canvas, create_matplotlib_figure, rasterize_figure
from grounding.visualization.labels import build_labels, format_limit_note, format_missing_notes, rank_phrases
from grounding.visualization.mask_layer import render_mask_layer
from grounding.visualization.options import AnnotationStyle, DrawingOptions, build_annotation_style
from grounding.visualization.style import (
    DEFAULT_VISUALIZATION_CONFIG,
    VisualizationConfig,
    get_text_color,
)
from grounding.visualization.text_layout import FONT_SIZE, measure_text, truncate_text

MAX_DRAWN_PHRASES, MAX_DRAWN_BOXES, MAX_DRAWN_LABELS = 128, 500, 40
CORNER_INDICES = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])
"""`box[CORNER_INDICES]` is the (4, 2) polygon of an (x1, y1, x2, y2) box."""
_LABEL_HEIGHT_EM, _LINE_WIDTH_EM, _OUTLINE_WIDTH_EM = 1.5, 0.17, 0.11
_MIN_IMAGE_SIZE = 256
"""An image with a shorter longest side is upscaled to this, so that its labels are legible."""


@dataclass(frozen=True)
class Annotation:
    """A found phrase, in canvas coordinates."""

    phrase: int
    boxes: np.ndarray
    label: str
    label_box: np.ndarray | None
    """`None` if the label is not drawn."""


def annotate_image(
    result: Result, notes: Sequence[str] = (), **options: Unpack[DrawingOptions]
) -> Image.Image:
    """Return the upright, full-size image with boxes and labels. A footnote lists what was not found."""
    style = build_annotation_style(result, **options)
    image = result.image.decode()
    if (scale := _MIN_IMAGE_SIZE / max(image.size)) > 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)))
    font_size = max(12, round(min(max(image.size) / 48, min(image.size) / 12)))
    annotations = lay_out_annotations(result, image.width, font_size, style)
    if style.has_masks:
        mask_layer = render_mask_layer(result, style, count_drawn_boxes(annotations)).resize(image.size)
        image.paste(mask_layer, mask=mask_layer)
    footnotes = [
        *notes,
        *format_annotation_notes(result, annotations, style),
        *format_missing_notes(result, sorted(style.phrases)),
    ]
    with create_matplotlib_figure(*image.size) as figure:
        canvas = AxesCanvas(figure.add_axes((0, 0, 1, 1)), (0, 0, *image.size))
        _draw_footnotes(canvas, footnotes, image.width, image.height, font_size)
        draw_annotations(canvas, result, annotations, style, image.width, font_size)
        layer = rasterize_figure(figure)
    image.paste(layer, mask=layer)
    return image


def save_annotated(result: Result, path: Path) -> None:
    """Write the annotated image in the format that the suffix of `path` names."""
    with write_atomically(path) as temporary_path:
        annotate_image(result).save(temporary_path, quality=90)


def lay_out_annotations(
    result: Result,
    width: float,
    font_size: float = FONT_SIZE,
    style: AnnotationStyle | None = None,
    has_labels: bool = True,
) -> list[Annotation]:
    """Return annotations for a canvas of `width`, small boxes last. Labels stay inside and never overlap."""
    scale = width / result.width
    canvas_size = np.array([width, result.height * scale])
    selected_phrases = [index for index in rank_phrases(result) if style is None or index in style.phrases]
    phrases = [index for index in selected_phrases[:MAX_DRAWN_PHRASES] if result.phrases[index].found]
    if not phrases:
        return []
    box_counts = np.array([len(result.phrases[phrase].boxes) for phrase in phrases])
    boxes_per_phrase = max(
        limit
        for limit in range(1, box_counts.max() + 1)
        if np.minimum(box_counts, limit).sum() <= MAX_DRAWN_BOXES
    )
    boxes = {phrase: np.array(result.phrases[phrase].boxes[:boxes_per_phrase]) * scale for phrase in phrases}
    all_boxes = np.concatenate(list(boxes.values()))
    max_label_width = min(width - font_size, 15 * font_size)
    labels = build_labels(result.explanation.graph, phrases[:MAX_DRAWN_LABELS], max_label_width, font_size)
    annotations, label_boxes = [], np.empty((0, 4))
    # Small boxes go first, since a large box has more label positions along its edges.
    areas = _compute_areas(np.array([boxes[phrase][0] for phrase in phrases]))
    for phrase in (phrases[index] for index in areas.argsort(kind="stable")):
        label_box = None
        if has_labels and phrase in labels:
            label_width = measure_text(labels[phrase], font_size) + 0.7 * font_size
            label_size = np.array([label_width, _LABEL_HEIGHT_EM * font_size])
            label_box = find_label_box(boxes[phrase], label_size, canvas_size, label_boxes, all_boxes)
        if label_box is not None:
            label_boxes = np.vstack([label_boxes, label_box])
        annotations.append(Annotation(phrase, boxes[phrase], labels.get(phrase, ""), label_box))
    return annotations[::-1]


def find_label_box(
    boxes: np.ndarray,
    label_size: np.ndarray,
    canvas_size: np.ndarray,
    label_boxes: np.ndarray,
    all_boxes: np.ndarray,
    config: VisualizationConfig = DEFAULT_VISUALIZATION_CONFIG,
) -> np.ndarray | None:
    """Return a box of `label_size` that overlaps no `label_boxes` and no small `all_boxes`, or `None`.

    It tries the corners of the phrase's best `boxes`, then a grid by distance from the first of them.
    """
    if (label_size > canvas_size).any():
        return None
    is_small = _compute_areas(all_boxes) < config.small_box_area_ratio * label_size.prod()
    obstacles = np.vstack([label_boxes, all_boxes[is_small]])
    label_width, label_height = label_size
    corner_positions = [
        (x, y)
        for x1, y1, x2, y2 in boxes[:8]
        for x in (x1, x2 - label_width)
        for y in (y1 - label_height, y1, y2, y2 - label_height)
    ]
    best_box = boxes[0]
    grid_x = np.linspace(0, canvas_size[0] - label_width, 12)
    grid_y = best_box[1] + np.arange(-15, 15) * (label_height + 1)
    grid = np.stack(np.meshgrid(grid_x, grid_y), -1).reshape(-1, 2)
    gaps = np.maximum(best_box[:2] - (grid + label_size), grid - best_box[2:]).clip(0)
    grid_positions = grid[np.linalg.norm(gaps, axis=1).argsort(kind="stable")]
    positions = np.clip(np.vstack([corner_positions, grid_positions]), 0, canvas_size - label_size)
    left, top = (positions + 1e-6).T[..., None]
    right, bottom = (positions + label_size - 1e-6).T[..., None]
    x1, y1, x2, y2 = obstacles.T
    is_blocked = ((left < x2) & (top < y2) & (right > x1) & (bottom > y1)).any(1)
    if is_blocked.all():
        return None
    position = positions[~is_blocked][0]
    return np.concatenate([position, position + label_size])


def count_drawn_boxes(annotations: Sequence[Annotation]) -> dict[int, int]:
    """Return the box count of each annotation's phrase, in drawing order."""
    return {annotation.phrase: len(annotation.boxes) for annotation in annotations}


def format_annotation_notes(
    result: Result, annotations: Sequence[Annotation], style: AnnotationStyle, has_labels: bool = True
) -> list[str]:
    """Return a sentence each on the true boxes, and on the boxes and labels that `annotations` omit."""
    phrases = [result.phrases[index] for index in style.phrases]
    box_count = sum(len(annotation.boxes) for annotation in annotations)
    label_count = sum(annotation.label_box is not None for annotation in annotations)
    notes = (
        "Dashed: true boxes." if any(map(len, style.true_boxes.values())) else "",
        format_limit_note(box_count, sum(len(phrase.boxes) for phrase in phrases), "boxes"),
        format_limit_note(label_count, sum(phrase.found for phrase in phrases), "labels")
        if has_labels
        else "",
    )
    return [note for note in notes if note]


def draw_boxes(
    canvas: Canvas,
    boxes: np.ndarray,
    color: str,
    font_size: float = FONT_SIZE,
    line_width: float | None = None,
    is_true_box: bool = False,
) -> None:
    """Draw (n, 4) `boxes` over a dark outline, so that they are visible on any background."""
    polygons, line_width = list(boxes[:, CORNER_INDICES]), line_width or _LINE_WIDTH_EM * font_size
    outline_width = line_width + min(_OUTLINE_WIDTH_EM * font_size, line_width)
    canvas.draw_polygons(polygons, "black", outline_width, alpha=0.55)
    if is_true_box:
        canvas.draw_polygons(polygons, color, line_width, "gv-true-box", linestyles=[(0, (2.5, 2.5))])
    else:
        canvas.draw_polygons(polygons, color, line_width, "gv-box")


def draw_leader_line(
    canvas: Canvas, label_box: np.ndarray, boxes: np.ndarray, color: str, line_width: float
) -> None:
    """Connect the center of `label_box` to the nearest of (n, 4) `boxes`."""
    center = (label_box[:2] + label_box[2:]) / 2
    closest_points = center.clip(boxes[:, :2], boxes[:, 2:])
    anchor = closest_points[np.linalg.norm(closest_points - center, axis=1).argmin()]
    canvas.draw_line([tuple(anchor), tuple(center)], color, line_width)


def draw_annotations(
    canvas: Canvas,
    result: Result,
    annotations: Sequence[Annotation],
    style: AnnotationStyle,
    width: float,
    font_size: float = FONT_SIZE,
) -> None:
    """Draw the true boxes, the predicted boxes, then the labels, over an image that is `width` wide."""
    for phrase, true_boxes in style.true_boxes.items():
        color, boxes = "white" if phrase is None else style.colors[phrase], true_boxes * width / result.width
        draw_boxes(canvas, boxes, color, font_size, style.line_width, is_true_box=True)
    for annotation in annotations:
        color = style.colors[annotation.phrase]
        with canvas.open_group(class_="gv-boxes", data_phrase=annotation.phrase):
            draw_boxes(canvas, annotation.boxes, color, font_size, style.line_width)
            if annotation.label_box is not None:
                draw_leader_line(canvas, annotation.label_box, annotation.boxes, color, font_size / 8)
    for annotation in annotations:
        if annotation.label_box is None:
            continue
        color, tooltip = style.colors[annotation.phrase], result.phrases[annotation.phrase].text
        x1, y1, x2, y2 = annotation.label_box
        with canvas.open_group(tooltip=tooltip, class_="gv-chip", data_phrase=annotation.phrase):
            canvas.draw_rectangle(annotation.label_box, color, font_size / 4)
            center = (x1 + x2) / 2, (y1 + y2) / 2
            canvas.draw_text(center, annotation.label, "center", get_text_color(color), font_size)


def _draw_footnotes(
    canvas: Canvas, notes: Sequence[str], width: float, height: float, font_size: float
) -> None:
    """Draw one line for each note in the bottom left corner."""
    line_height = _LABEL_HEIGHT_EM * font_size
    for row, note in enumerate(reversed(notes)):
        line, bottom = truncate_text(note, width - font_size, font_size), height - line_height * row
        right = measure_text(line, font_size) + font_size
        canvas.draw_rectangle((0, bottom - line_height, right, bottom), "black", alpha=0.65)
        canvas.draw_text((font_size / 2, bottom - line_height / 2), line, color="white", font_size=font_size)


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return box_area(torch.tensor(boxes)).numpy()
