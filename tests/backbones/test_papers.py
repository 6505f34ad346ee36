import pytest
import torch

from grounding import GroundingError
from grounding.backbones.papers import GloVe


def test_glove_reads_bom_and_crlf_and_embeds_unknown_word_as_zeros(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_bytes(b"\xef\xbb\xbfdog 1 2\r\n\r\n's 3 4\r\n")
    glove = GloVe(path)
    token_ids = torch.tensor(glove.tokenize("Dog's hat").ids)
    assert glove.embed_tokens(token_ids).tolist() == [[1, 2], [3, 4], [0, 0]]


def test_glove_reports_number_of_invalid_line(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("dog 1 2\ncat 1\n")
    with pytest.raises(GroundingError, match=r"glove.txt:2"):
        GloVe(path)
