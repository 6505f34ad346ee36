"""The caption templates of synthetic examples, and the functions that fill them.

A repeated template is sampled more often. Evaluation has further templates that training never sees.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.synthetic.config import SYNTHETIC_CONFIG
from grounding.datasets.synthetic.relation_pairs import RelationPair
from grounding.language.graph import RelationType
from grounding.language.lexicon import add_article, has_plural_form
from grounding.result import Box

Segment = str | tuple[str, Label]
"""Plain text, or a phrase with its label, whose span `compose_example` sets."""


def _split_templates(text: str) -> tuple[str, ...]:
    return tuple(template.strip() for template in text.split(","))


_SIDE_RELATION_TEMPLATES = (
    "to the SIDE of, to the SIDE of, SIDE of, on the SIDE of, on the SIDE side of, that is to the SIDE of"
)
RELATION_TEMPLATES: dict[RelationType, tuple[str, ...]] = {
    "has": _split_templates("with, with, with, that has, who has, having"),
    "left": _split_templates(_SIDE_RELATION_TEMPLATES.replace("SIDE", "left")),
    "right": _split_templates(_SIDE_RELATION_TEMPLATES.replace("SIDE", "right")),
    "above": _split_templates("above, above, over, higher than, that is above"),
    "below": _split_templates("below, under, beneath, underneath, lower than"),
    "front": _split_templates("in front of, in front of, that is in front of, ahead of"),
    "behind": _split_templates("behind, behind, that is behind"),
    "near": _split_templates("next to, near, beside, by, close to, alongside"),
    "nearest": _split_templates("closest to, closest to, nearest to, nearest, closer to, that is closest to"),
    "farthest": _split_templates(
        "farthest from, farthest from, furthest from, farther from, furthest away from"
    ),
    "on": _split_templates("on, on, on top of, that is on"),
    "inside": _split_templates("in, inside, inside of, within"),
    "between": _split_templates("between, in between"),
}
NEGATED_RELATION_TEMPLATES: dict[RelationType, tuple[str, ...]] = {
    "has": _split_templates("without, without, without, with no, that has no, who does not have"),
    "near": _split_templates("not next to, that is not near, not beside"),
    "on": _split_templates("not on, that is not on"),
    "inside": _split_templates("not in, that is not inside"),
}
PART_TEMPLATES = _split_templates("the {0}'s {1}, a {0}'s {1}, the {1} of the {0}, {1} of a {0}, {0} {1}")
NUMBER_WORDS = _split_templates(
    "no, one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve"
)

_SIDE_POSITION_TEMPLATES = _split_templates("""
    [the {}] on the SIDE, [the {}] on the SIDE, [a {}] to the SIDE, [the {}] at the SIDE side,
    [{}] on SIDE, [{}] on the far SIDE, [{}] SIDE, [SIDE {}], [SIDE {}], [the SIDE {}], [far SIDE {}],
    [the SIDEmost {}]
""")
POSITION_TEMPLATES = {
    **{
        side: tuple(template.replace("SIDE", side) for template in _SIDE_POSITION_TEMPLATES)
        for side in ("left", "right")
    },
    "middle": _split_templates(
        "[the {}] in the middle, [middle {}], [{}] in middle, [the {}] in the center, [center {}]"
    ),
    **{
        f"{word} {side}": _split_templates(
            f"[the {word} {{}}] from the {side}, [{word} {{}}] from {side}, [{numeral} {{}}] from {side},"
            f"[the {{}}] {word} from the {side}"
        )
        for word, numeral in (("second", "2nd"), ("third", "3rd"))
        for side in ("left", "right")
    },
    "top": _split_templates("[the {}] at the top, [top {}], [the upper {}], [{}] on top"),
    "bottom": _split_templates("[the {}] at the bottom, [bottom {}], [the lower {}], [{}] on bottom"),
    "big": _split_templates("[the bigger {}], [the larger {}], [biggest {}], [the largest {}]"),
    "small": _split_templates("[the smaller {}], [smallest {}], [the smallest {}]"),
    "front": _split_templates(
        "[the {}] in front, [front {}], [closest {}], [the {}] in the foreground, [the nearest {}]"
    ),
    "back": _split_templates(
        "[the {}] in the back, [{}] in back, [the {}] in the background, [the farthest {}]"
    ),
    **{
        f"{level} {side}": _split_templates(
            f"[{level} {side} {{}}], [the {{}}] in the {word} {side} corner, [{{}}] {level} {side}"
        )
        for level, word in (("top", "upper"), ("bottom", "lower"))
        for side in ("left", "right")
    },
}
"""The templates of each position word. Brackets mark the noun phrase."""
_VERB_TEMPLATES = ("{}", "{}", "who is {}")
_NEGATED_VERB_TEMPLATES = ("not {}", "not {}", "who is not {}", "that isn't {}")

_PERSON_NOUNS = ("person", "man", "woman", "boy", "girl")
_ARTICLE_PATTERN = re.compile(r"\b(?:an?|the|his|her|their|its|some|another) +(?=\w)", re.IGNORECASE)
_SIDE_PATTERN = re.compile(r"\b(?:left|right)(?=most|hand|side|\b)", re.IGNORECASE)
_IRREGULAR_PLURALS = {
    "person": "people",
    "mouse": "mice",
    "sheep": "sheep",
    "knife": "knives",
    "child": "children",
}


def compose_example(image: Path, segments: Sequence[Segment]) -> Example:
    """Join `segments` with spaces, and set each label's span."""
    caption, labels = "", []
    for segment in segments:
        text, label = (segment, None) if isinstance(segment, str) else segment
        if caption:
            caption += " "
        if label is not None:
            labels.append(replace(label, start=len(caption), end=len(caption) + len(text)))
        caption += text
    return Example(image, caption, tuple(labels))


