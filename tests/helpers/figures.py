"""Builds synthetic results that need no model, and reads what a figure or panel drew."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.figure import Figure as MatplotlibFigure

from grounding.explanation import Explanation
from grounding.language.graph import CaptionGraph, Node
from grounding.preprocessing.image import load_image
from grounding.result import Phrase, Result, compute_enclosing_box
from grounding.storage.resources import ASSETS

IMAGE_PATH = ASSETS / "coffee.jpg"
CAPTION = "A cup of coffee and a spoon on a saucer"
LEFT_BOX, MIDDLE_BOX, RIGHT_BOX = (0, 100, 100, 300), (250, 100, 350, 300), (500, 100, 600, 300)
_WIDTH, _HEIGHT = 600, 400
_GRID_SIZE, _CANDIDATE_COUNT = 20, 32


def build_result(*phrases):
    """Return a `Result` on `IMAGE_PATH` with a phrase for each (text, boxes), and no relations.

    A phrase without boxes is not found. All phrases have the same seeded random intermediates.
    """
    nodes, raw_phrases, start = [], [], 0
    for text, given_boxes in phrases:
        end, head = start + len(text), text.partition(" in ")[0].split()[-1]
        boxes = [tuple(map(float, box)) for box in given_boxes] or [(0.0, 0.0, 9.0, 9.0)]
        score = 0.9 if len(given_boxes) else 0.0
        box_scores = np.linspace(score, score * 7 / 9, len(boxes)).tolist()
        nodes.append(Node(start, end, text, "other", (start, end), head))
        raw_phrases.append(
            Phrase(text, start, end, "other", score, True, boxes, compute_enclosing_box(boxes), box_scores)
        )
        start = end + len(", ")
    graph = CaptionGraph(", ".join(text for text, _ in phrases), tuple(nodes), (), len(nodes))
    return Result(
        caption=graph.caption,
        model="synthetic",
        threshold=0.5,
        width=_WIDTH,
        height=_HEIGHT,
        raw_phrases=tuple(raw_phrases),
        relations=[],
        claims=[],
        notes=(),
        closer=False,
        image=load_image(IMAGE_PATH),
        explanation=_build_explanation(graph, raw_phrases),
        attention_provider=list,
    )


def _build_explanation(graph, phrases):
    def repeat(values):
        return np.repeat(np.asarray(values)[None], len(phrases), 0)

    rng, region_count = np.random.default_rng(0), _GRID_SIZE**2
    rows, columns = np.divmod(np.arange(region_count), _GRID_SIZE)
    image_size = np.array([_WIDTH, _HEIGHT] * 2)
    patch_boxes = np.stack([columns, rows, columns + 1, rows + 1], 1) * image_size / _GRID_SIZE
    region_boxes = (patch_boxes + np.array([-80, -80, 80, 80])).clip(0, image_size)
    candidates = rng.permutation(region_count)[:_CANDIDATE_COUNT]
    backbone_shares, prior, scores = rng.dirichlet(np.ones(_CANDIDATE_COUNT), 3)
    return Explanation(
        graph=graph,
        region_boxes=region_boxes,
        patch_boxes=patch_boxes,
        backbone_scores=repeat(rng.random(region_count)),
        candidates=repeat(candidates),
        candidate_boxes=repeat(region_boxes[candidates]),
        backbone_shares=repeat(backbone_shares),
        scores=repeat(scores),
        instance_scores=repeat(rng.random(_CANDIDATE_COUNT)),
        weights=repeat(np.bincount(candidates, scores, region_count)),
        is_class_name=repeat(False),
        plural_scores=repeat(0.1),
        count_scores=repeat([0.7, 0.2, 0.1]),
        predicted_boxes=tuple(np.array(phrase.boxes) for phrase in phrases),
        box_scores=tuple(np.array(phrase.box_scores) for phrase in phrases),
        noun_presence=repeat(0.95),
        presence=repeat(0.95),
        certainty=repeat(0.9 / 0.95),
        steps=(prior[None],) * len(phrases),
    )


def replace_explanation(result, **changes):
    return replace(result, explanation=replace(result.explanation, **changes))


def replace_phrases(result, **changes):
    return replace(result, raw_phrases=tuple(replace(phrase, **changes) for phrase in result.raw_phrases))


def keep_best_boxes(result):
    """Return `result` with one box for each node."""
    raw_phrases = tuple(replace(phrase, boxes=phrase.boxes[:1]) for phrase in result.raw_phrases)
    predicted_boxes = tuple(boxes[:1] for boxes in result.explanation.predicted_boxes)
    return replace_explanation(replace(result, raw_phrases=raw_phrases), predicted_boxes=predicted_boxes)


def plot_all_figures(result, phrase=0):
    figures = [
        result.plot(),
        result.plot_graph(phrase),
        result.plot_scores(phrase),
        result.plot_heatmap(phrase),
        result.plot_steps(phrase),
    ]
    if result.explanation.attention is not None:
        figures.append(result.plot_attention(phrase))
    if result.explanation.propagation is not None:
        figures.append(result.plot_propagation(phrase))
    return [*figures, result.plot_place(4, 4), result.plot_changes(result, phrase)]


def parse_svg(drawable):
    return ElementTree.fromstring(drawable.to_svg())


def find_elements(drawable, attribute="data-value"):
    """Return the SVG elements that match an XPath attribute test, such as "class='gv-box'"."""
    return parse_svg(drawable).findall(f".//*[@{attribute}]")


def read_values(drawable, attribute="data-value"):
    return [float(element.get("data-value")) for element in find_elements(drawable, attribute)]


def read_values_by(drawable, attribute):
    return {element.get(attribute): float(element.get("data-value")) for element in find_elements(drawable)}


def read_text(drawable):
    """Return all visible text of the SVG."""
    return " ".join(element.text for element in parse_svg(drawable).iterfind(".//{*}text"))


def draw_on_axes(drawable):
    return drawable.draw(MatplotlibFigure().subplots())


def read_map_color(panel, result, x, y):
    """Return the RGB color of a map's overlay at a pixel of the image."""
    _, layer, _ = (image.get_array() for image in draw_on_axes(panel).images)
    return layer[int(y / result.height * layer.shape[0]), int(x / result.width * layer.shape[1])][:3].tolist()


def approximate_inferno(level):
    return pytest.approx(np.array(colormaps["inferno"](float(level))[:3]) * 255, abs=4)


def is_overlapping(first, second):
    return bool((np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]) > 0.01).all())
