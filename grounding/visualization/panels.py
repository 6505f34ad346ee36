"""The panel types that figures share: images with boxes or maps, bar charts and matrices.

In SVG, a shape that represents a number carries it as `data-value`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from contourpy import contour_generator
from matplotlib.colors import to_hex

from grounding.result import DEFAULT_OPACITY, Result
from grounding.visualization.box_annotations import (
    MAX_DRAWN_BOXES,
    count_drawn_boxes,
    draw_annotations,
    draw_boxes,
    format_annotation_notes,
    lay_out_annotations,
)
from grounding.visualization.canvas import PIXELS_PER_POINT, Canvas, Point, get_preview
from grounding.visualization.figure import PANEL_WIDTH, Panel
from grounding.visualization.heatmap import spread_weights
from grounding.visualization.instances import is_multi_instance
from grounding.visualization.labels import (
    build_labels,
    format_limit_note,
    format_missing_notes,
    get_missing_reason,
    get_node_color,
)
from grounding.visualization.mask_layer import render_mask_layer
from grounding.visualization.options import AnnotationStyle, build_annotation_style
from grounding.visualization.style import (
    DEFAULT_VISUALIZATION_CONFIG,
    FOREGROUND_COLOR,
    UNIT_SCALE,
    ColorScale,
    Overlay,
    VisualizationConfig,
    get_phrase_color,
    get_text_color,
)
from grounding.visualization.text_layout import measure_text

BAR_HEIGHT, CHIP_HEIGHT, CHIP_PADDING, COLUMN_WIDTH = 17, 20, 12, 32
MAX_ROWS, MAX_COLUMNS = 16, 7
_COLORBAR_HEIGHT, _MATRIX_ROW_HEIGHT, _MAX_IMAGE_HEIGHT = 24, 26, 440
_MAX_CONTOURS, _MAX_TOOLTIPS = 20, 400
_NAN_RGBA = (128, 128, 128, 255)


class Bar(NamedTuple):
    name: str
    value: float
    """In [0, 1]."""
    color: str


class BarGroup(NamedTuple):
    node: int
    remark: str
    bars: Sequence[Bar]
    color: str | None = None
    """Of the chip. The default is the node's color."""


def get_display_size(result: Result) -> tuple[float, float]:
    """Return the (width, height) in points at which the whole image fits in a panel."""
    scale = min(PANEL_WIDTH / result.width, _MAX_IMAGE_HEIGHT / result.height)
    return scale * result.width, scale * result.height


def build_result_panel(
    title: str,
    result: Result,
    notes: Sequence[str] = (),
    style: AnnotationStyle | None = None,
    has_labels: bool = True,
) -> Panel:
    """Show the image with the boxes and labels of the phrases in `style`, by default all."""
    (width, height), style = get_display_size(result), style or build_annotation_style(result)
    annotations = lay_out_annotations(result, width, style=style, has_labels=has_labels)
    mask_pixels = None
    if style.has_masks:
        mask_layer = render_mask_layer(result, style, count_drawn_boxes(annotations))
        mask_layer.thumbnail((PIXELS_PER_POINT * _MAX_IMAGE_HEIGHT,) * 2)
        mask_pixels = np.asarray(mask_layer)

    def draw(canvas: Canvas) -> None:
        canvas.draw_image(result.image, (0, 0, width, height))
        if mask_pixels is not None:
            canvas.draw_pixels(mask_pixels, (0, 0, width, height))
        draw_annotations(canvas, result, annotations, style, width)

    missing_notes = format_missing_notes(result, sorted(style.phrases))
    notes = [*notes, *missing_notes, *format_annotation_notes(result, annotations, style, has_labels)]
    return Panel(title, max(1, height), draw, notes, result.width / width)


