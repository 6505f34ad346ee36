import math

import pytest
import torch
from torch.testing import assert_close

from grounding.utils.boxes import decode_offsets, encode_offsets
from helpers.models import make_random_embedding


def test_offsets_match_lspn_eq_9_to_12():
    anchor, target = torch.tensor([0.2, 0.2, 0.4, 0.6]), torch.tensor([0.2, 0.4, 0.6, 0.6])
    offsets = encode_offsets(anchor, target)
    assert offsets.tolist() == pytest.approx([0.5, 0.25, math.log(2), math.log(0.5)])
    assert_close(decode_offsets(anchor, offsets), target)


def test_decode_offsets_gives_nonempty_boxes_inside_image():
    boxes = decode_offsets(make_random_embedding(0).boxes, 30 * torch.randn(25, 4))
    assert ((boxes >= 0) & (boxes <= 1)).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()
