import pytest

from grounding import GroundingError
from grounding.ui.text_input import format_brackets, parse_brackets, split_class_names
from helpers.app import IMAGE_PATH


@pytest.mark.slow
def test_parse_brackets_inverts_format_brackets(engine):
    caption, spans = "A [big] cup \\ and\na spoon]", [(0, 11), (18, 25)]
    engine.prepare_models(["lspn"])
    result = engine.get_grounder("lspn").ground(IMAGE_PATH, caption, spans)
    assert parse_brackets(format_brackets(result)) == (caption, spans)


@pytest.mark.parametrize("text", ["a cup", "[a cup", "a cup]", "[a [cup]]", "[]a cup", "[a cup][ \u200b]"])
def test_parse_brackets_rejects_unbalanced_or_empty_brackets(text):
    with pytest.raises(GroundingError, match="square brackets"):
        parse_brackets(text)


@pytest.mark.parametrize("text", ["cup,tea spoon", "cup . tea spoon.", " cup;\r\ntea_spoon, Cup,\n"])
def test_split_class_names_accepts_each_separator(text):
    assert split_class_names(text) == ["cup", "tea spoon"]


def test_split_class_names_rejects_text_without_names():
    with pytest.raises(GroundingError, match="Type the names"):
        split_class_names(" ,_\n")
