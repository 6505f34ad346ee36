"""Fits the query embedding with which the backbone detects a word's boxes and little else.

1. Discriminant: LDA between the regions on the labeled boxes and the background's regions.
2. Calibration: shift all its logits together, until few background images are positive.
3. Blending: interpolate with the name's previous embedding, as far as the two agree.
4. Refinement: make the smallest change that classifies the support set correctly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from grounding.errors import GroundingError
from grounding.few_shot.background import PLACEHOLDER_NOUNS, Background, load_background
from grounding.few_shot.config import DEFAULT_FEW_SHOT_CONFIG, FewShotConfig
from grounding.few_shot.support_set import SupportSample
from grounding.language.class_names import build_noun_query
from grounding.language.lexicon import category, common_nouns, get_head_noun
from grounding.language.taught import TaughtWord, encode_embedding
from grounding.modeling.presence import TAUGHT_DECISION_LOGIT
from grounding.preprocessing.queries import TextEmbedder


@dataclass(frozen=True)
class _WordEstimate:
    embedding: Tensor
    """(text_dim,)"""
    image_count: float
    """The effective number of images behind `embedding`."""
    placeholder_noun: str | None
    is_redefined: bool


class _Constraints(NamedTuple):
    """K hinge constraints. Each is violated by `violations + gradients @ change`, where that is positive."""

    gradients: Tensor
    """(K, R) in the background's basis."""
    violations: Tensor
    """(K,) in logits."""
    weights: Tensor
    """(K,)"""


def fit_word(
    name: str,
    samples: Sequence[SupportSample],
    previous_word: TaughtWord | None,
    embed_phrases: TextEmbedder,
    config: FewShotConfig = DEFAULT_FEW_SHOT_CONFIG,
) -> TaughtWord:
    """Fit the word `name` to `samples`. `previous_word` is the taught word of that name, if there is one."""
    background = load_background()
    text_dim = len(background.mean_noun_embedding)
    if any(sample.negatives.class_embeddings.shape[1] != text_dim for sample in samples):
        raise GroundingError("This model cannot be taught: its backbone has no class embeddings for regions.")
    estimate = _build_prior(name, previous_word, embed_phrases, config)
    if positive_samples := [sample for sample in samples if len(sample.positive_ious)]:
        estimate = _update_estimate(estimate, positive_samples, background, config)
    elif any(sample.has_boxes for sample in samples):
        raise GroundingError(
            f"The backbone detects nothing in the boxes of '{name}': use images in which it is larger."
        )
    elif previous_word is None and category(name) is None:
        raise GroundingError(f"Give at least one image with a box around '{name}'.")
    return TaughtWord(
        name=name,
        placeholder_noun=estimate.placeholder_noun or PLACEHOLDER_NOUNS["other"],
        embedding=encode_embedding(_refine_embedding(estimate.embedding, samples, background, config)),
        image_count=round(estimate.image_count),
        redefined=estimate.is_redefined,
    )


def _build_prior(
    name: str, previous_word: TaughtWord | None, embed_phrases: TextEmbedder, config: FewShotConfig
) -> _WordEstimate:
    """Return the previously taught word, or else the name's text embedding."""
    if previous_word is not None:
        return _WordEstimate(
            torch.from_numpy(previous_word.vector),
            previous_word.image_count,
            previous_word.placeholder_noun,
            previous_word.redefined,
        )
    is_common_noun = get_head_noun(name) in common_nouns()
    placeholder_noun = PLACEHOLDER_NOUNS.get(category(name) or "") if is_common_noun else None
    embedding = embed_phrases([build_noun_query(name)])[0].float().cpu()
    return _WordEstimate(embedding, config.name_image_count, placeholder_noun, is_redefined=False)


def _update_estimate(
    prior: _WordEstimate, samples: Sequence[SupportSample], background: Background, config: FewShotConfig
) -> _WordEstimate:
    """Blend `prior` with the calibrated discriminant of `samples`, each of which has positives."""
    prototypes = torch.stack([_compute_prototype(sample, background, config) for sample in samples])
    prototype = normalize(prototypes.sum(0), dim=0)
    discriminant = _fit_discriminant(prototype, background, config)
    agreement = _compute_prior_agreement(prior.embedding, discriminant, samples, background, config)
    image_count = len(samples) + agreement * prior.image_count
    calibrated = _calibrate_embedding(discriminant, len(samples), background, config)
    embedding = prior.embedding.lerp(calibrated, len(samples) / image_count)
    # The images take precedence over the dictionary, in which a "stirrer" is a person.
    placeholder_noun = _predict_placeholder_noun(prototype, background, config)
    if agreement < config.min_prior_agreement:
        return _WordEstimate(embedding, image_count, placeholder_noun, is_redefined=True)
    return _WordEstimate(
        embedding, image_count, placeholder_noun or prior.placeholder_noun, prior.is_redefined
    )


