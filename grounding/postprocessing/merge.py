"""Merges the results of independent phrases, one on each line, into one `Result` for display."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from grounding.explanation import Explanation, Propagation
from grounding.language.graph import CaptionGraph
from grounding.language.validation import check_caption, check_phrase_count
from grounding.result import Result

_NODE_ARRAY_FIELDS = (
    *("backbone_scores", "candidates", "candidate_boxes", "backbone_shares", "scores", "instance_scores"),
    *("plural_scores", "count_scores", "presence", "certainty", "attention", "is_class_name"),
    *("noun_presence", "color_scores", "weights"),
)
_NODE_TUPLE_FIELDS = ("predicted_boxes", "box_scores", "color_claim_scores", "detections", "steps")


def split_lines(text: str) -> list[str]:
    """Return the stripped, non-blank lines, or raise `GroundingError` beyond the caption limits."""
    lines = [line.strip() for line in check_caption(text).splitlines() if line.strip()]
    check_phrase_count(len(lines))
    return lines


def merge_results(results: Sequence[Result]) -> Result:
    """Merge results for one image. The caption has one line for each, and relations keep their order."""
    if len(results) == 1:
        return results[0]
    offsets = list(accumulate((len(result.caption) + 1 for result in results[:-1]), initial=0))
    explanation = _merge_explanations([result.explanation for result in results], offsets)
    phrases = (phrase for result in results for phrase in result.raw_phrases)
    return replace(
        results[0],
        caption=explanation.graph.caption,
        raw_phrases=tuple(
            replace(phrase, start=node.start, end=node.end)
            for phrase, node in zip(phrases, explanation.graph.nodes, strict=False)
        ),
        relations=explanation.graph.asked_relations,
        claims=[
            replace(claim, start=claim.start + offset, end=claim.end + offset)
            for result, offset in zip(results, offsets, strict=True)
            for claim in result.claims
        ],
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
        explanation=explanation,
    )


def _merge_explanations(parts: Sequence[Explanation], offsets: Sequence[int]) -> Explanation:
    """`offsets` are the character offsets of the parts' captions in the merged caption."""
    graphs = [part.graph for part in parts]
    node_counts = [len(graph.nodes) for graph in graphs]
    # A graph lists its phrases before its context nodes, so the concatenated nodes are reordered.
    order = np.argsort(
        [node >= graph.asked for graph in graphs for node in range(len(graph.nodes))], kind="stable"
    )
    new_indices = np.split(order.argsort(), np.cumsum(node_counts)[:-1])

    def merge_node_arrays(sources: Sequence[object], name: str) -> np.ndarray | None:
        """Use zeros for a source that lacks the array."""
        arrays = [getattr(source, name, None) for source in sources]
        if (template := next((array for array in arrays if array is not None), None)) is None:
            return None
        filled = [
            np.zeros((count, *template.shape[1:]), template.dtype) if array is None else array
            for array, count in zip(arrays, node_counts, strict=True)
        ]
        return np.concatenate(filled)[order]

    fields: dict[str, Any] = {name: merge_node_arrays(parts, name) for name in _NODE_ARRAY_FIELDS}
    for name in _NODE_TUPLE_FIELDS:
        rows = [
            row for part in parts for row in getattr(part, name) or [np.empty((0, 2))] * len(part.graph.nodes)
        ]
        fields[name] = (
            tuple(rows[node] for node in order) if any(getattr(part, name) for part in parts) else None
        )
    if any(part.adjacency is not None for part in parts):
        fields["adjacency"] = np.zeros((len(order),) * 2, np.float32)
        for part, indices in zip(parts, new_indices, strict=True):
            fields["adjacency"][np.ix_(indices, indices)] = 0 if part.adjacency is None else part.adjacency
    if any(propagations := [part.propagation for part in parts]):
        maps: dict[str, Any] = {
            name: merge_node_arrays(propagations, name) for name in ("enhance", "relational", "combined")
        }
        edges = [indices[part.edges] for part, indices in zip(propagations, new_indices, strict=True) if part]
        fields["propagation"] = Propagation(
            **maps,
            edges=np.concatenate(edges),
            to_subject=_concatenate_optional([part.to_subject for part in propagations if part]),
            to_object=_concatenate_optional([part.to_object for part in propagations if part]),
        )
    return replace(
        parts[0],
        graph=_merge_graphs(graphs, offsets, order, new_indices),
        line_indices=np.repeat(range(len(parts)), node_counts)[order],
        off=frozenset().union(*(part.off for part in parts)),
        relation_scores=_concatenate_optional([part.relation_scores for part in parts]),
        modifier_logits={
            (start + offset, end + offset): logit
            for part, offset in zip(parts, offsets, strict=True)
            for (start, end), logit in (part.modifier_logits or {}).items()
        },
        **fields,
    )


def _concatenate_optional(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None


def _merge_graphs(
    graphs: Sequence[CaptionGraph],
    offsets: Sequence[int],
    order: np.ndarray,
    new_indices: Sequence[np.ndarray],
) -> CaptionGraph:
    nodes = [
        node.shift_spans(offset)
        for graph, offset in zip(graphs, offsets, strict=True)
        for node in graph.nodes
    ]
    relations = tuple(
        replace(edge, subject=int(indices[edge.subject]), object=int(indices[edge.object]))
        for graph, indices in zip(graphs, new_indices, strict=True)
        for edge in graph.relations
    )
    caption, phrase_count = "\n".join(graph.caption for graph in graphs), sum(graph.asked for graph in graphs)
    return CaptionGraph(caption, tuple(nodes[node] for node in order), relations, phrase_count)
