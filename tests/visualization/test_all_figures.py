"""Properties of every figure: it agrees with the result, escapes text, and validates its arguments."""

from dataclasses import replace
from html.parser import HTMLParser

import pytest
from matplotlib.figure import Figure as MatplotlibFigure

from grounding import GroundingError
from grounding.preprocessing.image import load_image
from grounding.storage.resources import ASSETS
from helpers.figures import (
    IMAGE_PATH,
    LEFT_BOX,
    build_result,
    find_elements,
    plot_all_figures,
    read_text,
    read_values_by,
    replace_explanation,
)


class ParsedHtml(HTMLParser):
    """The tag and attribute names, and the text, as a browser would parse them."""

    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_class_names_have_every_figure_that_needs_no_graph(lspn):
    result = lspn.detect(IMAGE_PATH, ["cup", "giraffe"], threshold=0.0)
    result = result.with_threshold(result.phrases[0].score)
    bars = read_values_by(result.plot_scores().panels[0], "data-name")
    assert bars["final"] == pytest.approx(result.phrases[0].box_scores[0])
    for text in map(read_text, plot_all_figures(result, 1)):
        assert "β" not in text and "not found" in text.lower()


@pytest.mark.slow
def test_figures_name_their_model_and_phrase(result):
    for figure in [*plot_all_figures(result, 1), result.plot_caption()]:
        heading = " ".join([figure.subtitle, *(f"{panel.title} {panel.note}" for panel in figure.panels)])
        assert result.model in heading, figure.title
    figure = result.plot_scores(1)
    expected = f"Model: {result.model}. Phrase: “a spoon”."
    assert expected in read_text(figure) and expected in figure.to_html()


@pytest.mark.slow
def test_figures_mark_a_phrase_as_not_found_only_below_the_threshold(result):
    assert not any("not found" in read_text(figure).lower() for figure in plot_all_figures(result, 1))
    for figure in plot_all_figures(result.with_threshold(1.0), 1):
        for panel in figure.panels:
            text = read_text(panel)
            assert "a spoon" not in text or "not found" in text.lower(), panel.title
            assert "1 box predicted" not in text and "boxes predicted" not in text
            assert not find_elements(panel, "class='gv-box'")
        assert "not found" in figure.to_html().lower()


@pytest.mark.slow
def test_figures_mark_a_negated_phrase_as_absent():
    result = build_result(("a man", [LEFT_BOX]), ("an umbrella", []))
    graph = result.explanation.graph
    graph = replace(graph, nodes=(graph.nodes[0], replace(graph.nodes[1], denial=(0, 5))))
    for figure in plot_all_figures(replace_explanation(result, graph=graph), 1):
        text = " ".join(map(read_text, figure.panels)).lower()
        assert "not found" not in text and "said to be absent" in text


@pytest.mark.slow
def test_figures_escape_markup_in_the_caption(grounder):
    parts = ["<b>a</b>", '"><i x="', r"$\oops{$", "$x^2$ {{a}}", "&amp; ]]> --> \x07 ../../🐈 <script>"]
    caption, injected_tags = " ".join(parts), {"b", "i", "script"}
    spans = [(caption.index(part), caption.index(part) + len(part)) for part in parts]
    result = grounder.ground(IMAGE_PATH, caption, spans, threshold=0.0)
    for figure in plot_all_figures(result):
        html = ParsedHtml(figure.to_html())
        assert not (ParsedHtml(figure.to_svg()).names | html.names) & injected_tags
        assert "<b>a</b>" in read_text(figure) and "<b>a</b>" in html.text
    assert "&amp; ]]> -->" in ParsedHtml(result._repr_html_()).text
    assert not ParsedHtml(result.with_threshold(1.0)._repr_html_()).names & injected_tags
    assert result.annotate().size == (600, 400) and result.plot().to_pdf()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.plot_scores(99), "from 0 to"),
        (lambda result: result.plot_scores("a cup"), "from 0 to"),
        (lambda result: result.heatmap(-1), "from 0 to"),
        (lambda result: result.plot_steps(opacity=60), "opacity must be"),
        (lambda result: result.plot_place(-1, 5), "lie in the image"),
        (lambda result: result.plot().save("a.gif"), r"\.png, \.svg or \.pdf"),
        (lambda result: result.plot().draw(MatplotlibFigure()), "one Matplotlib Axes"),
        (lambda result: result.plot().save(IMAGE_PATH / "a.svg"), "cannot be written"),
        (
            lambda result: result.plot_changes(replace(result, image=load_image(ASSETS / "rocket.jpg"))),
            "same image",
        ),
    ],
)
def test_invalid_arguments_raise_grounding_error(synthetic_result, call, message):
    with pytest.raises(GroundingError, match=message):
        call(synthetic_result)
