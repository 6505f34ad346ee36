import pytest

from helpers.language import (
    format_edges,
)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a chef holds a pan", {"chef holds pan"}),
        ("a boy picks up a shell", {"boy picks up shell"}),
        ("a goat in front of a barn", {"goat in front of barn"}),
        ("a cup to the left of a plate", {"cup to the left of plate"}),
        ("a cat on top of a piano", {"cat on top of piano"}),
        ("a lamp is next to a sofa", {"lamp next to sofa"}),
        ("there is a key under the mat", {"key under mat"}),
        ("a chef wearing a hat and an apron", {"chef wearing hat", "chef wearing apron"}),
        ("a nurse and a boy sit on a wall", {"nurse sit on wall", "boy sit on wall"}),
        ("a man in a hat and a woman in a cape", {"man in hat", "woman in cape"}),
        ("a hat and a bag", set()),
        ("the pilot's helmet", {"pilot has helmet"}),
        ("a woman and her parrot", {"woman has parrot"}),
        ("a duck is chased by a boy", {"duck chased by boy"}),
        ("a girl who is holding a kite", {"girl holding kite"}),
        ("the bag that the woman is holding", {"woman holding bag"}),
        ("a man with a goat behind him", {"man with goat", "goat behind man"}),
        ("A man sits. He holds a cup.", {"man holds cup"}),
        ("A man sits\nHe holds a cup", {"he holds cup"}),
        ("a cat on\na sofa", set()),
        ("a man in a red hat on the left", {"man in hat", "man on left"}),
        ("the man on the left with a dog", {"man on left", "man with dog"}),
        ("On the right, a goat", {"goat on right"}),
        ("sandwich left", {"sandwich on left"}),
        ("the man on the left smiles", {"man on left"}),
    ],
)
def test_parse_finds_relations(parser, caption, expected):
    assert format_edges(parser.parse(caption)) == expected
