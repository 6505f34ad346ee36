import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from grounding import Relation
from helpers.figures import (
    CAPTION,
    IMAGE_PATH,
    LEFT_BOX,
    build_result,
    find_elements,
    is_overlapping,
    parse_svg,
    replace_explanation,
)

LONG_CAPTION = (
    "A cup of coffee with foam and a spoon with a handle lie on a saucer on a table near a window, "
    "while a man in a hat and a woman with a bag watch a dog chase a ball in a park."
)


def parse_path_points(path):
    return np.float64(re.findall(r"-?[\d.]+", path.get("d"))).reshape(-1, 2)


def assert_graph_drawn(result):
    """Assert that all nodes and edges are drawn, arrows end at their objects, and no line crosses a chip."""
    graph, panel = result.explanation.graph, result.plot_graph().panels[0]
    chips = {}
    for element in find_elements(panel, "data-phrase"):
        points = parse_path_points(element.find(".//{*}path"))
        chips[int(element.get("data-phrase"))] = np.r_[points.min(0), points.max(0)]
    assert sorted(chips) == list(range(graph.asked))
    assert not any(is_overlapping(*pair) for pair in itertools.combinations(chips.values(), 2))
    assert max(chip[2] for chip in chips.values()) <= float(parse_svg(panel).get("width"))
    edges = []
    for element in find_elements(panel, "data-subject"):
        subject, target = int(element.get("data-subject")), int(element.get("data-object"))
        edges.append((subject, target, element.findtext(".//{*}text")))
        arrowhead, line = map(parse_path_points, element.findall(".//{*}path"))
        for point, node in ((line[0], subject), (arrowhead[0], target)):
            assert is_overlapping(np.r_[point - 2, point + 2], chips[node])
        for point in np.linspace(line[:-1], line[1:], 30)[3:-3].reshape(-1, 2):
            assert not any(is_overlapping(np.r_[point - 0.1, point + 0.1], chip) for chip in chips.values())
    assert sorted(edges) == sorted((edge.subject, edge.object, edge.text) for edge in graph.relations)


@pytest.mark.slow
@pytest.mark.parametrize("caption", ["a cup", CAPTION, LONG_CAPTION], ids=["one", "three", "long"])
def test_plot_graph_draws_every_node_and_edge_without_overlap(lspn, caption):
    assert_graph_drawn(lspn.ground(IMAGE_PATH, caption))


def test_plot_graph_draws_cycles_and_backward_edges():
    result = build_result(*((text, [LEFT_BOX]) for text in ("a cat", "a dog", "a man", "a hat")))
    edges = Relation(0, 1, "sees"), Relation(1, 0, "chases"), Relation(3, 2, "on"), Relation(3, 0, "near")
    assert_graph_drawn(replace_explanation(result, graph=replace(result.explanation.graph, relations=edges)))
