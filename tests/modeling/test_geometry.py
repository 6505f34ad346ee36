import pytest
import torch

from grounding.modeling.geometry import compute_pair_geometry, compute_rank_features, pool_geometry


def test_pool_geometry_returns_expected_overlap():
    receivers, senders = (
        torch.tensor([[[0, 0, 0.4, 0.4]]]),
        torch.tensor([[[0, 0, 0.2, 0.4], [0.6, 0, 1, 0.4]]]),
    )
    pooled = pool_geometry(compute_pair_geometry(receivers, senders), torch.tensor([[[0.75], [0.25]]]))
    iou, inside, contains = pooled[0, 0, :3]
    assert [iou, inside, contains] == pytest.approx([0.375, 0.375, 0.75], abs=1e-3)


def test_rank_features_count_only_distinct_instances():
    lefts = torch.tensor([0.0, 0.005, 0.3, 0.6, 0.8])
    boxes = torch.stack([lefts, torch.zeros(5), lefts + 0.15, torch.ones(5)], 1)[None]
    ranks_from_left = compute_rank_features(boxes, torch.tensor([[1.0, 0, 1, 0, 1]]))[0, :, :3]
    assert ranks_from_left.argmax(1).tolist() == [0, 0, 1, 2, 2]
