"""Messages that encode the relative geometry of boxes. Neither paper has them.

A message is the expectation of a candidate's pairwise geometry over the sender's candidates, under
learned weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softsign

from grounding.modeling.layers import gather_rows, init_zeros, select_rows
from grounding.modeling.outputs import Candidates
from grounding.postprocessing.nms import compute_distinctness
from grounding.utils.boxes import get_center_and_size

GEOMETRY_DIM = 18
DISTANCE_DIM = 6
RANK_FEATURE_DIM = 24
SENDER_TOP_K = 8
"""The number of a sender's candidates that a message considers."""


@torch.no_grad()
def compute_pair_geometry(receivers: Tensor, senders: Tensor) -> Tensor:
    """Map (B, K, 4) and (B, J, 4) boxes to (B, J, GEOMETRY_DIM, K) scale-free features within ±1.

    K is the innermost dimension, and x and y are processed together, so that each operation vectorizes.
    """
    receiver, sender = receivers.mT.contiguous()[:, None], senders[..., None]
    (low, high), (sender_low, sender_high) = receiver.chunk(2, 2), sender.chunk(2, 2)
    size, sender_size = (high - low).clamp(min=1e-3), (sender_high - sender_low).clamp(min=1e-3)
    overlap = (torch.minimum(high, sender_high) - torch.maximum(low, sender_low)).relu_()
    intersection, area, sender_area = (sides.prod(2, keepdim=True) for sides in (overlap, size, sender_size))
    iou = intersection / (area + sender_area - intersection)
    inside, contains = intersection / area, intersection / sender_area
    disjoint = 1 - torch.maximum(inside, contains).square()
    shift = (sender_low + sender_high - (low + high)) / (size + sender_size)
    log_scale = (sender_size / size).log()
    edges = (sender - receiver).unflatten(2, (2, 2)) * (3 / size[:, :, None])
    unbounded = [3 * shift, 3 * log_scale.sum(2, keepdim=True), 2 * shift, 2 * log_scale, edges.flatten(2, 3)]
    direction, larger, offset, scale_and_edges = softsign(torch.cat(unbounded, 2)).split((2, 1, 2, 6), 2)
    direction = disjoint * direction
    features = [
        iou,
        inside,
        contains,
        ((iou - 0.5) * 16).sigmoid(),
        disjoint * larger,
        1 / (1 + shift.square().sum(2, keepdim=True)),
        offset,
        direction.relu(),
        (-direction).relu(),
        scale_and_edges,
    ]
    return torch.cat(features, 2)


@torch.no_grad()
def compute_pair_distances(receivers: Tensor, senders: Tensor, relative_sizes: Tensor) -> Tensor:
    """Like `compute_pair_geometry`, in image units: (B, J, DISTANCE_DIM, K), with the center distance first.

    `relative_sizes` is (B, 2), as in `ImageInputs`.
    """
    scale = relative_sizes.repeat(1, 2)[:, None]
    receiver, sender = (receivers * scale).mT.contiguous()[:, None], (senders * scale)[..., None]
    (low, high), (sender_low, sender_high) = receiver.chunk(2, 2), sender.chunk(2, 2)
    shift = (sender_low + sender_high - (low + high)) / 2
    gaps = torch.maximum(sender_low - high, low - sender_high).relu_()
    distance, gap = (sides.square().sum(2, keepdim=True).sqrt_() for sides in (shift, gaps))
    bottom_shift = (sender_high - high)[:, :, 1:]
    return torch.cat(
        [4 * distance, 4 * gap, (-30 * gap).exp(), (12 * shift).tanh(), (12 * bottom_shift).tanh()], 2
    )


@torch.no_grad()
def compute_rank_features(boxes: Tensor, instance_scores: Tensor) -> Tensor:
    """Return (P, K, RANK_FEATURE_DIM) soft one-hot ranks (1 to 3) of each candidate among the instances.

    The sort keys are center x, center y, area and bottom edge, each ascending and descending.
    """
    center, size = get_center_and_size(boxes)
    keys = torch.cat([60 * center, 5 * size.log().sum(-1, keepdim=True), 60 * boxes[..., 3:]], -1).mT
    competitors = (compute_distinctness(boxes) * instance_scores[:, None])[:, None]
    preceding = ((keys[..., None] - keys[:, :, None]).sigmoid() * competitors).sum(-1)
    ranks = torch.cat([preceding, competitors.sum(-1) - preceding], 1).mT[..., None]
    return 2 * (-3 * (ranks - torch.arange(3, device=boxes.device)).square()).exp().flatten(2)


