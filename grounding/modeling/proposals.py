"""Selects the candidate regions of each phrase."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from grounding.modeling.config import Switch
from grounding.modeling.geometry import compute_rank_features
from grounding.modeling.inputs import QUERY_COUNT, ModelInputs
from grounding.modeling.layers import (
    BOX_FEATURE_DIM,
    MASKED_LOGIT,
    build_mlp,
    compute_box_features,
    gather_rows,
    init_zeros,
    select_rows,
)
from grounding.modeling.outputs import Candidates, RegionOutput

_REGION_SCORE_DIM = 5


class ProposalSelector(nn.Module):
    """Keeps the top regions of the backbone and of the region head; a learned ranking adds the rest."""

    def __init__(self, width: int, candidate_count: int, use_region_head: bool) -> None:
        super().__init__()
        self.candidate_count = candidate_count
        self.patch_proj = nn.Linear(width, width // 2)
        self.box_mlp = build_mlp(BOX_FEATURE_DIM, width // 2, width // 2)
        self.phrase_proj = init_zeros(nn.Linear(width, width // 2 + QUERY_COUNT))
        self.feature_proj = nn.Linear(2 * QUERY_COUNT + 1 + BOX_FEATURE_DIM, width)
        self.region_gate = init_zeros(nn.Linear(width, 2)) if use_region_head else None
        self.region_score_proj = init_zeros(nn.Linear(_REGION_SCORE_DIM, width)) if use_region_head else None

    def forward(
        self,
        inputs: ModelInputs,
        region_output: RegionOutput | None,
        patches: Tensor,
        phrases: Tensor,
        off: frozenset[Switch],
    ) -> Candidates:
        """`patches` is (I, N, width) and `phrases` is (P, width)."""
        phrase_image = inputs.text.phrase_image
        padding = ~inputs.images.valid_mask[phrase_image]
        absolute = (
            torch.zeros_like(inputs.backbone_logits) if "backbone_score" in off else inputs.backbone_logits
        )
        relative = absolute - absolute.masked_fill(padding[:, None], MASKED_LOGIT).amax(-1, keepdim=True)
        relative = relative.clamp(min=-12)
        logits = backbone_logits = relative.mean(1).masked_fill(padding, MASKED_LOGIT)
        if "proposals" not in off:
            logits = backbone_logits + self._compute_residual(inputs, patches, phrases, relative)
        if region_output is not None and self.region_gate is not None:
            # The gate depends on the phrase: the region head is less reliable for "a crowd" than "a dog".
            noun_gate, color_gate = (self.region_gate(phrases).float() / 4 + 0.4)[..., None].unbind(1)
            noun_logits = (region_output.logits - region_output.logits.amax(1, keepdim=True)).clamp(min=-6)
            logits = logits + noun_gate / 2 * noun_logits + color_gate * region_output.color_log_probs

        count = min(self.candidate_count, logits.shape[1])
        mean_logits = inputs.backbone_logits.mean(1).masked_fill(padding, MASKED_LOGIT)
        forced = mean_logits.topk(count // 2).indices
        if region_output is not None:
            detected = region_output.instance_scores.topk(count * 3 // 8).indices
            forced = torch.cat([forced[:, : count // 4], detected], 1)
        ranking = (mean_logits if "proposals" in off else logits).detach()
        indices = ranking.scatter(1, forced, -MASKED_LOGIT).topk(count, sorted=False).indices.sort().values

        if region_output is None:
            boxes = inputs.images.boxes[phrase_image[:, None], indices]
        else:
            boxes = gather_rows(region_output.boxes, indices)
        log_prior = logits.gather(1, indices).log_softmax(1)
        scores = torch.cat([absolute + 4, relative + 3], 1).gather(
            2, indices[:, None].expand(-1, 2 * QUERY_COUNT, -1)
        )
        scores = torch.cat([scores.mT, log_prior.detach()[..., None] + 4], -1).clamp(min=-10) / 2
        features = self.feature_proj(torch.cat([scores, compute_box_features(boxes)], -1))
        candidates = Candidates(
            indices, boxes, backbone_logits.gather(1, indices), log_prior, features, logits
        )
        return candidates if region_output is None else self._add_region_scores(candidates, region_output)

    def _add_region_scores(self, candidates: Candidates, region_output: RegionOutput) -> Candidates:
        assert self.region_score_proj is not None
        logits, instance_scores, colors = (
            values.gather(1, candidates.region_indices)
            for values in (region_output.logits, region_output.instance_scores, region_output.color_log_probs)
        )
        scores = [logits / 2 + 1, 3 * logits.sigmoid(), 3 * instance_scores, colors, 3 * colors.exp() - 3]
        return replace(
            candidates,
            features=candidates.features + self.region_score_proj(torch.stack(scores, -1)),
            instance_scores=instance_scores,
            rank_features=compute_rank_features(candidates.boxes, instance_scores),
        )

    def _compute_residual(
        self, inputs: ModelInputs, patches: Tensor, phrases: Tensor, relative_logits: Tensor
    ) -> Tensor:
        """Return (P, N): a phrase-region dot product, plus a learned weighting of the queries' logits."""
        keys = self.patch_proj(patches) + self.box_mlp(compute_box_features(inputs.images.boxes))
        projected = self.phrase_proj(phrases)
        queries = projected[:, QUERY_COUNT:].split(inputs.text.phrases_per_image)
        products = torch.cat([query @ key.T for query, key in zip(queries, keys, strict=True)])
        return (products.float() + (projected[:, :QUERY_COUNT, None].float() * relative_logits).sum(1)) / 4


def gather_candidates(values: Tensor, inputs: ModelInputs, candidates: Candidates) -> Tensor:
    """Gather (P, K, D) from the (I, N, D) `values` of all regions."""
    indices = inputs.text.phrase_image[:, None] * values.shape[1] + candidates.region_indices
    return select_rows(values.flatten(0, 1), indices)
