"""Captions, and functions that format and check a `CaptionGraph`."""

from grounding.language.graph import CATEGORIES
from grounding.language.validation import MAX_PHRASES

_COCO_LIST = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra,
giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite,
baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife,
spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch,
potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"""
COCO_NAMES = [name.strip() for name in _COCO_LIST.split(",")]

PHRASE_CASES = [
    ("A girl in pink climbs a ladder.", ["A girl", "pink", "a ladder"]),
    ("cup, spoon . plate", ["cup", "spoon", "plate"]),
    ("cat, dog, remote control, tv", ["cat", "dog", "remote control", "tv"]),
    ("a van, a minivan and a taxi", ["a van", "a minivan", "a taxi"]),
    ("a hat and a bag", ["a hat", "a bag"]),
    ("a black and white kite", ["a black and white kite"]),
    ("a unicyclist holds a didgeridoo", ["a unicyclist", "a didgeridoo"]),
    ("a pangolin sniffs an ocarina", ["a pangolin", "an ocarina"]),
    ("left guy", ["left guy"]),
    ("the left one", ["the left one"]),
    ("the bigger dog", ["the bigger dog"]),
    ("the man on the left horse", ["the man", "the left horse"]),
    ("her right hand", ["her right hand"]),
    ("man in blue on right", ["man", "blue"]),
    ("second zebra from left", ["second zebra"]),
    ("There is a cook who holds a pan", ["a cook", "a pan"]),
    ("the pilot’s helmet", ["the pilot’s helmet"]),
    ("“a teapot”\tnext to a piñata 🎉", ["a teapot", "a piñata"]),
    ("<b>a dog</b> &amp; **a cat**", ["a dog", "a cat"]),
    ("red\ncar\r\nwheel", ["red", "car", "wheel"]),
    ("A goat sleeps. A goat eats!", ["A goat", "A goat"]),
    ("  ?!  ", ["?!"]),
    (" top left ", ["top left"]),
]


def parse_both_ways(parser, caption):
    """Parse without spans, and as one referring expression."""
    return parser.parse(caption), parser.parse(caption, [(0, len(caption))])


def find_spans(caption, *texts):
    return [(caption.index(text), caption.index(text) + len(text)) for text in texts]


def get_phrase_texts(graph):
    return [node.text for node in graph.nodes[: graph.asked]]


def format_edges(graph):
    heads = [node.head for node in graph.nodes]
    return {f"{heads[edge.subject]} {edge.text} {heads[edge.object]}" for edge in graph.relations}


def format_relation_types(graph):
    """A negated relation has the prefix "!"."""
    heads = [node.head for node in graph.nodes]
    return {
        f"{heads[edge.subject]} {'!' if edge.denied else ''}{edge.link} {heads[edge.object]}"
        for edge in graph.relations
    }


def format_shades(colors):
    return " ".join(("!" if color.denied else "") + "/".join(color.shades) for color in colors)


def assert_valid_graph(graph, caption):
    assert graph.caption == caption
    assert 1 <= graph.asked <= min(len(graph.nodes), MAX_PHRASES)
    for node in graph.nodes:
        assert 0 <= node.start <= node.core[0] < node.core[1] <= node.end <= len(caption)
        assert node.text == caption[node.start : node.end]
        assert node.category in CATEGORIES
        assert node.head
        spans = [*(color.span for color in node.colours), node.count and node.count.span, node.denial]
        assert all(0 <= start < end <= len(caption) for start, end in filter(None, spans))
    assert all(0 <= a < b < len(graph.nodes) for a, b in graph.distinct)
    pairs = [(relation.subject, relation.object) for relation in graph.relations]
    assert len(set(pairs)) == len(pairs)
    assert all(a != b and min(a, b) >= 0 and max(a, b) < len(graph.nodes) for a, b in pairs)
    assert all(relation.text for relation in graph.relations)
