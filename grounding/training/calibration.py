"""Fits the score calibration (Platt scaling) and the default threshold to validation records."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from grounding.evaluation.metrics import compute_scores, is_merged_box_correct
from grounding.evaluation.records import EvaluationRecord
from grounding.postprocessing.calibration import Calibration, ScoreFeatures, compute_score_factors
from grounding.training.config import HYPERPARAMETERS


def fit_calibration(
    positives: Sequence[EvaluationRecord], negatives: Sequence[EvaluationRecord], initial: Calibration
) -> Calibration:
    """`negatives` are phrases that should get no box: absent objects, false colors and false negations."""
    if not positives:
        return initial
    features = torch.stack([record.score_features for record in (*positives, *negatives)]).double()
    is_positive = torch.arange(len(features)) < len(positives)
    # The noun of such a negative is present, and only a color or a relation rules it out.
    violates_constraint = torch.tensor(
        [False] * len(positives) + [bool(record.label.distractors) for record in negatives]
    )
    is_correct = torch.tensor([is_merged_box_correct(record) for record in positives])
    calibration = _fit_box_factor(features[: len(positives)], is_correct, initial)

    if (~is_positive & ~violates_constraint).any():
        mask = ~violates_constraint
        calibration = _fit_presence_factor(features[mask], is_positive[mask], calibration)
    constraint_log_probs = ScoreFeatures(*features.unbind(1)).constraint_log_prob
    mask = (constraint_log_probs < 0) & (is_positive | violates_constraint)
    if is_positive[mask].any() and not is_positive[mask].all():
        calibration = _fit_constraint_factor(constraint_log_probs[mask], is_positive[mask], calibration)
    if len(positives) < HYPERPARAMETERS.min_threshold_records:
        return calibration
    return calibration.model_copy(update={"threshold": _fit_threshold(positives, calibration)})


def _fit_box_factor(features: Tensor, is_correct: Tensor, initial: Calibration) -> Calibration:
    def build_calibration(parameters: Any) -> Calibration:
        return initial.model_copy(
            update={"agreement": tuple(parameters[:2]), "instance_slopes": tuple(parameters[2:])}
        )

    def predict(parameters: Tensor) -> Tensor:
        return compute_score_factors(features, build_calibration(parameters))[2]

    return build_calibration(
        _fit_parameters(predict, is_correct, initial.agreement + initial.instance_slopes)
    )


def _fit_presence_factor(features: Tensor, is_present: Tensor, initial: Calibration) -> Calibration:
    def predict(parameters: Tensor) -> Tensor:
        return compute_score_factors(features, initial.model_copy(update={"presence": parameters}))[0]

    parameters = _fit_parameters(predict, is_present, initial.presence, _compute_balanced_weights(is_present))
    return initial.model_copy(update={"presence": tuple(parameters)})


def _fit_constraint_factor(log_probs: Tensor, is_satisfied: Tensor, initial: Calibration) -> Calibration:
    def predict(parameters: Tensor) -> Tensor:
        return (parameters.abs() * log_probs).exp()

    weights = _compute_balanced_weights(is_satisfied)
    (exponent,) = _fit_parameters(predict, is_satisfied, [initial.constraint_exponent], weights)
    exponent = max(HYPERPARAMETERS.min_constraint_exponent, abs(exponent))
    return initial.model_copy(update={"constraint_exponent": exponent})


def _fit_threshold(positives: Sequence[EvaluationRecord], calibration: Calibration) -> float:
    """Return the threshold that reaches `target_recall`."""
    # Text that gets no box at any threshold is excluded, or it would push the threshold to zero.
    groundable = [record for record in positives if record.is_groundable] or positives
    scores = compute_scores(groundable, calibration)
    quantile = max(0.01, 1 - HYPERPARAMETERS.target_recall * len(positives) / len(scores))
    return max(0.01, round(float(np.quantile(scores, quantile)), 3))


def _compute_balanced_weights(labels: Tensor) -> Tensor:
    """Give both classes the same total weight: a dataset's captions are all true, and users' are not."""
    class_counts = labels.long().bincount(minlength=2)
    return (class_counts.min() / class_counts)[labels.long()].double()


@torch.enable_grad()
def _fit_parameters(
    predict: Callable[[Tensor], Tensor],
    labels: Tensor,
    initial: Sequence[float],
    weights: Tensor | None = None,
) -> list[float]:
    """Minimize the cross-entropy of `predict(parameters)`, with an L2 penalty toward `initial`."""
    parameters = torch.tensor(initial, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        cross_entropy = binary_cross_entropy(predict(parameters), labels.double(), weights, reduction="sum")
        penalty = (parameters - parameters.new_tensor(initial)).square().sum()
        loss = cross_entropy + HYPERPARAMETERS.calibration_l2_weight * penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return [round(value, 4) for value in parameters.tolist()]