def draw_crop(canvas: Canvas, result: Result, box: np.ndarray, width: float, height: float) -> None:
    """Draw the image inside `box`, letterboxed to `width` by `height`."""
    pixels = get_preview(result.image)
    preview_size = np.array(pixels.shape[1::-1])
    low, high = box.reshape(2, 2) * preview_size / (result.width, result.height)
    low = low.astype(int).clip(0, preview_size - 1)
    high = np.ceil(high).astype(int).clip(low + 1, preview_size)
    frame_size = np.array([width, height])
    crop_size = (high - low) * (frame_size / (high - low)).min()
    crop = pixels[low[1] : high[1], low[0] : high[0]]
    canvas.draw_rectangle((0, 0, width, height), FOREGROUND_COLOR, alpha=0.08)
    canvas.draw_pixels(crop, np.r_[frame_size - crop_size, frame_size + crop_size] / 2)


def build_map_panel(
    title: str,
    result: Result,
    values: np.ndarray,
    node: int | None = None,
    scale: ColorScale | None = None,
    opacity: float = DEFAULT_OPACITY,
    has_boxes: bool = True,
) -> Panel:
    """Stretch the 2-D array `values` over the whole image, under the boxes of `node`.

    NaN is gray. A map without NaN is interpolated to the panel's size, and has a contour.
    """
    (width, height), scale = get_display_size(result), scale or ColorScale.from_values(values)
    phrase = node if has_boxes and node is not None and node < len(result.phrases) else None
    boxes = np.array([] if phrase is None else result.phrases[phrase].boxes).reshape(-1, 4)
    layer, contours = _render_map(values.astype(np.float32), scale, _get_map_size(result))

    def draw(canvas: Canvas) -> None:
        canvas.draw_image(result.image, (0, 0, width, height))
        with canvas.open_group(class_="gv-map"):
            canvas.draw_pixels(layer, (0, 0, width, height), opacity)
            polygons = [contour * (width, height) for contour in contours]
            canvas.draw_polygons(polygons, "white", 0.7, alpha=opacity)
        if phrase is not None:
            draw_boxes(canvas, boxes[:MAX_DRAWN_BOXES] * width / result.width, get_phrase_color(phrase))
        _draw_colorbar(canvas, scale, height)

    notes = format_missing_notes(result, [] if node is None else [node])
    notes.append(format_limit_note(MAX_DRAWN_BOXES, len(boxes), "boxes"))
    return Panel(title, height + _COLORBAR_HEIGHT, draw, notes, result.width / width, is_map=True)


def build_patch_panel(
    title: str,
    result: Result,
    patches: np.ndarray,
    values: np.ndarray,
    node: int | None,
    overlay: Overlay,
    is_additive: bool = False,
    scale: ColorScale | None = None,
    has_boxes: bool = True,
) -> Panel:
    """Map the (n,) `values` of `patches` with `spread_weights`, or raw with a tooltip on each patch."""
    patch_boxes, scale = result.explanation.patch_boxes, scale or ColorScale.from_values(values)
    if not overlay.is_raw:
        weights = np.zeros(len(patch_boxes), np.float32)
        weights[patches] = values if is_additive else scale.normalize(values)
        heatmap = spread_weights(result, weights, is_additive)
        if is_additive:
            scale = UNIT_SCALE
        else:
            heatmap = scale.low + heatmap * weights.max() * (scale.high - scale.low)
        return build_map_panel(title, result, heatmap, node, scale, overlay.opacity, has_boxes)
    raw_map = rasterize_boxes(result, patch_boxes[patches], values)
    panel = build_map_panel(title, result, raw_map, node, scale, overlay.opacity, has_boxes)

    def draw(canvas: Canvas) -> None:
        panel.draw_body(canvas)
        add_patch_tooltips(canvas, patch_boxes[patches] / panel.data_scale, patches, values)

    return replace(panel, draw_body=draw)


def build_weights_panel(title: str, result: Result, node: int, overlay: Overlay) -> Panel:
    """Map the node's `Explanation.weights`, under its boxes."""
    weights = result.explanation.weights[node]
    patches, scale = np.flatnonzero(weights), ColorScale(0, float(weights.max()) or 1)
    is_additive = not is_multi_instance(result, node)
    return build_patch_panel(title, result, patches, weights[patches], node, overlay, is_additive, scale)


def format_group_note(keep_mask: np.ndarray) -> str:
    """Return the note for a map without group boxes. `keep_mask` is (K,), over the candidates."""
    return format_limit_note(int(keep_mask.sum()), len(keep_mask), "candidates: the others are group boxes")


