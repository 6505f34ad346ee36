import pytest
import torch

from grounding.postprocessing.nms import _MAX_MATRIX_BOXES, batched_nms


def list_kept_indices(*arguments):
    indices, valid_mask = batched_nms(*arguments)
    return [row[mask].tolist() for row, mask in zip(indices, valid_mask, strict=True)]


def test_batched_nms_keeps_distinct_boxes_best_first():
    boxes = torch.tensor([[[0, 0, 4, 4], [0, 0, 4, 5], [5, 5, 9, 9], [2, 0, 6, 4]]]) / 10
    indices, valid_mask = batched_nms(boxes, torch.tensor([[1.0, 3.0, 2.0, 0.0]]), 0.5, 12)
    assert indices[valid_mask].tolist() == [1, 2, 3]
    assert valid_mask.tolist() == [[True, True, True, False]]


def test_batched_nms_keeps_empty_box_once():
    assert list_kept_indices(torch.zeros(1, 2, 4), torch.tensor([[0.2, 0.7]]), 0.5, 12) == [[1, 0]]


@pytest.mark.slow  # Importing torchvision takes seconds.
@pytest.mark.parametrize("box_count", [1, _MAX_MATRIX_BOXES, _MAX_MATRIX_BOXES + 1, 300])
@pytest.mark.parametrize("max_count", [5, 300])
@pytest.mark.parametrize("min_score", [None, 0.6])
def test_batched_nms_matches_torchvision(box_count, max_count, min_score):
    from torchvision.ops import nms

    torch.manual_seed(0)
    top_left = 0.5 * torch.rand(4, box_count, 2)
    boxes = torch.cat([top_left, top_left + 0.2 + 0.3 * torch.rand(4, box_count, 2)], 2)
    scores = torch.rand(4, box_count)
    scores[0] /= 2  # This group is entirely below `min_score`, and still keeps its best box.
    expected = []
    for group_boxes, group_scores in zip(boxes, scores, strict=True):
        best, *others = nms(group_boxes, group_scores, 0.45)[:max_count].tolist()
        expected.append([best] + [index for index in others if group_scores[index] >= (min_score or 0)])
    assert list_kept_indices(boxes, scores, 0.45, max_count, min_score) == expected
