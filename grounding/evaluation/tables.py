"""Formats the report's CSV tables, with text escaped so that a spreadsheet keeps it as text."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, fields
from io import StringIO

import numpy as np

from grounding.datasets.formats.csv import escape_cell
from grounding.evaluation.box_metrics import ClassMetrics
from grounding.evaluation.items import ConfusionMatrix, Item

_ITEM_COLUMNS = (
    *("image", "caption", "label", "prediction", "outcome"),
    *("score", "iou", "label_boxes", "predicted_boxes"),
)
_DECIMALS = 4


def format_item_table(items: Iterable[Item]) -> bytes:
    rows = (
        [
            *(str(item.image_path), item.caption, item.label, item.prediction, item.outcome),
            *(item.score, item.iou, _format_boxes(item.target_boxes), _format_boxes(item.boxes)),
        ]
        for item in items
    )
    return _format_csv(_ITEM_COLUMNS, rows)


def format_class_table(classes: Mapping[str, ClassMetrics]) -> bytes:
    header = ["class", *(field.name for field in fields(ClassMetrics))]
    return _format_csv(header, ([name, *astuple(metrics)] for name, metrics in classes.items()))


def format_confusion_table(matrix: ConfusionMatrix) -> bytes:
    """One row for each cell that is not zero."""
    rows = ([*cell, count] for cell, count in sorted(matrix.items()))
    return _format_csv(("label", "prediction", "count"), rows)


def _format_boxes(boxes: np.ndarray) -> str:
    return json.dumps(boxes.round(2).tolist())


def _format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    file = StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            round(cell, _DECIMALS) if isinstance(cell, float) else escape_cell(cell) for cell in row
        )
    # Without a byte-order mark, Excel decodes the file in the system's code page.
    return file.getvalue().encode("utf-8-sig", "replace")
