"""LSPN (Yang, Li and Yu, ECCV 2020), Eq. 1 to 7. Eq. 9 to 12: `utils.boxes`.

A map is evaluated at a phrase's candidates only, as (P, K, width), so a 1 × 1 convolution is a linear layer.
"""

import torch
from torch import Tensor, nn

from grounding.modeling.config import ModelConfig, Switch
from grounding.modeling.geometry import (
    CandidateMessages,
    NeighborMessages,
    compute_pair_geometry,
    summarize_senders,
)
from grounding.modeling.inputs import ModelInputs
from grounding.modeling.layers import (
    SequenceEncoder,
    TextProjection,
    build_mlp,
    init_zeros,
    segment_sum,
    select_rows,
)
from grounding.modeling.outputs import Candidates, GraphOutput, Intermediates, RegionOutput
from grounding.modeling.proposals import ProposalSelector, gather_candidates
from grounding.modeling.relation_messages import RelationMessages

_MAX_CONTEXT_OFFSET = 3
"""Without parsed edges, each phrase has an edge to this many following phrases."""
_SHORTCUT_SCALE = 8


def compute_spatial_map(patch_boxes: Tensor) -> Tensor:
    """Eq. 1: (..., 8) each patch's top left, center, bottom right and size."""
    low, high = patch_boxes[..., :2], patch_boxes[..., 2:]
    return torch.cat([low, (low + high) / 2, high, high - low], -1)


def l2_normalize(values: Tensor) -> Tensor:
    """Normalize to length √width, not 1, so that each channel has unit scale."""
    return nn.functional.rms_norm(values, values.shape[-1:], eps=1e-6)


