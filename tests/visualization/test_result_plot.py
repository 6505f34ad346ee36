import numpy as np
import pytest
from PIL import Image

from grounding.visualization.result_plot import has_different_boxes
from helpers.figures import (
    LEFT_BOX,
    MIDDLE_BOX,
    RIGHT_BOX,
    build_result,
    draw_on_axes,
    plot_all_figures,
    read_text,
    read_values,
    read_values_by,
)


@pytest.mark.slow
def test_plot_heatmap_shows_the_heatmap_or_the_raw_weights(result):
    (panel,) = result.plot_heatmap(1, opacity=0.3).panels
    _, layer, _ = draw_on_axes(panel).images
    brightness = np.asarray(Image.fromarray(layer.get_array().data).convert("L").resize((600, 400)))
    assert layer.get_alpha() == 0.3 and 'opacity="0.3"' in panel.to_svg()
    assert np.corrcoef(brightness.ravel(), result.heatmap(1).ravel())[0, 1] > 0.99
    weights = result.explanation.weights[1]
    expected = {str(patch): weights[patch] for patch in np.flatnonzero(weights)}
    assert read_values_by(result.plot_heatmap(1, cells=True).panels[0], "data-cell") == pytest.approx(
        expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("switch_count", [1, 2, 3])
def test_plot_changes_shows_both_scores_and_a_what_if_has_every_figure(grounder, result, switch_count):
    after = grounder.what_if(result, off=list(grounder.switches)[3 - switch_count :])
    expected = [phrase.score for pair in zip(result.phrases, after.phrases, strict=True) for phrase in pair]
    assert read_values(result.plot_changes(after).panels[2]) == pytest.approx(expected)
    assert all(figure.panels for figure in plot_all_figures(after))


@pytest.mark.parametrize(
    ("old_boxes", "new_boxes", "remark", "is_different"),
    [
        ([(0, 0, 10, 10)], [(0, 0, 10, 8)], "IoU 0.80", False),
        ([(0, 0, 10, 10)], [(0, 0, 10, 5)], "IoU 0.50", True),
        ([LEFT_BOX, MIDDLE_BOX, RIGHT_BOX], [RIGHT_BOX, LEFT_BOX], "3 → 2 boxes, 2 kept", True),
        ([LEFT_BOX, RIGHT_BOX], [RIGHT_BOX, LEFT_BOX], "2 → 2 boxes, 2 kept", False),
        ([LEFT_BOX, LEFT_BOX], [LEFT_BOX, RIGHT_BOX], "2 → 2 boxes, 1 kept", True),
        ([LEFT_BOX, RIGHT_BOX], [(0, 100, 600, 300)], "2 → 1 boxes, 0 kept", True),
        ([LEFT_BOX], [], "now lost", True),
        ([], [LEFT_BOX], "now found", True),
        ([], [], "not found", False),
    ],
)
def test_plot_changes_matches_boxes_one_to_one(old_boxes, new_boxes, remark, is_different):
    before, after = build_result(("cups", old_boxes)), build_result(("cups", new_boxes))
    assert remark in read_text(before.plot_changes(after).panels[2])
    assert has_different_boxes(before.phrases[0], after.phrases[0]) is is_different


@pytest.mark.slow
def test_plot_changes_names_the_model_and_the_changes(grounder, result):
    switch, description = next(iter(grounder.switches.items()))
    after = grounder.what_if(result, cut=[(0, 1)], off=[switch])
    changes = f"Cut between “A cup of coffee” and “a spoon”. Switched off: {description.split(':')[0]}."
    for panel in result.plot_changes(after).panels[1:]:
        assert f"Model: {result.model}. {changes}" in read_text(panel)