def _compute_prototype(sample: SupportSample, background: Background, config: FewShotConfig) -> Tensor:
    """Return the (R,) sum of the positives' unit embeddings, weighted by IoU and objectness.

    An image's total weight grows with the square root of its instance count.
    """
    embeddings = sample.positives.class_embeddings.float() @ background.basis.T
    ious = sample.positive_ious
    objectness = (embeddings @ background.noun_embeddings.T).amax(2) + sample.positives.logit_bias
    region_weights = (config.objectness_weight * objectness + config.iou_weight * ious).softmax(1)
    iou_factors = (ious.amax(1) / config.positive_iou).clamp(max=1).square()
    objectness_factors = (config.objectness_slope * objectness.amax(1) + config.objectness_offset).sigmoid()
    instance_weights = iou_factors / max(1, len(ious)) ** 0.5 * objectness_factors
    weights = region_weights * instance_weights[:, None]
    return (normalize(embeddings, dim=2) * weights[..., None]).sum((0, 1))


def _fit_discriminant(prototype: Tensor, background: Background, config: FewShotConfig) -> Tensor:
    """Return the LDA direction, added to the mean noun's embedding, as a (text_dim,) unit vector."""
    covariance = background.covariance + config.shrinkage * torch.eye(len(prototype))
    direction = torch.linalg.solve(covariance, prototype - background.unit_embeddings.mean(0))
    return normalize(background.mean_noun_embedding + normalize(direction, dim=0) @ background.basis, dim=0)


def _compute_prior_agreement(
    prior_embedding: Tensor,
    discriminant: Tensor,
    samples: Sequence[SupportSample],
    background: Background,
    config: FewShotConfig,
) -> float:
    """Return the fraction of its weight that the prior keeps.

    It is the larger of the prior's recall on `samples` and its rescaled correlation with `discriminant`.
    """
    pair = torch.stack([prior_embedding, discriminant]) @ background.basis.T
    covariance = pair @ background.covariance @ pair.T
    correlation = float(covariance[0, 1] / covariance.diagonal().prod().sqrt().clamp(min=1e-9))
    low, high = config.min_prior_correlation, config.full_prior_correlation
    rescaled_correlation = min(1.0, max(0.0, (correlation - low) / (high - low)))
    best_logits = (sample.positives.compute_logits(prior_embedding).max() for sample in samples)
    recall = mean(float(logit > config.positive_logit) for logit in best_logits)
    return max(rescaled_correlation, recall)


def _calibrate_embedding(
    discriminant: Tensor, image_count: int, background: Background, config: FewShotConfig
) -> Tensor:
    """Shift all logits so that the decision boundary is at `TAUGHT_DECISION_LOGIT`.

    The norm stays near a text embedding's. A smaller norm flattens the logits, and misleads the region head.
    """
    best_logits = background.compute_logits(discriminant).amax(1)
    margin = config.margin - config.margin_discount / (image_count + config.margin_discount_offset)
    min_boundary = margin + config.background_weight * best_logits.quantile(config.background_quantile)
    boundary = best_logits.quantile(1 - config.max_background_positive_rate)
    boundary = boundary.clamp(min_boundary, min_boundary + config.max_boundary_increase)
    bias_direction = background.compute_bias_direction(config.bias_direction_ridge)
    return discriminant + (TAUGHT_DECISION_LOGIT - boundary) * bias_direction


def _predict_placeholder_noun(prototype: Tensor, background: Background, config: FewShotConfig) -> str | None:
    """Return the placeholder of the category that the nearest common nouns agree on, if there is one."""
    noun_probabilities = (config.category_logit_scale * background.noun_embeddings @ prototype).softmax(0)
    probability, index = background.noun_categories.bincount(noun_probabilities).max(0)
    if probability > config.min_category_probability:
        return list(PLACEHOLDER_NOUNS.values())[int(index)]
    return None


def _refine_embedding(
    embedding: Tensor, samples: Sequence[SupportSample], background: Background, config: FewShotConfig
) -> Tensor:
    """Move `embedding` just enough to detect the labeled boxes and to reject the hard negatives."""
    labeled_count = max(1, sum(sample.has_boxes for sample in samples))
    margin = config.localization_margin / labeled_count**config.localization_margin_decay
    groups = []
    for sample in samples:
        groups += [
            _build_positive_constraints(sample, embedding, background.basis, config),
            _build_localization_constraints(sample, embedding, background.basis, margin, config),
            _build_negative_constraints(sample, embedding, background.basis, config),
        ]
    groups.append(_build_background_constraints(embedding, background, config))
    constraints = _Constraints(*(torch.cat(tensors) for tensors in zip(*groups, strict=True)))
    return embedding + _solve_constraints(constraints, config) @ background.basis


