"""The papers' losses against values computed from their equations."""

from math import log
from types import SimpleNamespace

import pytest
import torch

from grounding.training.paper_losses import (
    compute_g3raphground_losses,
    compute_lspn_losses,
    compute_margin_ranking_loss,
    sample_regions,
)
from grounding.training.targets import Targets
from grounding.utils.boxes import enclose_boxes


def make_strips(*spans):
    """Return boxes of full height, so that an IoU is a ratio of lengths."""
    return torch.tensor([[left, 0, right, 1.0] for left, right in spans])


def make_targets(*box_sets):
    """Phrase 0 has no box, so the targets start at phrase 1."""
    boxes = torch.nn.utils.rnn.pad_sequence(box_sets, batch_first=True)
    return Targets(
        accepts_any_box=torch.zeros(len(box_sets), dtype=torch.bool),
        absent_indices=torch.arange(0),
        unboxed_indices=torch.arange(0),
        relations=None,
        absent_features=None,
        phrase_indices=torch.arange(len(box_sets)) + 1,
        boxes=boxes,
        valid_mask=boxes[..., 2] > 0,
        enclosing_boxes=torch.stack([enclose_boxes(box_set) for box_set in box_sets]),
    )


def make_output(anchors, **outputs):
    candidates = SimpleNamespace(boxes=anchors.expand(3, -1, -1))
    return SimpleNamespace(graph_output=SimpleNamespace(candidates=candidates), **outputs)


def test_margin_ranking_loss_matches_g3raphground_eq_9():
    phrases = torch.tensor([[2.0, 0], [0, 3], [3, 4]])
    regions = torch.tensor([[4.0, 3], [0, 1], [2, 0]])
    # Cosines, one row for each phrase: [0.8, 0, 1], [0.6, 1, 0], [0.96, 0.8, 0.6]. γ is 0.2.
    other_phrases = [(0 + 0.36) / 2, (0 + 0) / 2, (0.6 + 0) / 2]
    other_regions = [(0 + 0.4) / 2, (0 + 0) / 2, (0.56 + 0.4) / 2]
    assert compute_margin_ranking_loss(phrases, regions) == pytest.approx(
        sum(other_phrases + other_regions), abs=1e-6
    )
    assert compute_margin_ranking_loss(phrases[:1], regions[:1]) == 0


def test_sample_regions_draws_three_negatives_for_each_positive():
    torch.manual_seed(0)
    ious = torch.tensor([[0.9, 0.75, 0.65] + [0.45] * 9, [0.65, 0.45, 0.0] + [0.2] * 9, [0.3] * 12])
    positive, _ = sample_regions(ious)
    assert positive.nonzero().tolist() == [[0, 0], [0, 1], [1, 0]]
    negatives = torch.stack([sample_regions(ious)[1] for _ in range(40)])
    assert (negatives.sum(2) == torch.tensor([6, 3, 0])).all()
    assert torch.equal(negatives.any(0)[:2], ious[:2] < 0.5)


def test_g3raphground_losses_match_eq_10():
    anchors = make_strips((0, 0.4), (0, 0.24), (0.6, 1), (0.42, 0.48), (0.5, 0.56))
    decisions = torch.tensor([[0.5] * 5, [0.8, 0.99, 0.1, 0.3, 0.4], [0.6, 0.01, 0.9, 0.2, 0.5]])
    output = make_output(
        anchors, instance_logits=decisions.logit(), plural_logits=torch.tensor([0.5, 0.25, 0.7]).logit()
    )
    losses = compute_g3raphground_losses(
        None, output, make_targets(make_strips((0, 0.4)), make_strips((0, 0.4), (0.6, 1)))
    )
    # The second region, at IoU 0.6, is neither positive nor negative.
    first, second = -log(0.8 * 0.9 * 0.7 * 0.6) / 4, -log(0.6 * 0.9 * 0.8 * 0.5) / 4
    assert losses == pytest.approx({"decisions": first + second, "count": -0.5 * log(0.75 * 0.7)}, rel=1e-5)


def test_lspn_losses_match_eq_8():
    anchors = make_strips((0, 0.2), (0.1, 0.5), (0.6, 0.8))
    offsets = torch.full((3, 3, 4), 9.0)
    offsets[1, 2], offsets[2, 1] = torch.tensor([[0.25, 0.1, 0, -0.2], [0, 0, 1, 0.3]])
    probabilities = torch.tensor([[0.1, 0.1, 0.8], [0.2, 0.3, 0.5], [0.6, 0.1, 0.3]])
    output = make_output(anchors, logits=probabilities.log() + 3, offsets=offsets)
    losses = compute_lspn_losses(
        None, output, make_targets(make_strips((0.6, 1)), make_strips((0, 0.2), (0.4, 0.5)))
    )
    # For the two enclosing boxes, Eq. 9 and 10 give (0.5, 0, log 2, 0) and (-0.125, 0, log 1.25, 0).
    first, second = (0.25 + 0.1 + log(2) + 0.2) / 4, (0.125 + 0 + 1 - log(1.25) + 0.3) / 4
    assert losses == pytest.approx(
        {"confidence": -log(0.5 * 0.1), "regression": 5 * (first + second)}, rel=1e-5
    )
