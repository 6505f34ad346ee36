"""Figures of each graph network's messages: G³raphGround's attention, and LSPN's propagation maps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from grounding.errors import GroundingError
from grounding.explanation import Explanation, Propagation
from grounding.result import Result
from grounding.visualization.canvas import Canvas
from grounding.visualization.figure import Figure, Panel
from grounding.visualization.instances import find_group_candidates, get_final_scores, is_multi_instance
from grounding.visualization.labels import (
    build_labels,
    check_phrase,
    format_limit_note,
    format_missing_notes,
    format_subtitle,
    get_node_color,
    get_node_window,
    quote_phrase,
    quote_with_status,
)
from grounding.visualization.panels import (
    COLUMN_WIDTH,
    MAX_COLUMNS,
    MAX_ROWS,
    add_patch_tooltips,
    build_map_panel,
    build_matrix_panel,
    build_patch_panel,
    build_weights_panel,
    format_group_note,
    get_display_size,
    rasterize_boxes,
)
from grounding.visualization.style import ColorScale, Overlay, get_phrase_color, get_text_color
from grounding.visualization.text_layout import measure_text, truncate_text

_MAX_REGIONS, _MAX_LINKED_REGIONS, _MAX_SENDERS, _MAX_MESSAGES = 400, 7, 10, 8
_MIN_NODE_RADIUS, _MAX_NODE_RADIUS, _MAX_EDGE_WIDTH = 0.8, 6, 2.5
"""In points. The maxima are at α = 1."""
_EDGE_COLOR = "#FCD34D"


class _Message(NamedTuple):
    edge_label: str
    sender: int
    receiver: int
    values: np.ndarray
    """(K,) over the receiver's candidates."""


def plot_attention(result: Result, phrase: int, overlay: Overlay) -> Figure:
    """Plot G³raphGround's visual graph (Eq. 4), attention α (Eq. 5, Fig. 3) and edge weights A (Eq. 2)."""
    explanation, phrase = result.explanation, check_phrase(result, phrase)
    if explanation.attention is None:
        raise GroundingError(
            f"This result of '{result.model}' used no visual graph, and so has no attention."
        )
    regions, alphas = _get_region_attention(explanation, phrase)
    scale = ColorScale.from_values_and_zero(alphas)
    box_map = rasterize_boxes(result, explanation.region_boxes[regions], alphas)
    scope = "the whole caption" if explanation.line_indices is None else "the phrase's line"
    panels = [
        _build_visual_graph_panel(result, phrase, overlay.opacity),
        build_patch_panel(f"Attention α for {scope}", result, regions, alphas, None, overlay, scale=scale),
        build_map_panel("α on each region's predicted box", result, box_map, None, scale, overlay.opacity),
        _build_incoming_edges_panel(result, phrase, overlay.opacity),
    ]
    if explanation.adjacency is not None and len(explanation.adjacency) > 1:
        panels.append(_build_adjacency_panel(result, explanation.adjacency, phrase))
    return Figure(
        "The visual graph and its attention",
        f"α is one map for {scope}, not one for each phrase. The regions are the candidates of all its"
        " phrases. Each sends the same message to all others, scaled by its α. Where maps or boxes overlap,"
        " the highest α is shown. Phrases also pass messages, along edges with learned weights A.",
        panels,
        format_subtitle(result, phrase),
    )


