"""Writes all figures of one result to a directory, for `grounding predict --explain`."""

import re
from collections.abc import Iterator
from pathlib import Path

from grounding.result import Result
from grounding.visualization.box_annotations import MAX_DRAWN_PHRASES
from grounding.visualization.figure import Figure
from grounding.visualization.labels import rank_phrases


def write_explanations(result: Result, directory: Path) -> list[Path]:
    """Write PNG files such as `graph.png` and `0-man-scores.png`, replacing any with the same names."""
    return [figure.save(Path(directory) / f"{stem}.png") for stem, figure in _iterate_figures(result)]


def _iterate_figures(result: Result) -> Iterator[tuple[str, Figure]]:
    explanation = result.explanation
    yield "answer", result.plot()
    yield "graph", result.plot_graph()
    for phrase in sorted(rank_phrases(result)[:MAX_DRAWN_PHRASES]):
        noun = re.sub("[^a-z0-9]", "", explanation.graph.nodes[phrase].head)[:20] or "phrase"
        yield f"{phrase}-{noun}-scores", result.plot_scores(phrase)
        yield f"{phrase}-{noun}-heatmap", result.plot_heatmap(phrase)
        if not explanation.is_class_name[phrase]:
            yield f"{phrase}-{noun}-steps", result.plot_steps(phrase)
        if explanation.attention is not None:
            yield f"{phrase}-{noun}-attention", result.plot_attention(phrase)
        if explanation.propagation is not None:
            yield f"{phrase}-{noun}-propagation", result.plot_propagation(phrase)
