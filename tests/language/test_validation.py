import numpy as np
import pytest

from grounding.errors import GroundingError
from grounding.language.validation import (
    MAX_CAPTION_CHARS,
    MAX_NORMALIZED_BYTES,
    MAX_PHRASES,
    check_caption,
    check_spans,
)


@pytest.mark.parametrize(
    ("caption", "spans", "message"),
    [
        (None, None, "must be text"),
        (b"a dog", None, "must be text"),
        (" \n\u200b", None, "empty"),
        ("a" * (MAX_CAPTION_CHARS + 1), None, "limit is 4,000"),
        ("a \ud83d dog", None, "surrogate"),
        ("a cat. " * (MAX_PHRASES + 1), None, "129 phrases"),
        ("a dog", [], "list of spans is empty"),
        ("a dog", "0,5", "list of"),
        ("a dog", 5, "list of"),
        ("a dog", (0, 5), "pair of integers"),
        ("a dog", [(0, 1, 2)], "pair of integers"),
        ("a dog", [(0.0, 5.0)], "pair of integers"),
        ("a dog", [(False, True)], "pair of integers"),
        ("a dog", [(0, 5), (0, 6)], "Span 2 lies outside"),
        ("a dog", [(-1, 5)], "outside"),
        ("a dog", [(3, 3)], "is empty"),
        ("a dog", [(4, 2)], "is empty"),
        ("a dog", [(1, 2)], "white space"),
        ("a dog", [(0, 5)] * (MAX_PHRASES + 1), "too many"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_parse_rejects_invalid_input(parser, caption, spans, message):
    with pytest.raises(GroundingError, match=message):
        parser.parse(caption, spans)


def test_check_spans_converts_array_to_int_tuples():
    (span,) = check_spans("a dog", np.array([[2, 5]]))
    assert span == (2, 5)
    assert type(span[0]) is int


@pytest.mark.parametrize("character", ["a", "é", "狗", "🐕"])
def test_check_caption_accepts_max_length_without_expansion(character):
    caption = character * MAX_CAPTION_CHARS
    assert check_caption(caption) == caption


def test_check_caption_limits_normalized_size():
    # NFKC expands U+FDFA to 33 bytes.
    ligature_count, padding = divmod(MAX_NORMALIZED_BYTES, 33)
    caption = "\ufdfa" * ligature_count + "a" * padding
    assert check_caption(caption) == caption
    with pytest.raises(GroundingError, match=r"expands to 16,001 bytes .* limit is 16,000"):
        check_caption(caption + "a")
