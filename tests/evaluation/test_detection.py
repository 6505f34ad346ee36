from pathlib import Path

import numpy as np
import pytest

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample
from grounding.evaluation.box_metrics import compute_box_metrics, find_best_f1
from grounding.evaluation.detection import compute_sampled_class_metrics, sample_class_lists
from grounding.evaluation.matching import DetectionRecord

CLASS_NAMES = "cup\nfork\nknife\ndog\nbus\ncat"
LARGE_BOX, SMALL_BOX, BOTTOM_BOX = (0, 0, 50, 50), (60, 0, 80, 20), (0, 60, 50, 99)


def make_sample(file_name, *names):
    labels = tuple(
        Label(CLASS_NAMES.index(name), CLASS_NAMES.index(name) + len(name), (LARGE_BOX,)) for name in names
    )
    example = Example(Path(file_name), CLASS_NAMES, labels, inventory=True)
    return ImageSample((Path(file_name), False), (), inventory=example)


def make_record(class_name, target_boxes, boxes, scores):
    target_boxes, boxes = np.array(target_boxes, float).reshape(-1, 4), np.array(boxes, float)
    return DetectionRecord(Path("a.jpg"), class_name, target_boxes, boxes, np.array(scores), scores[0])


def test_sample_class_lists_adds_cooccurring_classes_first():
    training_samples = [
        make_sample("b.jpg", "cup", "fork", "knife"),
        make_sample("c.jpg", "cup", "knife"),
        make_sample("d.jpg", "dog", "cat"),
    ]
    (names,) = sample_class_lists([make_sample("a.jpg", "cup")], training_samples)
    assert names[:3] == ["cup", "knife", "fork"]
    assert len(set(names)) == 5


def test_detection_metrics_match_worked_example():
    records = [
        # The second box is a duplicate.
        make_record("cup", [LARGE_BOX, SMALL_BOX], [LARGE_BOX, LARGE_BOX, SMALL_BOX], [0.9, 0.8, 0.2]),
        make_record("dog", [BOTTOM_BOX], [BOTTOM_BOX], [0.1]),
        make_record("bus", [], [LARGE_BOX], [0.6]),
        make_record("cat", [], [LARGE_BOX], [0.1]),
    ]
    metrics = compute_sampled_class_metrics(records, 0.5) | compute_box_metrics(records, 0.5).metrics
    assert metrics["sampled classes, F1"] == metrics["F1"].value == pytest.approx(100 * 2 / (3 + 3))
    assert find_best_f1(records) == pytest.approx((100 * 6 / (6 + 3), 0.1))
    assert metrics["AP50"] == pytest.approx(100 * ((51 + 50 * 2 / 3) / 101 + 1) / 2)
    names = ("present classes found", "absent classes boxed", "small instances found")
    assert [metrics[name].value for name in names] == [50, 50, 0]


def test_f1_and_ap50_both_use_greedy_matching():
    # An optimal matching would give the top box the second target, and so match both.
    targets, boxes = [(0, 0, 100, 10), (30, 0, 130, 10)], [(10, 0, 110, 10), (0, 0, 70, 10)]
    records = [make_record("cup", targets, boxes, [0.9, 0.8])]
    metrics = compute_box_metrics(records, 0.5).metrics
    assert metrics["F1"].value == 50
    assert metrics["AP50"] == pytest.approx(100 * 51 / 101)
