from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grounding.datasets.formats.example import Label
from grounding.evaluation.metrics import compute_scores
from grounding.postprocessing.calibration import Calibration
from grounding.training.calibration import fit_calibration


@pytest.mark.slow
def test_fit_calibration_corrects_overconfidence_and_keeps_present_phrases():
    rng = np.random.default_rng(0)
    logits = rng.normal(0.5, 1.5, 3000)
    hits = rng.random(3000) < 1 / (1 + np.exp(-logits))
    target_boxes = torch.tensor([[0.0, 0, 10, 10]])
    records = [
        SimpleNamespace(
            target_boxes=target_boxes,
            boxes=target_boxes if is_correct else target_boxes + 20,
            label=Label(0, 1, ()),
            score_features=torch.tensor([20, 0, 2 * logit, 0, 0]),
            is_groundable=True,
        )
        for logit, is_correct in zip(logits, hits, strict=True)
    ]
    calibration = fit_calibration(records, [], Calibration(floor=0))
    assert calibration.agreement == pytest.approx((0.5, 0), abs=0.1)
    assert 0.95 <= (compute_scores(records, calibration) >= calibration.threshold).mean() <= 0.965
