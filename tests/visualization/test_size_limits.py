"""Every figure has a bounded size for any input, and has a note on what it omits."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from grounding.visualization.figure import MAX_PNG_PIXELS
from helpers.figures import IMAGE_PATH, build_result, find_elements, parse_svg, plot_all_figures, read_text

pytestmark = pytest.mark.slow


def assert_size_bounded(figure):
    document = parse_svg(figure)
    assert len(figure.panels) <= 12 and len(list(document.iter())) < 5000
    assert float(document.get("width")) < 1100 and float(document.get("height")) < 2600


def sample_boxes(count):
    corners = np.random.default_rng(0).uniform(0, (570, 370), (count, 2))
    return np.hstack([corners, corners + 30])


def test_figures_are_bounded_for_128_related_phrases(grounder):
    result = grounder.ground(IMAGE_PATH, " near ".join(["a man"] * 128), threshold=0.0)
    assert len(result.phrases) == 128
    figures = plot_all_figures(result, 100)
    for figure in figures:
        assert_size_bounded(figure)
        if not figure.title.startswith(("Heat map", "How the model")):  # These show one phrase.
            assert any("Shows" in panel.note for panel in figure.panels), figure.title
    graph_panel = result.plot_graph(100).panels[0]
    assert find_elements(graph_panel, "data-phrase='100'") and find_elements(graph_panel, "data-object='100'")
    assert find_elements(result.plot_scores(100).panels[2], "data-phrase='100'")
    largest_figure = max(figures, key=lambda figure: len(figure.panels))
    assert np.prod(Image.open(io.BytesIO(largest_figure.to_png())).size) <= MAX_PNG_PIXELS


def test_figures_are_bounded_for_1500_phrases_with_three_found():
    result = build_result(
        *((f"name{index}", sample_boxes(1) if index > 1496 else []) for index in range(1500))
    )
    for figure in plot_all_figures(result, 700):
        assert_size_bounded(figure)
    image_panel, score_panel = result.plot().panels
    assert "and 1,493 more" in image_panel.note and "Shows 16 of 1,500 phrases." in score_panel.note
    assert all(f"name{index}" in read_text(score_panel) for index in (1497, 1498, 1499))


def test_figures_are_bounded_for_1500_phrases_with_100_boxes_each():
    boxes = sample_boxes(100)
    result = build_result(*((f"name{index}", boxes) for index in range(1500)))
    for figure in plot_all_figures(result):
        assert_size_bounded(figure)
    assert "of 150,000 boxes" in result.plot().panels[0].note
    assert "Shows 12 of 100 boxes." in result.plot_scores().panels[0].note


def test_plot_draws_all_100_boxes_of_one_phrase():
    panel = build_result(("birds", sample_boxes(100))).plot().panels[0]
    assert len(find_elements(panel, "class='gv-box'")) == 100 and "boxes" not in panel.note


@pytest.mark.parametrize("size", [(8, 8), (8, 900), (2400, 12), (8, 65535), (65535, 8), (300, 90)])
def test_figures_are_bounded_for_any_aspect_ratio(g3raphground, lspn, size):
    noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    # One test for both models, so that the image's windows are still in the embedding cache.
    for grounder in (g3raphground, lspn):
        result = grounder.ground(noise, "a cup on a saucer", threshold=0.0)
        for figure in plot_all_figures(result):
            assert_size_bounded(figure)
    assert result.annotate().size == (size if max(size) > 256 else (256, 256))
    assert result.plot_steps().to_png() and result.plot_scores().panels[0].to_pdf()


def test_figures_truncate_very_long_words():
    result = build_result(("W" * 2000, [(0, 0, 9, 9)]), ("a" + "\u0301" * 1900, []))
    for figure in plot_all_figures(replace(result, model="m" * 250)):
        assert_size_bounded(figure)
        assert "W" * 100 not in read_text(figure)
