"""G³raphGround (Bajaj, Wang and Sigal, ICCV 2019), §3.1 and Eq. 1 to 6. Eq. 7 and 8: `prediction_head`."""

from collections.abc import Callable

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
    gather_states,
    init_zeros,
    segment_count,
    segment_sum,
    select_rows,
)
from grounding.modeling.outputs import Candidates, GraphOutput, Intermediates, RegionOutput
from grounding.modeling.proposals import ProposalSelector
from grounding.modeling.relation_messages import RelationMessages

_MAX_PHRASE_OFFSET = 4
"""Geometry messages pass between phrases at most this far apart, which keeps their count linear."""


class GatedStep(nn.Module):
    """One step of a gated graph network: the graph kernel W, then a GRU as COMBINE (Eq. 3)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel = nn.Linear(width, width, bias=False)
        self.combine = nn.GRUCell(width, width)
        with torch.no_grad():  # Bias the update gate toward the previous state.
            self.combine.bias_hh[width : 2 * width] += 2

    def forward(self, states: Tensor, neighbor_sums: Tensor, extra_messages: Tensor | float = 0) -> Tensor:
        """`neighbor_sums` is each node's weighted sum of the other states. W is linear, so it comes last."""
        messages = self.kernel(neighbor_sums) + extra_messages
        return self.combine(messages.flatten(0, -2), states.flatten(0, -2).to(messages.dtype)).view_as(states)


class PhraseGraph(nn.Module):
    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.f_adj = build_mlp(3 * width, width, 1)
        self.steps = nn.ModuleList(GatedStep(width) for _ in range(steps))

    def compute_adjacency(self, phrases: Tensor, context: Tensor, pairs: Tensor) -> Tensor:
        """Eq. 2: (Q,) symmetric weights. `context` is each phrase's (P, 2 width) caption and image."""
        features = torch.cat([select_rows(phrases, pairs).sum(1), select_rows(context, pairs[:, 0])], -1)
        return self.f_adj(features).squeeze(-1).float().sigmoid()

    def forward(self, states: Tensor, pairs: Tensor, adjacency: Tensor) -> Tensor:
        """Eq. 1 and 3."""
        receiver, sender = pairs.unbind(1)
        # Beyond six neighbors, rescale the sum to the magnitude that training captions have.
        normalizer = (segment_count(len(states), receiver) / 6).clamp(min=1)
        for step in self.steps:
            sums = segment_sum(len(states), receiver, adjacency[:, None] * select_rows(states, sender))
            states = step(states, sums / normalizer)
        return states


