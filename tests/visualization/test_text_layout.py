import pytest

from grounding.visualization.text_layout import replace_missing_glyphs, transliterate


def test_transliterate_keeps_only_the_characters_of_the_primary_font():
    assert transliterate("café α 寿司") == "café α ShouSi"


@pytest.mark.parametrize(
    ("text", "expected"), [("café 寿司 🐕", "café 寿司 🐕"), ("Ꮳ", "Tsa"), ("\ue000", "�")]
)
def test_replace_missing_glyphs_changes_only_characters_without_a_font(text, expected):
    assert replace_missing_glyphs(text) == expected