def _get_region_attention(explanation: Explanation, node: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the regions in the visual graph of the node's caption, and their α, in descending order."""
    assert explanation.attention is not None
    line_indices = explanation.line_indices
    rows = slice(None) if line_indices is None else line_indices == line_indices[node]
    regions, first_indices = np.unique(explanation.candidates[rows], return_index=True)
    alphas = explanation.attention[rows].ravel()[first_indices]
    order = (-alphas).argsort(kind="stable")
    return regions[order], alphas[order]


def _build_visual_graph_panel(result: Result, phrase: int, opacity: float) -> Panel:
    regions, alphas = _get_region_attention(result.explanation, phrase)
    linked_count = min(_MAX_LINKED_REGIONS, len(regions))

    def draw_edges(canvas: Canvas, centers: np.ndarray) -> None:
        for sender, receiver in permutations(range(linked_count), 2):
            with canvas.open_group(data_from=regions[sender], data_to=regions[receiver]):
                points = [tuple(centers[sender]), tuple(centers[[sender, receiver]].mean(0))]
                canvas.draw_line(points, _EDGE_COLOR, 0.5 * _MAX_EDGE_WIDTH * alphas[sender])

    edge_note = (
        f"Each node is drawn at its patch, with an area proportional to α. All {len(regions):,} regions are"
        f" connected. Edges are drawn among the top {linked_count}, and each half is as wide as its"
        " region's α."
    )
    return _build_region_graph_panel("The visual graph", result, phrase, None, draw_edges, edge_note, opacity)


def _build_incoming_edges_panel(result: Result, phrase: int, opacity: float) -> Panel:
    """Show the strongest messages to the phrase's best candidate."""
    explanation = result.explanation
    regions, alphas = _get_region_attention(explanation, phrase)
    best_region = explanation.candidates[phrase, get_final_scores(result, phrase).argmax()]
    receiver = int((regions == best_region).argmax())
    all_senders = np.delete(np.arange(len(regions)), receiver)
    senders = all_senders[:_MAX_SENDERS]

    def draw_edges(canvas: Canvas, centers: np.ndarray) -> None:
        for sender in senders:
            direction = centers[receiver] - centers[sender]
            length = np.linalg.norm(direction)
            if length > _MAX_NODE_RADIUS + 8:
                tip = centers[receiver] - direction * _MAX_NODE_RADIUS / length
                points, line_width = [tuple(centers[sender]), tuple(tip)], _MAX_EDGE_WIDTH * alphas[sender]
                with canvas.open_group(data_from=regions[sender], data_to=regions[receiver]):
                    canvas.draw_line(points, _EDGE_COLOR, line_width, has_arrowhead=True)

    fraction = alphas[senders].sum() / max(alphas[all_senders].sum(), 1e-12)
    edge_note = (
        f"The top {len(senders)} of {len(all_senders):,} senders have {fraction:.0%} of their total α."
    )
    title = f"Messages to the best region of {quote_phrase(explanation.graph, phrase)}"
    panel = _build_region_graph_panel(title, result, phrase, receiver, draw_edges, edge_note, opacity)
    return replace(panel, notes=[*format_missing_notes(result, [phrase]), *panel.notes])


def _build_region_graph_panel(
    title: str,
    result: Result,
    phrase: int,
    highlighted_index: int | None,
    draw_edges: Callable[[Canvas, np.ndarray], None],
    edge_note: str,
    opacity: float,
) -> Panel:
    """Draw the regions as nodes over the dimmed image. `draw_edges` gets their (n, 2) centers."""
    explanation, (width, height) = result.explanation, get_display_size(result)
    regions, alphas = _get_region_attention(explanation, phrase)
    patch_boxes = explanation.patch_boxes[regions] * width / result.width
    centers = patch_boxes.reshape(-1, 2, 2).mean(1)
    radii = np.maximum(_MAX_NODE_RADIUS * np.sqrt(alphas), _MIN_NODE_RADIUS)
    has_edges = "visual_graph" not in explanation.off

    def draw(canvas: Canvas) -> None:
        canvas.draw_image(result.image, (0, 0, width, height))
        with canvas.open_group(class_="gv-map"):
            canvas.draw_pixels(np.zeros((1, 1, 3), np.uint8), (0, 0, width, height), opacity)
        if has_edges:
            with canvas.open_group(class_="gv-flows"):
                draw_edges(canvas, centers)
        canvas.draw_circles(centers[:_MAX_REGIONS], radii[:_MAX_REGIONS], "white", "gv-nodes")
        if highlighted_index is not None:
            radius = radii[highlighted_index, None].clip(min=3)
            canvas.draw_circles(centers[highlighted_index, None], radius, get_phrase_color(phrase))
        add_patch_tooltips(canvas, patch_boxes, regions, alphas)

    notes = [
        edge_note if has_edges else "The visual graph is switched off, so it passes no messages.",
        format_limit_note(_MAX_REGIONS, len(regions), "regions"),
    ]
    return Panel(title, max(1, height), draw, notes, result.width / width, is_map=True)


def _build_adjacency_panel(result: Result, adjacency: np.ndarray, phrase: int) -> Panel:
    """Show the (P, P) edge weights A; for a long caption, those of the nodes around `phrase`."""
    graph = result.explanation.graph
    rows, columns = get_node_window(graph, phrase, MAX_ROWS), get_node_window(graph, phrase, MAX_COLUMNS)
    labels = build_labels(graph, columns, 90)
    header_height = max(map(measure_text, labels.values())) + 10

    def draw_header(canvas: Canvas, column: int) -> None:
        node = columns[column]
        color, position = get_node_color(graph, node), (COLUMN_WIDTH / 2 + 3, header_height - 9)
        rotation: dict[str, Any] = {"rotation": 90, "rotation_mode": "anchor"}
        with canvas.open_group(tooltip=graph.nodes[node].text):
            canvas.draw_rectangle((4, 0, COLUMN_WIDTH - 6, header_height), color, radius=5)
            canvas.draw_text(position, labels[node], color=get_text_color(color), **rotation)

    weights = np.where(np.eye(len(adjacency), dtype=bool), np.nan, adjacency)[np.ix_(rows, columns)]
    notes = [format_limit_note(len(columns), len(adjacency), "columns")]
    title = "Edge weights between the phrases (A)"
    return build_matrix_panel(title, result, rows, weights, draw_header, header_height, notes)


def plot_propagation(result: Result, phrase: int, overlay: Overlay) -> Figure:
    """Plot LSPN's maps S, R and C (Eq. 4 and 5), its messages (Eq. 6) and its confidence (Eq. 7)."""
    explanation, phrase = result.explanation, check_phrase(result, phrase)
    propagation = explanation.propagation
    if propagation is None:
        raise GroundingError(f"This result of '{result.model}' has no propagation maps.")
    name = quote_phrase(explanation.graph, phrase)
    if propagation.relational[phrase].any():
        relational_title = f"The relation gate for {name} (R)"
    else:
        relational_title = f"No relation sends {name} a message, so R is zero"
    gates = {
        f"The phrase gate for {name} (S)": propagation.enhance[phrase],
        relational_title: propagation.relational[phrase],
        f"The combined gate for {name} (C)": propagation.combined[phrase],
    }
    panels = [_build_candidate_map(title, result, phrase, values, overlay) for title, values in gates.items()]
    confidence = (
        "each patch's instance probability" if is_multi_instance(result, phrase) else "the final scores"
    )
    panels.append(build_weights_panel(f"Confidence for {name}: {confidence}", result, phrase, overlay))
    messages = list(_iterate_messages(explanation, propagation, phrase))
    for edge_label, sender, receiver, values in messages[:_MAX_MESSAGES]:
        sender_name, receiver_name = (
            quote_with_status(result, sender),
            quote_phrase(explanation.graph, receiver),
        )
        title = f"Message from {sender_name} to {receiver_name} ({edge_label})"
        panels.append(_build_candidate_map(title, result, receiver, values, overlay))
    limit_note = format_limit_note(
        _MAX_MESSAGES, len(messages), "messages: relations first, then the nearest similar phrases"
    )
    panels[-1] = replace(panels[-1], notes=[*panels[-1].notes, limit_note])
    return Figure(
        f"How relations steer {quote_with_status(result, phrase)}",
        "LSPN gates the image features by the phrase (S) and by the messages along its relations (R), only"
        f" at the phrase's {explanation.candidates.shape[1]} candidate patches. S, R, C and the messages are"
        " channel means at the last step. Each panel has a separate color scale. Where patches attend to"
        " the same location, the highest value is shown.",
        panels,
        format_subtitle(result, phrase),
    )


def _build_candidate_map(
    title: str, result: Result, node: int, values: np.ndarray, overlay: Overlay
) -> Panel:
    """Map (K,) `values` of the node's candidates. Only a raw map includes the group boxes."""
    keep_mask = ~find_group_candidates(result, node) | overlay.is_raw
    patches = result.explanation.candidates[node, keep_mask]
    panel = build_patch_panel(title, result, patches, values[keep_mask], node, overlay)
    return replace(panel, notes=[*panel.notes, format_group_note(keep_mask)])


def _iterate_messages(explanation: Explanation, propagation: Propagation, phrase: int) -> Iterator[_Message]:
    """Yield the messages to and from `phrase`: along relations first, then by distance in the caption."""
    relation_texts = {(edge.subject, edge.object): edge.text for edge in explanation.graph.relations}
    edge_indices = np.flatnonzero((propagation.edges == phrase).any(1))
    edges = {index: tuple(propagation.edges[index].tolist()) for index in edge_indices}
    for index in sorted(edges, key=lambda index: (edges[index] not in relation_texts, np.ptp(edges[index]))):
        subject, target = edges[index]
        label = truncate_text(relation_texts.get((subject, target), "similar, no relation"), 150)
        if propagation.to_subject is not None:
            yield _Message(label, target, subject, propagation.to_subject[index])
        if propagation.to_object is not None:
            yield _Message(label, subject, target, propagation.to_object[index])
