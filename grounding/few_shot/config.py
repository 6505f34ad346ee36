"""The hyperparameters of few-shot fitting. Logits are the backbone's class logits."""

from dataclasses import dataclass

from grounding.modeling.presence import TAUGHT_DECISION_LOGIT


@dataclass(frozen=True)
class FewShotConfig:
    # Matching regions to the labeled boxes.
    positive_iou: float = 0.5
    """A region with at least this IoU with a labeled box is a positive."""
    min_instance_iou: float = 0.1
    """A labeled box whose best region has a lower IoU is ignored: the backbone does not detect it."""
    max_negative_overlap: float = 0.3
    """A negative's largest intersection with a labeled box, as a fraction of the smaller box."""

    # The class prototype. A region's objectness is its best logit over the common nouns.
    objectness_weight: float = 1.7
    """The weight of objectness in the softmax over an instance's regions."""
    iou_weight: float = 5.0
    """The weight of IoU in that softmax."""
    objectness_slope: float = 0.6
    objectness_offset: float = 1.2
    """An instance's weight has the factor sigmoid(objectness_slope * objectness + objectness_offset)."""

    # The linear discriminant and its calibration.
    shrinkage: float = 0.012
    """Added to the diagonal of the background's covariance."""
    bias_direction_ridge: float = 0.1
    """The ridge penalty in the regression that finds `Background.compute_bias_direction`."""
    margin: float = 1.7
    """In logits, of the decision boundary over the background. Raise it for fewer false positives."""
    margin_discount: float = 7.0
    margin_discount_offset: int = 4
    """The margin is lowered by margin_discount / (image count + margin_discount_offset), because a
    discriminant from few images has lower logits on all other images."""
    background_quantile: float = 0.1
    """The boundary follows this quantile of the background images' best logits. It is low, because any
    image with a higher logit may contain the class."""
    background_weight: float = 0.7
    """The weight of that quantile in the boundary."""
    max_background_positive_rate: float = 0.07
    """The boundary is raised if a larger fraction of the background images is above it."""
    max_boundary_increase: float = 0.6
    """In logits. It is small, because those images may be true positives."""

    # Blending with the prior, which is the name's previous embedding.
    min_prior_correlation: float = 0.45
    """At or below this correlation with the discriminant's logits, the prior has no weight. Two classes
    have a correlation of about 0.15."""
    full_prior_correlation: float = 0.65
    """At or above this correlation, the prior has its full weight. A class and its name have about 0.8."""
    name_image_count: int = 4
    """The full weight of a name's text embedding, as a number of images."""
    min_prior_agreement: float = 0.5
    """If the prior keeps a smaller fraction of its weight, the word counts as redefined."""

    # Choosing the placeholder noun.
    category_logit_scale: float = 30.0
    """The inverse temperature of the softmax over the common nouns."""
    min_category_probability: float = 0.6
    """A category must have more probability than this to be chosen."""

    # Refinement.
    positive_logit: float = TAUGHT_DECISION_LOGIT + 1.5
    """The logit at which a model reliably detects an instance."""
    negative_logit: float = TAUGHT_DECISION_LOGIT - 0.8
    """The logit at which a model reliably rejects a region."""
    positive_iou_exponent: int = 4
    """How fast an instance's weight falls as its best IoU drops below `positive_iou`."""
    hard_negative_count: int = 48
    """The number of top-scoring negatives from each support image."""
    confirmed_negative_weight: float = 3.0
    """The weight of a region that is known not to be an instance."""
    unconfirmed_negative_weight: float = 0.1
    """The weight of a region that may be an unlabeled instance."""
    mislocalized_count: int = 3
    """The number of top-scoring mislocalized regions from each support image."""
    mislocalized_weight: float = 1.0
    localization_margin: float = 2.0
    """In logits, by which a positive should exceed a mislocalized region, given one labeled image. The
    graph network may overrule a smaller margin."""
    localization_margin_decay: float = 0.4
    """The margin is divided by this power of the labeled image count: demanding all of it in many images
    distorts the embedding for other images."""
    background_region_count: int = 4
    """The number of top-scoring regions from each background image."""
    background_drift_weight: float = 0.4
    """The weight of a background region whose logit rises."""
    l2_weight: float = 6.0
    """The penalty on the squared norm of the change."""
    step_count: int = 12
    """The number of Gauss-Newton steps."""


DEFAULT_FEW_SHOT_CONFIG = FewShotConfig()
POSITIVE_LOGIT = DEFAULT_FEW_SHOT_CONFIG.positive_logit
