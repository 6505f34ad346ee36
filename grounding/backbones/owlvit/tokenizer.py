"""The text tower's input: CLIP's tokenizer, and sequence packing with shared prefixes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

START_TOKEN_ID, END_TOKEN_ID = 49406, 49407
_PRETOKEN_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_MAX_PACKED_TOKENS = 128
"""Balances attention's cost, which is quadratic in the length, against the overhead of a call."""


def load_tokenizer(directory: Path) -> Tokenizer:
    """Build CLIP's tokenizer from its vocabulary files, as importing transformers takes seconds.

    It adds no start or end token, and normalizes curly quotes to straight ones.
    """
    paths = str(directory / "vocab.json"), str(directory / "merges.txt")
    tokenizer = Tokenizer(models.BPE.from_file(*paths, end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.Replace(Regex("[‘’]"), "'"),
            normalizers.Replace(Regex("[“”]"), '"'),
            normalizers.Lowercase(),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PRETOKEN_PATTERN), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    return tokenizer


@dataclass
class PackedSequence:
    """Several texts as one sequence of T tokens, without padding.

    Attention is causal, so texts with a common prefix share its tokens.
    """

    token_ids: list[int] = field(default_factory=list)
    prefix_indices: list[list[int]] = field(default_factory=list)
    """For each token, the indices of its text's tokens up to and including itself."""
    end_indices: list[int] = field(default_factory=list)
    """For each text, the index of its last token."""

    @property
    def position_ids(self) -> list[int]:
        return [len(indices) - 1 for indices in self.prefix_indices]

    @property
    def attention_mask(self) -> np.ndarray:
        """(T, T) additive: 0 where a token may attend, and -inf elsewhere."""
        mask = np.full((len(self.token_ids), len(self.token_ids)), -np.inf, np.float32)
        for row, indices in zip(mask, self.prefix_indices, strict=True):
            row[indices] = 0
        return mask


def pack_sequences(sequences: Sequence[tuple[int, ...]]) -> Iterator[PackedSequence]:
    """Pack token id `sequences` in their order. Sorted input shares the most prefixes."""
    packed, index_by_prefix = PackedSequence(), dict[tuple[int, ...], int]()
    for sequence in sequences:
        if len(packed.token_ids) + len(sequence) > _MAX_PACKED_TOKENS:
            yield packed
            packed, index_by_prefix = PackedSequence(), {}
        indices: list[int] = []
        for length, token_id in enumerate(sequence, 1):
            index = index_by_prefix.setdefault(sequence[:length], len(index_by_prefix))
            indices = [*indices, index]
            if index == len(packed.token_ids):
                packed.token_ids.append(token_id)
                packed.prefix_indices.append(indices)
        packed.end_indices.append(indices[-1])
    yield packed
