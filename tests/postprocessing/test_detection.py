from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grounding.language.graph import COLOURS
from grounding.modeling.instance_head import Detections
from grounding.modeling.region_head import RegionFeatures
from grounding.postprocessing.config import PostprocessConfig
from grounding.postprocessing.detection import detect_classes
from grounding.preprocessing.queries import QueryBuilder
from grounding.result import Phrase
from helpers.models import WIDTH, make_random_embedding

FULL_IMAGE = torch.tensor([[0.0, 0, 1, 1]])
CONFIG = PostprocessConfig(class_presence_bias=0)


def detect_with_scores(names, scores, boxes, presence=None, colors=None):
    """Run `detect_classes` on a region head that outputs the given probabilities."""
    logits = torch.tensor(scores).logit()
    detections = Detections(
        region_indices=torch.arange(logits.shape[1]).expand_as(logits),
        coarse_logits=logits,
        logits=logits,
        boxes=boxes.expand(len(names), -1, -1),
        presence_logits=logits.amax(1) if presence is None else torch.tensor(presence).logit(),
    )
    color_logits = colors and torch.tensor([[colors.get(color, 0.01) for color in COLOURS]]).logit()
    return detect_classes(
        SimpleNamespace(instance_head=lambda *_: detections),
        make_random_embedding(0, side=20),
        names,
        QueryBuilder(),
        lambda texts: torch.zeros(len(texts), WIDTH),
        RegionFeatures(None, color_logits),
        CONFIG,
    )


def list_kept_scores(detections):
    return [detections.scores[row, kept].tolist() for row, kept in enumerate(detections.kept_indices)]


@pytest.mark.parametrize(
    ("names", "can_share"),
    [
        (("horse", "cow"), False),
        (("fork", "spoon"), False),
        (("teddy bear", "bear"), False),
        (("person", "child"), True),
        (("animal", "dog"), True),
        (("man", "coat"), True),
    ],
)
def test_exclusive_classes_cannot_share_region(names, can_share):
    (higher,), (lower,) = list_kept_scores(detect_with_scores(names, [[0.6], [0.55]], FULL_IMAGE))
    assert higher == pytest.approx(0.6)
    assert lower == pytest.approx(0.55) if can_share else lower < 0.125


def test_exclusive_colors_cannot_share_region():
    names, colors = ["red cup", "orange cup", "cup"], {"red": 0.9, "orange": 0.6}
    detections = detect_with_scores(names, [[0.8]] * 3, FULL_IMAGE, colors=colors)
    (red,), (orange,), (uncolored,) = list_kept_scores(detections)
    assert (red, uncolored) == pytest.approx((0.8 / (1 + 9**-0.85), 0.8))
    assert orange < 0.1


def test_presence_can_exceed_box_scores():
    boxes = torch.tensor([[0, 0, 0.3, 0.3], [0.5, 0.5, 1, 1]])
    detections = detect_with_scores(["bird"], [[0.1, 0.08]], boxes, presence=[0.6])
    assert [*detections.presence, *detections.scores[0]] == pytest.approx([0.6, 0.1, 0.08])
    phrase = Phrase("bird", 0, 4, "animals", 0.6, True, boxes.tolist(), None, [0.1, 0.08])
    box_counts = [len(phrase.apply_threshold(threshold, True).boxes) for threshold in (0.05, 0.09, 0.5, 0.7)]
    assert box_counts == [2, 1, 1, 0]


def test_class_that_loses_its_only_region_is_absent():
    detections = detect_with_scores(["horse", "cow"], [[0.2], [0.19]], FULL_IMAGE, presence=[0.6, 0.5])
    assert detections.presence[0] == pytest.approx(0.6)
    assert detections.presence[1] < 0.1


def test_class_keeps_its_top_distinct_boxes():
    corners = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0)) / 12
    boxes = torch.cat([corners, corners + 0.08], 1).repeat(2, 1)
    scores = np.linspace(0.9, 0.1, len(boxes), dtype=np.float32).tolist()
    (kept_scores,) = list_kept_scores(detect_with_scores(["bird"], [scores], boxes))
    assert kept_scores == pytest.approx(scores[: CONFIG.max_boxes_per_class])
