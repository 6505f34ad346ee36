import numpy as np
import pytest

from grounding import GroundingError
from grounding.visualization.instances import get_final_scores
from grounding.visualization.style import ColorScale
from helpers.figures import (
    CAPTION,
    IMAGE_PATH,
    approximate_inferno,
    draw_on_axes,
    find_elements,
    read_map_color,
    read_text,
    read_values_by,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def g3raphground_result(g3raphground):
    return g3raphground.ground(IMAGE_PATH, CAPTION, threshold=0.0)


@pytest.fixture(scope="module")
def lspn_result(lspn):
    return lspn.ground(IMAGE_PATH, CAPTION, threshold=0.0)


def get_alphas_by_region(explanation):
    return dict(zip(explanation.candidates.flat, explanation.attention.flat, strict=True))


def assert_raw_map_shows(panel, result, patches, values, is_scaled_from_zero=False):
    scale = ColorScale.from_values_and_zero(values) if is_scaled_from_zero else ColorScale.from_values(values)
    expected = dict(zip(map(str, patches), values, strict=True))
    assert read_values_by(panel, "data-cell") == pytest.approx(expected, abs=1e-6)
    for index in (values.argmin(), values.argmax()):
        center = result.explanation.patch_boxes[patches[index]].reshape(2, 2).mean(0)
        assert read_map_color(panel, result, *center) == approximate_inferno(scale.normalize(values)[index])


def test_plot_attention_shows_alpha_and_the_edge_weights(g3raphground_result):
    result, explanation = g3raphground_result, g3raphground_result.explanation
    _, patch_panel, box_panel, _, adjacency_panel = result.plot_attention(1, cells=True).panels
    alphas = get_alphas_by_region(explanation)
    values = np.array(list(alphas.values()))
    assert_raw_map_shows(patch_panel, result, list(alphas), values, is_scaled_from_zero=True)
    top_region_center = explanation.region_boxes[max(alphas, key=alphas.get)].reshape(2, 2).mean(0)
    assert read_map_color(box_panel, result, *top_region_center) == approximate_inferno(1)
    adjacency = np.zeros_like(explanation.adjacency)
    for entry in find_elements(adjacency_panel):
        adjacency[int(entry.get("data-node")), int(entry.get("data-column"))] = entry.get("data-value")
    assert adjacency == pytest.approx(explanation.adjacency)


def test_plot_attention_scales_nodes_and_edges_by_alpha(g3raphground, g3raphground_result):
    figure = g3raphground_result.plot_attention(1)
    graph_panel, alphas = figure.panels[0], get_alphas_by_region(g3raphground_result.explanation)
    assert "α is one map for the whole caption" in figure.description
    expected = {str(region): alpha for region, alpha in alphas.items()}
    assert read_values_by(graph_panel, "data-cell") == pytest.approx(expected)
    circles = draw_on_axes(graph_panel).patches[0].get_path().vertices.reshape(len(alphas), -1, 2)
    squared_diameters = np.ptp(circles[:10, :, 0], axis=1) ** 2
    top_alphas = np.array(sorted(alphas.values(), reverse=True)[:10])
    assert squared_diameters == pytest.approx(top_alphas.clip(min=0.018) * 144, rel=0.02)
    for edge in find_elements(graph_panel, "data-from"):
        line_width = float(edge.find(".//{*}path").get("stroke-width", 1))
        assert line_width == pytest.approx(1.25 * alphas[int(edge.get("data-from"))], abs=1e-4)
    ablated_figure = g3raphground.what_if(g3raphground_result, off=["visual_graph"]).plot_attention()
    assert find_elements(figure, "data-from") and not find_elements(ablated_figure, "data-from")
    assert "passes no messages" in read_text(ablated_figure)


def test_plot_propagation_shows_the_gates_confidence_and_messages(lspn_result):
    result, candidates = lspn_result, lspn_result.explanation.candidates
    propagation = result.explanation.propagation
    subject, target = propagation.edges[0]
    panels = result.plot_propagation(subject, cells=True).panels
    gates = propagation.enhance, propagation.relational, propagation.combined
    for panel, values in zip(panels, gates, strict=False):
        assert_raw_map_shows(panel, result, candidates[subject], values[subject])
    final_scores = get_final_scores(result, subject)
    assert_raw_map_shows(panels[3], result, candidates[subject], final_scores, is_scaled_from_zero=True)
    assert_raw_map_shows(panels[4], result, candidates[subject], propagation.to_subject[0])
    assert_raw_map_shows(panels[5], result, candidates[target], propagation.to_object[0])
    assert len(panels) == 4 + 2 * (propagation.edges == subject).sum()


def test_each_figure_rejects_the_other_model(g3raphground_result, lspn_result):
    with pytest.raises(GroundingError, match="no propagation"):
        g3raphground_result.plot_propagation()
    with pytest.raises(GroundingError, match="no attention"):
        lspn_result.plot_attention()
