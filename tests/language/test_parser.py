import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grounding.errors import GroundingError
from grounding.language.parser import Parser
from grounding.storage.resources import CHECKPOINTS
from helpers.language import (
    PHRASE_CASES,
    assert_valid_graph,
    get_phrase_texts,
)

WORDS = "a the man dog hat 's of on left in front and , . who his it is holding picture \n ' - 🐕 İ ß"
WORDS += " no not without or nor red dark two at least find all which / ear between than ? 1"
CAPTIONS = st.text(st.characters(), max_size=60) | st.lists(
    st.sampled_from(WORDS.split(" ")), max_size=25
).map(" ".join)


@pytest.mark.parametrize("convert_case", [str.upper, str.title, str.lower])
def test_parse_ignores_letter_case(parser, convert_case):
    for caption, _ in PHRASE_CASES:
        expected, graph = parser.parse(caption), parser.parse(convert_case(caption))
        assert [(node.start, node.end, node.category) for node in graph.nodes] == [
            (node.start, node.end, node.category) for node in expected.nodes
        ]
        assert graph.relations == expected.relations


@pytest.mark.slow
def test_batched_and_threaded_parses_equal_single_parses(parser):
    captions = [caption for caption, _ in PHRASE_CASES] * 7
    expected = [parser.parse(caption) for caption in captions]
    assert list(parser.parse_many((caption, None) for caption in captions)) == expected
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(parser.parse, captions)) == expected


def test_parse_many_yields_items_before_invalid_one(parser):
    graphs = parser.parse_many([("a dog", None), ("", None)])
    assert get_phrase_texts(next(graphs)) == ["a dog"]
    with pytest.raises(GroundingError, match="empty"):
        next(graphs)


def test_parse_does_not_grow_spacy_vocabulary(parser):
    vocab = parser._pipeline._vocab
    initial_sizes = len(list(vocab)), len(vocab.strings)
    list(parser.parse_many((f"a blorf{i} on a snarg{i}", None) for i in range(50)))
    assert (len(list(vocab)), len(vocab.strings)) == initial_sizes


def test_parse_does_not_truncate_paragraph(parser):
    graph = parser.parse("A farmer in a green coat slowly leads a goat. " * 30)
    assert (graph.asked, len(graph.relations)) == (90, 60)


def test_load_rejects_missing_or_damaged_parser(tmp_path):
    with pytest.raises(GroundingError, match="no parser"):
        Parser.load(tmp_path)
    directory = shutil.copytree(CHECKPOINTS / "parser", tmp_path / "parser")
    (directory / "chunker" / "model").write_bytes(b"truncated")
    with pytest.raises(GroundingError, match="damaged"):
        Parser.load(directory)


@pytest.mark.slow
def test_importing_language_modules_does_not_import_spacy():
    modules = ", ".join(f"grounding.language.{name}" for name in ("graph", "validation", "colours", "taught"))
    code = f"import sys, {modules}; print('spacy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(
    CAPTIONS, st.none() | st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30)), min_size=1, max_size=3)
)
def test_parse_returns_valid_graph_or_raises_grounding_error(parser, caption, ranges):
    caption_length = max(len(caption), 1)
    spans = ranges and [
        (start % caption_length, min(start % caption_length + length, caption_length))
        for start, length in ranges
    ]
    try:
        graph = parser.parse(caption, spans)
    except GroundingError as error:
        assert "\n" not in str(error)
        return
    assert_valid_graph(graph, caption)
    if not any(character.isalnum() for character in caption):
        assert not graph.english
    if spans:
        assert [(node.start, node.end) for node in graph.nodes[: graph.asked]] == spans
