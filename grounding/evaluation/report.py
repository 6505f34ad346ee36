"""Writes the evaluation report: an HTML page with the most confident errors, and the files that it links."""

import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from grounding.errors import GroundingError
from grounding.evaluation.items import Item, count_confusions, list_items
from grounding.evaluation.metrics import (
    Metrics,
    Proportion,
    compute_merged_iou,
    get_metric_value,
    is_merged_box_correct,
)
from grounding.evaluation.records import EvaluationRecord
from grounding.evaluation.scoring import Scores
from grounding.evaluation.summary import format_metrics, format_scores
from grounding.evaluation.tables import format_class_table, format_confusion_table, format_item_table
from grounding.postprocessing.calibration import ScoreFeatures
from grounding.preprocessing.image import load_image, read_image_size
from grounding.utils.files import write_atomically

REPORT_DIRECTORY = "report"
_INDEX_FILE, _METRICS_FILE = "index.html", "figures.json"
_ERROR_IMAGE_FILES = [f"mistake-{number:02}.jpg" for number in range(1, 49)]
_SUMMARY_FILE, _ITEMS_FILE = "summary.json", "items.csv"
_CLASSES_FILE, _CONFUSION_FILE = "classes.csv", "confusion-matrix.csv"
_CURVE_PLOT, _CONFUSION_PLOT = "precision-recall", "confusion-matrix"
_PLOT_FORMATS = ("svg", "pdf")
_LINKED_FILES = [
    *(_SUMMARY_FILE, _ITEMS_FILE, _CLASSES_FILE, _CONFUSION_FILE),
    *(f"{stem}.{suffix}" for stem in (_CURVE_PLOT, _CONFUSION_PLOT) for suffix in _PLOT_FORMATS),
]
_PAGE_MARKERS = ("<title>Evaluation</title>", "<h2>The worst mistakes</h2>")
"""They identify a page as a report, including one that is already on disk, so they must not change."""
_TARGET_COLOR, _PREDICTION_COLOR = "#56b4e9", "#e69f00"
_PREVIEW_SIZE = 480
_PAGE_TEMPLATE = """<!doctype html>
<meta charset="utf-8"><title>Evaluation</title>
<style>
body {{ font: 15px system-ui; margin: 2rem }} pre {{ overflow-x: auto }}
img {{ max-width: 100% }} figure {{ margin: 0 }}
main {{ display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }}
</style>
<h1>Evaluation</h1><pre>{metrics}</pre>
<p>{links}</p>
{plots}
<h2>The worst mistakes</h2>
<p>The most confident errors, at most one for each image. Blue is the label and orange is the prediction.</p>
<main>{errors}</main>
"""


def format_json(metrics: Mapping[str, object]) -> str:
    return json.dumps(metrics, indent=2, default=asdict)


def format_comparison(metrics_by_stage: Mapping[str, Metrics], names: Iterable[str]) -> str:
    """Return a table with a column for each stage, and a row for each of `names` that every stage has."""
    lines = [" " * 32 + "".join(f"{stage:>8}" for stage in metrics_by_stage)]
    for name in names:
        if all(name in metrics for metrics in metrics_by_stage.values()):
            row = [metrics[name] for metrics in metrics_by_stage.values()]
            values = map(get_metric_value, row)
            suffix = f"  of {row[0].phrases:,}" if isinstance(row[0], Proportion) else ""
            lines.append(f"{name:<32}" + "".join(f"{value:8.1f}" for value in values) + suffix)
    return "\n".join(lines)


def check_report_directory(directory: Path) -> None:
    """Raise `GroundingError` if a report in `directory` could overwrite a file that no report wrote."""
    if directory.exists() and not directory.is_dir():
        raise GroundingError(f"'{directory}' is a file: a report needs a directory.")
    report_files = _list_report_files(directory)
    for name in (_INDEX_FILE, _METRICS_FILE, *_LINKED_FILES, *_ERROR_IMAGE_FILES):
        if name not in report_files and (directory / name).exists():
            raise GroundingError(
                f"'{directory / name}' is not a report's file: move it, or choose another directory."
            )


def remove_report(directory: Path) -> None:
    """Delete the report's files, and no other file in `directory`."""
    for name in _list_report_files(directory):
        (directory / name).unlink(missing_ok=True)


def write_report(
    directory: Path,
    metrics: Metrics,
    records: Sequence[EvaluationRecord],
    earlier_stages: Mapping[str, Metrics] | None = None,
) -> Path:
    """Replace any report in `directory` with a training run's, and return the path of its page.

    `earlier_stages` adds a comparison with the metrics of the named training stages.
    """
    table = format_metrics(metrics)
    if earlier_stages:
        table = format_comparison({**earlier_stages, "after": metrics}, metrics) + "\n\n" + table
    files = {_METRICS_FILE: format_json({**metrics, **(earlier_stages or {})}).encode()}
    return _write_files(directory, table, files, _list_record_errors(records))


