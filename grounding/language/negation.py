"""Finds the cue word that negates a phrase or a relation."""

from collections.abc import Sequence

from grounding.language import word_lists as lists
from grounding.language.lexicon import lookup_entry
from grounding.language.noun_phrases import NounPhrase
from grounding.language.relation_types import has_negated_far
from grounding.language.tokenizer import Word

_ABSENCE_WORDS = lists.make_word_set("without sans lack lacks lacking missing devoid")
_RELATION_CUES = lists.NEGATIONS | _ABSENCE_WORDS | {"neither", "nor"}
# These may stand between a negation and its relation.
_SKIPPED_WORDS = lists.BE_FORMS | lists.make_word_set(
    "currently even really actually yet directly right seen"
)
_SIGN_NOUNS = lists.make_word_set("sign signs zone area symbol notice sticker")


def find_phrase_negation(phrase: NounPhrase) -> Word | None:
    """Return "no" in "no dogs", "nor" in "neither a cat nor a dog", or "not" in "there is not a cat"."""
    if not phrase.is_visual or phrase.parent:
        return None
    words, texts = phrase.sentence.words, phrase.sentence.texts[phrase.first : phrase.head + 1]
    if texts[0] in ("nobody", "no-one"):
        return words[phrase.first]
    if texts[0] in ("no", "zero", "none") and len(texts) > 1 and "than" not in texts:
        return None if _is_modifier_negation(phrase, texts) else words[phrase.first]
    if phrase.first == 0:
        return None
    previous = words[phrase.first - 1]
    is_cue = previous.text in ("neither", "nor") or (
        previous.text in lists.NEGATIONS and texts[0] in ("a", "an", "any")
    )
    return previous if is_cue and not phrase.is_color else None


def find_relation_negation(words: Sequence[Word], relation_indices: Sequence[int]) -> Word | None:
    """Return "n't" in "isn't holding", or "without". `relation_indices` index `words`."""
    first = relation_indices[0]
    while first and words[first - 1].text in _SKIPPED_WORDS:
        first -= 1
    window = [words[index] for index in (*range(max(0, first - 1), relation_indices[0]), *relation_indices)]
    texts = [word.text for word in window]
    if has_negated_far(texts) or "only" in texts or "just" in texts:
        return None
    if texts[0] == "longer" and first > 1 and words[first - 2].text == "no":
        return words[first - 2]
    cues = [word for word in window if word.text in _RELATION_CUES]
    # "not without a hat"
    is_double_negation = len(cues) == 2 and cues[0].text in lists.NEGATIONS and cues[1].text in _ABSENCE_WORDS
    return cues[0] if cues and not is_double_negation else None


def _is_modifier_negation(phrase: NounPhrase, texts: list[str]) -> bool:
    """Return whether "no" negates only a modifier: "no parking sign", "no hat guy"."""
    if len(texts) <= 2:
        return False
    if texts[-1] in _SIGN_NOUNS and texts[1] not in ("stop", "street", "road", "traffic"):
        return True
    modifier_entry = lookup_entry(texts[-2])
    is_one_person = phrase.category == "people" and phrase.noun == texts[-1] and not phrase.is_plural
    return is_one_person and modifier_entry.noun > modifier_entry.adjective
