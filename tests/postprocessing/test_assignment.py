"""The vectorized assignments against reference loops, and their call counts."""

from unittest.mock import Mock

import pytest
import torch

from grounding.postprocessing import assignment
from grounding.postprocessing.assignment import assign_distinct_boxes, swap_exclusive_boxes
from grounding.utils.boxes import box_iou

CANDIDATE_COUNT = 8


@pytest.fixture
def box_iou_spy(monkeypatch):
    spy = Mock(wraps=box_iou)
    monkeypatch.setattr(assignment, "box_iou", spy)
    return spy


def make_hypothesis_boxes(phrase_count, object_count):
    """Return (phrase_count, CANDIDATE_COUNT + 2, 4) jittered copies of `object_count` boxes."""
    top_left = torch.rand(object_count, 2) * 0.6
    object_boxes = torch.cat([top_left, top_left + 0.3], 1)
    boxes = object_boxes[torch.randint(object_count, (phrase_count, CANDIDATE_COUNT + 2))]
    return boxes + 0.03 * torch.rand_like(boxes)


def make_all_pairs(phrase_count):
    return torch.combinations(torch.arange(phrase_count))


def compute_iou_with_other_phrase(boxes, pair, choice):
    """Return (2, CANDIDATE_COUNT) IoUs of each phrase's candidates with the other phrase's chosen box."""
    return box_iou(boxes[pair, :CANDIDATE_COUNT], boxes[pair, choice[pair]].flip(0)[:, None])


def run_reference_assignment(choice, utilities, boxes, pairs):
    choice, utilities = choice.clone(), utilities.clone()
    for _ in pairs:
        chosen_boxes = boxes[pairs, choice[pairs]]
        is_single = (choice[pairs] < CANDIDATE_COUNT).all(1)
        for pair in pairs[(box_iou(chosen_boxes[:, 0], chosen_boxes[:, 1]) > 0.7) & is_single][:1]:
            available = utilities[pair] * (compute_iou_with_other_phrase(boxes, pair, choice) < 0.6)
            side = (available.amax(1) / utilities[pair, choice[pair]].clamp(min=1e-9)).argmax()
            utilities[pair[side]], choice[pair[side]] = available[side], available[side].argmax()
    return choice


def run_reference_swap(choice, relative_scores, boxes, pairs, presence_logits):
    choice = choice.clone()
    for pair in pairs[(choice[pairs] < CANDIDATE_COUNT).all(1)]:
        pair = pair[presence_logits[pair].argsort(descending=True)]
        swapped = compute_iou_with_other_phrase(boxes, pair, choice).argmax(1)
        before, after = relative_scores[pair, choice[pair]], relative_scores[pair, swapped]
        margin = presence_logits[pair[0]] - presence_logits[pair[1]]
        if margin > 1.5 and before[0] < 1 == before[1] and after[1] < 1 == after[0]:
            choice[pair] = swapped
    return choice


@pytest.mark.parametrize(
    ("phrase_count", "object_count"), [(1, 4), (2, 1), (3, 2), (8, 4), (8, 12), (14, 16)]
)
@pytest.mark.parametrize("seed", range(4))
def test_assign_distinct_boxes_matches_reference(phrase_count, object_count, seed):
    torch.manual_seed(seed)
    boxes = make_hypothesis_boxes(phrase_count, object_count)
    utilities = torch.rand(phrase_count, CANDIDATE_COUNT + 2)
    arguments = utilities[:, :CANDIDATE_COUNT], boxes, make_all_pairs(phrase_count)
    expected = run_reference_assignment(utilities.argmax(1), *arguments)
    assert assign_distinct_boxes(utilities.argmax(1), *arguments).equal(expected)


def test_assign_distinct_boxes_stops_when_no_candidate_is_free(box_iou_spy):
    torch.manual_seed(0)
    utilities, boxes = (
        torch.rand(CANDIDATE_COUNT).repeat(128, 1),
        make_hypothesis_boxes(1, 4).repeat(128, 1, 1),
    )
    assign_distinct_boxes(utilities.argmax(1), utilities, boxes, make_all_pairs(128))
    assert box_iou_spy.call_count < 4 * 128


@pytest.mark.parametrize("seed", range(3))
def test_swap_exclusive_boxes_matches_reference_in_linear_call_count(box_iou_spy, seed):
    torch.manual_seed(seed)
    choice = torch.randint(CANDIDATE_COUNT + 1, (48,))
    relative_scores = (2 * torch.rand(48, CANDIDATE_COUNT)).clamp(max=1)
    arguments = relative_scores, make_hypothesis_boxes(48, 4), make_all_pairs(48), 4 * torch.randn(48)
    expected = run_reference_swap(choice, *arguments)
    assert not expected.equal(choice)
    assert swap_exclusive_boxes(choice, *arguments).equal(expected)
    assert box_iou_spy.call_count < 2 * 48
