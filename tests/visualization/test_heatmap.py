import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from grounding.backbones.owlvit.backbone import OwlViT
from grounding.pipeline import StoredAttention
from grounding.postprocessing.merge import merge_results
from grounding.visualization.style import DEFAULT_VISUALIZATION_CONFIG
from helpers.figures import CAPTION, IMAGE_PATH, read_values_by, replace_explanation

CONTOUR_LEVEL = DEFAULT_VISUALIZATION_CONFIG.contour_level


def replace_weights(result, weights_by_patch):
    weights = np.zeros_like(result.explanation.weights)
    weights[:, list(weights_by_patch)] = list(weights_by_patch.values())
    return replace_explanation(result, weights=weights)


def to_slices(box):
    x1, y1, x2, y2 = np.round(box).astype(int)
    return np.s_[y1:y2, x1:x2]


def assert_peak_inside_box(result, phrase=0):
    """Return the phrase's heat map, after checking it."""
    heatmap = result.heatmap(phrase)
    assert heatmap.shape == (result.height, result.width) and heatmap.dtype == np.float32
    assert heatmap.min() >= 0 and heatmap.max() == heatmap[to_slices(result.phrases[phrase].box)].max() == 1
    return heatmap


@pytest.mark.slow
def test_heatmap_is_smooth_and_specific_to_the_phrase(result):
    cup, spoon = assert_peak_inside_box(result), assert_peak_inside_box(result, 1)
    assert spoon.flat[cup.argmax()] < 0.9 and cup.flat[spoon.argmax()] < 0.9
    assert max(np.abs(np.diff(cup, axis=axis)).max() for axis in (0, 1)) < 0.05
    assert (cup >= CONTOUR_LEVEL).sum() > 8 * cup.size / 400, "far more than one patch"


def test_heatmap_depends_on_weights_and_attention_but_not_on_the_box(synthetic_result):
    is_left = np.arange(400) % 20 < 10
    same_half_attention = (is_left[:, None] == is_left).astype(np.float32) / 200
    result = replace(synthetic_result, attention_provider=StoredAttention([same_half_attention]))
    heatmap = replace_weights(result, {0: 0.5, 21: 0.25, 399: 0.25}).heatmap(0)
    assert heatmap[:, :240] == pytest.approx(1, abs=0.01)
    assert heatmap[:, 360:] == pytest.approx(1 / 3, abs=0.01)


def test_heatmap_without_attention_stays_on_the_weighted_patch(synthetic_result):
    result = replace(synthetic_result, attention_provider=StoredAttention([]))
    heatmap = replace_weights(result, {42: 1.0}).heatmap(0)
    patch = heatmap[to_slices(result.explanation.patch_boxes[42])]
    assert patch.max() == 1 and (heatmap >= CONTOUR_LEVEL).sum() == pytest.approx(patch.size, rel=0.2)


@pytest.mark.slow
def test_heatmap_weights_are_the_final_scores(grounder, result):
    tiled_image = np.tile(Image.open(IMAGE_PATH).reduce(3), (5, 4, 1))
    for case in (result, grounder.ground(tiled_image, "cups on a table", threshold=0.0)):
        explanation = case.explanation
        for node, boxes in enumerate(explanation.predicted_boxes):
            weights = explanation.weights[node]
            if len(boxes) == 1:
                assert weights[explanation.candidates[node]] == pytest.approx(explanation.scores[node])
                assert weights.sum() == pytest.approx(1, abs=1e-5)
            else:
                for probability in explanation.box_scores[node] / explanation.presence[node]:
                    assert np.abs(weights - probability).min() < 1e-4
                assert_peak_inside_box(case, node)


@pytest.mark.slow
def test_heatmap_of_a_class_name_covers_every_instance(grounder):
    cup = Image.open(IMAGE_PATH)
    heatmap = grounder.detect(Image.fromarray(np.vstack([cup, cup])), ["cup"]).heatmap(0)
    assert min(heatmap[: cup.height].max(), heatmap[cup.height :].max()) > CONTOUR_LEVEL


@pytest.mark.slow
def test_heatmap_of_a_blank_image_is_zero(grounder):
    result = grounder.detect(Image.new("RGB", (64, 48)), ["cup"])
    assert not result.heatmap(0).any()
    assert result.plot_heatmap().to_svg() and result.plot_heatmap(0, cells=True).to_svg()


@pytest.mark.slow
def test_heatmap_supports_tiles_and_panoramas(lspn):
    assert_peak_inside_box(lspn.ground(IMAGE_PATH, "a spoon", threshold=0.0, closer=True))
    panorama = Image.new("RGB", (1400, 400), "white")
    panorama.paste(Image.open(IMAGE_PATH), (800, 0))
    heatmap = assert_peak_inside_box(lspn.ground(panorama, "a cup", threshold=0.0))
    assert heatmap[:, :700].max() < CONTOUR_LEVEL


@pytest.mark.slow
def test_heatmap_supports_a_what_if(grounder, result):
    assert_peak_inside_box(grounder.what_if(result, off=list(grounder.switches)))


@pytest.mark.slow
def test_attention_is_computed_only_for_a_heatmap_and_survives_pickling(lspn, monkeypatch):
    result = lspn.ground(IMAGE_PATH, CAPTION, threshold=0.0)
    expected = result.heatmap(1)
    stored_result = replace(result, attention_provider=StoredAttention(result.attention_provider()))
    assert np.array_equal(pickle.loads(pickle.dumps(result)).heatmap(1), expected)
    monkeypatch.setattr(OwlViT, "compute_attention", lambda *_: pytest.fail("The attention was computed."))
    lspn.ground(Image.open(IMAGE_PATH).rotate(3), CAPTION).plot_heatmap(cells=True).to_svg()
    monkeypatch.setattr("grounding.pipeline.load_backbone", None)
    assert np.array_equal(pickle.loads(pickle.dumps(stored_result)).heatmap(1), expected)


@pytest.mark.slow
def test_merged_independent_phrases_keep_their_maps(grounder):
    lines = "a cup on a saucer", "a spoon"
    first, second = (grounder.ground(IMAGE_PATH, line, [(0, len(line))]) for line in lines)
    merged = merge_results([first, second])
    assert np.array_equal(merged.heatmap(1), second.heatmap(0))
    expected = read_values_by(second.plot_steps().panels[-1], "data-cluster")
    assert read_values_by(merged.plot_steps(1).panels[-1], "data-cluster") == expected
    if merged.explanation.attention is not None:
        expected = read_values_by(second.plot_attention().panels[0], "data-cell")
        assert read_values_by(merged.plot_attention(1).panels[0], "data-cell") == expected
