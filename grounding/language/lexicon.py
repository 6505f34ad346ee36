"""WordNet lookups: parts of speech, inflection, compounds, categories and hypernyms. Needs no spaCy.

`tools/build_lexicon.py` builds the tables in `data/`. Each is read at its first use.
"""

import gzip
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from grounding.language.tokenizer import is_lexical, split_words
from grounding.language.word_lists import FUNCTION_WORDS, LOCATIONS, PART_NOUNS, PREPOSITIONS, make_word_set

DATA_DIRECTORY = Path(__file__).with_name("data")
MAX_COMPOUND_WORDS = 3

# Plural in form, but each names one object.
_PLURAL_ONLY_NOUNS = make_word_set("""
    pants jeans shorts trousers slacks leggings tights briefs trunks overalls pajamas pyjamas clothes glasses
    sunglasses eyeglasses spectacles goggles binoculars headphones earphones scissors shears pliers tongs
""")
_NOUN_SUFFIXES = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("men", "man"), ("people", "person"))
_VERB_SUFFIXES = (("s", ""), ("es", ""), ("ies", "y"), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", ""))
_CATEGORY_BY_SUPERSENSE = {"person": "people", "animal": "animals", "body": "bodyparts", "place": "scene"}
_CATEGORY_BY_TAG = {
    "clothing": "clothing",
    "vehicle": "vehicles",
    "instrument": "instruments",
    "structure": "scene",
}
_NOUNS_MISSING_FROM_WORDNET = make_word_set("hoodie selfie onesie")
_COLOR_WORDS = make_word_set(
    "black white grey gray brown red orange yellow green blue purple pink golden silver"
)
_VARIABLE_COLOR_NOUNS = make_word_set("cat dog sheep horse cow bird duck apple flower rose")
_NON_PART_NOUNS = LOCATIONS | make_word_set("body figure frame")
_GENERIC_NOUNS = make_word_set("thing object item one stuff")
_EXCLUSIVE_TAGS = (("male", "female"), ("adult", "child"))


class Entry(NamedTuple):
    """A word's frequency as each part of speech: WordNet's count plus 1, or 0 if it has no such use."""

    noun: int = 0
    verb: int = 0
    adjective: int = 0
    adverb: int = 0
    is_concrete: bool = False
    """Whether the noun usually names a visible object: "cup", but not "action"."""
    sense_ids: tuple[int, ...] = ()
    """Its visual senses, most likely first."""


class Sense(NamedTuple):
    supersense: str
    """One of animal, artifact, body, food, nature, person, place, plant and substance."""
    hypernym_ids: frozenset[int]
    """The transitive hypernyms, including the sense itself."""
    tags: frozenset[str]
    """Such as "clothing" or "female", including those of its hypernyms."""


def read_data_lines(filename: str) -> list[str]:
    """Return the lines of a plain or gzipped file in `data/`, without comments and blank lines."""
    content = (DATA_DIRECTORY / filename).read_bytes()
    text = (gzip.decompress(content) if filename.endswith(".gz") else content).decode()
    return [line for line in text.splitlines() if line and line[0] != "#"]


@cache
def load_table(name: str) -> dict[str, str]:
    """Map the first column of `data/NAME.tsv.gz` to the rest of each row."""
    return dict(row.split("\t", 1) for row in read_data_lines(f"{name}.tsv.gz"))


def write_table(name: str, rows: list[str]) -> None:
    (DATA_DIRECTORY / f"{name}.tsv.gz").write_bytes(gzip.compress("\n".join(rows).encode(), mtime=0))


@lru_cache(maxsize=2**14)
def lookup_entry(lemma: str) -> Entry:
    """Return the entry of a word or compound in its dictionary form. An unknown one has only zeros."""
    if (row := load_table("words").get(lemma)) is None:
        return Entry()
    *counts, sense_ids = row.split("\t")
    noun, verb, adjective, adverb, is_concrete = (int(count or 0) for count in counts)
    return Entry(noun, verb, adjective, adverb, bool(is_concrete), tuple(map(int, sense_ids.split())))


@cache
def lookup_sense(sense_id: int) -> Sense:
    supersense, parent_ids, tags = _load_sense_rows()[sense_id].split("\t")
    parents = [lookup_sense(int(parent_id)) for parent_id in parent_ids.split()]
    return Sense(
        supersense,
        frozenset([sense_id]).union(*(parent.hypernym_ids for parent in parents)),
        frozenset(tags.split()).union(*(parent.tags for parent in parents)),
    )


@cache
def common_nouns() -> tuple[str, ...]:
    """Return about 1,500 common names of visible objects, singular and in lower case."""
    return tuple(read_data_lines("common_nouns.txt"))


@lru_cache(maxsize=2**14)
def singular(noun: str) -> str:
    """Singularize the last word of a lower-case noun. "jeans" and "glasses" are unchanged."""
    word = re.split("[ -]", noun)[-1]
    prefix = noun.removesuffix(word)
    if word == "glasses" and prefix:  # "wine glasses"
        spellings = (prefix[:-1] + "glass", prefix[:-1] + " glass")
        if any(lookup_entry(spelling).sense_ids for spelling in spellings):
            return prefix + "glass"
    if word in _PLURAL_ONLY_NOUNS or word.endswith("ss") or len(word) < 3:
        return noun
    if word[:-1] in _NOUNS_MISSING_FROM_WORDNET:
        return noun[:-1]
    forms = (*_lookup_irregular_lemmas(word, "noun"), *_replace_suffixes(word, _NOUN_SUFFIXES), word)
    if lemmas := [form for form in forms if lookup_entry(form).noun and len(form) > 1]:
        if word == "people":
            return prefix + "person"

        def rank_lemma(lemma: str) -> tuple[bool, int, bool]:
            # WordNet lists "cookies" as the plural of "cooky", but the regular plural is more likely.
            entry = lookup_entry(lemma)
            return bool(entry.sense_ids), entry.noun, lemma + "s" == word

        return prefix + max(lemmas, key=rank_lemma)
    if word.endswith(("us", "is")) or any(lookup_entry(word)):
        return noun
    return prefix + re.sub(r"(?<=ch|sh|ss)es$|(?<=x)es$|s$", "", re.sub(r"(?<=..)ies$", "y", word))


def is_plural(noun: str) -> bool:
    return singular(noun) != noun


def has_plural_form(noun: str) -> bool:
    """Like `is_plural`, but also true of "jeans", which is one object."""
    return is_plural(noun) or noun in _PLURAL_ONLY_NOUNS


def add_article(noun: str) -> str:
    return f"{'an' if noun[:1] in 'aeiou' else 'a'} {noun}"


@lru_cache(maxsize=2**12)
def get_verb_lemmas(word: str) -> tuple[str, ...]:
    """Return `word`, then each verb that it may be an inflection of: "sit" for "sitting" and "sat"."""
    stems = [stem for stem in _replace_suffixes(word, _VERB_SUFFIXES) if lookup_entry(stem).verb]
    return (word, *_lookup_irregular_lemmas(word, "verb"), *stems)


def is_inflected_verb(word: str) -> bool:
    return len(get_verb_lemmas(word)) > 1


def compound(words: Sequence[str]) -> str | None:
    """Return the lemma of the compound noun that `words` form, or `None`: "hot dog" for ["hot", "dogs"]."""
    if not 1 < len(words) <= MAX_COMPOUND_WORDS:
        return None
    return _lookup_compound(tuple(words))


def count_noun_words(words: Sequence[str]) -> int:
    """Return how many of the last words form one noun: 2 for ["big", "hot", "dog"]."""
    for length in range(min(MAX_COMPOUND_WORDS, len(words)), 1, -1):
        if words[-length] not in FUNCTION_WORDS and compound(words[-length:]):
            return length
    return 1


@lru_cache(maxsize=2**14)
def get_head_noun(name: str) -> str:
    """Return the singular head noun: "cup" for "Red cups", "hot dog" for "big hot_dog"."""
    words = [word.text for word in split_words(name.split("(")[0] or name) if is_lexical(word.text)]
    if lemma := compound(words):
        return lemma
    end = next((index for index, word in enumerate(words) if index and word in PREPOSITIONS), None)
    words = words[:end]
    if lemma := compound(words[-count_noun_words(words) :]):
        return lemma
    noun = singular(words[-1]) if words else ""
    forms = (noun, noun.replace("-", " "), noun.replace("-", ""), noun.removesuffix("s"))
    return next((form for form in forms if lookup_entry(form).sense_ids), noun)


def get_primary_sense(name: str) -> Sense | None:
    sense_ids = lookup_entry(get_head_noun(name)).sense_ids
    return lookup_sense(sense_ids[0]) if sense_ids else None


@lru_cache(maxsize=2**14)
def category(name: str) -> str | None:
    """Return one of `graph.CATEGORIES` for the primary sense, or `None` if there is no visual sense."""
    if (sense := get_primary_sense(name)) is None:
        return None
    tag_categories = (label for tag, label in _CATEGORY_BY_TAG.items() if tag in sense.tags)
    return _CATEGORY_BY_SUPERSENSE.get(sense.supersense) or next(tag_categories, "other")


def may_have_category(name: str, animate_category: str) -> bool:
    """Return whether `name` can be of the category "people" or "animals". True if uncertain."""
    entry = lookup_entry(get_head_noun(name))
    categories = {_CATEGORY_BY_SUPERSENSE.get(supersense) for supersense in _get_supersenses(entry)}
    return animate_category in categories or not entry.is_concrete or entry.adjective > 3 * entry.noun + 20


def is_abstract(name: str) -> bool:
    """Return whether WordNet has the name, but no visual sense of it: "speed", "night"."""
    entry = lookup_entry(get_head_noun(name))
    return bool(entry.noun or entry.verb or entry.adjective) and not entry.sense_ids


@lru_cache(maxsize=2**12)
def is_part(noun: str) -> bool:
    """Return whether `noun` names a part of a body or of an object: "ear", "handle"."""
    lemma = singular(noun)
    entry = lookup_entry(lemma)
    is_body_part = entry.is_concrete and _get_supersenses(entry)[0] == "body"
    return lemma in PART_NOUNS or (
        is_body_part and lemma not in _NON_PART_NOUNS and entry.noun >= entry.adjective
    )


def has_parts(noun: str) -> bool:
    """Return whether `noun` names a whole before a part: "cup" in "cup handle", but not "glass door"."""
    entry = lookup_entry(noun)
    if not entry.is_concrete or entry.adjective > entry.noun:
        return False
    if noun in _NON_PART_NOUNS or noun in _COLOR_WORDS:
        return False
    supersenses = _get_supersenses(entry)
    return supersenses[0] in ("animal", "artifact") and "substance" not in supersenses


def may_coincide(a: str, b: str) -> bool:
    """Return whether one object can have both names: "pet" and "dog", not "cat" and "dog".

    True if uncertain.
    """
    noun_a, sense_ids_a, hypernym_ids_a = _resolve_name(a)
    noun_b, sense_ids_b, hypernym_ids_b = _resolve_name(b)
    if not sense_ids_a or not sense_ids_b or noun_a == noun_b:
        return True
    sense_a, sense_b = lookup_sense(sense_ids_a[0]), lookup_sense(sense_ids_b[0])
    if sense_a.supersense == sense_b.supersense == "person":
        # Many names apply to one person, so only sex and age are exclusive.
        return not _has_exclusive_tags(sense_a, sense_b)
    if not (hypernym_ids_a.isdisjoint(sense_ids_b) and hypernym_ids_b.isdisjoint(sense_ids_a)):
        return True
    # A "traffic light" is a light, but a "teddy bear" is not a bear.
    return sense_a.supersense == sense_b.supersense == "artifact" and (
        noun_a.endswith(f" {noun_b}") or noun_b.endswith(f" {noun_a}")
    )


@lru_cache(maxsize=2**18)
def is_kind_of(name: str, hypernym: str) -> bool:
    """Return whether `name` is a hyponym or a synonym of `hypernym`: true of "dog" and "animal"."""
    noun, _, hypernym_ids = _resolve_name(name)
    hypernym_noun, sense_ids, _ = _resolve_name(hypernym)
    return noun == hypernym_noun or not hypernym_ids.isdisjoint(sense_ids)


@cache
def _load_sense_rows() -> list[str]:
    return read_data_lines("senses.tsv.gz")


def _lookup_irregular_lemmas(word: str, part_of_speech: Literal["noun", "verb"]) -> list[str]:
    return load_table(f"{part_of_speech}_forms").get(word, "").split()


def _replace_suffixes(word: str, rules: Sequence[tuple[str, str]]) -> list[str]:
    return [word.removesuffix(suffix) + replacement for suffix, replacement in rules if word.endswith(suffix)]


def _get_supersenses(entry: Entry) -> list[str]:
    return [lookup_sense(sense_id).supersense for sense_id in entry.sense_ids]


@lru_cache(maxsize=2**14)
def _lookup_compound(words: tuple[str, ...]) -> str | None:
    text, first_entry = " ".join(words), lookup_entry(words[0])
    starts_with_adjective = first_entry.adjective > first_entry.noun or words[0] in _COLOR_WORDS
    # A "tall boy" is not a tallboy, and a "horse tail" is not a horsetail.
    separators = (" ",) if starts_with_adjective or is_part(words[-1]) else (" ", "", "-")
    forms = (form.replace(" ", separator) for form in (singular(text), text) for separator in separators)
    lemma = next((form for form in forms if lookup_entry(form).sense_ids), None)
    if lemma is None:
        return None
    head = singular(words[-1])
    supersense = _get_supersenses(lookup_entry(lemma))[0]
    head_supersenses = _get_supersenses(lookup_entry(head))
    if not starts_with_adjective:  # A "leather jacket" is not the fish leatherjacket.
        is_valid = (
            " " in lemma or supersense in ("artifact", "food", *head_supersenses) or not head_supersenses
        )
    elif words[0] not in _COLOR_WORDS:  # Not "an old man" or "a fat cat".
        is_valid = supersense not in ("person", "body", "place")
    else:  # A "black bear" is a species and "white wine" is a drink, but a "yellow jacket" is a jacket.
        is_natural = set(head_supersenses[:1]) <= {"animal", "food", "plant"}
        is_valid = is_natural and supersense != "person" and head not in _VARIABLE_COLOR_NOUNS
    return lemma if is_valid else None


@lru_cache(maxsize=2**14)
def _resolve_name(name: str) -> tuple[str, tuple[int, ...], frozenset[int]]:
    """Return the head noun, its sense ids, and the ids of all their hypernyms."""
    noun = get_head_noun(name)
    sense_ids = () if noun in _GENERIC_NOUNS else lookup_entry(noun).sense_ids
    hypernym_ids = (lookup_sense(sense_id).hypernym_ids for sense_id in sense_ids)
    return noun, sense_ids, frozenset().union(*hypernym_ids)


def _has_exclusive_tags(a: Sense, b: Sense) -> bool:
    only_a, only_b = a.tags - b.tags, b.tags - a.tags
    return any(
        (tag in only_a and opposite in only_b) or (tag in only_b and opposite in only_a)
        for tag, opposite in _EXCLUSIVE_TAGS
    )