class VisualGraph(nn.Module):
    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.f_attn = build_mlp(3 * width, width // 2, 1)
        self.position_proj = nn.Linear(4, width)
        self.steps = nn.ModuleList(GatedStep(width) for _ in range(steps))

    def compute_attention(self, regions: Tensor, context: Tensor) -> Tensor:
        """Eq. 5: (R,) α."""
        return self.f_attn(torch.cat([regions, context], -1)).squeeze(-1).float().sigmoid()

    def forward(
        self, states: Tensor, attention: Tensor, region_caption: Tensor, caption_count: int
    ) -> Tensor:
        """Eq. 4 and 3 over each caption's regions. The sum is divided by the region count."""
        region_counts = segment_count(caption_count, region_caption)[region_caption]
        for step in self.steps:
            messages = (attention[:, None] * states).float()
            sums = select_rows(segment_sum(caption_count, region_caption, messages), region_caption)
            states = step(states, (sums - messages) / region_counts)
        return states


class FusionGraph(nn.Module):
    """One graph for each phrase, over that phrase's candidates."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.phrase_proj, self.region_proj = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.output_proj = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width))
        self.steps = nn.ModuleList(GatedStep(width) for _ in range(steps))

    def initialize_states(self, phrases: Tensor, regions: Tensor, candidate_features: Tensor) -> Tensor:
        """Eq. 6: (P, K, width). The phrase scales and shifts each region, in place of a concatenation."""
        scale, shift = self.phrase_proj(phrases)[:, None].chunk(2, -1)
        return self.output_proj(
            torch.addcmul(candidate_features + shift, self.region_proj(regions), 1 + scale)
        )

    def forward(
        self, states: Tensor, attention: Tensor, compute_extra_messages: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """Eq. 4 and 3. `compute_extra_messages` takes the step index and the current states."""
        for index, step in enumerate(self.steps):
            messages = attention[..., None].to(states.dtype) * states
            sums = (messages.sum(1, keepdim=True) - messages) / states.shape[1]
            states = step(states, sums, compute_extra_messages(index, states))
        return states

    def run_joint_graph(
        self,
        phrases: Tensor,
        regions: Tensor,
        phrase_caption: Tensor,
        region_caption: Tensor,
        caption_count: int,
    ) -> tuple[Tensor, Tensor]:
        """The paper's GGFusionBase: one graph, with a unit edge between each phrase and each region."""

        def mean_pool(states: Tensor, caption_indices: Tensor) -> Tensor:
            sums = segment_sum(caption_count, caption_indices, states.float())
            return sums / segment_count(caption_count, caption_indices)

        for step in self.steps:
            to_phrases = select_rows(mean_pool(regions, region_caption), phrase_caption)
            to_regions = select_rows(mean_pool(phrases, phrase_caption), region_caption)
            phrases, regions = step(phrases, to_phrases), step(regions, to_regions)
        return phrases, regions


class G3raphGround(nn.Module):
    def __init__(self, config: ModelConfig, patch_dim: int, text_dim: int) -> None:
        super().__init__()
        width, steps, use_region_head = config.width, config.steps, config.use_region_head
        self.text_projection = TextProjection(text_dim, width, config.dropout, use_region_head)
        self.phrase_encoder, self.caption_encoder = SequenceEncoder(width), SequenceEncoder(width)
        self.span_proj = nn.Linear(2 * width, width)
        self.phrase_norm = nn.LayerNorm(width)
        self.visual_encoder, self.image_encoder = (
            nn.Sequential(
                build_mlp(patch_dim, hidden, width, width), nn.LayerNorm(width), nn.Dropout(config.dropout)
            )
            for hidden in (2 * width, width)
        )
        self.proposals = ProposalSelector(width, config.candidates, use_region_head)
        self.phrase_graph = PhraseGraph(width, steps)
        self.visual_graph = VisualGraph(width, steps)
        self.fusion_graph = FusionGraph(width, steps)
        self.candidate_messages = nn.ModuleList(
            CandidateMessages(width, use_region_head) for _ in range(steps)
        )
        self.pair_mlp = build_mlp(2 * width, width, width)
        self.offset_embedding = nn.Embedding(2 * _MAX_PHRASE_OFFSET + 1, width)
        self.neighbor_messages = nn.ModuleList(NeighborMessages(width, width // 2) for _ in range(steps))
        self.neighbor_proj = nn.ModuleList(nn.Linear(width // 2, width, bias=False) for _ in range(steps))
        self.relation_messages = RelationMessages(width, config.dropout) if use_region_head else None
        self.auxiliary_heads = nn.ModuleList(init_zeros(nn.Linear(width, 1)) for _ in range(steps))

    def project_patches(self, patch_features: Tensor, patch_boxes: Tensor) -> Tensor:
        """§3.1: (I, N, width) text-independent features. Only LSPN uses `patch_boxes`."""
        return self.visual_encoder(patch_features)

    def encode(
        self,
        inputs: ModelInputs,
        off: frozenset[Switch],
        text_features: tuple[Tensor, Tensor] | None = None,
        patches: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """§3.1: (P, width) phrases, (I, N, width) patches, (C, width) captions and (I, width) images.

        `text_features` and `patches` are precomputed outputs of `text_projection` and `project_patches`.
        """
        text = inputs.text
        tokens, queries = text_features or self.text_projection(text)
        phrases = self.phrase_encoder(tokens, text.phrases)[0] + queries
        captions, token_states = self.caption_encoder(tokens, text.captions)
        if "caption_context" in off:
            captions = torch.zeros_like(captions)
        else:  # The caption's states at a phrase's first and last token give it the surrounding words.
            span_states = gather_states(token_states, text.phrase_caption, text.phrase_token_spans)
            phrases = phrases + self.span_proj(span_states.flatten(1))
        images = self.image_encoder(inputs.images.global_features) * ("image_context" not in off)
        if patches is None:
            patches = self.project_patches(inputs.images.patch_features, inputs.images.patch_boxes)
        return self.phrase_norm(phrases), patches, captions, images

    def forward(
        self,
        inputs: ModelInputs,
        off: frozenset[Switch],
        region_output: RegionOutput | None = None,
        patches: Tensor | None = None,
    ) -> GraphOutput:
        """`patches` is the precomputed output of `project_patches`."""
        text, pairs = inputs.text, inputs.graph.pairs
        tokens, queries = self.text_projection(text)
        phrases, patches, captions, images = self.encode(inputs, off, (tokens, queries), patches)
        context = torch.cat([captions, select_rows(images, text.caption_image)], -1)
        adjacency = None
        if "phrase_graph" not in off:
            adjacency = self.phrase_graph.compute_adjacency(
                phrases, select_rows(context, text.phrase_caption), pairs
            )
            phrases = self.phrase_graph(phrases, pairs, adjacency)
        candidates = self.proposals(inputs, region_output, patches, phrases, off)

        # The nodes of a caption's visual graph are the union of its phrases' candidates.
        patch_count = patches.shape[1]
        candidate_keys = text.phrase_caption[:, None] * patch_count + candidates.region_indices
        keys, candidate_nodes = candidate_keys.unique(return_inverse=True)
        region_caption = keys // patch_count
        patch_indices = text.caption_image[region_caption] * patch_count + keys % patch_count
        regions = select_rows(patches.flatten(0, 1), patch_indices)
        attention = self.visual_graph.compute_attention(regions, select_rows(context, region_caption))
        regions = regions + self.visual_graph.position_proj(
            4 * inputs.images.boxes.flatten(0, 1)[patch_indices] - 2
        )
        if "visual_graph" not in off:
            regions = self.visual_graph(regions, attention, region_caption, len(context))
        if "fusion_per_phrase" in off:
            phrases, regions = self.fusion_graph.run_joint_graph(
                phrases, regions, text.phrase_caption, region_caption, len(context)
            )

        states = self.fusion_graph.initialize_states(
            phrases, select_rows(regions, candidate_nodes), candidates.features
        )
        intermediates = Intermediates(attention=select_rows(attention, candidate_nodes), adjacency=adjacency)
        if off & {"fusion_graph", "fusion_per_phrase"}:
            return GraphOutput(candidates, states, phrases, intermediates)
        return self._run_fusion_graph(
            inputs, region_output, tokens, candidates, states, phrases, intermediates, off
        )

    def _run_fusion_graph(
        self,
        inputs: ModelInputs,
        region_output: RegionOutput | None,
        tokens: Tensor,
        candidates: Candidates,
        states: Tensor,
        phrases: Tensor,
        intermediates: Intermediates,
        off: frozenset[Switch],
    ) -> GraphOutput:
        """Run the fusion graph with the added messages: among candidates, and along the phrase graph."""
        graph, adjacency, relation_edges = inputs.graph, intermediates.adjacency, inputs.graph.relation_edges
        geometry = (
            None if "candidate_messages" in off else compute_pair_geometry(candidates.boxes, candidates.boxes)
        )
        nearby = (graph.pair_offsets.abs() <= _MAX_PHRASE_OFFSET).nonzero().squeeze(1)
        edges = graph.pairs[nearby]
        edge_features = self.pair_mlp(select_rows(phrases, edges).flatten(1))
        edge_features = edge_features + self.offset_embedding(graph.pair_offsets[nearby] + _MAX_PHRASE_OFFSET)
        relations, pair_scores = None if "relations" in off else self.relation_messages, None
        if relations and region_output and adjacency is not None and len(relation_edges.edges):
            pair_scores = relations.score_pairs(inputs, region_output, tokens, phrases, candidates)
        auxiliary_logits: list[Tensor] = []
        relation_logits = None

        def compute_extra_messages(step: int, states: Tensor) -> Tensor:
            nonlocal relation_logits
            total = states.new_zeros(())
            if geometry is not None:
                total = total + self.candidate_messages[step](geometry, candidates, states, phrases)
            if adjacency is None or "geometry" in off:
                return total
            auxiliary_logits.append(
                logits := candidates.log_prior + self.auxiliary_heads[step](states).squeeze(-1)
            )
            messages = self.neighbor_messages[step](
                summarize_senders(edges, candidates, states, logits), edge_features
            )
            weights = select_rows(adjacency, nearby)[:, None, None].to(messages.dtype)
            total = total + self.neighbor_proj[step](
                segment_sum(len(states), edges[:, 0], weights * messages)
            )
            if relations and pair_scores:
                message = relations(pair_scores, states, logits)
                relation_logits = message.logits
                weights = select_rows(adjacency, relation_edges.pair_indices)[:, None, None]
                receivers = relation_edges.directed_edges[:, 0]
                total = total + segment_sum(len(states), receivers, 2 * weights * message.values)
            return total

        states = self.fusion_graph(states, intermediates.attention, compute_extra_messages)
        return GraphOutput(candidates, states, phrases, intermediates, auxiliary_logits, relation_logits)
