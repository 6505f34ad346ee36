import re

import numpy as np
import pytest

from grounding import Request
from grounding.visualization.instances import find_group_candidates
from grounding.visualization.steps import build_stages
from helpers.figures import (
    CAPTION,
    IMAGE_PATH,
    find_elements,
    read_text,
    read_values,
    replace_explanation,
    replace_phrases,
)

pytestmark = pytest.mark.slow

LEFT_BOX, RIGHT_BOX = (0, 100, 200, 300), (400, 100, 600, 300)


def test_plot_steps_shows_weight_moving_between_clusters(result):
    shape = result.explanation.candidate_boxes.shape
    boxes = np.broadcast_to([LEFT_BOX, LEFT_BOX, RIGHT_BOX, RIGHT_BOX] * 8, shape).astype(float)
    right_weights = 0.1, 0.2, 0.3, 0.6, 0.9
    weights = np.array([np.tile([1 - right, 1 - right, right, right], 8) / 16 for right in right_weights])
    first_weights, last_weights = (np.tile(weights[index], (len(boxes), 1)) for index in (0, -1))
    result = replace_explanation(
        replace_phrases(result, boxes=[RIGHT_BOX]),
        candidate_boxes=boxes,
        backbone_shares=first_weights,
        steps=(weights[1:4],) * 3,
        scores=last_weights,
    )
    *map_panels, chart = result.plot_steps(1).panels
    percentages = [re.search(r"\bA (\d+%)", read_text(panel))[1] for panel in map_panels]
    assert percentages == ["10%", "20%", "30%", "60%", "90%"]
    assert read_values(chart, "data-cluster='B'") == pytest.approx([0.9, 0.8, 0.7, 0.4, 0.1])
    assert "words alone" in map_panels[0].title and "the prediction" in map_panels[-1].title
    assert not chart.note
    outvoted_result = replace_explanation(result, scores=first_weights)
    assert "another object has more weight" in outvoted_result.plot_steps(1).panels[-1].note


def test_smooth_maps_of_a_plural_omit_group_boxes(result):
    explanation = result.explanation
    region_boxes = np.full_like(explanation.region_boxes, (280, 0, 320, 40))
    region_boxes[explanation.candidates[0, :3]] = (0, 100, 600, 300), LEFT_BOX, RIGHT_BOX
    scores = np.zeros_like(explanation.scores)
    scores[:, :3] = 0.96, 0.03, 0.01
    result = replace_explanation(result, region_boxes=region_boxes, scores=scores)
    result = replace_phrases(result, boxes=[LEFT_BOX, RIGHT_BOX], box_scores=[1, 1])
    assert np.flatnonzero(find_group_candidates(result, 0)).tolist() == [0]
    last_stage_panel = result.plot_steps().panels[-3]
    assert "Shows 31 of 32 candidates" in last_stage_panel.note
    labels = find_elements(last_stage_panel, "data-weight")
    assert {0.75, 0.25} <= {round(float(label.get("data-weight")), 4) for label in labels}
    if explanation.propagation is not None:
        assert "Shows 31 of 32 candidates" in result.plot_propagation().panels[0].note
        assert len(find_elements(result.plot_propagation(cells=True).panels[0], "data-cell")) == 32


def test_build_stages_names_a_relation_at_the_first_stage_that_it_affects(grounder):
    result = grounder.ground(IMAGE_PATH, "a spoon beside a cup")
    explanation = result.explanation
    stages = build_stages(explanation, 0)
    assert np.array_equal(stages[-1].weights, explanation.scores[0])
    assert ["“beside”" in stage.description for stage in stages] == [False, False, False, True, False]
    (ablated,) = grounder._pipeline.run([result.image], [explanation.graph], "", off=frozenset(["relations"]))
    ablated_stages = build_stages(ablated.explanation, 0)
    pairs = zip(stages, ablated_stages, strict=True)
    is_unchanged = [np.array_equal(stage.weights, ablated_stage.weights) for stage, ablated_stage in pairs]
    assert is_unchanged == [True, True, True, False, False]
    assert not any("“beside”" in stage.description for stage in ablated_stages)


def test_build_stages_omits_disabled_components_and_cut_messages(grounder, result):
    for switch in grounder.switches:
        stages = build_stages(grounder.what_if(result, off=[switch]).explanation, 1)
        assert not any(switch.replace("_", " ") in stage.name for stage in stages)
    message_pattern = re.compile("scored for|come from|receive the other")
    assert any(message_pattern.search(stage.description) for stage in build_stages(result.explanation, 1))
    stages = build_stages(grounder.what_if(result, cut=[(0, 1), (1, 2)]).explanation, 1)
    assert not any(message_pattern.search(stage.description) for stage in stages)


def test_build_stages_is_independent_of_other_captions_in_the_batch(grounder):
    batched, _ = grounder.ground_many([Request(IMAGE_PATH, "a cup"), Request(IMAGE_PATH, CAPTION)])
    expected = [stage.name for stage in build_stages(grounder.ground(IMAGE_PATH, "a cup").explanation, 0)]
    assert [stage.name for stage in build_stages(batched.explanation, 0)] == expected
