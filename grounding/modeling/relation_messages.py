"""Messages that say whether a parsed relation holds for each candidate. Neither paper has them.

`NeighborMessages` averages the sender's boxes first, so it cannot tell "one of the umbrellas is mine" from
"none is". Here each pair of boxes is scored, and the scores are then pooled.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from grounding.language.graph import RELATION_TYPES
from grounding.modeling.geometry import (
    DISTANCE_DIM,
    GEOMETRY_DIM,
    SENDER_TOP_K,
    FiLMLayer,
    compute_pair_distances,
    compute_pair_geometry,
)
from grounding.modeling.inputs import ModelInputs, RelationEdges
from grounding.modeling.layers import build_mlp, gather_rows, init_zeros, select_rows
from grounding.modeling.outputs import Candidates, RegionOutput
from grounding.postprocessing.nms import compute_distinctness

_PAIR_DIM = 32
_HIDDEN_DIM = 64
_APPEARANCE_DIM = 16
_POOLED_DIM = 13


@dataclass(frozen=True)
class PairScores:
    """The step-independent terms of 2 T directed relation edges, over the sender's top J candidates."""

    edges: RelationEdges
    context: Tensor
    """(2 T, width)"""
    sender_indices: Tensor
    """(2 T, J) into the sender's candidates."""
    sender_scores: Tensor
    """(2 T, J) their instance scores."""
    pair_features: Tensor
    """(2 T, J, K, 3) the pair logit, the ownership score and the center distance."""
    pooled_features: Tensor
    """(2 T, K, 5) pooled under `sender_scores`."""
    competitors: Tensor
    """(2 T, K, K) the instance score of each receiver candidate, where it is distinct from another."""
    appearance_queries: Tensor
    """(2 T, 1, _APPEARANCE_DIM) from the sender's phrase."""


@dataclass(frozen=True)
class RelationMessage:
    values: Tensor
    """(2 T, K, width) in the order of `RelationEdges.directed_edges`."""
    logits: Tensor
    """(T, K) that the relation, with its negation, holds for each of the subject's candidates."""