def add_patch_tooltips(canvas: Canvas, boxes: np.ndarray, patches: np.ndarray, values: np.ndarray) -> None:
    """Add a tooltip at each of (n, 4) `boxes`, for the highest `values`."""
    for index in values.argsort()[-_MAX_TOOLTIPS:]:
        value = float(values[index])
        canvas.add_tooltip(boxes[index], f"{value:.4f}", data_cell=patches[index], data_value=value)


def rasterize_boxes(result: Result, boxes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a map with the highest of (n,) `values` whose box covers each pixel, and NaN elsewhere."""
    size = _get_map_size(result)
    corners = (boxes.reshape(-1, 2, 2) * size / (result.width, result.height)).round().astype(int).clip(0)
    raster = np.full(size[::-1], np.nan, np.float32)
    for index in values.argsort():
        (x1, y1), (x2, y2) = corners[index]
        raster[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)] = values[index]
    return raster


def _get_map_size(result: Result) -> tuple[int, int]:
    """Return the (width, height) of a map in pixels, at one pixel per point."""
    width, height = get_display_size(result)
    return max(1, round(width)), max(1, round(height))


def _render_map(
    values: np.ndarray,
    scale: ColorScale,
    size: tuple[int, int],
    config: VisualizationConfig = DEFAULT_VISUALIZATION_CONFIG,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the uint8 pixels, and the contours as (n, 2) normalized coordinates."""
    if np.isnan(values).any():
        values = cv2.resize(values, size, interpolation=cv2.INTER_NEAREST_EXACT)
        # RGBA is encoded as PNG, which keeps the edges sharp.
        pixels = cv2.cvtColor(scale.apply_colormap(values), cv2.COLOR_RGB2RGBA)
        pixels[np.isnan(values)] = _NAN_RGBA
        return pixels, []
    is_downscaling = len(values) > size[1]
    values = cv2.resize(values, size, interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_CUBIC)
    # Zero padding closes every contour.
    contours = contour_generator(z=np.pad(scale.normalize(values), 1)).lines(config.contour_level)
    longest = sorted(map(np.asarray, contours), key=len)[-_MAX_CONTOURS:]
    simplified = (cv2.approxPolyDP(contour.astype(np.float32), 0.1, True)[:, 0] for contour in longest)
    return scale.apply_colormap(values), [((contour - 0.5) / size).clip(0, 1) for contour in simplified]


def _draw_colorbar(canvas: Canvas, scale: ColorScale, top: float) -> None:
    gradient = UNIT_SCALE.apply_colormap(np.linspace(0, 1, 256)[None])
    with canvas.open_group((0, top), class_="gv-legend"):
        canvas.draw_pixels(gradient, (48, 8, PANEL_WIDTH - 48, 18))
        canvas.draw_text((0, 13), f"{scale.low:.3f}")
        canvas.draw_text((PANEL_WIDTH, 13), f"{scale.high:.3f}", "right")


def draw_chip(
    canvas: Canvas,
    result: Result,
    node: int,
    label: str,
    position: Point,
    color: str | None = None,
    width: float | None = None,
) -> None:
    """Draw `label` on `color`, by default the node's, or in a dashed outline if the node has no box."""
    graph = result.explanation.graph
    color, width = color or get_node_color(graph, node), width or measure_text(label) + CHIP_PADDING
    phrase = node if node < graph.asked else None
    with canvas.open_group(position, graph.nodes[node].text, class_="gv-chip", data_phrase=phrase):
        if get_missing_reason(result, node):
            outline = (1, 1, width - 1, CHIP_HEIGHT - 1)
            canvas.draw_rectangle(outline, radius=5, line_width=1.5, edgecolor=color, linestyle="--")
            text_color = FOREGROUND_COLOR
        else:
            canvas.draw_rectangle((0, 0, width, CHIP_HEIGHT), color, radius=5)
            text_color = get_text_color(color)
        canvas.draw_text((width / 2, CHIP_HEIGHT / 2), label, "center", text_color)


def draw_bar(canvas: Canvas, bar: Bar, position: Point, name_width: float = 66) -> None:
    """Draw the name, the bar and the value in one row, from `position` to the panel's right edge."""
    width = PANEL_WIDTH - position[0]
    track_width = width - name_width - 42
    with canvas.open_group(position, data_name=bar.name, data_value=float(bar.value)):
        canvas.draw_text((0, BAR_HEIGHT / 2), bar.name)
        canvas.draw_rectangle((name_width, 4, name_width + track_width, 13), FOREGROUND_COLOR, alpha=0.1)
        canvas.draw_rectangle((name_width, 4, name_width + track_width * bar.value, 13), bar.color)
        canvas.draw_text((width, BAR_HEIGHT / 2), f"{bar.value:.3f}", "right")


def build_bar_panel(
    title: str, result: Result, groups: Sequence[BarGroup], notes: Sequence[str] = ()
) -> Panel:
    """Show each group as its phrase's chip and its remark, above its bars."""
    label_width = PANEL_WIDTH - max(measure_text(group.remark) for group in groups) - 2 * CHIP_PADDING
    labels = build_labels(result.explanation.graph, [group.node for group in groups], label_width)
    group_height = CHIP_HEIGHT + 11 + len(groups[0].bars) * BAR_HEIGHT

    def draw(canvas: Canvas) -> None:
        for index, (node, remark, bars, color) in enumerate(groups):
            with canvas.open_group((0, index * group_height), data_node=node):
                draw_chip(canvas, result, node, labels[node], (0, 0), color)
                canvas.draw_text((PANEL_WIDTH, CHIP_HEIGHT / 2), remark, "right")
                for row, bar in enumerate(bars):
                    draw_bar(canvas, bar, (0, CHIP_HEIGHT + 3 + row * BAR_HEIGHT))

    notes = [*notes, format_limit_note(len(groups), len(result.phrases), "phrases")]
    return Panel(title, len(groups) * group_height - 8, draw, notes)


def build_matrix_panel(
    title: str,
    result: Result,
    nodes: Sequence[int],
    values: np.ndarray,
    draw_header: Callable[[Canvas, int], None],
    header_height: float,
    notes: Sequence[str] = (),
) -> Panel:
    """Show a row of `values` for each of `nodes`. NaN is an empty entry.

    `draw_header` gets a column's index, and has a width of `COLUMN_WIDTH - 2`.
    """
    graph, max_left = result.explanation.graph, PANEL_WIDTH - values.shape[1] * COLUMN_WIDTH + 2
    labels = build_labels(graph, nodes, max_left - CHIP_PADDING - 4)
    left = min(max_left, max(map(measure_text, labels.values())) + CHIP_PADDING + 6)
    scale = ColorScale.from_values_and_zero(values)
    colors = scale.apply_colormap(values) / 255
    bottom = header_height + 2 + len(nodes) * _MATRIX_ROW_HEIGHT

    def draw(canvas: Canvas) -> None:
        for column in range(values.shape[1]):
            with canvas.open_group((left + column * COLUMN_WIDTH, 0)):
                draw_header(canvas, column)
        for row, node in enumerate(nodes):
            y = header_height + 2 + row * _MATRIX_ROW_HEIGHT
            draw_chip(canvas, result, node, labels[node], (0, y + 2))
            for column, value in enumerate(values[row].tolist()):
                x = left + column * COLUMN_WIDTH
                box = x, y, x + COLUMN_WIDTH - 2, y + _MATRIX_ROW_HEIGHT - 2
                if np.isnan(value):
                    canvas.draw_rectangle(box, FOREGROUND_COLOR, alpha=0.06)
                    continue
                color, center = to_hex(colors[row, column]), (x + COLUMN_WIDTH / 2 - 1, y + 12)
                with canvas.open_group(
                    tooltip=f"{value:.4f}", data_node=node, data_column=column, data_value=value
                ):
                    canvas.draw_rectangle(box, color)
                    canvas.draw_text(center, f"{value:.2f}", "center", get_text_color(color), font_size=11)
        _draw_colorbar(canvas, scale, bottom)

    limit_note = format_limit_note(len(nodes), len(graph.nodes), "phrases")
    notes = [*format_missing_notes(result, nodes), *notes, limit_note]
    return Panel(title, bottom + _COLORBAR_HEIGHT, draw, notes)
