"""The figure of the image over its caption."""

from dataclasses import replace

import pytest

from grounding.visualization.caption_plot import MAX_CAPTION_LINES
from grounding.visualization.figure import PANEL_WIDTH
from grounding.visualization.text_layout import measure_text
from helpers.figures import LEFT_BOX, MIDDLE_BOX, build_result, draw_on_axes, find_elements, read_text


def read_chips(figure):
    """Return the (phrase index, text, fill color) of each caption run and box label."""
    chips = find_elements(figure, "class='gv-chip'")
    return [
        (int(chip.get("data-phrase")), chip.find(".//{*}text").text, chip.find(".//{*}path").get("fill"))
        for chip in chips
    ]


def test_each_phrase_has_the_color_of_its_box():
    figure = build_result(("a cup", [MIDDLE_BOX]), ("a dog", []), ("a spoon", [LEFT_BOX])).plot_caption()
    box_colors = {
        int(group.get("data-phrase")): group.find(".//*[@class='gv-box']").get("stroke")
        for group in find_elements(figure, "class='gv-boxes'")
    }
    expected = [(0, "a cup", box_colors[0]), (1, "a dog", "none"), (2, "a spoon", box_colors[2])]
    assert read_chips(figure) == expected
    assert read_text(figure.panels[0]) == "a cup , a dog , a spoon Not found: “a dog”."


def test_unselected_phrases_are_plain_text(synthetic_result):
    figure = synthetic_result.plot_caption(phrases=1, colors="blue")
    assert read_chips(figure) == [(1, "a spoon", "#0000ff")]
    assert read_text(figure.panels[0]) == "a cup, a spoon"


def test_boxes_have_labels_if_colors_repeat(synthetic_result):
    assert len(read_chips(synthetic_result.plot_caption(colors="blue"))) == 4


def test_a_nested_phrase_splits_the_outer_phrase():
    result = build_result(("a cup of tea here", [MIDDLE_BOX]), ("tea", [LEFT_BOX]))
    outer, inner = result.raw_phrases
    result = replace(result, caption=outer.text, raw_phrases=(outer, replace(inner, start=9, end=12)))
    assert [chip[:2] for chip in read_chips(result.plot_caption())] == [
        (0, "a cup of"),
        (1, "tea"),
        (0, "here"),
    ]


@pytest.mark.parametrize("text", ["a white cup " * 20 + "here", "寿司" * 40])
def test_a_long_caption_wraps_inside_the_panel(text):
    artists = draw_on_axes(build_result((text, [MIDDLE_BOX])).plot_caption(phrases=[]).panels[0]).texts
    lines = [artist.get_text() for artist in artists]
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(measure_text, lines)) <= PANEL_WIDTH


def test_a_caption_beyond_the_line_limit_has_a_note():
    figure = build_result(("cup " * 3000 + "cup", [MIDDLE_BOX])).plot_caption()
    assert len(read_chips(figure)) == MAX_CAPTION_LINES
    assert "of 12,003 characters." in figure.panels[0].note


def test_a_right_to_left_caption_starts_at_the_right():
    panel = build_result(("قطة", [MIDDLE_BOX]), ("كلب", [LEFT_BOX])).plot_caption().panels[0]
    positions = [artist.get_position()[0] for artist in draw_on_axes(panel).texts]
    assert positions == sorted(positions, reverse=True) and len(positions) == 3
