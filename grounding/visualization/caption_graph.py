"""The figure of the parsed caption. Each node and each edge label has a row, so nothing overlaps."""

import math
from collections.abc import Sequence

import networkx as nx

from grounding.language.graph import CaptionGraph, Relation
from grounding.result import Result
from grounding.visualization.canvas import Canvas
from grounding.visualization.figure import LINE_HEIGHT, PANEL_WIDTH, Figure, Panel
from grounding.visualization.labels import (
    build_labels,
    check_phrase,
    format_limit_note,
    format_missing_notes,
    format_subtitle,
    get_node_color,
)
from grounding.visualization.panels import CHIP_HEIGHT, CHIP_PADDING, MAX_ROWS, build_result_panel, draw_chip
from grounding.visualization.text_layout import truncate_text

_MAX_EDGES = 24
_INDENT, _MAX_TOTAL_INDENT = 36, 200


def plot_graph(result: Result, phrase: int = 0) -> Figure:
    graph, phrase = result.explanation.graph, check_phrase(result, phrase)
    description = (
        "The parser splits the caption into phrases and relations. Arrows run from subject to object."
    )
    if len(graph.nodes) > graph.asked:
        description += " Gray phrases are context: they are inputs of the model, but not in the result."
    panels = [_build_graph_panel(result, phrase), build_result_panel("The same phrases in the image", result)]
    return Figure("How the caption was read", description, panels, format_subtitle(result))


def _select_nearest_nodes(graph: CaptionGraph, phrase: int) -> list[int]:
    """Return up to `MAX_ROWS` nodes: those fewest edges from `phrase`, then those nearest in the caption."""
    distances = nx.shortest_path_length(graph.to_networkx().to_undirected(as_view=True), phrase)
    nodes = sorted(
        range(len(graph.nodes)), key=lambda node: (distances.get(node, math.inf), abs(node - phrase))
    )
    return sorted(nodes[:MAX_ROWS])


def _sort_topologically(graph: CaptionGraph, nodes: Sequence[int], edges: Sequence[Relation]) -> list[int]:
    """Put subjects before their objects. Ties, and the nodes of a cycle, are in caption order."""
    digraph = nx.DiGraph((edge.subject, edge.object) for edge in edges)
    digraph.add_nodes_from(nodes)
    components = nx.condensation(digraph)
    members = {
        component: sorted(component_nodes, key=lambda node: graph.nodes[node].core)
        for component, component_nodes in components.nodes("members")
    }
    order = nx.lexicographical_topological_sort(
        components, lambda component: graph.nodes[members[component][0]].core
    )
    return [node for component in order for node in members[component]]


def _assign_columns(row_count: int, row_spans: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Map each row to a column to the right of every row whose edge passes it or ends at it."""
    constraints = nx.DiGraph(
        (upper, row) for upper, lower in row_spans for row in range(upper + 1, lower + 1)
    )
    constraints.add_nodes_from(range(row_count))
    return {
        row: column for column, rows in enumerate(nx.topological_generations(constraints)) for row in rows
    }


def _build_graph_panel(result: Result, phrase: int) -> Panel:
    """Route each edge down from its upper node, right, and down again into its lower node."""
    graph = result.explanation.graph
    nodes = _select_nearest_nodes(graph, phrase)
    edges = [
        edge
        for edge in graph.relations
        if edge.subject in nodes and edge.object in nodes and edge.subject != edge.object
    ][:_MAX_EDGES]
    row_nodes = _sort_topologically(graph, nodes, edges)
    edge_rows = [(row_nodes.index(edge.subject), row_nodes.index(edge.object)) for edge in edges]
    row_spans = [(min(rows), max(rows)) for rows in edge_rows]
    columns = _assign_columns(len(row_nodes), row_spans)
    indent = min(_INDENT, _MAX_TOTAL_INDENT / max(1, *columns.values()))
    labels = build_labels(graph, row_nodes, PANEL_WIDTH - indent * max(columns.values()) - CHIP_PADDING)

    row_tops, bend_heights, y = [], {}, 0
    for row in range(len(row_nodes)):
        arriving_edges = [index for index, (_, lower) in enumerate(row_spans) if lower == row]
        for index in sorted(arriving_edges, key=lambda index: -columns[row_spans[index][0]]):
            bend_heights[index] = y + LINE_HEIGHT / 2
            y += LINE_HEIGHT
        if arriving_edges:
            y += 4
        row_tops.append(y)
        y += CHIP_HEIGHT + 6

    def draw(canvas: Canvas) -> None:
        for index, (edge, (upper, lower)) in enumerate(zip(edges, row_spans, strict=True)):
            x1, x2, bend_y = indent * columns[upper] + 7, indent * columns[lower] + 16, bend_heights[index]
            path = [(x1, row_tops[upper] + CHIP_HEIGHT), (x1, bend_y), (x2, bend_y), (x2, row_tops[lower])]
            if row_nodes[upper] != edge.subject:
                path.reverse()
            with canvas.open_group(tooltip=edge.text, data_subject=edge.subject, data_object=edge.object):
                canvas.draw_line(path, get_node_color(graph, edge.subject), 1.5, has_arrowhead=True)
                canvas.draw_text((x2 + 8, bend_y), truncate_text(edge.text, PANEL_WIDTH - x2 - 8))
        for row, node in enumerate(row_nodes):
            draw_chip(canvas, result, node, labels[node], (indent * columns[row], row_tops[row]))

    relation_count = len(graph.relations)
    notes = [
        *format_missing_notes(result, nodes),
        format_limit_note(len(nodes), len(graph.nodes), "phrases"),
        format_limit_note(len(edges), relation_count, "relations"),
    ]
    title = f"{relation_count or 'No'} {'relation' if relation_count == 1 else 'relations'}"
    return Panel(title, y - 6, draw, notes)
