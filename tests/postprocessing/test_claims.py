"""The verdicts that given scores lead to. No model runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from grounding.language.graph import COLOURS
from grounding.language.modifiers import find_modifiers
from grounding.language.parser import Parser
from grounding.postprocessing.claims import build_claims

BROWN_SCORES = np.array([0.9 if color == "brown" else 0.02 for color in COLOURS])


@pytest.fixture(scope="module")
def parser():
    return Parser.load()


def list_claims(
    graph,
    presence=0.95,
    relation_score=0.9,
    box_count=1,
    detection_scores=(0.95,),
    is_grayscale=False,
    modifier_logit=0.0,
):
    """Return each claim's kind, text, verdict and reason, in an image where every object is brown."""
    node_count = len(graph.nodes)
    color_claim_scores = [
        [abs(color.denied - BROWN_SCORES[COLOURS.index(color.shades[0])]) for color in node.colours]
        for node in graph.nodes
    ]
    explanation = SimpleNamespace(
        graph=graph,
        noun_presence=np.broadcast_to(presence, node_count),
        modifier_logits={modifier.span: modifier_logit for modifier in find_modifiers(graph)},
        relation_scores=np.full(len(graph.relations), relation_score),
        color_scores=None if is_grayscale else np.tile(BROWN_SCORES, (node_count, 1)),
        color_claim_scores=None if is_grayscale else color_claim_scores,
        predicted_boxes=[np.zeros((box_count, 4))] * node_count,
        detections=[np.array([(score, 0.1) for score in detection_scores])] * node_count,
    )
    claims = build_claims(explanation)
    for claim in claims:
        assert claim.text == graph.caption[claim.start : claim.end]
        assert 0 <= claim.score <= 1
    return [(claim.kind, claim.text, claim.verdict, claim.reason) for claim in claims]


@pytest.mark.parametrize(
    ("caption", "scores", "expected"),
    [
        ("a horse", {}, ("thing", "a horse", "supported", "The picture shows a horse.")),
        ("a horse", {"presence": 0.02}, ("thing", "a horse", "contradicted", "No horse can be seen.")),
        ("a horse", {"presence": 0.3}, ("thing", "a horse", "unchecked", "The model cannot tell.")),
        (
            "the weather",
            {"presence": 0.02},
            ("thing", "the weather", "unchecked", "The model cannot judge “the weather”."),
        ),
        ("a white horse", {}, ("thing", "horse", "supported", "The picture shows a horse.")),
        ("a big wooden bench", {}, ("thing", "bench", "supported", "The picture shows a bench.")),
        ("a big wooden bench", {}, ("thing", "wooden", "unchecked", "The model cannot judge “wooden”.")),
        (
            "a dog running in a park",
            {},
            ("relation", "running", "unchecked", "The model cannot judge “running”."),
        ),
        (
            "a dog sleeps",
            {"modifier_logit": 9},
            ("thing", "sleeps", "unchecked", "The model cannot judge “sleeps”."),
        ),
        (
            "a dog sleeps",
            {"modifier_logit": -4},
            ("thing", "sleeps", "contradicted", "“sleeps” does not suit the dog."),
        ),
        (
            "a dog sleeps",
            {"modifier_logit": -4, "presence": 0.3},
            ("thing", "sleeps", "unchecked", "The model cannot judge “sleeps”."),
        ),
        (
            "a man in a hat chases a ball",
            {"modifier_logit": -4},
            ("relation", "chases", "contradicted", "“chases” does not suit the man."),
        ),
        ("a dog running in a park", {}, ("relation", "in", "supported", "The dog is in the park.")),
        (
            "a cup is to the left of a box",
            {},
            ("relation", "to the left of", "supported", "The cup is to the left of the box."),
        ),
        ("a white horse", {}, ("colour", "white", "contradicted", "The horse looks brown.")),
        ("a brown horse", {}, ("colour", "brown", "supported", "The horse looks brown.")),
        (
            "a white horse",
            {"is_grayscale": True},
            ("colour", "white", "unchecked", "The model sees no colours here."),
        ),
        ("a white horse", {"presence": 0.02}, ("colour", "white", "unchecked", "No horse can be seen.")),
        ("a cat that is not brown", {}, ("negation", "not brown", "contradicted", "The cat looks brown.")),
        ("a man in a blue hat", {}, ("relation", "in", "supported", "The man has a hat.")),
        ("a man with a hat", {}, ("relation", "with", "supported", "The man has a hat.")),
        ("a man without a hat", {}, ("negation", "without a hat", "supported", "The man has no hat.")),
        (
            "a man without a hat",
            {"relation_score": 0.02},
            ("negation", "without a hat", "contradicted", "The man has a hat."),
        ),
        ("there is no dog", {}, ("negation", "no dog", "contradicted", "The picture shows a dog.")),
        (
            "a cup under a table",
            {"relation_score": 0.02},
            ("relation", "under", "contradicted", "The cup is not below the table."),
        ),
        (
            "a cup under a table",
            {"relation_score": np.nan},
            ("relation", "under", "unchecked", "The model cannot judge “under”."),
        ),
        (
            "a man watching a dog",
            {},
            ("relation", "watching", "unchecked", "The model cannot judge “watching”."),
        ),
        ("a man riding a horse", {}, ("relation", "riding", "unchecked", "The model cannot judge “riding”.")),
        (
            "a man riding a horse",
            {"relation_score": 0.02},
            ("relation", "riding", "contradicted", "The man is not touching the horse."),
        ),
        (
            "two dogs",
            {"box_count": 2, "detection_scores": (0.9, 0.9)},
            ("count", "two", "supported", "The model counts 2."),
        ),
        (
            "three dogs",
            {"box_count": 2, "detection_scores": (0.9, 0.9)},
            ("count", "three", "contradicted", "The model counts 2."),
        ),
        (
            "two dogs",
            {"box_count": 2, "detection_scores": (0.99,) * 4},
            ("count", "two", "contradicted", "The model counts 4."),
        ),
        (
            "two dogs on a sofa",
            {"box_count": 2, "detection_scores": (0.99,) * 4},
            ("count", "two", "supported", "The model counts 2."),
        ),
    ],
)
def test_build_claims_gives_verdict_and_reason(parser, caption, scores, expected):
    assert expected in list_claims(parser.parse(caption), **scores)


def test_negated_object_has_no_presence_claim(parser):
    claims = list_claims(parser.parse("a man without a red hat"), presence=[0.9, 0.01])
    assert [kind for kind, *_ in claims] == ["thing", "negation"]


def test_non_english_caption_has_only_unchecked_claims(parser):
    claims = list_claims(parser.parse("Una taza de café con una cuchara en la mesa"))
    assert {verdict for _, _, verdict, _ in claims} == {"unchecked"}
