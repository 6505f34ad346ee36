"""Untrained terms that the prediction head adds to its logits in eval mode."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from grounding.modeling.inputs import Constraints, ModelInputs
from grounding.modeling.outputs import Candidates, GraphOutput, RegionOutput
from grounding.postprocessing.nms import compute_distinctness
from grounding.utils.boxes import box_area, box_intersection

_MIN_RELATIVE_LOGIT = -6.0
_OUTSIDE_WHOLE_PROBABILITY = 0.02
"""The prior of a part outside its whole, whose box may be wrong or missing."""


def add_inference_priors(
    logits: Tensor, inputs: ModelInputs, region_output: RegionOutput, graph_output: GraphOutput
) -> Tensor:
    """Return the (P, K) `logits` with the part prior and the constraint penalty."""
    if inputs.constraints.is_part.any():
        logits = logits + compute_part_logits(inputs.constraints, region_output, graph_output.candidates)
    return logits + _compute_constraint_penalty(logits, inputs, region_output, graph_output)


def compute_part_logits(
    constraints: Constraints, region_output: RegionOutput, candidates: Candidates
) -> Tensor:
    """Return (P, K) logits that favor a part's own detections inside its whole; zeros for other phrases.

    Training captions name few parts, so the graph networks predict a face or the whole object for them.
    """
    region_logits = region_output.logits.gather(1, candidates.region_indices)
    relative_logits = (region_logits - region_logits.amax(1, keepdim=True)).clamp(min=_MIN_RELATIVE_LOGIT)
    appearance = relative_logits + candidates.backbone_logits.clamp(min=_MIN_RELATIVE_LOGIT)
    part, whole = constraints.part_whole_pairs.unbind(1)
    part_boxes, whole_boxes = candidates.boxes[part, :, None], candidates.boxes[whole, None]
    inside = box_intersection(part_boxes, whole_boxes) / box_area(part_boxes).clamp(min=1e-6)
    whole_scores = region_logits[whole].sigmoid()
    containment = (inside * (whole_scores / whole_scores.amax(1, keepdim=True))[:, None]).amax(2)
    appearance = appearance * constraints.is_part[:, None]
    return appearance.index_add(0, part, 2 * (containment + _OUTSIDE_WHOLE_PROBABILITY).log())


def _compute_constraint_penalty(
    logits: Tensor, inputs: ModelInputs, region_output: RegionOutput, graph_output: GraphOutput
) -> Tensor:
    """Return (P, K) log-probabilities of each candidate's colors and relations.

    The graph networks have both as inputs, but underweight them because training captions are mostly true.
    """
    candidates = graph_output.candidates
    penalty = 0.5 * region_output.color_log_probs.gather(1, candidates.region_indices)
    if graph_output.relation_logits is not None:
        subjects = inputs.graph.relation_edges.edges[:, 0]
        penalty = penalty.index_add(0, subjects, logsigmoid(graph_output.relation_logits).clamp(min=-4))
    # Average over duplicate boxes, or the least penalized duplicate of an object would win.
    weights = (1 - compute_distinctness(candidates.boxes)) * (logits.softmax(1) + 1e-6)[:, None]
    return (weights * penalty[:, None]).sum(2) / weights.sum(2).clamp(min=1e-9)
