"""Classifies a relation's words as a `RelationType`. The templates are in `data/relation_templates.txt`."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, cast

from grounding.language import word_lists as lists
from grounding.language.graph import RelationType
from grounding.language.lexicon import get_primary_sense, get_verb_lemmas, read_data_lines
from grounding.language.noun_phrases import NounPhrase

_TemplateGroup = Literal["verb", "spatial", "preposition", "posture"]

_MAX_TEMPLATE_WORDS = 5
_STOP_WORDS = (
    lists.ARTICLES | lists.BE_FORMS | lists.make_word_set("do does did also still both either neither")
)
_NON_VERBS = _STOP_WORDS | lists.NEGATIONS | lists.PREPOSITIONS | lists.FILLERS | lists.FILLER_ADVERBS
_SUPERLATIVES: dict[tuple[str, str], RelationType] = {
    **{(word, "to"): "nearest" for word in ("closest", "nearest", "closer", "nearer")},
    **{(word, "from"): "farthest" for word in ("farthest", "furthest", "farther", "further")},
}


def classify_relation(subject: NounPhrase, texts: Sequence[str], target: NounPhrase) -> RelationType:
    """Return the type of the relation `texts` from `subject` to `target`, ignoring negation."""
    if not (subject.is_visual and target.is_visual):
        return "other"
    words = [text for text in texts if text not in _STOP_WORDS]
    if not has_negated_far(words):
        words = [word for word in words if word not in lists.NEGATIONS] or ["is"]
    lemmas, particles = get_verb_lemmas(words[0]), words[1:]
    for lemma in lemmas:
        if relation_type := _load_templates("verb").get((lemma, *particles)):
            return relation_type
    if particles == ["by"] and not words[0].endswith(("ing", "s")):  # Passive: "worn by", "ridden by".
        active_types = {_load_templates("verb").get((lemma,)) for lemma in lemmas}
        if "has" in active_types:
            return "of"
        if "touches" in active_types:
            return "touches"
    if words[-1] == "in" and (target.category == "clothing" or target.is_color):
        return "has"
    for word in subject.words:  # "the closest person to the horse"
        if relation_type := _SUPERLATIVES.get((word.text, words[-1])):
            return relation_type
    for first in range(len(words)):
        if relation_type := _load_templates("spatial").get(tuple(words[first:])):
            return relation_type
    has_posture_verb = any((lemma,) in _load_templates("posture") for lemma in lemmas)
    preposition = tuple(
        word for word in (particles if has_posture_verb else words) if word not in lists.FILLER_ADVERBS
    )
    relation_type = _load_templates("preposition").get(preposition, "other")
    return _disambiguate_preposition(relation_type, has_posture_verb, subject, target)


def measure_verb_prefix(text: str) -> int:
    """Return the character length of the content verb before a spatial preposition: 7 for "running in"."""
    words = text.lower().split(" ")
    for first in range(len(words)):
        suffix = tuple(word for word in words[first:] if word not in lists.ARTICLES)
        if suffix in _load_templates("spatial") or suffix in _load_templates("preposition"):
            return 0 if _NON_VERBS.issuperset(words[:first]) else len(" ".join(words[:first]))
    return 0


def has_negated_far(texts: Sequence[str]) -> bool:
    """Detect "not far from", which means "near" and negates nothing."""
    return "far" in texts[1:] and texts[texts.index("far", 1) - 1] in lists.NEGATIONS


def iter_spatial_prepositions(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the first and last index of each spatial template, which is a preposition whatever its tags."""
    templates, first = _load_templates("spatial"), 0
    while first < len(texts):
        lengths = range(min(_MAX_TEMPLATE_WORDS, len(texts) - first - 1), 0, -1)
        length = next((length for length in lengths if tuple(texts[first : first + length]) in templates), 0)
        if length:
            yield first, first + length - 1
        first += length or 1


def _disambiguate_preposition(
    relation_type: RelationType, has_posture_verb: bool, subject: NounPhrase, target: NounPhrase
) -> RelationType:
    """Refine the type of a short preposition by the categories of its arguments."""
    if relation_type == "has" and target.words[0].text != "no":
        sense = get_primary_sense(target.noun)
        is_landscape = target.category == "scene" and not (
            sense and sense.supersense in ("artifact", "plant")
        )
        return "near" if target.is_animate or is_landscape else "has"
    if relation_type == "inside" and target.category == "bodyparts":  # "a cup in her hand"
        return "touches"
    if relation_type == "on" and subject.category == "clothing" and target.is_animate:
        return "of"
    return "touches" if relation_type == "on" and has_posture_verb else relation_type


@cache
def _load_templates(group: _TemplateGroup) -> dict[tuple[str, ...], RelationType]:
    """Map each template of `group` to the first relation type that lists it."""
    types: dict[tuple[str, ...], RelationType] = {}
    for line in read_data_lines("relation_templates.txt"):
        label, templates = line.split(": ")
        relation_type, line_group = label.split()
        if line_group == group:
            for template in templates.split(", "):
                types.setdefault(tuple(template.split()), cast(RelationType, relation_type))
    return types
