import pytest

from grounding.visualization.figure import PANEL_WIDTH
from grounding.visualization.labels import build_labels
from helpers.figures import LEFT_BOX, build_result


def build_graph(texts):
    return build_result(*((text, [LEFT_BOX]) for text in texts)).explanation.graph


@pytest.mark.parametrize("width", [90, 130, 180])
def test_build_labels_keeps_the_distinguishing_word(width):
    adjectives = "red", "white", "striped"
    graph = build_graph(f"the young soccer player in the {adjective} shirt" for adjective in adjectives)
    for label, adjective in zip(build_labels(graph, range(3), width).values(), adjectives, strict=True):
        assert adjective in label and ("player" in label or width < 130) and len(label) < width / 5


def test_build_labels_gives_different_phrases_different_labels():
    graph = build_graph(f"{'x' * 60}{suffix} man" for suffix in "ab")
    assert len(set(build_labels(graph, range(2), PANEL_WIDTH / 3).values())) == 2