def combine_maps(
    enhance: Tensor, receiver: Tensor, messages: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Eq. 5: R is the mean of the messages that a phrase receives, and C the mean of S and R."""
    weights = weights.to(messages.dtype)[:, None, None]
    degree = segment_sum(len(enhance), receiver, weights)
    relational = segment_sum(len(enhance), receiver, weights * messages) / degree.clamp(min=1e-6)
    return relational, torch.where(degree > 0, (enhance + relational) / 2, enhance)


class Propagator(nn.Module):
    """Eq. 6, in one direction along the edges."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.guide = build_mlp(2 * width, width, width)
        self.conv0, self.conv1 = nn.Linear(width, width), nn.Linear(width, width)
        self.neighbor_messages = NeighborMessages(width, width)

    def forward(
        self, enhanced: Tensor, edges: Tensor, edge_features: Tensor, extra_messages: Tensor | float = 0
    ) -> Tensor:
        """Return (L, K, width) R for (L, 2) receivers and senders. `enhanced` is M ∘ S; `edge_features` h."""
        receiver, sender = edges.unbind(1)
        guide = self.guide(torch.cat([select_rows(enhanced.mean(1), sender), edge_features], -1))
        hidden = self.conv0(select_rows(enhanced, receiver)) + guide[:, None] + extra_messages
        return self.conv1(hidden.relu()).sigmoid()


class LSPN(nn.Module):
    def __init__(self, config: ModelConfig, patch_dim: int, text_dim: int) -> None:
        super().__init__()
        width, use_region_head, self.steps = config.width, config.use_region_head, config.steps
        self.text_projection = TextProjection(text_dim, width, config.dropout, use_region_head)
        self.conv0 = nn.Linear(patch_dim, 2 * width)
        self.dropout = nn.Dropout(config.dropout)
        self.mlp0 = build_mlp(width, 2 * width, width)
        self.conv1_patches, self.conv1_phrase = nn.Linear(2 * width + 8, width), nn.Linear(width, 2 * width)
        self.conv1 = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), build_mlp(width, width, width))
        self.conv2, self.fc0 = nn.Linear(2 * width + 8, width), nn.Linear(width, width)
        self.conv3 = nn.Linear(width, width)
        self.edge_encoder = SequenceEncoder(width)
        self.to_subject, self.to_object = Propagator(width), Propagator(width)
        self.proposals = ProposalSelector(width, config.candidates, use_region_head)
        self.candidate_messages = nn.ModuleList(CandidateMessages(width, use_region_head) for _ in range(2))
        self.candidate_mlps = nn.ModuleList(build_mlp(2 * width, 2 * width, width) for _ in range(2))
        self.relation_messages = RelationMessages(width, config.dropout) if use_region_head else None
        self.auxiliary_head = init_zeros(nn.Linear(width, 1))
        if "parsed_edges" in config.off:
            self.context_edge_mlp = build_mlp(3 * width, width, width)
            self.context_edge_weight = nn.Linear(width, 1)

    def forward(
        self,
        inputs: ModelInputs,
        off: frozenset[Switch],
        region_output: RegionOutput | None = None,
        patches: Tensor | None = None,
    ) -> GraphOutput:
        """`patches` is the precomputed output of `project_patches`."""
        tokens, queries = self.text_projection(inputs.text)
        phrases = self.encode_phrases(inputs, tokens, queries)
        if patches is None:
            patches = self.project_patches(inputs.images.patch_features, inputs.images.patch_boxes)
        multimodal_patches, enhance_patches = patches
        candidates = self.proposals(inputs, region_output, multimodal_patches, phrases, off)
        regions = gather_candidates(multimodal_patches, inputs, candidates)
        multimodal = self.compute_multimodal_map(regions, phrases, candidates, off)
        if "enhance" in off:
            return GraphOutput(candidates, multimodal, phrases, Intermediates())
        regions = gather_candidates(enhance_patches, inputs, candidates) + candidates.features
        enhance = self.compute_enhance_map(regions, phrases)

        edges, edge_features, edge_weights = self._encode_edges(inputs, tokens, phrases, off)
        directions = {"to_subject": (self.to_subject, edges), "to_object": (self.to_object, edges.flip(1))}
        directions = {name: direction for name, direction in directions.items() if name not in off}
        relations = None if off & {"relations", "parsed_edges"} else self.relation_messages
        pair_scores, relation_rows = None, inputs.graph.relation_edges.edge_indices
        if relations and region_output and len(relation_rows) and len(edges):
            pair_scores = relations.score_pairs(inputs, region_output, tokens, phrases, candidates)
            if "category_edges" in off:
                relation_rows = inputs.graph.is_parsed.cumsum(0)[relation_rows] - 1

        combined, relational = enhance, torch.zeros_like(enhance)
        auxiliary_logits, relation_logits, messages = [], None, {}
        for _ in range(self.steps if len(edges) and directions else 0):
            enhanced = multimodal * combined
            auxiliary_logits.append(
                logits := candidates.log_prior + self.auxiliary_head(enhanced).squeeze(-1)
            )
            relation_values = {}
            if relations and pair_scores:
                message = relations(pair_scores, enhanced, logits)
                relation_values = dict(zip(("to_subject", "to_object"), message.values.chunk(2), strict=True))
                relation_logits = message.logits if "to_subject" in directions else None
            all_edges = torch.cat([directed_edges for _, directed_edges in directions.values()])
            if "geometry" not in off:
                senders = summarize_senders(all_edges, candidates, enhanced, logits).chunk(len(directions))
            for index, (name, (propagator, directed_edges)) in enumerate(directions.items()):
                extra: Tensor | float = 0
                if "geometry" not in off:
                    extra = propagator.neighbor_messages(senders[index], edge_features)
                if relation_values:
                    extra = extra + segment_sum(len(edges), relation_rows, relation_values[name])
                messages[name] = propagator(enhanced, directed_edges, edge_features, extra)
            all_messages, all_weights = (
                torch.cat(list(messages.values())),
                edge_weights.repeat(len(directions)),
            )
            relational, combined = combine_maps(combined, all_edges[:, 0], all_messages, all_weights)

        states = 2 * multimodal * combined  # Eq. 7's input.
        if "shortcut" not in off:  # A gate can only scale the phrase's features; the shortcut adds to them.
            states = states + _SHORTCUT_SCALE * (combined - enhance)
        intermediates = Intermediates(
            enhance=enhance, relational=relational, combined=combined, edges=edges, **messages
        )
        return GraphOutput(candidates, states, phrases, intermediates, auxiliary_logits, relation_logits)

    def project_patches(self, patch_features: Tensor, patch_boxes: Tensor) -> Tensor:
        """Return (2, I, N, width): the text-independent projections of F for Eq. 4's M and S."""
        features = self.compute_spatial_features(patch_features, patch_boxes)
        return torch.stack([self.conv1_patches(features), self.conv2(features)])

    def compute_spatial_features(self, patch_features: Tensor, patch_boxes: Tensor) -> Tensor:
        """Eq. 2: (I, N, 2 width + 8) F."""
        visual = self.dropout(l2_normalize(self.conv0(patch_features)))
        return torch.cat([visual, compute_spatial_map(patch_boxes).to(visual.dtype)], -1)

    def encode_phrases(self, inputs: ModelInputs, tokens: Tensor, queries: Tensor) -> Tensor:
        """Eq. 3: (P, width) w′, from the mean token feature plus the projected query embeddings."""
        return l2_normalize(self.mlp0(inputs.text.phrases.mean_pool(tokens) + queries))

    def compute_multimodal_map(
        self, regions: Tensor, phrases: Tensor, candidates: Candidates, off: frozenset[Switch]
    ) -> Tensor:
        """Eq. 4: M. The phrase scales and shifts each region, and candidates then exchange messages."""
        scale, shift = self.conv1_phrase(phrases)[:, None].chunk(2, -1)
        states = self.conv1(torch.addcmul(candidates.features + shift, regions, 1 + scale))
        if "candidate_messages" not in off:
            geometry = compute_pair_geometry(candidates.boxes, candidates.boxes)
            for message_layer, mlp in zip(self.candidate_messages, self.candidate_mlps, strict=True):
                normalized = l2_normalize(states)
                messages = message_layer(geometry, candidates, normalized, phrases)
                states = states + mlp(torch.cat([normalized, messages], -1))
        return l2_normalize(states)

    def compute_enhance_map(self, regions: Tensor, phrases: Tensor) -> Tensor:
        """Eq. 4: S, from `regions` = Conv₂(F)."""
        return self.conv3(regions + self.fc0(phrases)[:, None]).sigmoid()

    def _encode_edges(
        self, inputs: ModelInputs, tokens: Tensor, phrases: Tensor, off: frozenset[Switch]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return (E, 2) subjects and objects, their (E, width) linguistic features h, and (E,) weights."""
        graph, text = inputs.graph, inputs.text
        if "parsed_edges" in off:  # The paper's contextual propagation: nearest phrases, learned weights.
            edges = graph.pairs[(graph.pair_offsets > 0) & (graph.pair_offsets <= _MAX_CONTEXT_OFFSET)]
            captions = select_rows(
                self.edge_encoder(tokens, text.captions)[0], text.phrase_caption[edges[:, 0]]
            )
            features = self.context_edge_mlp(
                torch.cat([select_rows(phrases, edges).flatten(1), captions], -1)
            )
            return edges, features, self.context_edge_weight(features).squeeze(-1).sigmoid()
        if "propagation" in off or not len(graph.edges):
            return graph.edges[:0], phrases[:0], phrases[:0, 0]
        features = self.edge_encoder(tokens, graph.triples)[0]
        kept = graph.is_parsed if "category_edges" in off else slice(None)
        return graph.edges[kept], features[kept], torch.ones_like(features[kept, 0])
