import pytest

from helpers.language import (
    format_relation_types,
    parse_both_ways,
)


@pytest.mark.parametrize(
    ("caption", "negated_texts", "expected"),
    [
        ("a rider without a helmet", ["without a helmet"], {"rider !has helmet"}),
        ("a man with no hat", ["no hat"], {"man !has hat"}),
        ("a man with no dog", ["no dog"], {"man !has dog"}),
        ("the man has no hat", ["no hat"], {"man !has hat"}),
        ("man w/o hat", ["w/o hat"], {"man !has hat"}),
        ("guy no hat", ["no hat"], {"guy !has hat"}),
        ("a man not wearing a hat", ["not wearing a hat"], {"man !has hat"}),
        ("the man isn’t holding a cup", ["isn’t holding a cup"], {"man !has cup"}),
        ("a man who doesn't have a hat", ["doesn't have a hat"], {"man !has hat"}),
        ("the player not in red", ["not in red"], {"player !has red"}),
        ("the player not in a red shirt", ["not in a red shirt"], {"player !has shirt"}),
        (
            "a man without a hat or a coat",
            ["without a hat", "without a hat or a coat"],
            {"man !has hat", "man !has coat"},
        ),
        (
            "a pizza with no cheese or olives",
            ["no cheese", "no cheese or olives"],
            {"pizza !has cheese", "pizza !has olives"},
        ),
        ("a man with no hat and a red coat", ["no hat"], {"man !has hat", "man has coat"}),
        ("a man wearing a hat but no coat", ["no coat"], {"man has hat", "man !has coat"}),
        ("a man without a bag next to a car", ["without a bag"], {"man !has bag", "man near car"}),
        (
            "The man has a hat but the woman does not have a scarf",
            ["not have a scarf"],
            {"man has hat", "woman !has scarf"},
        ),
        ("I don't see a dog", ["don't see a dog"], {"i !other dog"}),
        ("no dogs", ["no dogs"], set()),
        ("there is no cat", ["no cat"], set()),
        ("there isn't a cat", ["isn't a cat"], set()),
        ("there are no dogs on the sofa", ["no dogs"], {"dogs !on sofa"}),
        ("neither a cat nor a dog", ["neither a cat", "nor a dog"], set()),
        ("the dog not next to the car", [], {"dog !near car"}),
        ("the cup that is not on the table", [], {"cup !on table"}),
        ("the hat that the man is not wearing", [], {"man !has hat"}),
        ("the man who is not smiling holds a cup", [], {"man has cup"}),
        ("the man not far from the car", [], {"man near car"}),
        ("a no parking sign", [], set()),
        ("no parking sign", [], set()),
        ("not only a dog but also a cat", [], set()),
        ("no more than two dogs", [], set()),
    ],
)
def test_parse_marks_negated_phrases_and_relations(parser, caption, negated_texts, expected):
    for graph in parse_both_ways(parser, caption):
        assert [caption[slice(*node.denial)] for node in graph.nodes if node.denial] == negated_texts
        assert format_relation_types(graph) == expected
