"""Corrects the pipeline's chunks and tags with word data. Its training captions have no negation."""

from collections.abc import Iterator
from dataclasses import replace

from grounding.language import word_lists as lists
from grounding.language.colours import is_unambiguous_color, match_colors
from grounding.language.lexicon import category, compound, is_plural, lookup_entry, singular
from grounding.language.relation_types import iter_spatial_prepositions
from grounding.language.spacy_pipeline import Chunk, Sentence

_NEGATION_CUES = lists.NEGATIONS | {"neither", "nor", "without", "sans"}
_NOUN_DETERMINERS = lists.ARTICLES | {"no", "another", "every"}
_PLURAL_DETERMINERS = lists.make_word_set(
    "two three four five six seven eight nine ten several many these those both"
)
_PREDICATE_CUES = (
    (lists.BE_FORMS - {"'s"}) | lists.NEGATIONS | {"painted", "colored", "coloured", "neither", "nor", "but"}
)
_NON_LOCATION_SELECTORS = lists.SELECTORS - lists.LOCATIONS


def repair_chunks(sentence: Sentence) -> Sentence:
    texts, tags, chunks = sentence.texts, list(sentence.tags), list(sentence.chunks)

    def exclude_words(first: int, last: int, tag: str) -> None:
        """Remove these words from all chunks, and retag them."""
        tags[first : last + 1] = [tag] * (last + 1 - first)
        remainders = []
        for chunk in chunks:
            remainders.append(replace(chunk, last=min(chunk.last, first - 1)))
            remainders.append(replace(chunk, first=max(chunk.first, last + 1)))
        chunks[:] = [chunk for chunk in remainders if chunk.first <= chunk.last]

    def merge_words(first: int, last: int) -> None:
        """Merge these words and the chunks that they overlap into one chunk, and tag `last` as a noun."""
        if not tags[last].startswith("NN"):
            tags[last] = "NN"
        overlapping = [chunk for chunk in chunks if chunk.first <= last and first <= chunk.last]
        first = min([first, *(chunk.first for chunk in overlapping)])
        last = max([last, *(chunk.last for chunk in overlapping)])
        if [(chunk.first, chunk.last) for chunk in overlapping] != [(first, last)]:
            others = [chunk for chunk in chunks if chunk not in overlapping]
            chunks[:] = sorted([*others, Chunk(first, last, "other")], key=lambda chunk: chunk.first)

    for first, last in _iter_prepositions(texts):
        exclude_words(first, last, "IN")
    for index, text in enumerate(texts):
        following = texts[index + 1 : index + 3]
        if text in _NEGATION_CUES and following != ["more", "than"]:
            exclude_words(index, index, "IN" if text in ("without", "sans") else "RB")
            if text in lists.NEGATIONS and following[:1] in (["only"], ["just"]):
                exclude_words(index + 1, index + 1, "RB")
        elif text == "no" and following[:1] == ["longer"]:
            exclude_words(index, index + 1, "RB")
        elif text == "no" and index:
            if texts[index - 1] not in (*lists.ARTICLES, '"') and not tags[index - 1].startswith("JJ"):
                exclude_words(index, index, "DT")  # "guy no hat"
                if following:
                    merge_words(index, index + 1)
        elif text in _NON_LOCATION_SELECTORS and following == ["of", "the"]:
            merge_words(index, index + 2)  # "the smallest of the cups"
    for index in list(_iter_mistagged_plurals(texts, chunks)):
        tags[index] = "NNS"
        merge_words(index - 1, index)
    for first, last in _iter_mistagged_nouns(texts, tags):
        merge_words(first, last)
    chunks[:] = [part for chunk in chunks for part in _split_person_from_clothing(sentence, chunk)]
    for first, last in _iter_predicate_colors(sentence, chunks):
        exclude_words(first, last, "JJ")
    return replace(sentence, tags=tags, chunks=chunks)


