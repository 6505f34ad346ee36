import numpy as np

from grounding.backbones.owlvit.tokenizer import pack_sequences


def test_pack_sequences_masks_other_texts():
    rng = np.random.default_rng(0)
    sequences = sorted({(7, *rng.integers(3, size=rng.integers(15)).tolist(), 8) for _ in range(300)})
    packed_sequences = list(pack_sequences(sequences))
    attended_sequences = []
    for packed in packed_sequences:
        for mask_row in packed.attention_mask[packed.end_indices]:
            indices = np.flatnonzero(mask_row == 0)
            attended_sequences.append(tuple(np.take(packed.token_ids, indices)))
            assert np.take(packed.position_ids, indices).tolist() == list(range(len(indices)))
    assert attended_sequences == sequences
    assert max(len(packed.token_ids) for packed in packed_sequences) <= 128


def test_pack_sequences_shares_common_prefix():
    assert next(pack_sequences([(7, 1, 2, 8), (7, 1, 3, 8)])).token_ids == [7, 1, 2, 8, 3, 8]
