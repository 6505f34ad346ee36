"""Layers and tensor operations that both graph networks use."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from grounding.modeling.inputs import PHRASE_FLAG_COUNT, QUERY_COUNT, TextInputs, TokenSequences
from grounding.utils.boxes import get_center_and_size

BOX_FEATURE_DIM = 10
MASKED_LOGIT = -1e4
"""Has zero probability after a softmax, and is finite in float16."""


def build_mlp(*sizes: int) -> nn.Sequential:
    """Build linear layers of the given sizes, with a ReLU between each two."""
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def init_zeros(layer: nn.Module) -> nn.Module:
    """Zero the parameters of `layer` in place, so that a residual branch starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Gather (P, J, D) from (P, K, D) `values` at (P, J) `indices`."""
    flat_indices = indices + values.shape[1] * torch.arange(len(values), device=indices.device)[:, None]
    return select_rows(values.flatten(0, 1), flat_indices)


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`, with a backward pass that is faster and deterministic on a CPU."""
    if indices.ndim == 1:
        return values.index_select(0, indices)
    return values.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def segment_sum(segment_total: int, segment_ids: Tensor, values: Tensor) -> Tensor:
    """Return the (segment_total, ...) sums of the rows of `values` that have each id."""
    sums = values.new_zeros(segment_total, *values.shape[1:])
    return (
        sums.index_add_(0, segment_ids, values) if len(segment_ids) else sums
    )  # MPS rejects an empty index.


def segment_count(segment_total: int, segment_ids: Tensor) -> Tensor:
    """Return the (segment_total, 1) number of occurrences of each id."""
    return segment_sum(segment_total, segment_ids, torch.ones(len(segment_ids), 1, device=segment_ids.device))


def compute_box_features(boxes: Tensor) -> Tensor:
    """Return (..., BOX_FEATURE_DIM) corners, center, size and log size, each scaled to about ±2."""
    center, size = get_center_and_size(boxes)
    return torch.cat([4 * torch.cat([boxes, center, size], -1) - 2, size.log() + 1.5], -1)


class TextProjection(nn.Module):
    """Projects the backbone's token and query embeddings to the model's width."""

    def __init__(self, text_dim: int, width: int, dropout: float, use_flags: bool) -> None:
        super().__init__()
        self.flag_proj = init_zeros(nn.Linear(PHRASE_FLAG_COUNT, width)) if use_flags else None
        self.token_proj = nn.Sequential(nn.LayerNorm(text_dim), nn.Linear(text_dim, width))
        self.query_proj = nn.Linear(QUERY_COUNT * text_dim, width)
        self.dropout = nn.Dropout(dropout)
        # Dropping whole phrase embeddings simulates unseen words, which keeps the vocabulary open.
        self.phrase_dropout = nn.Dropout1d(dropout)

    def forward(self, text: TextInputs) -> tuple[Tensor, Tensor]:
        """Return (V, width) token features and (P, width) phrase features."""
        queries = self.dropout(text.query_embeddings.flatten(1) * text.query_embeddings.shape[-1] ** 0.5)
        phrases = self.phrase_dropout(self.query_proj(queries))
        if self.flag_proj is not None:
            phrases = phrases + self.flag_proj(text.phrase_flags)
        return self.dropout(self.token_proj(text.token_embeddings)), phrases


class SequenceEncoder(nn.Module):
    """A bidirectional LSTM."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor, sequences: TokenSequences) -> tuple[Tensor, PackedSequence]:
        """Return the (S, width) final states of both directions, and every state for `gather_states`.

        Only indices are padded, so memory is linear in the total length of `sequences`.
        """
        with torch.autocast(tokens.device.type, enabled=False):
            packed = pack_padded_sequence(
                sequences.token_indices, sequences.lengths, batch_first=True, enforce_sorted=False
            )
            states, (final, _) = self.rnn(
                PackedSequence(select_rows(tokens.float(), packed.data), *packed[1:])
            )
            return torch.cat(list(final), -1), states


def gather_states(states: PackedSequence, sequence_indices: Tensor, positions: Tensor) -> Tensor:
    """Gather the (P, J, width) states at (P, J) `positions` of the (P,) `sequence_indices`."""
    assert states.unsorted_indices is not None
    offsets = (states.batch_sizes.cumsum(0) - states.batch_sizes).to(positions.device)
    return select_rows(states.data, offsets[positions] + states.unsorted_indices[sequence_indices, None])
