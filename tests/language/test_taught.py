import pickle
from pathlib import Path

import pytest

from grounding.errors import GroundingError
from grounding.language.taught import TaughtWord, check_word_name, encode_embedding, extract_class_name

# Format 2 has the fields `stand_in` and `photographs`.
FORMAT2_PICKLE = Path(__file__).parents[1] / "fixtures" / "format2_taught_word.pickle"
FORMAT2_JSON = (
    '{"name":"XR-200","stand_in":"gadget","embedding":"ADgAvA==","photographs":3,"redefined":false}'
)
WORD = TaughtWord(
    name="XR-200", placeholder_noun="gadget", embedding=encode_embedding([0.5, -1]), image_count=3
)


def test_taught_word_migrates_format2_pickle():
    content = FORMAT2_PICKLE.read_bytes()
    assert b"stand_in" in content
    word = pickle.loads(content)
    assert word == WORD
    assert hash(word) == hash(WORD)
    assert word.model_fields_set == WORD.model_fields_set
    assert word.vector.tolist() == [0.5, -1]


def test_taught_word_migrates_format2_json():
    assert TaughtWord.model_validate_json(FORMAT2_JSON) == WORD


def test_taught_word_round_trips_through_pickle_and_json():
    assert pickle.loads(pickle.dumps(WORD)) == WORD
    assert TaughtWord.model_validate_json(WORD.model_dump_json()) == WORD


@pytest.mark.parametrize(
    "name", ["", " _ ", "?!", "the", "red", "left", "two", "a\0b", "x" * 201, 7, "\ud800a"]
)
def test_check_word_name_rejects_invalid_and_reserved_names(name):
    with pytest.raises(GroundingError):
        check_word_name(name)


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("my old red Torque Wrench", "Torque Wrench"),
        ("the left XR-200", "XR-200"),
        ("a set of set screws", "set screws"),
        ("each of the wumples", "wumples"),
        ("all my wumples", "wumples"),
        ("a series 5 widget", "series 5 widget"),
        ("a top hat", "top hat"),
        ("a ball of zorp", "ball of zorp"),
    ],
)
def test_extract_class_name_strips_modifiers(parser, phrase, expected):
    graph = parser.parse(f"{phrase} on a bench", [(0, len(phrase))])
    assert extract_class_name(graph.caption, graph.nodes[0]) == expected
