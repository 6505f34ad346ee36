"""Draws the report's precision-recall plot and confusion matrix."""

import warnings
from collections import Counter
from io import BytesIO

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from grounding.evaluation.box_metrics import BoxMetrics
from grounding.evaluation.items import BACKGROUND, ConfusionMatrix

_MAX_CURVES = 10
_MAX_MATRIX_CLASSES = 25
_MAX_LABEL_CHARS = 28
_OTHER_CLASSES = "(other)"


def plot_precision_recall(boxes: BoxMetrics) -> Figure:
    """Plot the curves that AP50 averages: their mean, and those of the classes with the most instances."""
    curves = boxes.precision_curves
    mean_curve = np.mean(list(curves.values()), 0)
    recall = np.linspace(0, 100, len(mean_curve))
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    if len(curves) > 1:
        for name in sorted(curves, key=lambda name: -boxes.classes[name].instances)[:_MAX_CURVES]:
            axes.plot(recall, curves[name], linewidth=1, label=f"{_shorten(name)}: {curves[name].mean():.1f}")
    mean_name = f"mean of {len(curves):,} classes" if len(curves) > 1 else _shorten(next(iter(curves)))
    axes.plot(recall, mean_curve, color="black", linewidth=2.5, label=f"{mean_name}: {mean_curve.mean():.1f}")
    axes.set(xlabel="Recall (%)", ylabel="Precision (%) at IoU 0.5", xlim=(0, 100), ylim=(0, 102))
    axes.grid(alpha=0.3)
    legend = figure.legend(loc="outside right upper", title="AP50", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def plot_confusion_matrix(matrix: ConfusionMatrix, is_square: bool) -> Figure:
    """Plot the counts, shaded by their share of the row. `is_square` gives both axes the same classes."""
    if is_square:
        matrix = _merge_rare_classes(matrix)
    rows, columns = {row for row, _ in matrix}, {column for _, column in matrix}
    if is_square:
        rows = columns = rows | columns | {BACKGROUND}
    row_names, column_names = _sort_names(rows), _sort_names(columns)
    counts = np.array([[matrix[row, column] for column in column_names] for row in row_names])
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)

    figure = Figure(figsize=(3.5 + 0.45 * len(columns), 2.5 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    mesh = axes.pcolormesh(100 * shares, cmap="Blues", vmin=0, vmax=100, edgecolors="0.9", linewidth=0.5)
    figure.colorbar(mesh, label="Share of the row (%)", aspect=30)
    for row, column in np.argwhere(counts):
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column + 0.5, row + 0.5, str(counts[row, column]), color=color, ha="center", va="center", size=8
        )
    column_labels, row_labels = list(map(_shorten, column_names)), list(map(_shorten, row_names))
    axes.set_xticks(np.arange(len(columns)) + 0.5, column_labels, parse_math=False, rotation=90)
    axes.set_yticks(np.arange(len(rows)) + 0.5, row_labels, parse_math=False)
    axes.set(xlabel="Prediction", ylabel="Label", ylim=(len(rows), 0))
    return figure


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Text stays selectable, and a PDF has no Type 3 font, which publishers reject."""
    file = BytesIO()
    with rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # An SVG viewer draws it with its own fonts.
        figure.savefig(file, format=file_format)
    return file.getvalue()


def _merge_rare_classes(matrix: ConfusionMatrix) -> ConfusionMatrix:
    totals: Counter[str] = Counter()
    for cell, count in matrix.items():
        totals.update(dict.fromkeys((name for name in cell if name != BACKGROUND), count))
    shown = {name: name for name, _ in totals.most_common(_MAX_MATRIX_CLASSES)} | {BACKGROUND: BACKGROUND}
    merged: ConfusionMatrix = Counter()
    for (row, column), count in matrix.items():
        merged[shown.get(row, _OTHER_CLASSES), shown.get(column, _OTHER_CLASSES)] += count
    return merged


def _sort_names(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == BACKGROUND, name == _OTHER_CLASSES, name))


def _shorten(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_CHARS else f"{name[: _MAX_LABEL_CHARS - 1]}…"