def fill_position_template(
    image: Path, template: str, noun: str, box: Box, is_single_phrase: bool
) -> Example:
    """Label the whole caption if `is_single_phrase`, and otherwise the bracketed noun phrase."""
    bracketed = template.format(noun)
    caption = bracketed.replace("[", "").replace("]", "")
    end = len(caption) if is_single_phrase else bracketed.index("]") - 1
    return Example(image, caption, (Label(0, end, (box,)),))


def fill_relation_template(
    image: Path,
    pair: RelationPair,
    subject: str,
    template: str,
    is_negated: bool = False,
    is_plural: bool = False,
) -> Example:
    """Compose `subject` ("the person"), `template` ("without") and the landmarks of `pair`."""
    targets, distractors = (
        (pair.negatives, pair.positives) if is_negated else (pair.positives, pair.negatives)
    )
    subject_label = Label(
        0,
        0,
        targets,
        absent=is_negated and not targets,
        distractors=distractors,
        accepts_any_box=not is_plural,
    )
    segments: list[Segment] = [(subject, subject_label)]
    is_possession = pair.link == "has"
    for index, landmark in enumerate(pair.landmarks):
        if template.endswith(" no"):
            text = landmark.noun
        elif is_possession:
            text = add_indefinite_article(landmark.noun)
        else:
            text = f"the {landmark.noun}"
        boxes = () if is_possession and (is_negated or not pair.positives) else landmark.boxes
        label = Label(0, 0, boxes, absent=not landmark.boxes, accepts_any_box=True)
        segments += ["and" if index else template, (text, label)]
    return compose_example(image, segments)


def sample_relation_example(
    image: Path, pair: RelationPair, random: Random, verbs: Sequence[str] = ()
) -> Example:
    """Express `pair` with a random template. `verbs`, such as "holding", are further words for "has"."""
    config = SYNTHETIC_CONFIG
    negation_probability = (
        config.possession_negation_probability if pair.link == "has" else config.spatial_negation_probability
    )
    is_negated = pair.link in NEGATED_RELATION_TEMPLATES and random.random() < negation_probability
    templates = (NEGATED_RELATION_TEMPLATES if is_negated else RELATION_TEMPLATES)[pair.link]
    if verbs and random.random() < config.verb_probability:
        verb_templates = _NEGATED_VERB_TEMPLATES if is_negated else _VERB_TEMPLATES
        templates = tuple(template.format(verb) for template in verb_templates for verb in verbs)
    template = random.choice(templates)
    if pair.noun not in _PERSON_NOUNS:
        template = template.replace("who ", "that ")
    subject, is_plural = _sample_subject(pair, template, random)
    return fill_relation_template(image, pair, subject, template, is_negated, is_plural)


def _sample_subject(pair: RelationPair, template: str, random: Random) -> tuple[str, bool]:
    """Return the subject's text, and whether it refers to every matching instance."""
    config, is_superlative = SYNTHETIC_CONFIG, pair.link in ("nearest", "farthest")
    if is_superlative or (draw := random.random()) >= config.plural_subject_cutoff:
        return f"the {pair.noun}", False
    if draw < config.indefinite_subject_cutoff:
        return add_indefinite_article(pair.noun), False
    # A relative clause has a singular verb.
    if draw <= config.bare_subject_cutoff or template.startswith(("who", "that")):
        return pair.noun, True
    return pluralize(pair.noun), True


def pluralize(noun: str) -> str:
    if has_plural_form(noun):
        return noun
    if noun in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[noun]
    if noun.endswith("man"):
        return noun.removesuffix("man") + "men"
    if noun.endswith(("s", "x", "ch", "sh")):
        return noun + "es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"


def add_indefinite_article(noun: str) -> str:
    return noun if has_plural_form(noun) else add_article(noun)


def remove_articles(text: str) -> str:
    """Remove articles and possessive determiners."""
    return _ARTICLE_PATTERN.sub("", text)


def swap_left_right(text: str) -> str:
    """Swap the words, also in compounds such as "leftmost", but not in "bright"."""
    return _SIDE_PATTERN.sub(lambda match: "left" if match[0].lower() == "right" else "right", text)