class RelationMessages(nn.Module):
    """Call `score_pairs` once, and `forward` at each message-passing step."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        # Dropping the relation type in training simulates a wording that the parser does not know.
        self._type_dropout = dropout * 4 / 3
        self.type_embedding = nn.Embedding(2 * len(RELATION_TYPES), width)
        self.token_proj = nn.Linear(width, 2 * width)
        self.context_mlp = nn.Sequential(build_mlp(3 * width, width, width), nn.LayerNorm(width))
        self.pair_film = FiLMLayer(GEOMETRY_DIM + DISTANCE_DIM, width, _PAIR_DIM)
        self.pair_classifier = nn.Linear(_PAIR_DIM, 2)
        self.appearance_key = nn.Linear(width, _APPEARANCE_DIM)
        self.appearance_query = nn.Linear(width, _APPEARANCE_DIM)
        self.pooled_film = FiLMLayer(_POOLED_DIM + _APPEARANCE_DIM, width, _HIDDEN_DIM)
        self.classifier = build_mlp(_HIDDEN_DIM, _HIDDEN_DIM // 2, 1)
        self.message_proj = init_zeros(nn.Linear(_HIDDEN_DIM + 2, width))

    def score_pairs(
        self,
        inputs: ModelInputs,
        region_output: RegionOutput,
        tokens: Tensor,
        phrases: Tensor,
        candidates: Candidates,
    ) -> PairScores:
        """Score each receiver candidate against the sender's top candidates, for every relation edge."""
        assert candidates.instance_scores is not None
        edges = inputs.graph.relation_edges
        receiver, sender = edges.directed_edges.unbind(1)
        context = self._encode_relations(edges, tokens, phrases)
        ranking = candidates.instance_scores + 0.5 * candidates.log_prior.detach().exp()
        sender_indices = select_rows(ranking.topk(min(SENDER_TOP_K, ranking.shape[1])).indices, sender)
        receiver_boxes = select_rows(candidates.boxes, receiver)
        sender_boxes = gather_rows(select_rows(candidates.boxes, sender), sender_indices)
        sizes = select_rows(inputs.images.relative_sizes, inputs.text.phrase_image[receiver])
        distances = compute_pair_distances(receiver_boxes, sender_boxes, sizes)
        geometry = torch.cat([compute_pair_geometry(receiver_boxes, sender_boxes), distances], 2).mT
        logits = self.pair_classifier(self.pair_film(geometry.flatten(1, 2), context)).float()
        pair_logits, ownership_logits = logits.view(*geometry.shape[:3], 2).unbind(-1)  # Each is (2 T, J, K).

        # Distinct receivers compete for a sender, so an object goes to one of two people that it overlaps.
        distinct_scores = compute_distinctness(candidates.boxes) * candidates.instance_scores[..., None]
        competitors = select_rows(distinct_scores, receiver)
        odds = (2 * ownership_logits).clamp(-10, 10).exp()
        pair_scores = (2 * pair_logits - 1).sigmoid()
        ownership = pair_scores * odds / (odds + odds @ competitors)

        sender_scores = select_rows(candidates.instance_scores, sender).gather(1, sender_indices)
        pooled = (sender_scores[..., None, None] * torch.stack([pair_scores, ownership], -1)).sum(1)
        presence = select_rows(region_output.presence_logits.clamp(-8, 5), sender)
        presence = presence[:, None, None].expand(-1, pair_logits.shape[2], 1)
        return PairScores(
            edges=edges,
            context=context,
            sender_indices=sender_indices,
            sender_scores=sender_scores,
            pair_features=torch.stack([pair_logits, 2 * ownership, distances[:, :, 0]], -1),
            pooled_features=torch.cat(
                [(pooled + 0.01).log() / 2 + 1, pooled.clamp(max=1) * 2, presence / 3], -1
            ),
            competitors=competitors,
            appearance_queries=self.appearance_query(select_rows(phrases, sender))[:, None],
        )

    def forward(self, pairs: PairScores, states: Tensor, candidate_logits: Tensor) -> RelationMessage:
        """Compute one step's messages from (P, K, width) `states` and (P, K) `candidate_logits`."""
        receiver, sender = pairs.edges.directed_edges.unbind(1)
        weights = select_rows(candidate_logits, sender).gather(1, pairs.sender_indices).float().softmax(1)
        expected = (weights[..., None, None] * pairs.pair_features).sum(1)
        # The soft number of competing receivers that are nearer to the sender, and that are farther.
        distance = expected[..., 2].detach()
        is_farther = ((distance[..., None] - distance[:, None]) * 10).sigmoid()
        counts = torch.stack([(pairs.competitors * mask).sum(1) for mask in (1 - is_farther, is_farther)], -1)
        sender_score = (weights * pairs.sender_scores).sum(1)[:, None, None].expand(-1, states.shape[1], 1)
        features = [
            pairs.pooled_features,
            expected,
            3 * (-2 * counts).exp(),
            counts.log1p(),
            2 * sender_score,
        ]
        appearance = select_rows(self.appearance_key(states), receiver) * pairs.appearance_queries
        hidden = self.pooled_film(torch.cat([*features, 0.3 * appearance], -1), pairs.context)

        sign = (1 - 2 * pairs.edges.is_negated.float()).repeat(2)[:, None]
        logits = 2 * sign * self.classifier(hidden).squeeze(-1).float()
        scores = torch.stack([nn.functional.logsigmoid(logits).clamp(min=-6), 4 * logits.sigmoid()], -1)
        values = self.message_proj(torch.cat([hidden * (0.3 * sign[..., None]), 2 * scores], -1))
        return RelationMessage(values, logits[: len(logits) // 2])

    def _encode_relations(self, edges: RelationEdges, tokens: Tensor, phrases: Tensor) -> Tensor:
        """Return (2 T, width) from each relation and its two phrases. Negation only flips the final sign."""
        words = self.token_proj(edges.tokens.mean_pool(tokens) * ~edges.is_negated[:, None])
        types = edges.relation_types
        if self.training:
            types = types * (
                edges.is_negated | (torch.rand_like(types, dtype=torch.float) >= self._type_dropout)
            )
        relations = self.type_embedding(torch.cat([types, types + len(RELATION_TYPES)])) + torch.cat(
            words.chunk(2, 1)
        )
        endpoints = select_rows(phrases, edges.directed_edges).flatten(1)
        return self.context_mlp(torch.cat([relations, 0.5 * endpoints], -1))
