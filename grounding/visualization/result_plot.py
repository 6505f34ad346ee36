"""Figures of the final result: its boxes and scores, a phrase's heat map, and a what-if comparison."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from grounding.errors import GroundingError
from grounding.result import Box, Phrase, Result
from grounding.visualization.figure import Figure, Panel
from grounding.visualization.instances import (
    SAME_BOX_IOU,
    compute_iou_matrix,
    count_matched_boxes,
    is_multi_instance,
)
from grounding.visualization.labels import (
    check_phrase,
    format_subtitle,
    get_missing_reason,
    quote_with_status,
    rank_phrases,
)
from grounding.visualization.options import AnnotationStyle
from grounding.visualization.panels import (
    MAX_ROWS,
    Bar,
    BarGroup,
    build_bar_panel,
    build_result_panel,
    build_weights_panel,
)
from grounding.visualization.style import NEUTRAL_COLOR, Overlay, get_phrase_color
from grounding.visualization.text_layout import normalize_line

_MAX_NOTES = 6


def plot_result(result: Result, style: AnnotationStyle) -> Figure:
    groups = []
    for index in sorted([index for index in rank_phrases(result) if index in style.phrases][:MAX_ROWS]):
        phrase, color = result.phrases[index], style.colors[index]
        remark = f"{len(phrase.boxes)} boxes" if len(phrase.boxes) > 1 else get_missing_reason(result, index)
        if phrase.found and index in style.true_boxes:
            remark = _describe_true_box_match(phrase.boxes, style.true_boxes[index].tolist())
        groups.append(BarGroup(index, remark, [Bar("score", phrase.score, color)], color))
    panels = [build_result_panel(result.model, result, style=style)]
    if groups:
        panels.append(build_bar_panel(f"Scores, with a threshold of {result.threshold:.2f}", result, groups))
    caption_lines = textwrap.wrap(normalize_line(result.caption), 400, max_lines=1, placeholder="…")
    description = " ".join([*caption_lines, *result.notes[:_MAX_NOTES]])
    return Figure("Result", description, panels)


def plot_heatmap(result: Result, phrase: int, overlay: Overlay) -> Figure:
    phrase = check_phrase(result, phrase)
    weight = "instance probability" if is_multi_instance(result, phrase) else "share of the final softmax"
    if overlay.is_raw:
        method = "Gray patches were not scored."
    else:
        method = (
            "The backbone's attention spreads it over the image. The white contour is at half of the peak."
            " The map is computed without the predicted box."
        )
    title = f"Final weights for {quote_with_status(result, phrase)}"
    panel = build_weights_panel(title, result, phrase, overlay)
    if get_missing_reason(result, phrase):
        panel = replace(panel, notes=[*panel.notes, "The map shows the closest match."])
    description = f"Each patch's weight is its {weight}. {method}"
    return Figure("Heat map", description, [panel], format_subtitle(result, phrase))


def plot_changes(before: Result, after: Result, phrase: int = 0) -> Figure:
    phrase = check_phrase(before, phrase)
    texts_before, texts_after = ([entry.text for entry in result.phrases] for result in (before, after))
    if texts_before != texts_after or before.image.content_hash != after.image.content_hash:
        raise GroundingError("Only results for the same image and the same phrases can be compared.")

    def get_sort_key(index: int) -> tuple[bool, bool, float]:
        """Rank the selected phrase first, then those whose boxes differ, then by change in score."""
        old, new = before.phrases[index], after.phrases[index]
        return index != phrase, not has_different_boxes(old, new), -abs(new.score - old.score)

    def build_image_panel(name: str, result: Result, notes: list[str]) -> Panel:
        title = f"{name}: {quote_with_status(result, phrase)} scores {result.phrases[phrase].score:.3f}"
        return build_result_panel(title, result, notes)

    groups = []
    for index in sorted(sorted(range(len(before.phrases)), key=get_sort_key)[:MAX_ROWS]):
        old, new = before.phrases[index], after.phrases[index]
        bars = [Bar("before", old.score, NEUTRAL_COLOR), Bar("after", new.score, get_phrase_color(index))]
        groups.append(
            BarGroup(index, _describe_box_change(old, new) or get_missing_reason(after, index), bars)
        )
    change_notes = _format_change_notes(before, after)
    return Figure(
        "What if?",
        "The model runs again without the selected relations or components. IoU compares a phrase's box"
        " before and after: 1 means that it did not move. Several boxes are matched one to one, and a box"
        f" is kept if its IoU with a new one is above {SAME_BOX_IOU}.",
        [
            build_image_panel("Before", before, [f"Model: {before.model}."]),
            build_image_panel("After", after, change_notes),
            build_bar_panel("Scores", after, groups, change_notes),
        ],
    )


def has_different_boxes(first: Phrase, second: Phrase) -> bool:
    """Return whether either phrase has a box without a match in the other."""
    if len(first.boxes) != len(second.boxes):
        return True
    return first.boxes != second.boxes and count_matched_boxes(first.boxes, second.boxes) < len(first.boxes)


def _format_change_notes(before: Result, after: Result) -> list[str]:
    """Return the model's name and the notes that only `after` has, which say what a what-if removed."""
    new_notes = [note for note in after.notes if note not in before.notes]
    notes = [f"Model: {after.model}.", *new_notes[:_MAX_NOTES]]
    if len(new_notes) > _MAX_NOTES:
        notes.append(f"And {len(new_notes) - _MAX_NOTES:,} more changes.")
    return notes


def _describe_true_box_match(boxes: Sequence[Box], true_boxes: Sequence[Box]) -> str:
    """Return the IoU of two single boxes, or else the counts of predicted, true and matched boxes."""
    if len(boxes) == len(true_boxes) == 1:
        return f"IoU {compute_iou_matrix(boxes, true_boxes).item():.2f}"
    matched_count = count_matched_boxes(boxes, true_boxes) if true_boxes else 0
    return f"{len(boxes)} found, {len(true_boxes)} true, {matched_count} matched"


def _describe_box_change(old: Phrase, new: Phrase) -> str:
    """Return a short remark, or "" if neither phrase is found."""
    if not old.found:
        return "now found" if new.found else ""
    if not new.found:
        return "now lost"
    if len(old.boxes) == len(new.boxes) == 1:
        return f"IoU {compute_iou_matrix(old.boxes, new.boxes).item():.2f}"
    return f"{len(old.boxes)} → {len(new.boxes)} boxes, {count_matched_boxes(old.boxes, new.boxes)} kept"
