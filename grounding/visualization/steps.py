"""The step-by-step figure: a phrase's distribution over its candidates at each stage of the forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from grounding.explanation import Explanation
from grounding.postprocessing.nms import batched_nms
from grounding.result import Result
from grounding.visualization.box_annotations import CORNER_INDICES, draw_leader_line, find_label_box
from grounding.visualization.canvas import Canvas
from grounding.visualization.figure import PANEL_WIDTH, Figure, Panel
from grounding.visualization.instances import (
    SAME_BOX_IOU,
    compute_iou_matrix,
    find_group_candidates,
    get_node_boxes,
    is_multi_instance,
    to_box_tensor,
)
from grounding.visualization.labels import (
    check_phrase,
    format_limit_note,
    format_list,
    format_missing_notes,
    format_subtitle,
    get_missing_reason,
    quote_phrase,
    quote_with_status,
)
from grounding.visualization.panels import (
    build_patch_panel,
    build_weights_panel,
    draw_crop,
    format_group_note,
    get_display_size,
)
from grounding.visualization.style import (
    DEFAULT_VISUALIZATION_CONFIG,
    FOREGROUND_COLOR,
    Overlay,
    VisualizationConfig,
    get_phrase_color,
    get_text_color,
)
from grounding.visualization.text_layout import measure_text, truncate_text

_CLUSTER_LETTERS, _CLUSTER_COLORS = "ABCD", ("#FFFFFF", "#D1D5DB", "#9AA3AF", "#4B5563")
_MAX_STAGES, _MAX_LISTED_NAMES = 10, 3
_PRIOR_STAGE_NAME = "The model's first guess"


class Stage(NamedTuple):
    name: str
    description: str
    """The information that this stage adds to the previous one."""
    weights: np.ndarray
    """(K,) a distribution over the candidates."""


class _Cluster(NamedTuple):
    """The candidates whose boxes cover one object."""

    letter: str
    color: str
    box: np.ndarray
    member_mask: np.ndarray
    """(K,)"""


def plot_steps(result: Result, phrase: int, overlay: Overlay) -> Figure:
    phrase = check_phrase(result, phrase)
    all_stages, keep_mask = build_stages(result.explanation, phrase), ~find_group_candidates(result, phrase)
    stages = [_mask_stage(stage, keep_mask) for stage in all_stages[:-1][: _MAX_STAGES - 1] + all_stages[-1:]]
    clusters = [] if result.explanation.is_class_name[phrase] else _cluster_candidates(result, phrase, stages)
    panels = [
        _build_stage_panel(f"{number}. {stage.name}", result, phrase, stage, clusters, overlay)
        for number, stage in enumerate(stages, 1)
    ]
    if is_multi_instance(result, phrase):
        title = f"{len(stages) + 1}. The prediction: each patch's instance probability"
        panels.append(build_weights_panel(title, result, phrase, overlay))
    else:
        panels[-1] = replace(panels[-1], title=f"{panels[-1].title}: the prediction")
    if clusters:
        chart = _build_cluster_chart(result, phrase, stages, clusters)
        limit_note = format_limit_note(len(stages), len(all_stages), "steps")
        panels.append(replace(chart, notes=[*chart.notes, limit_note]))
        description = (
            "Each map shows the phrase's weights at one step, scaled to its peak. A lettered object has the"
            " summed weight of the candidates that cover it. Between rounds, the weights are the model's"
            " intermediate estimates, which its messages use as this phrase's location."
        )
    else:
        description = "A class name bypasses the graph network: each patch is scored independently."
    return Figure(
        f"How the model weighed {quote_with_status(result, phrase)}",
        description,
        panels,
        format_subtitle(result, phrase),
    )


def build_stages(explanation: Explanation, node: int) -> list[Stage]:
    """List the stages from the backbone to the final scores, without intermediates that change nothing."""
    stages = []
    if explanation.backbone_scores[node].std() > 0 and "backbone_score" not in explanation.off:
        description = "The backbone scores each patch against the phrase independently."
        stages.append(Stage("The words alone", description, explanation.backbone_shares[node]))
    if explanation.is_class_name[node] or explanation.steps is None:
        return stages
    prior, *estimates = explanation.steps[node]
    build_model_stages = _build_lspn_stages if explanation.attention is None else _build_g3raphground_stages
    *intermediate_stages, final_stage = build_model_stages(explanation, node, prior, estimates)
    for stage in intermediate_stages:
        if not (stages and np.allclose(stage.weights, stages[-1].weights, atol=1e-6)):
            stages.append(stage)
    return [*stages, final_stage]


def _build_g3raphground_stages(
    explanation: Explanation, node: int, prior: np.ndarray, estimates: list[np.ndarray]
) -> list[Stage]:
    disabled, scores = explanation.off, explanation.scores[node]
    has_edges = explanation.adjacency is not None and bool(explanation.adjacency[node].any())
    text_input = "the phrase" if "caption_context" in disabled and not has_edges else "the whole caption"
    prior_name = "After the phrase graph" if has_edges else _PRIOR_STAGE_NAME
    stages = [Stage(prior_name, _describe_prior(explanation, text_input), prior)]
    no_locations = "No message has carried another phrase's location."
    if estimates and "visual_graph" in disabled:
        description = f"Each candidate is fused with the phrase. {no_locations}"
        stages.append(Stage("Before the fusion graph", description, estimates[0]))
    elif estimates:
        description = "Each candidate has the other regions' messages, and is fused with the phrase."
        stages.append(Stage("After the visual graph", f"{description} {no_locations}", estimates[0]))
    if "fusion_graph" in disabled:
        return [*stages, Stage("The final scores", "The fusion graph is switched off.", scores)]
    if not estimates:
        description = f"The candidates have exchanged messages. {no_locations}"
        return [*stages, Stage("After the fusion graph", description, scores)]
    description = "The candidates exchange messages"
    description += ", and receive the other phrases' locations." if has_edges else "."
    relations = _describe_relations(explanation, node, range(len(explanation.scores)))
    return stages + _build_round_stages("the fusion graph", f"{description} {relations}", estimates, scores)


def _build_lspn_stages(
    explanation: Explanation, node: int, prior: np.ndarray, estimates: list[np.ndarray]
) -> list[Stage]:
    scores = explanation.scores[node]
    prior_stage = Stage(_PRIOR_STAGE_NAME, _describe_prior(explanation, "this phrase only"), prior)
    exchange = "" if "candidate_messages" in explanation.off else "The candidates have exchanged messages. "
    senders = _find_senders(explanation, node)
    if not senders:
        return [prior_stage, Stage("The final scores", f"{exchange}No other phrase sends a message.", scores)]
    description = f"{exchange}No other phrase has sent a message yet."
    gate_stage = Stage("After the phrase's gate S", description, estimates[0])
    names = [quote_phrase(explanation.graph, sender) for sender in senders[:_MAX_LISTED_NAMES]]
    relations = _describe_relations(explanation, node, senders)
    description = f"Messages come from {format_list(names, len(senders))}. {relations}"
    return [prior_stage, gate_stage, *_build_round_stages("messages", description, estimates, scores)]


def _build_round_stages(
    component: str, first_description: str, estimates: list[np.ndarray], scores: np.ndarray
) -> list[Stage]:
    """Return a stage for each round. An estimate precedes its round, so the last gives `scores`."""
    return [
        Stage(
            f"After round {number} of {component}",
            first_description.strip() if number == 1 else "New messages pass along the same edges.",
            weights,
        )
        for number, weights in enumerate([*estimates[1:], scores], 1)
    ]


def _describe_prior(explanation: Explanation, text_input: str) -> str:
    description = f"The model ranks the patches given {text_input}"
    if explanation.detections is None:
        return f"{description}."
    return f"{description}, with the region head's noun and color scores."


def _find_senders(explanation: Explanation, node: int) -> list[int]:
    """Return the nodes from which LSPN sends `node` a message."""
    propagation, senders = explanation.propagation, set()
    if propagation is None:
        return []
    for subject, target in propagation.edges.tolist():
        if subject == node and propagation.to_subject is not None:
            senders.add(target)
        if target == node and propagation.to_object is not None:
            senders.add(subject)
    return sorted(senders)


def _describe_relations(explanation: Explanation, node: int, senders: Sequence[int]) -> str:
    """Name the scored relations between `node` and `senders`, or return "" if there are none."""
    if explanation.relation_scores is None:
        return ""
    pairs = {pair for sender in senders for pair in ((node, sender), (sender, node))}
    names = [
        f"“{relation.text}”"
        for relation, score in zip(explanation.graph.relations, explanation.relation_scores, strict=False)
        if (relation.subject, relation.object) in pairs and relation.text and not np.isnan(score)
    ]
    if not (names := list(dict.fromkeys(names))):
        return ""
    return f"Each candidate is scored for {format_list(names[:_MAX_LISTED_NAMES], len(names))}."


def _mask_stage(stage: Stage, keep_mask: np.ndarray) -> Stage:
    """Renormalize the weights over the candidates in (K,) `keep_mask`."""
    weights = stage.weights * keep_mask
    description = f"{stage.description} {format_group_note(keep_mask)}".strip()
    return Stage(stage.name, description, weights / (weights.sum() or 1))


def _cluster_candidates(
    result: Result,
    node: int,
    stages: Sequence[Stage],
    config: VisualizationConfig = DEFAULT_VISUALIZATION_CONFIG,
) -> list[_Cluster]:
    """Cluster the candidates by NMS on their highest weight at any stage. A single predicted box is first."""
    explanation, is_single = result.explanation, not is_multi_instance(result, node)
    weights = np.array([stage.weights for stage in stages])
    priorities, colors = weights.max(0), list(_CLUSTER_COLORS)
    if is_single:
        boxes = explanation.candidate_boxes[node]
        priorities[compute_iou_matrix(get_node_boxes(result, node), boxes)[0].argmax()] = np.inf
        if not get_missing_reason(result, node):
            colors[0] = get_phrase_color(node)
    else:  # Refinement moves a candidate's box toward the whole group, so use the unrefined boxes.
        boxes = explanation.region_boxes[explanation.candidates[node]]
    kept_indices, valid_mask = batched_nms(
        to_box_tensor(boxes)[None], torch.from_numpy(priorities)[None], SAME_BOX_IOU, len(_CLUSTER_LETTERS)
    )
    is_unassigned = np.ones(len(boxes), bool)
    clusters: list[_Cluster] = []
    for index, letter, color in zip(
        kept_indices[valid_mask].tolist(), _CLUSTER_LETTERS, colors, strict=False
    ):
        member_mask = is_unassigned & (compute_iou_matrix(boxes[index], boxes)[0] > SAME_BOX_IOU)
        member_mask[index] = True  # A box of zero area has an IoU of 0 with itself.
        if clusters and (weights @ member_mask).max() < config.min_cluster_weight:
            break
        clusters.append(_Cluster(letter, color, boxes[index], member_mask))
        is_unassigned &= ~member_mask
    return clusters


def _build_stage_panel(
    title: str, result: Result, node: int, stage: Stage, clusters: Sequence[_Cluster], overlay: Overlay
) -> Panel:
    patches = result.explanation.candidates[node]
    panel = build_patch_panel(
        title, result, patches, stage.weights, node, overlay, is_additive=True, has_boxes=False
    )
    canvas_size, label_size = np.array(get_display_size(result)), np.array([measure_text("D 100%") + 4, 16])
    boxes = np.array([cluster.box for cluster in clusters]).reshape(-1, 4) / panel.data_scale
    labeled_clusters: list[tuple[_Cluster, np.ndarray]] = []
    for cluster, box in zip(clusters, boxes, strict=True):
        label_boxes = np.array([label_box for _, label_box in labeled_clusters]).reshape(-1, 4)
        if (label_box := find_label_box(box[None], label_size, canvas_size, label_boxes, boxes)) is not None:
            labeled_clusters.append((cluster, label_box))

    def draw(canvas: Canvas) -> None:
        panel.draw_body(canvas)
        for cluster, box in zip(clusters, boxes, strict=True):
            canvas.draw_polygons([box[CORNER_INDICES]], cluster.color, 1.5)
        for cluster, label_box in labeled_clusters:
            draw_leader_line(canvas, label_box, cluster.box[None] / panel.data_scale, cluster.color, 1.5)
        for cluster, label_box in labeled_clusters:
            weight = float(stage.weights @ cluster.member_mask)
            with canvas.open_group(
                tuple(label_box[:2]), class_="gv-tag", data_cluster=cluster.letter, data_weight=weight
            ):
                canvas.draw_rectangle((0, 0, *label_size), cluster.color, radius=3)
                label = f"{cluster.letter} {weight:.0%}"
                center = label_size[0] / 2, label_size[1] / 2
                canvas.draw_text(center, label, "center", get_text_color(cluster.color))

    return replace(panel, draw_body=draw, notes=[stage.description, *panel.notes])


def _build_cluster_chart(
    result: Result, node: int, stages: Sequence[Stage], clusters: Sequence[_Cluster]
) -> Panel:
    """Show a crop of each cluster, above a stacked bar of the clusters' weights for each stage."""
    weights = np.array(
        [[stage.weights @ cluster.member_mask for cluster in clusters] for stage in stages], float
    )
    bars_top, row_height, column_width = 82, 42, PANEL_WIDTH / len(_CLUSTER_LETTERS)

    def draw(canvas: Canvas) -> None:
        for column, (letter, color, box, _) in enumerate(clusters):
            with canvas.open_group((column * column_width, 0)):
                draw_crop(canvas, result, box, column_width - 6, 56)
                letter_box = 0, 56, column_width - 6, 72
                canvas.draw_rectangle(letter_box, color, line_width=0.5, edgecolor=FOREGROUND_COLOR)
                canvas.draw_text((column_width / 2 - 3, 64), letter, "center", get_text_color(color))
        for row, stage in enumerate(stages):
            with canvas.open_group((0, bars_top + row * row_height), data_step=row):
                canvas.draw_text((0, 8), truncate_text(f"{row + 1}. {stage.name}", PANEL_WIDTH))
                _draw_stacked_bar(canvas, clusters, weights[row])

    notes = format_missing_notes(result, [node])
    if is_multi_instance(result, node):
        notes.append(
            "Before the prediction, the objects share one softmax. Then each has an independent probability."
        )
    elif weights[-1].argmax() != 0 and not get_missing_reason(result, node):
        notes.append(
            "The prediction is A, though another object has more weight: overlapping boxes vote together,"
            " and a box that is assigned to another phrase is skipped."
        )
    return Panel("Each object's weight by step", bars_top + len(stages) * row_height - 6, draw, notes)


def _draw_stacked_bar(canvas: Canvas, clusters: Sequence[_Cluster], weights: np.ndarray) -> None:
    canvas.draw_rectangle((0, 17, PANEL_WIDTH, 35), FOREGROUND_COLOR, alpha=0.1)
    ends = PANEL_WIDTH * weights.cumsum()
    for (letter, color, _, _), weight, left, right in zip(clusters, weights, [0, *ends], ends, strict=False):
        label = f"{letter} {weight:.0%}"
        with canvas.open_group(tooltip=label, data_cluster=letter, data_value=weight):
            canvas.draw_rectangle((left, 17, right, 35), color, line_width=0.5, edgecolor=FOREGROUND_COLOR)
            if measure_text(label) + 4 < right - left:
                canvas.draw_text(((left + right) / 2, 26), label, "center", get_text_color(color))
