"""From a graph network's final states to logits: G³raphGround's Eq. 7 and 8, and LSPN's Eq. 7."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from grounding.modeling.config import ModelConfig, Switch
from grounding.modeling.inference_priors import add_inference_priors
from grounding.modeling.inputs import ModelInputs
from grounding.modeling.layers import (
    BOX_FEATURE_DIM,
    MASKED_LOGIT,
    build_mlp,
    compute_box_features,
    gather_rows,
    init_zeros,
)
from grounding.modeling.outputs import GraphOutput, InstanceSets, ModelOutput, RegionOutput
from grounding.postprocessing.nms import batched_nms
from grounding.utils.boxes import enclose_boxes_cumulative, pairwise_box_iou

MAX_INSTANCES = 12
_SET_NMS_IOU = 0.5
"""`SetScorer` is trained on the sets that this threshold gives."""


class SetScorer(nn.Module):
    """Scores the set of the top n instances for each n, in place of one threshold for all phrases."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.member_proj = nn.Linear(width, width // 2)
        self.size_prior = nn.Linear(width, MAX_INSTANCES)
        self.classifier = build_mlp(3 * (width // 2) + 7 + BOX_FEATURE_DIM, width, 1)

    def forward(
        self, graph_output: GraphOutput, sets: InstanceSets, single_log_probs: Tensor, instance_logits: Tensor
    ) -> Tensor:
        """Return (P, M - 1) logits on the scale of the (P, K) `single_log_probs`."""
        boxes = graph_output.candidates.boxes
        states = self.member_proj(gather_rows(graph_output.states, sets.members)).float()
        logits = instance_logits.gather(1, sets.members).masked_fill(~sets.valid, -12).clamp(-12, 12)
        sizes = torch.arange(1, logits.shape[1] + 1, device=logits.device).expand_as(logits)
        enclosing_boxes = enclose_boxes_cumulative(gather_rows(boxes, sets.members))
        exclusion_costs = nn.functional.softplus(logits)
        size_prior = self.size_prior(graph_output.phrases).float()[:, : logits.shape[1]]
        statistics = [
            logits / 3,
            nn.functional.pad(logits[:, 1:], (0, 1), value=-12) / 3,
            logsigmoid(logits).cumsum(1) / sizes,
            exclusion_costs.sum(1, keepdim=True) - exclusion_costs.cumsum(1),
            (pairwise_box_iou(enclosing_boxes, boxes) * single_log_probs.detach().exp()[:, None]).sum(-1) * 3,
            sizes.log(),
            size_prior,
        ]
        next_states = nn.functional.pad(states[:, 1:], (0, 0, 0, 1))
        features = [states.cumsum(1) / sizes[..., None], states, next_states, torch.stack(statistics, -1)]
        set_logits = self.classifier(
            torch.cat([*features, compute_box_features(enclosing_boxes)], -1)
        ).squeeze(-1)
        return (set_logits + size_prior - 2).masked_fill(~sets.valid, MASKED_LOGIT)[:, 1:]


class PredictionHead(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.decoder = config.width, config.decoder
        self.f_pred = build_mlp(width, width, width, 10)
        init_zeros(self.f_pred[-1])
        self.f_count = build_mlp(width, width, 1)
        self.set_scorer = SetScorer(width) if config.decoder == "sets" else None

    def forward(
        self,
        inputs: ModelInputs,
        graph_output: GraphOutput,
        presence_logits: Tensor,
        off: frozenset[Switch],
        region_output: RegionOutput | None = None,
    ) -> ModelOutput:
        candidates = graph_output.candidates
        outputs = self.f_pred(graph_output.states).float()
        logits = candidates.log_prior + 2 * outputs[..., 0]
        if region_output is not None and not self.training:
            logits = add_inference_priors(logits, inputs, region_output, graph_output)
        instance_logits = candidates.backbone_logits + 2 * outputs[..., 1]
        if self.decoder == "threshold":  # G³raphGround has one decision for each phrase and region.
            logits = instance_logits
        offsets, instance_offsets = (outputs[..., 2:] * (0.25 * ("refinement" not in off))).chunk(2, -1)
        plural_logits = self.f_count(graph_output.phrases).squeeze(-1).float() * ("count_head" not in off)

        sets = InstanceSets(*batched_nms(candidates.boxes, instance_logits, _SET_NMS_IOU, MAX_INSTANCES))
        single_log_probs = logits.log_softmax(1)
        if self.set_scorer is None:
            set_logits = torch.full_like(single_log_probs[:, : sets.members.shape[1] - 1], MASKED_LOGIT)
        else:
            set_logits = (
                self.set_scorer(graph_output, sets, single_log_probs, instance_logits)
                + plural_logits[:, None]
            )
        return ModelOutput(
            graph_output=graph_output,
            logits=logits,
            offsets=offsets,
            instance_logits=instance_logits,
            instance_offsets=instance_offsets,
            plural_logits=plural_logits,
            sets=sets,
            hypothesis_log_probs=torch.cat([single_log_probs, set_logits], 1).log_softmax(1),
            presence_logits=presence_logits,
            region_output=region_output,
        )
