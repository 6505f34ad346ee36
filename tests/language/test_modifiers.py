import pytest

from grounding.language.modifiers import find_modifiers


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A man sits on two brown wooden benches", [("man", "sits"), ("benches", "wooden")]),
        ("A child in a red shirt is running", [("child", "running")]),
        ("Men play football as a crowd watches", [("men", "play"), ("crowd", "watches")]),
        ("The door is open and the cat is wet", [("door", "open"), ("cat", "wet")]),
        ("Is the dog RUNNING?", [("dog", "running")]),
        ("a woman wearing a hat and holding a bag", []),
        ("the cup to the left of the laptop", []),
        ("a man who is not smiling", []),
        ("a man not riding a horse", []),
        ("a man without a wooden stick", []),
        ("where is the cup, please show me", []),
    ],
)
def test_find_modifiers_attaches_verbs_and_adjectives(parser, caption, expected):
    graph = parser.parse(caption)
    modifiers = find_modifiers(graph)
    assert [(graph.nodes[modifier.node].head, modifier.word) for modifier in modifiers] == expected
    assert all(caption[slice(*modifier.span)].lower() == modifier.word for modifier in modifiers)
