import itertools

import numpy as np
import pytest
from PIL import ImageColor

from grounding.visualization.box_annotations import lay_out_annotations
from grounding.visualization.style import get_phrase_color
from helpers.figures import MIDDLE_BOX, build_result, is_overlapping


@pytest.mark.parametrize("width", [290, 500, 4000])
def test_lay_out_annotations_keeps_labels_inside_apart_and_off_small_boxes(width):
    corners = np.random.default_rng(0).uniform(0, (580, 380), (12, 2))
    small_phrases = [(f"thing {index}", [(x, y, x + 20, y + 20)]) for index, (x, y) in enumerate(corners)]
    result = build_result(*small_phrases, ("a pin", [(0, 0, 15, 15)]), ("a wall", [(0, 0, 600, 400)]))
    annotations = lay_out_annotations(result, width, max(12, width / 40))
    label_boxes = np.array([annotation.label_box for annotation in annotations])
    assert len(label_boxes) == 14 and (label_boxes >= 0).all()
    assert (label_boxes[:, 2:] <= (width + 0.01, width * result.height / result.width + 0.01)).all()
    assert not any(is_overlapping(*pair) for pair in itertools.combinations(label_boxes, 2))
    small_boxes = [annotation.boxes[0] for annotation in annotations[1:]]
    assert not any(is_overlapping(*pair) for pair in itertools.product(label_boxes, small_boxes))


def test_annotate_draws_the_box_in_the_phrase_color():
    result = build_result(("a spoon", [MIDDLE_BOX]))
    image = result.annotate()
    assert (image.size, image.mode) == ((result.width, result.height), "RGB")
    assert image.getpixel((MIDDLE_BOX[0], 200)) == ImageColor.getrgb(get_phrase_color(0))


def test_annotate_draws_only_a_footnote_when_nothing_is_found():
    result = build_result(("a spoon", [MIDDLE_BOX])).with_threshold(1.0)
    is_changed = np.asarray(result.annotate()) != np.asarray(result.image.decode())
    assert is_changed[-30:].any() and not is_changed[:-30].any()