def _iter_prepositions(texts: list[str]) -> Iterator[tuple[int, int]]:
    """Yield "furthest away from" between two objects, but not "the nearest dog" or "the front of a bus"."""
    for first, last in iter_spatial_prepositions(texts):
        has_location = not lists.LOCATIONS.isdisjoint(texts[first : last + 1])
        is_unambiguous = last > first or texts[last + 1] in lists.ARTICLES
        if is_unambiguous and first and texts[first - 1] not in lists.DETERMINERS and not has_location:
            yield first, last


def _iter_mistagged_nouns(texts: list[str], tags: list[str]) -> Iterator[tuple[int, int]]:
    """Yield phrases whose nouns resemble verbs or adjectives: "the remote", "a stop sign"."""
    for index, text in enumerate(texts[:-1]):
        noun = texts[index + 1]
        if noun in lists.FUNCTION_WORDS or noun in lists.LOCATIONS:
            continue
        next_text = texts[index + 2] if index + 2 < len(texts) else "."
        is_phrase_end = (
            next_text == "." or next_text in lists.PREPOSITIONS or tags[index + 2] in ("IN", "TO", ".", "WDT")
        )
        if text in _NOUN_DETERMINERS and is_phrase_end and lookup_entry(singular(noun)).is_concrete:
            yield index, index + 1
        has_determiner = index > 0 and texts[index - 1] in _NOUN_DETERMINERS
        # "the dog paddles", "is drinking water"
        may_be_verb = is_plural(noun) or noun.endswith("ing") or text in lists.FUNCTION_WORDS
        if (has_determiner or index == 0) and not may_be_verb and compound([text, noun]):
            yield (index - 1 if has_determiner else index), index + 1


def _iter_mistagged_plurals(texts: list[str], chunks: list[Chunk]) -> Iterator[int]:
    """Yield plural nouns that were tagged as a verb after a chunk: "two cable ties"."""
    chunk_starts = {chunk.first for chunk in chunks}
    for chunk in chunks:
        index = chunk.last + 1
        if index == len(texts) or index in chunk_starts:
            continue
        determiner, modifier, noun = texts[chunk.first], texts[chunk.last], texts[index]
        if not (is_plural(noun) and lookup_entry(singular(noun)).sense_ids and lookup_entry(modifier).noun):
            continue
        is_animate = category(modifier) in ("people", "animals")
        if is_plural(modifier) or is_animate or "of" in texts[chunk.first : index]:
            continue
        is_compound = " " in (compound([modifier, noun]) or "")
        has_plural_determiner = determiner in _PLURAL_DETERMINERS and chunk.first < chunk.last
        if has_plural_determiner or (is_compound and determiner not in ("a", "an", "one", "this")):
            yield index


def _iter_predicate_colors(sentence: Sentence, chunks: list[Chunk]) -> Iterator[tuple[int, int]]:
    """Yield colors that are predicates, not phrases: "the car is dark blue", "is the car red?"."""
    texts, first = sentence.texts, 1
    while first < len(texts):
        colors, end = match_colors(sentence.words, first)
        if colors and not any(
            chunk.first < end <= chunk.last and texts[end] not in ("and", "but") for chunk in chunks
        ):
            previous = texts[first - 1]
            entry = lookup_entry(previous)
            is_sentence_end = texts[end:] in ([], ["?"], ["."]) and is_unambiguous_color(texts[end - 1])
            follows_noun = (
                entry.is_concrete
                and not entry.adjective
                and previous not in lists.LOCATIONS
                and previous not in lists.FUNCTION_WORDS
                and sentence.tags[first - 1].startswith("NN")
            )
            if previous in _PREDICATE_CUES or (is_sentence_end and follows_noun):
                yield first, end - 1
        first = max(end, first + 1)


def _split_person_from_clothing(sentence: Sentence, chunk: Chunk) -> list[Chunk]:
    """Split "girl red shirt" into two chunks."""
    words = sentence.words
    for index in range(chunk.first + 1, chunk.last):
        noun = words[index - 1].text
        entry = lookup_entry(noun)
        is_person = category(noun) == "people" and entry.noun > entry.adjective and noun != "baby"
        if is_person and match_colors(words, index)[0] and category(words[chunk.last].text) == "clothing":
            return [replace(chunk, last=index - 1), replace(chunk, first=index)]
    return [chunk]