def _build_positive_constraints(
    sample: SupportSample, embedding: Tensor, basis: Tensor, config: FewShotConfig
) -> _Constraints:
    """Require each instance's best region to reach `positive_logit`.

    An image's top-scoring instance has the most weight, as the others may be too small to recognize.
    """
    logits, indices = sample.positives.compute_logits(embedding).max(1)
    class_embeddings = sample.positives.class_embeddings[torch.arange(len(indices)), indices].float()
    relative_ious = (sample.positive_ious.amax(1) / config.positive_iou).clamp(max=1)
    weights = relative_ious**config.positive_iou_exponent * logits.softmax(0)
    return _Constraints(-class_embeddings @ basis.T, config.positive_logit - logits, weights)


def _build_localization_constraints(
    sample: SupportSample, embedding: Tensor, basis: Tensor, margin: float, config: FewShotConfig
) -> _Constraints:
    """Require the best positive to exceed the top mislocalized regions by `margin`."""
    is_below_iou = sample.positive_ious < config.positive_iou
    positive_logits = sample.positives.compute_logits(embedding).masked_fill(is_below_iou, -torch.inf)
    if not (positive_logits.isfinite().any() and len(sample.mislocalized.logit_bias)):
        return _Constraints(basis.new_zeros(0, len(basis)), basis.new_zeros(0), basis.new_zeros(0))
    logits, class_embeddings = sample.mislocalized.select_top(embedding, config.mislocalized_count)
    best_positive = sample.positives.class_embeddings.flatten(0, 1)[positive_logits.argmax()]
    return _Constraints(
        (class_embeddings - best_positive) @ basis.T,
        logits - positive_logits.max() + margin,
        torch.full_like(logits, config.mislocalized_weight),
    )


def _build_negative_constraints(
    sample: SupportSample, embedding: Tensor, basis: Tensor, config: FewShotConfig
) -> _Constraints:
    """Bound the logits of the hard negatives."""
    logits, class_embeddings = sample.negatives.select_top(embedding, config.hard_negative_count)
    if sample.has_confirmed_negatives:
        max_logit, weight = config.negative_logit, config.confirmed_negative_weight
    else:
        max_logit, weight = TAUGHT_DECISION_LOGIT, config.unconfirmed_negative_weight
    return _Constraints(class_embeddings @ basis.T, logits - max_logit, torch.full_like(logits, weight))


def _build_background_constraints(
    embedding: Tensor, background: Background, config: FewShotConfig
) -> _Constraints:
    """Keep each background image's best logit from rising, once it is above `negative_logit`."""
    logits, indices = background.compute_logits(embedding).topk(config.background_region_count)
    class_embeddings = background.class_embeddings.take_along_dim(indices[..., None], 1).flatten(0, 1)
    violations = (logits - logits[:, :1].clamp(min=config.negative_logit)).flatten()
    weights = torch.full_like(violations, config.background_drift_weight)
    return _Constraints(class_embeddings, violations, weights)


def _solve_constraints(constraints: _Constraints, config: FewShotConfig) -> Tensor:
    """Return the (R,) change that minimizes the violations and an L2 penalty, by Gauss-Newton.

    The loss is pseudo-Huber, so that one wrong label cannot dominate. Each step has a line search.
    """
    gradients, initial_violations, weights = constraints
    change = torch.zeros(gradients.shape[1])
    step_sizes = pad(0.5 ** torch.arange(8), (0, 1))[:, None]
    for _ in range(config.step_count):
        violations = initial_violations + gradients @ change
        is_violated = violations > 0
        robust_weights = weights * (1 + violations.square()).rsqrt()
        weighted_gradients = gradients[is_violated].T * robust_weights[is_violated]
        hessian = weighted_gradients @ gradients[is_violated] + 2 * config.l2_weight * torch.eye(len(change))
        loss_gradient = weighted_gradients @ violations[is_violated] + 2 * config.l2_weight * change
        candidates = change - step_sizes * torch.linalg.solve(hessian, loss_gradient)
        losses = (1 + (initial_violations + candidates @ gradients.T).relu().square()).sqrt() - 1
        change = candidates[(losses @ weights + config.l2_weight * candidates.square().sum(1)).argmin()]
    return change
