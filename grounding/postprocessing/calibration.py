"""Score calibration: from a prediction's logits to probabilities. `training.calibration` fits it."""

from typing import NamedTuple

from pydantic import Field
from torch import Tensor

from grounding.storage.settings import FrozenConfig


class Calibration(FrozenConfig):
    """Platt scaling of the factors of a score, and the default thresholds."""

    presence: tuple[float, float] = (1.0, 0.0)
    """The slope and shift of `ScoreFeatures.presence_logit`."""
    agreement: tuple[float, float] = (1.0, 0.0)
    """The slope and shift of `ScoreFeatures.agreement_logit`."""
    instance_slopes: tuple[float, float] = (0.0, 0.0)
    """The slopes of `instance_logit` and `region_logit`. In a crowd, no box for "a person" has much
    agreement, though each is correct."""
    constraint_exponent: float = Field(default=1.0, ge=0)
    """The exponent of the probability that a phrase's constraints hold."""
    floor: float = Field(default=0.0, ge=0, lt=1)
    """The minimum probability that the box of a present object is correct."""
    threshold: float = Field(default=0.15, ge=0, le=1)
    """The default threshold for a caption's phrases."""
    instance_threshold: float = Field(default=0.12, ge=0, le=1)
    """The default threshold for class names. 0.12 suits the backbone's own scores."""


class ScoreFeatures(NamedTuple):
    """The inputs of the calibration. Each is (P,)."""

    presence_logit: Tensor
    """That the image contains the phrase's noun, regardless of colors and relations."""
    constraint_log_prob: Tensor
    """That the predicted boxes satisfy the phrase's colors and negations, and that its whole is present."""
    agreement_logit: Tensor
    """Of the total probability of the hypotheses that overlap the prediction."""
    instance_logit: Tensor
    """The graph network's, that the first box is an instance of the phrase."""
    region_logit: Tensor
    """The region head's, that the first box is an instance of the noun."""


def compute_score_factors(score_features: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor, Tensor]:
    """Map (P, 5) stacked `ScoreFeatures` to three (P,) probabilities whose product is the score.

    They are that the noun is present, that its constraints hold, and that the box is then correct.
    """
    features = ScoreFeatures(*score_features.unbind(1))
    (slope, shift), (instance_slope, region_slope) = calibration.agreement, calibration.instance_slopes
    box_logit = (
        slope * features.agreement_logit
        + instance_slope * features.instance_logit
        + region_slope * features.region_logit
        + shift
    )
    return (
        (calibration.presence[0] * features.presence_logit + calibration.presence[1]).sigmoid(),
        (calibration.constraint_exponent * features.constraint_log_prob).exp(),
        calibration.floor + (1 - calibration.floor) * box_logit.sigmoid(),
    )
