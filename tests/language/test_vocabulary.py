import pytest

from grounding.few_shot.background import PLACEHOLDER_NOUNS
from grounding.language.taught import TaughtWord
from grounding.language.vocabulary import TaughtVocabulary

TEMPLATES = [
    "the {singular} next to the hammer",
    "two red {plural} on a table",
    "a man without a {singular}",
    "no {plural}",
    "the {singular} that is not blue",
    "the second {singular} from the left",
    "a {singular} and a cup under the {singular}",
    "cup, {singular}, green {plural}",
    "find all {plural}",
]


def make_word(name, placeholder_noun="gadget"):
    return TaughtWord(name=name, placeholder_noun=placeholder_noun, embedding="")


def parse_with_words(parser, caption, *words, spans=None):
    return TaughtVocabulary(words).parse([(caption, spans)], parser.parse_many)[0]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("XR-200", "an xr200, an XR 200 and two Xr‑200s", ["xr200", "XR 200", "Xr‑200s"]),
        ("XR-200", "an XR-2000, an XR-200-B, an XR-200.5 or a BXR-200", []),
        (
            "torque wrench",
            "TORQUE  WRENCHES, a torque_wrench, a wrench",
            ["TORQUE  WRENCHES", "torque_wrench"],
        ),
        ("torque wrench", "torque\nwrench", []),
        ("zorps", "a zorp's lid and zorps", ["zorp", "zorps"]),
        ("man", "men", ["men"]),
        ("blicky", "blickies", ["blickies"]),
        ("putty knife", "putty knives", ["putty knives"]),
        ("Café Crème", "ß cafe\u0301 creme\u0300.", ["cafe\u0301 creme\u0300"]),
        ("C++ (v2)", "a c++ (V2) box", ["c++ (V2)"]),
        ("扳手", "a 扳手 here", ["扳手"]),
        ("pen", "a pencil, an open door", []),
        ("dog", "a hot dog, a dog-eared book and dogs", ["dogs"]),
        ("saw", "she saw a saw", ["saw"]),
        ("orange", "an orange cat that is orange eats oranges", ["oranges"]),
    ],
)
def test_find_mentions_matches_spelling_variants(name, text, expected):
    assert [
        text[start:end] for start, end, _, _ in TaughtVocabulary([make_word(name)]).find_mentions(text)
    ] == expected


def test_find_mentions_prefers_longer_word():
    words = [make_word("wrench"), make_word("torque wrench")]
    mentions = TaughtVocabulary(words).find_mentions("a torque wrench by a wrench")
    assert [mention.word for mention in mentions] == words[::-1]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", ["XR-200", "left-handed No. 5 red box", "Tool of the Year", "llave de tubo"])
def test_taught_name_parses_like_common_noun(parser, name, template):
    reference = parser.parse(template.format(singular="bottle", plural="bottles"))
    graph = parse_with_words(parser, template.format(singular=name, plural=name + "s"), make_word(name))
    assert (graph.relations, graph.listed, graph.english) == (reference.relations, reference.listed, True)
    for node, expected in zip(graph.nodes, reference.nodes, strict=True):
        assert node.text == expected.text.replace("bottle", name) == graph.caption[node.start : node.end]
        assert node.taught == (name if "bottle" in expected.head else "")
        assert (node.every, node.placed, bool(node.denial)) == (
            expected.every,
            expected.placed,
            bool(expected.denial),
        )
        assert [graph.caption[slice(*color.span)] for color in node.colours] == [
            reference.caption[slice(*color.span)] for color in expected.colours
        ]
        assert (node.count and node.count.least) == (expected.count and expected.count.least)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("expected_category", "placeholder_noun"), PLACEHOLDER_NOUNS.items())
def test_placeholder_noun_gives_its_category(parser, expected_category, placeholder_noun, template):
    graph = parse_with_words(
        parser, template.format(singular="zorp", plural="zorps"), make_word("zorp", placeholder_noun)
    )
    categories = [node.category for node in graph.nodes if node.taught]
    assert categories == [expected_category] * graph.caption.count("zorp")


def test_caption_without_taught_word_parses_unchanged(parser):
    caption = "a wrench beside a gadget"
    assert parse_with_words(parser, caption, make_word("torque wrench")) == parser.parse(caption)


def test_parse_preserves_given_spans(parser):
    caption, spans = "a torque wrench on a Blick", [(21, 26), (0, 15), (9, 15)]
    graph = parse_with_words(parser, caption, make_word("torque wrench"), make_word("blick"), spans=spans)
    assert [(node.start, node.end) for node in graph.nodes[:3]] == spans
    assert [node.taught for node in graph.nodes[:3]] == ["blick", "torque wrench", "torque wrench"]
    assert (0, 1) in graph.distinct


def test_build_name_node_ignores_color_inside_taught_name():
    vocabulary = TaughtVocabulary([make_word("red box")])
    assert not vocabulary.build_name_node("Red Boxes").colours
    assert [color.shades for color in vocabulary.build_name_node("blue red box").colours] == [("blue",)]
    assert vocabulary.build_name_node("red cup").taught == ""