def pool_geometry(geometry: Tensor, weights: Tensor) -> Tensor:
    """Sum (B, J, GEOMETRY_DIM, K) `geometry` under (B, J, H) `weights`, to (B, K, H * GEOMETRY_DIM)."""
    sums = weights.mT @ geometry.flatten(2)
    return sums.view(len(geometry), weights.shape[2] * GEOMETRY_DIM, geometry.shape[3]).mT


class FiLMLayer(nn.Module):
    """A linear layer that a context vector scales and shifts (FiLM, Perez et al. 2018), then a ReLU."""

    def __init__(self, feature_dim: int, context_dim: int, width: int) -> None:
        super().__init__()
        self.features, self.context = nn.Linear(feature_dim, width), nn.Linear(context_dim, 2 * width)

    def forward(self, features: Tensor, context: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added to the projected features before the modulation."""
        scale, shift = self.context(context)[:, None].chunk(2, -1)
        projected = self.features(features)
        return torch.addcmul(
            shift, projected if residual is None else projected + residual, 1 + scale
        ).relu_()


class CandidateMessages(nn.Module):
    """Messages among one phrase's candidates, for "the left one", "the bigger one" and a group's extent."""

    def __init__(self, width: int, use_ranks: bool) -> None:
        super().__init__()
        self.rank_proj = init_zeros(nn.Linear(RANK_FEATURE_DIM, width)) if use_ranks else None
        self.weight_proj = init_zeros(nn.Linear(width, 4))
        self.film = FiLMLayer(4 * GEOMETRY_DIM, width, width)

    def forward(self, geometry: Tensor, candidates: Candidates, states: Tensor, phrases: Tensor) -> Tensor:
        """Return (P, K, width). `geometry` is `compute_pair_geometry` of the candidates with themselves."""
        logits = torch.stack([candidates.log_prior, candidates.backbone_logits], -1)
        softmax_residual, sigmoid_residual = self.weight_proj(states).float().chunk(2, -1)
        weights = [2 * (logits + softmax_residual).softmax(1), (logits + sigmoid_residual + 1).sigmoid()]
        ranks = None if self.rank_proj is None else self.rank_proj(candidates.rank_features)
        return self.film(pool_geometry(geometry, torch.cat(weights, -1)), phrases, ranks)


class SenderSummary(NamedTuple):
    """The expected geometry and state of the sender, for each of L directed edges."""

    geometry: Tensor
    """(L, K, 2 * GEOMETRY_DIM) relative to each of the receiver's candidates."""
    state: Tensor
    """(L, width)"""

    def chunk(self, chunk_count: int) -> list["SenderSummary"]:
        return list(map(SenderSummary, self.geometry.chunk(chunk_count), self.state.chunk(chunk_count)))


def summarize_senders(edges: Tensor, candidates: Candidates, states: Tensor, logits: Tensor) -> SenderSummary:
    """`edges` is (L, 2) receiver and sender, and `logits` the current (P, K) candidate logits."""
    receiver, sender = edges.unbind(1)
    top_logits, top_indices = logits.topk(min(SENDER_TOP_K, logits.shape[1]))
    # Two distributions over the sender's candidates: the model's current one, and the backbone's.
    weights = torch.stack([top_logits, candidates.backbone_logits.gather(1, top_indices)], -1).softmax(1)
    expected_state = (logits.softmax(1)[:, None] @ states).squeeze(1)
    sender_boxes = select_rows(gather_rows(candidates.boxes, top_indices), sender)
    geometry = compute_pair_geometry(select_rows(candidates.boxes, receiver), sender_boxes)
    return SenderSummary(
        pool_geometry(geometry, 3 * select_rows(weights, sender)), select_rows(expected_state, sender)
    )


class NeighborMessages(nn.Module):
    """Geometry messages between two phrases."""

    def __init__(self, width: int, message_dim: int) -> None:
        super().__init__()
        self.film = FiLMLayer(2 * GEOMETRY_DIM, 2 * width, message_dim)

    def forward(self, senders: SenderSummary, edge_features: Tensor) -> Tensor:
        """Return (L, K, message_dim), conditioned on (L, width) `edge_features`."""
        return self.film(senders.geometry, torch.cat([edge_features, senders.state], -1))
