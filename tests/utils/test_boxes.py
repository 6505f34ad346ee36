from itertools import product

import pytest
import torch

from grounding.utils.boxes import match_boxes, pairwise_box_iou


def make_boxes(*spans):
    """Return boxes of height 1 with these (x1, x2) spans."""
    return torch.tensor([(x1, 0, x2, 1) for x1, x2 in spans], dtype=torch.float32).reshape(-1, 4)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(
    ("predicted", "targets", "expected"),
    [
        pytest.param([(5, 6), (0, 1)], [(0, 1), (5, 6)], [1, 0], id="permutation"),
        pytest.param([(0, 9), (0, 10)], [(0, 10)], [0, -1], id="earlier duplicate wins"),
        pytest.param([(0, 5)], [(0, 10)], [0], id="at min_iou"),
        pytest.param([(0, 4)], [(0, 10)], [-1], id="below min_iou"),
        pytest.param([], [(0, 1)], [], id="no predictions"),
        pytest.param([(0, 1)], [], [-1], id="no targets"),
    ],
)
def test_match_boxes_matches_one_to_one(predicted, targets, expected, greedy):
    assert match_boxes(make_boxes(*predicted), make_boxes(*targets), greedy=greedy).tolist() == expected


def test_match_boxes_finds_more_pairs_than_greedy():
    predicted, targets = make_boxes((1, 11), (-2, 8)), make_boxes((0, 10), (3, 13))
    assert match_boxes(predicted, targets).tolist() == [1, 0]
    assert match_boxes(predicted, targets, greedy=True).tolist() == [0, -1]


def test_match_boxes_is_maximal_for_every_prefix():
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        starts = torch.randint(12, (7,), generator=generator).tolist()
        predicted, targets = make_boxes(*((start, start + 10) for start in starts)).split([4, 3])
        is_match = (pairwise_box_iou(predicted, targets) >= 0.5).tolist()
        options = [[-1, *(column for column in range(3) if row[column])] for row in is_match]
        matchings = [
            matching
            for matching in product(*options)
            if all(matching.count(column) < 2 for column in range(3))
        ]
        actual = tuple(match_boxes(predicted, targets).tolist())
        assert actual in matchings
        for length in range(1, 5):
            assert actual[:length].count(-1) == min(matching[:length].count(-1) for matching in matchings)
