import pytest
import torch

from grounding.language.class_names import build_class_node, build_noun_query
from grounding.language.parser import Parser
from grounding.language.taught import TaughtWord, encode_embedding
from grounding.modeling.config import ModelConfig
from grounding.preprocessing.queries import QueryBuilder

TAUGHT_NAMES = ("XR-200", "XR-200s", "BX23S", "Lucas", "Luca", "wine glasses", "zorps", "iPhone 6s")


def create_builder(taught_names=(), class_names=()):
    """Each word's embedding is its 1-based index."""
    words = tuple(
        TaughtWord(name=name, placeholder_noun="gadget", embedding=encode_embedding([number]))
        for number, name in enumerate(taught_names, 1)
    )
    return QueryBuilder(ModelConfig(name="lspn", use_region_head=True, words=words, class_names=class_names))


def embed_with_zero_backbone(builder, queries):
    return builder.wrap_embedder(lambda texts: torch.zeros(len(texts), 1))(queries)[:, 0].tolist()


@pytest.fixture(scope="module")
def parser():
    return Parser.load()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bucket (for horses)", "a bucket"),
        ("Buckets(used for water)", "a bucket"),
        ("red cup (for tea)", "a cup"),
        ("pan (for cooking)", "a pan (for cooking)"),
        ("mouse (animal)", "a mouse (animal)"),
        ("(for horses)", "a (for horses)"),
    ],
)
def test_class_prompt_omits_usage_note_unless_class_is_trained(name, expected):
    assert create_builder(class_names=("cup", "pan (for cooking)")).build_class_prompt(name) == expected


def test_class_node_keeps_usage_note_but_ignores_its_colors():
    node = build_class_node("bucket (for brown horses)")
    assert (node.text, node.colours) == ("bucket (for brown horses)", ())


@pytest.mark.parametrize("template", ["{}", "red {}", "{} (for horses)"])
def test_class_prompt_resolves_to_taught_word(template):
    builder = create_builder(TAUGHT_NAMES)
    prompts = [builder.build_class_prompt(template.format(name)) for name in TAUGHT_NAMES]
    assert embed_with_zero_backbone(builder, prompts) == list(range(1, len(TAUGHT_NAMES) + 1))


@pytest.mark.parametrize(("number", "name"), list(enumerate(TAUGHT_NAMES, 1)))
def test_caption_queries_resolve_to_taught_word(parser, number, name):
    builder = create_builder(TAUGHT_NAMES)
    (graph,) = builder.vocabulary.parse([(f"the striped {name} on a table", None)], parser.parse_many)
    assert embed_with_zero_backbone(builder, builder.build_queries(graph)[0]) == [number] * 3


def test_truncated_name_does_not_resolve_to_taught_word():
    builder = create_builder(["BX23S"])
    assert embed_with_zero_backbone(builder, [builder.build_class_prompt("BX23")]) == [0]


def test_taught_class_has_same_index_and_embedding_in_training_and_inference():
    builder = create_builder(["BX23S"], ("cup", "BX23S"))
    queries = [build_noun_query("BX23S"), builder.build_class_prompt("BX23S")]
    assert embed_with_zero_backbone(builder, queries) == [1, 1]
    assert builder.build_class_queries([], [queries], torch.zeros(2, 1)).class_indices.tolist() == [1, 1]