def write_evaluation_report(directory: Path, scores: Scores, summary: Mapping[str, Any]) -> Path:
    """Like `write_report`, with plots and tables. `summary` is from `build_summary`."""
    from grounding.evaluation.plots import plot_confusion_matrix, plot_precision_recall, render_figure

    items, figures = list_items(scores), {}
    files = {
        _METRICS_FILE: format_json(scores.metrics).encode(),
        _SUMMARY_FILE: format_json(summary).encode(),
    }
    if scores.boxes:
        figures[_CURVE_PLOT] = plot_precision_recall(scores.boxes)
        if scores.detections:
            files[_CLASSES_FILE] = format_class_table(scores.boxes.classes)
    if items:
        matrix = count_confusions(scores, items)
        figures[_CONFUSION_PLOT] = plot_confusion_matrix(matrix, is_square=bool(scores.detections))
        files |= {_ITEMS_FILE: format_item_table(items), _CONFUSION_FILE: format_confusion_table(matrix)}
    for stem, figure in figures.items():
        files |= {f"{stem}.{suffix}": render_figure(figure, suffix) for suffix in _PLOT_FORMATS}
    keys = ("model", "data", "split", "version", "threshold")
    heading = "".join(f"{key:<12}{summary[key]}\n" for key in keys if summary[key] is not None)
    errors = [item for item in items if item.outcome != "correct"]
    return _write_files(directory, f"{heading}\n{format_scores(scores)}", files, errors)


def _write_files(directory: Path, table: str, files: Mapping[str, bytes], errors: Sequence[Item]) -> Path:
    check_report_directory(directory)
    errors_by_file = dict(zip(_ERROR_IMAGE_FILES, _select_worst_errors(errors), strict=False))
    page = _PAGE_TEMPLATE.format(
        metrics=html.escape(table),
        links=" · ".join(f'<a href="{name}">{name}</a>' for name in files),
        plots="\n".join(
            f'<img src="{name}" alt="{Path(name).stem}">' for name in files if name.endswith(".svg")
        ),
        errors="\n".join(_render_error(name, item) for name, item in errors_by_file.items()),
    )
    remove_report(directory)
    for name, content in {_INDEX_FILE: page.encode(errors="replace"), **files}.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    for name, item in errors_by_file.items():
        with write_atomically(directory / name) as temporary_path:
            _draw_item(item).save(temporary_path)
    return directory / _INDEX_FILE


def _list_report_files(directory: Path) -> list[str]:
    """Return the existing report's file names. The page identifies the others, so it is deleted last."""
    index_path = directory / _INDEX_FILE
    page = index_path.read_text(encoding="utf-8", errors="replace") if index_path.is_file() else ""
    if not all(marker in page for marker in _PAGE_MARKERS):
        return []
    linked_files = [name for name in _LINKED_FILES if f'<a href="{name}">' in page]
    return [*re.findall(r'<img src="(mistake-\d+\.jpg)"', page), *linked_files, _METRICS_FILE, _INDEX_FILE]


def _list_record_errors(records: Sequence[EvaluationRecord]) -> list[Item]:
    get_image_size, errors = cache(read_image_size), []
    for record in (record for record in records if not is_merged_box_correct(record)):
        scale = np.array(get_image_size(record.image_path) * 2)
        text = record.caption[record.label.start : record.label.end]
        item = Item(
            image_path=record.image_path,
            label=text,
            prediction=text,
            outcome="wrong box",
            target_boxes=record.target_boxes.numpy() * scale,
            boxes=record.boxes.numpy() * scale,
            score=float(ScoreFeatures(*record.score_features).agreement_logit.sigmoid()),
            iou=compute_merged_iou(record),
            caption=record.caption,
            start=record.label.start,
        )
        errors.append(item)
    return errors


def _select_worst_errors(errors: Sequence[Item]) -> list[Item]:
    """Return each image's worst error, in descending order of score. A wrong box's is times (1 - IoU)."""

    def compute_severity(item: Item) -> float:
        return (item.score or 0) * (1 - (item.iou or 0) if item.outcome == "wrong box" else 1)

    worst_by_image: dict[Path, Item] = {}
    for item in sorted(errors, key=compute_severity, reverse=True):
        worst_by_image.setdefault(item.image_path, item)
    return list(worst_by_image.values())


def _render_error(image_file: str, item: Item) -> str:
    before, marked, after = "", item.prediction or item.label, ""
    if item.caption:
        before, after = item.caption[: item.start], item.caption[item.start + len(item.label) :]
    elif item.outcome == "wrong class":
        after = f", labeled {item.label}"
    details = f"{item.image_path.name}, {item.outcome}" + (
        "" if item.iou is None else f", IoU {item.iou:.2f}"
    )
    before, marked, after, details = map(html.escape, (before, marked, after, details))
    return (
        f'<figure><img src="{image_file}" alt=""><figcaption>{before}<mark>{marked}</mark>{after}'
        f"<br><small>{details}</small></figcaption></figure>"
    )


def _draw_item(item: Item) -> Image.Image:
    image = load_image(item.image_path).make_preview(_PREVIEW_SIZE)
    scale = np.tile(np.divide(image.size, read_image_size(item.image_path)), 2)
    draw = ImageDraw.Draw(image)
    for boxes, color, width in ((item.target_boxes, _TARGET_COLOR, 5), (item.boxes, _PREDICTION_COLOR, 3)):
        for box in (boxes * scale).tolist():
            draw.rectangle(box, outline=color, width=width)
    return image
