"""The ranking and color losses against their closed forms."""

import math

import pytest
import torch

from grounding.language.graph import COLOURS
from grounding.modeling.inputs import ColorConstraints
from grounding.training.losses import compute_color_loss, compute_ranking_loss


def test_ranking_loss_is_negative_log_of_total_correct_probability():
    loss = compute_ranking_loss(torch.tensor([[0.1, 0.2, 0.7]]).log(), torch.tensor([[1.0, 1.0, 0.0]]))
    assert loss == pytest.approx(-math.log(0.3))


def test_ranking_loss_downweights_phrase_without_correct_candidate():
    logits = torch.tensor([[0.5, 0.5], [0.2, 0.8]]).log() + 1
    loss = compute_ranking_loss(logits, torch.tensor([[0.1, 0], [0, 1]]))
    assert loss == pytest.approx(-0.3 * math.log(0.05) - math.log(0.8))


def test_color_loss_weights_stated_and_other_colors_equally():
    is_red = torch.tensor([[color == "red" for color in COLOURS]])
    constraints = ColorConstraints(torch.tensor([0]), is_red, torch.tensor([False]))
    assert compute_color_loss(torch.zeros(1, len(COLOURS)), constraints) == pytest.approx(2 * math.log(2))
    assert compute_color_loss(40 * is_red - 20.0, constraints) == pytest.approx(0, abs=1e-6)
    assert compute_color_loss(20.0 - 40 * is_red, constraints) == pytest.approx(40)
