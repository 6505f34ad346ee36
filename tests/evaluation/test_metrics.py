from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grounding.datasets.formats.example import Label
from grounding.evaluation.metrics import (
    Proportion,
    compute_calibration_error,
    is_every_box_correct,
    is_merged_box_correct,
    is_phrase_correct,
    is_top_box_correct,
    make_proportion_metric,
)

LEFT, MIDDLE, RIGHT, ENCLOSING = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (0, 0, 50, 10)


def check_criteria(boxes, target_boxes):
    """Return whether the merged box, the top box and every box are correct."""
    record = SimpleNamespace(
        boxes=torch.tensor(boxes).view(-1, 4).float(),
        target_boxes=torch.tensor(target_boxes).float(),
        label=Label(0, 1, ()),
    )
    return is_merged_box_correct(record), is_top_box_correct(record), is_every_box_correct(record)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([LEFT, RIGHT], (True, True, True)),
        ([LEFT, LEFT, RIGHT], (True, True, True)),
        ([ENCLOSING], (True, False, False)),
        ([LEFT], (False, True, False)),
        ([MIDDLE, LEFT, RIGHT], (True, False, False)),
        ([], (False, False, False)),
    ],
)
def test_criteria_differ_on_two_targets(boxes, expected):
    assert check_criteria(boxes, [LEFT, RIGHT]) == expected


@pytest.mark.parametrize(("box", "expected"), [((0, 0, 5, 10), False), ((0, 0, 5.1, 10), True)])
def test_criteria_require_iou_strictly_above_half(box, expected):
    assert check_criteria([box], [LEFT]) == (expected,) * 3
    assert is_phrase_correct(SimpleNamespace(box=box), [RIGHT, LEFT]) is expected


def test_confidence_interval_resamples_images_not_phrases():
    images, hits = [Path("a.jpg")] * 50 + [Path("b.jpg")] * 50, [True] * 50 + [False] * 50
    assert make_proportion_metric("accuracy", images, hits) == {"accuracy": Proportion(50, 0, 100, 100)}


@pytest.mark.parametrize(
    ("image_count", "hits", "expected"),
    [
        (5, [True] * 5, (56.55, 100)),
        (5, [False] * 5, (0, 43.45)),
        (5, [True] * 4 + [False], (37.55, 100)),
        (1, [True] * 5, (20.65, 100)),
        (1, [True, False] * 25, (5.46, 94.54)),
    ],
)
def test_confidence_interval_of_small_sample_is_wide(image_count, hits, expected):
    images = [Path(f"{index % image_count}.jpg") for index in range(len(hits))]
    metric = make_proportion_metric("accuracy", images, hits)["accuracy"]
    assert (metric.low, metric.high) == pytest.approx(expected, abs=0.01)


def test_confidence_interval_of_large_sample_matches_standard_error_over_images():
    rng = np.random.default_rng(0)
    hits = rng.random((400, 12)) < rng.beta(4, 1, (400, 1))
    images = [Path(f"{index}.jpg") for index in range(400) for _ in range(12)]
    metric = make_proportion_metric("accuracy", images, hits.ravel())["accuracy"]
    radius = 196 * hits.mean(1).std() / 20
    assert (metric.low, metric.high) == pytest.approx((metric.value - radius, metric.value + radius), abs=0.2)


def test_calibration_error_is_gap_between_score_and_accuracy():
    scores, hits = np.array([0.95, 0.95, 0.25, 0.25]), [True, False, False, False]
    assert compute_calibration_error(scores, hits) == pytest.approx(35)
