import numpy as np
import pytest

from grounding.visualization.fusion_scores import select_matrix_regions
from helpers.figures import (
    LEFT_BOX,
    MIDDLE_BOX,
    RIGHT_BOX,
    build_result,
    find_elements,
    keep_best_boxes,
    read_values,
    read_values_by,
    replace_explanation,
)


def read_point_scores(result, x, y):
    return read_values_by(result.plot_place(x, y).panels[1], "data-name")


@pytest.mark.slow
def test_plot_scores_shows_the_model_outputs(result):
    result = keep_best_boxes(result)
    explanation = result.explanation
    candidate_panel, confidence_panel, matrix_panel = result.plot_scores(1).panels
    rows = find_elements(candidate_panel, "data-candidate")
    candidates = [int(row.get("data-candidate")) for row in rows]
    assert candidates[0] == explanation.scores[1].argmax()
    assert explanation.backbone_shares[1].argmax() in candidates
    for row, candidate in zip(rows, candidates, strict=True):
        expected = [explanation.backbone_shares[1, candidate], explanation.scores[1, candidate]]
        values = [float(bar.get("data-value")) for bar in row.findall(".//*[@data-value]")]
        assert values == pytest.approx(expected)

    bars = read_values_by(confidence_panel, "data-name")
    assert bars["plural (β)"] == pytest.approx(explanation.plural_scores[1])
    assert bars["one box"] == pytest.approx(explanation.count_scores[1, 0])
    assert bars["one box"] + bars["two boxes"] + bars["more"] == pytest.approx(1, abs=1e-4)
    assert bars["presence"] * bars["localization"] == pytest.approx(result.phrases[1].score, abs=1e-5)

    regions, entries = select_matrix_regions(result, 1), find_elements(matrix_panel)
    best_regions = explanation.candidates[range(len(explanation.scores)), explanation.scores.argmax(1)]
    assert set(best_regions) <= set(regions)
    assert len(entries) == np.isin(explanation.candidates, regions).sum()
    for entry in entries:
        node, region = int(entry.get("data-node")), regions[int(entry.get("data-column"))]
        expected = explanation.scores[node, explanation.candidates[node] == region]
        assert [float(entry.get("data-value"))] == pytest.approx(expected)


def test_plot_place_sums_the_candidates_that_contain_the_point():
    result, (x, y) = build_result(("a cup", [MIDDLE_BOX])), (300, 150)
    explanation = result.explanation
    candidates = zip(explanation.candidate_boxes[0], explanation.scores[0], strict=True)
    total = sum(score for (x1, y1, x2, y2), score in candidates if x1 <= x <= x2 and y1 <= y <= y2)
    final_score = read_point_scores(result, x, y)["final"]
    assert 0 < final_score == pytest.approx(explanation.presence[0] * total, abs=1e-5)


def test_scores_of_a_plural_are_those_of_its_instances():
    """The best single box encloses both instances, as it does for real plurals."""
    result = build_result(("two cups", [LEFT_BOX, RIGHT_BOX]))
    explanation = result.explanation
    region_boxes = np.ones_like(explanation.region_boxes)
    region_boxes[explanation.candidates[0, :4]] = (0, 100, 600, 300), RIGHT_BOX, LEFT_BOX, LEFT_BOX
    scores, instance_scores = np.zeros((2, *explanation.scores.shape))
    scores[0, 0], instance_scores[0, :4] = 1, (0.01, 0.7, 0.2, 0.9)
    result = replace_explanation(
        result,
        scores=scores,
        instance_scores=instance_scores,
        region_boxes=region_boxes,
        candidate_boxes=region_boxes[explanation.candidates],
        presence=np.ones(1),
    )

    crop_panel, _, matrix_panel = result.plot_scores().panels
    assert read_values(crop_panel, "data-name='final'") == [0.9, 0.7]
    assert read_values(matrix_panel) == [0.9, 0.7]
    assert read_point_scores(result, 300, 200) == {"final": 0, "backbone": 0}
    assert read_point_scores(result, 550, 200)["final"] == 0.7
