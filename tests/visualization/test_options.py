"""The keyword arguments of `annotate`, `plot` and `plot_caption`."""

import io

import numpy as np
import pytest
from PIL import Image

from grounding import GroundingError
from grounding.visualization.options import build_annotation_style
from grounding.visualization.style import PALETTE
from helpers.figures import LEFT_BOX, MIDDLE_BOX, RIGHT_BOX, build_result, find_elements, read_text

BLUE, LIME = "#0000ff", "#00ff00"


@pytest.fixture(scope="module")
def result():
    return build_result(("a cup", [MIDDLE_BOX]), ("spoons", [LEFT_BOX, RIGHT_BOX]), ("a dog", []))


def read_strokes(figure, css_class):
    return [element.get("stroke") for element in find_elements(figure, f"class='{css_class}'")]


@pytest.mark.parametrize(
    ("phrases", "expected"),
    [(None, {0, 1, 2}), (0, {0}), ("A Cup", {0}), ([2, "spoons"], {1, 2}), (np.array([1]), {1}), ([], set())],
)
def test_phrases_are_selected_by_index_or_text(result, phrases, expected):
    assert build_annotation_style(result, phrases=phrases).phrases == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, list(PALETTE[:3])),
        ({"colors": "blue"}, [BLUE] * 3),
        ({"colors": (0, 0, 255)}, [BLUE] * 3),
        ({"colors": (0, 0, 1)}, [BLUE] * 3),
        ({"colors": {"spoons": (0.0, 1.0, 0.0)}}, [PALETTE[0], LIME, PALETTE[2]]),
        ({"phrases": [2, 0], "colors": ["blue", "lime", "red"]}, [LIME, PALETTE[1], BLUE]),
    ],
)
def test_colors_are_assigned_in_the_order_of_phrases(result, options, expected):
    assert build_annotation_style(result, **options).colors == expected


def test_annotate_draws_only_selected_phrases_in_the_given_color_and_width(result):
    pixels = np.asarray(result.annotate(phrases="a cup", colors="blue", line_width=10))
    is_changed = (pixels != np.asarray(result.image.decode())).any(2)
    assert not is_changed[:, :230].any() and not is_changed[:, 370:].any()
    assert np.flatnonzero((pixels[200, :300] == (0, 0, 255)).all(1)).tolist() == list(range(245, 255))


def test_plot_applies_options_to_boxes_and_scores(result):
    figure = result.plot(phrases=1, colors="blue", line_width=4)
    assert [box.get("stroke-width") for box in find_elements(figure, "class='gv-box'")] == ["4", "4"]
    assert read_strokes(figure, "gv-box") == [BLUE, BLUE]
    for panel in figure.panels:
        assert "a cup" not in read_text(panel) and "a dog" not in read_text(panel)
        assert BLUE in panel.to_svg() and PALETTE[1].lower() not in panel.to_svg()


def test_plot_without_phrases_has_only_the_image(result):
    (panel,) = result.plot(phrases=[]).panels
    assert not read_strokes(panel, "gv-box") and not panel.note


def test_plot_compares_with_true_boxes(result):
    true_boxes = {"a cup": (250, 100, 350, 200), 1: [LEFT_BOX], 2: [RIGHT_BOX]}
    figure = result.plot(true_boxes=true_boxes, colors=["blue", "lime", "blue"])
    assert read_strokes(figure, "gv-true-box") == [BLUE, LIME, BLUE]
    assert all(box.get("stroke-dasharray") for box in find_elements(figure, "class='gv-true-box'"))
    for expected in ("IoU 0.50", "2 found, 1 true, 1 matched", "not found", "Dashed: true boxes."):
        assert expected in read_text(figure)
    assert "1 found, 0 true, 0 matched" in read_text(result.plot(true_boxes={0: []}))
    assert len(read_strokes(result.plot(true_boxes=true_boxes, phrases=0), "gv-true-box")) == 1


def test_annotate_draws_true_boxes_without_a_phrase_in_white_dashes(result):
    pixels = np.asarray(result.annotate(phrases=[], true_boxes=np.array([MIDDLE_BOX]), line_width=4))
    assert 0.4 < (pixels[100:300, 250] == 255).all(1).mean() < 0.6


def test_masks_tint_only_the_masked_pixels_of_selected_phrases(result, monkeypatch):
    def compute_upper_half_masks(result, device):
        assert device == "cuda:1"
        mask = np.repeat([True, False], 100)[:, None].repeat(100, 1)
        return [[(tuple(map(int, box)), mask) for box in phrase.boxes] for phrase in result.phrases]

    monkeypatch.setattr("grounding.visualization.mask_layer.compute_mask_windows", compute_upper_half_masks)
    options = {"phrases": 0, "colors": "blue", "masks": True, "device": "cuda:1"}
    original, pixels = np.asarray(result.image.decode()), np.asarray(result.annotate(**options))
    expected = (original[150, 300] + np.array([0, 0, 255])) / 2
    assert pixels[150, 300] == pytest.approx(expected, abs=2)
    assert (pixels[250, 300] == original[250, 300]).all() and (pixels[150, 50] == original[150, 50]).all()
    png = Image.open(io.BytesIO(result.plot(**options).panels[0].to_png(title=False)))
    margin, scale = 30, 3 * 330 / 600
    assert png.getpixel((margin + 300 * scale, margin + 150 * scale)) == pytest.approx(expected, abs=12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colours": "red"}, "`colours` is not a drawing option. They are: phrases, colors"),
        ({"phrases": [3]}, "`phrases`: .* from 0 to 2"),
        ({"phrases": [True, False]}, "an index or a text"),
        ({"phrases": 0.5}, "an index or a text"),
        ({"phrases": "cup"}, "'cup' is none of the phrases 'a cup', 'spoons', 'a dog'"),
        ({"colors": ["red"]}, "each of 3 phrases, not 1"),
        ({"colors": {-1: "red"}}, "`colors`: .* from 0 to 2"),
        *(({"colors": color}, "opaque colors") for color in ("rouge", "none", (300, 0, 0), 5, {0: None})),
        *(({"line_width": width}, "`line_width` must be") for width in (0, 101, np.nan, "2", True)),
        ({"masks": [[]]}, "True or False"),
        ({"true_boxes": [[MIDDLE_BOX], [LEFT_BOX, RIGHT_BOX]]}, "a dict from phrase to boxes"),
        ({"true_boxes": {0: (1, 2, 3)}}, "a dict from phrase to boxes"),
        ({"true_boxes": {"a cat": LEFT_BOX}}, "`true_boxes`: 'a cat' is none"),
        ({"true_boxes": [(300, 100, 50, 50)]}, "x1 < x2"),
        ({"true_boxes": [(700, 0, 800, 50)]}, "overlap the 600 × 400 image"),
        ({"true_boxes": [(0, 0, np.inf, 50)]}, "x1 < x2"),
        ({"true_boxes": [(0.1, 0.1, 0.5, 0.5)]}, "in pixels"),
        ({"true_boxes": [LEFT_BOX] * 501}, "at most 500"),
    ],
)
def test_invalid_options_raise_grounding_error(result, options, message):
    for draw in (result.annotate, result.plot, result.plot_caption):
        with pytest.raises(GroundingError, match=message):
            draw(**options)
