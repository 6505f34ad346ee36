"""The model's output tensors. Sizes are as in `inputs`, with K candidates and M instances for a phrase."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class RegionOutput:
    """The region head's scores for each phrase's noun and colors, which ignore the rest of the caption."""

    logits: Tensor
    """(P, N) that a region is an instance of the noun."""
    instance_scores: Tensor
    """(P, N) the probability of the noun and the colors together, after soft NMS."""
    presence_logits: Tensor
    """(P,) that the image has an instance of the noun."""
    boxes: Tensor
    """(P, N, 4) the refined boxes."""
    color_log_probs: Tensor
    """(P, N) that a region has all of the phrase's colors."""
    color_margins: Tensor
    """(U, N) `compute_color_margin` for each color constraint."""
    color_logits: Tensor
    """(I, N, len(COLOURS)); zeros for an image whose captions have no color."""


@dataclass(frozen=True)
class Candidates:
    """The K regions that the graph network scores for each phrase."""

    region_indices: Tensor
    """(P, K) into the image's regions."""
    boxes: Tensor
    """(P, K, 4) the anchors of the prediction head's offsets."""
    backbone_logits: Tensor
    """(P, K) the mean over the queries, relative to the image's maximum."""
    log_prior: Tensor
    """(P, K) the log-probabilities to which the graph network learns a residual."""
    features: Tensor
    """(P, K, width) the embedded scores and box."""
    proposal_logits: Tensor
    """(P, N) the logits that ranked all regions."""
    instance_scores: Tensor | None = None
    """(P, K) `RegionOutput.instance_scores`."""
    rank_features: Tensor | None = None
    """(P, K, RANK_FEATURE_DIM) from `compute_rank_features`."""


@dataclass(frozen=True)
class InstanceSets:
    """Each phrase's candidates after NMS, best first. Set n consists of the first n + 2 members."""

    members: Tensor
    """(P, M) into the candidates."""
    valid: Tensor
    """(P, M) false for padding."""


@dataclass(frozen=True)
class Intermediates:
    """The activations that the visualizations show. Each graph network sets its own fields."""

    attention: Tensor | None = None
    """(P, K) G³raphGround's α."""
    adjacency: Tensor | None = None
    """(Q,) G³raphGround's A."""
    enhance: Tensor | None = None
    """(P, K, width) LSPN's S."""
    relational: Tensor | None = None
    """(P, K, width) LSPN's R at the last step."""
    combined: Tensor | None = None
    """(P, K, width) LSPN's C at the last step."""
    edges: Tensor | None = None
    """(E, 2) the edges that LSPN propagated over."""
    to_subject: Tensor | None = None
    """(E, K, width) LSPN's R of each edge at the last step, over the subject's candidates."""
    to_object: Tensor | None = None
    """(E, K, width) the same over the object's candidates."""


@dataclass(frozen=True)
class GraphOutput:
    """A graph network's output, which is the prediction head's input."""

    candidates: Candidates
    states: Tensor
    """(P, K, width)"""
    phrases: Tensor
    """(P, width)"""
    intermediates: Intermediates
    auxiliary_logits: list[Tensor] = field(default_factory=list)
    """(P, K) before each message-passing step. They weight the messages, and have an auxiliary loss."""
    relation_logits: Tensor | None = None
    """(T, K) `RelationMessage.logits` at the last step, if relation messages were sent."""


@dataclass(frozen=True)
class ModelOutput:
    graph_output: GraphOutput
    logits: Tensor
    """(P, K) that a candidate's box encloses all of the phrase's instances."""
    offsets: Tensor
    """(P, K, 4) from a candidate's box to that enclosing box."""
    instance_logits: Tensor
    """(P, K) that a candidate is one of the phrase's instances."""
    instance_offsets: Tensor
    """(P, K, 4) from a candidate's box to its instance."""
    plural_logits: Tensor
    """(P,) that the phrase has several instances: G³raphGround's β."""
    sets: InstanceSets
    hypothesis_log_probs: Tensor
    """(P, K + M - 1) over the K single boxes, then the sets of 2 to M instances."""
    presence_logits: Tensor
    """(P,) that the image contains the phrase's object."""
    region_output: RegionOutput | None
