import pytest
import torch

from grounding.postprocessing.box_voting import compute_competing_iou, vote_boxes

SHORT, TALL, DISTANT = [0.2, 0.2, 0.6, 0.6], [0.2, 0.2, 0.6, 0.65], [0.5, 0.5, 0.9, 0.9]
VOTERS = torch.tensor([[SHORT, TALL, DISTANT]])


def vote_box(box, scores, competing_ious=(0.0, 0.0, 0.0)):
    boxes = vote_boxes(torch.tensor([[box]]), VOTERS, torch.tensor([scores]), torch.tensor([competing_ious]))
    return boxes[0, 0].tolist()


def test_vote_boxes_is_stable_across_near_tie():
    midpoint = pytest.approx([0.2, 0.2, 0.6, 0.625], abs=0.001)
    assert vote_box(SHORT, [0.501, 0.499, 0]) == midpoint
    assert vote_box(TALL, [0.499, 0.501, 0]) == midpoint


@pytest.mark.parametrize("score", [0.5, 1e-6, 0.0])
def test_vote_boxes_ignores_distant_voter_at_any_score(score):
    assert vote_box(SHORT, [score, 0, 1 - score]) == pytest.approx(SHORT)


def test_vote_boxes_ignores_voter_closer_to_distinct_phrase():
    boxes, voters = torch.tensor([SHORT, TALL, SHORT]), VOTERS.expand(3, -1, -1)
    competing_ious = compute_competing_iou(boxes, voters, torch.tensor([[0, 1]]))
    assert not competing_ious[2].any()
    assert vote_box(SHORT, [0.1, 0.9, 0], competing_ious[0].tolist()) == pytest.approx(SHORT)
    assert vote_box(TALL, [0.9, 0.1, 0], competing_ious[1].tolist()) == pytest.approx(TALL)
