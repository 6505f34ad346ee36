import pytest

from grounding.language.parser import Parser
from grounding.preprocessing.collate import collate_inputs
from grounding.preprocessing.queries import QueryBuilder
from helpers.models import RandomBackbone, make_random_embedding


@pytest.fixture(scope="module")
def parser():
    return Parser.load()


@pytest.mark.parametrize(
    ("caption", "expected_pairs"),
    [
        ("a man and a woman", [[0, 1]]),
        ("a red cup and a blue cup", [[0, 1]]),
        ("a fork and a knife", [[0, 1]]),
        ("a man in a suit", []),
        ("a man on a motorcycle", []),
        ("a dog in the snow", []),
        ("a street in a city", []),
    ],
)
def test_distinct_pairs_include_only_similar_objects(parser, caption, expected_pairs):
    backbone, graph = RandomBackbone(), parser.parse(caption)
    inputs = collate_inputs(
        [(make_random_embedding(0), [graph])], backbone, backbone.embed_phrases, QueryBuilder()
    )
    assert graph.distinct == ((0, 1),)
    assert inputs.constraints.distinct_pairs.tolist() == expected_pairs
