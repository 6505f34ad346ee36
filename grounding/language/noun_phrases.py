"""Converts a sentence's chunks into noun phrases, with their head nouns and categories."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from grounding.language import lexicon
from grounding.language import word_lists as lists
from grounding.language.colours import is_unambiguous_color, match_colors
from grounding.language.graph import CATEGORIES, NOT_VISUAL, ColorAttribute
from grounding.language.spacy_pipeline import Sentence
from grounding.language.tokenizer import Word, is_lexical

_WordRange = tuple[int, int]
"""The indices of the first and the last word, inclusive."""

# The head noun follows "of" after these: "a group of dogs", "the bigger of the dogs".
_PARTITIVES = lists.QUANTIFIERS | (lists.SELECTORS - lists.LOCATIONS)


@dataclass(frozen=True, eq=False)
class NounPhrase:
    """The words `first` to `last` of a sentence, inclusive. `head` is the index of the head word."""

    sentence: Sentence
    first: int
    last: int
    head: int
    category: str
    is_location: bool = False
    """Whether it names a location in the image, such as "the left"."""
    parent: NounPhrase | None = None
    """For a possessor, the phrase that contains it: "a man's hat" is the parent of "a man"."""
    possessed_range: _WordRange | None = None
    """If it contains a possessor, the rest: "the ear" in "the ear of a dog", "handle" in "cup handle"."""

    @property
    def core_range(self) -> _WordRange:
        return self.possessed_range or (self.first, self.last)

    @property
    def description_range(self) -> _WordRange:
        """The words that describe the head: includes "red" in "a red car door", not in "a red car's door"."""
        first, last = self.core_range
        follows_possessive = first > self.first and _is_possessive_marker(self.sentence, first - 1)
        return first if follows_possessive else self.first, last

    @cached_property
    def noun_first(self) -> int:
        """The index of the head noun's first word, which precedes `head` in a compound."""
        return _find_noun_first(self.sentence, self.core_range[0], self.head)

    @cached_property
    def noun(self) -> str:
        return self.sentence.get_text(self.noun_first, self.head)

    @cached_property
    def standalone_colors(self) -> tuple[ColorAttribute, ...]:
        """The colors of a phrase that is only a color: "a man in [dark blue]", but not "an orange"."""
        words = self.sentence.words[: self.last + 1]
        has_determiner = words[self.first].text in ("the", "all")
        is_worn = self.first > 0 and words[self.first - 1].text in ("in", *lists.WEAR_VERBS)
        first = self.first + 1 if has_determiner else self.first
        colors, end = match_colors(words, first, allow_ambiguous=is_worn and not has_determiner)
        is_standalone = end == len(words) and (is_worn or is_unambiguous_color(words[-1].text))
        return tuple(colors) if is_standalone else ()

    @property
    def words(self) -> list[Word]:
        return self.sentence.words[self.first : self.last + 1]

    @property
    def head_word(self) -> Word:
        return self.sentence.words[self.head]

    @property
    def start(self) -> int:
        return self.sentence.words[self.first].start

    @property
    def end(self) -> int:
        return self.sentence.words[self.last].end

    @cached_property
    def is_plural(self) -> bool:
        return lexicon.is_plural(self.noun)

    @property
    def is_animate(self) -> bool:
        return self.category in ("people", "animals")

    @property
    def is_color(self) -> bool:
        return bool(self.standalone_colors)

    @property
    def is_visual(self) -> bool:
        return self.category != NOT_VISUAL

    @property
    def is_filler(self) -> bool:
        """Whether it is a word such as "who" or "there", which is a node only for a given span."""
        return self.first == self.last and self.head_word.text in lists.FILLERS

    @property
    def is_context(self) -> bool:
        """Whether it only helps to ground other phrases."""
        return self.is_location or self.parent is not None


def find_phrases(sentence: Sentence) -> list[NounPhrase]:
    """Return the phrases in order. Only a possessor overlaps another phrase: its preceding parent."""
    locations, prepositions = _find_locations(sentence)
    verbs = [(last + 1, last + 1) for _, last in locations if _is_verb_after_location(sentence, last + 1)]
    ranges = [(chunk.first, chunk.last) for chunk in sentence.chunks]
    for excluded in locations + prepositions + verbs:
        ranges = [remainder for word_range in ranges for remainder in _subtract_range(word_range, excluded)]
    phrases = [
        NounPhrase(sentence, first, last, _find_head(sentence, first, last), NOT_VISUAL, is_location=True)
        for first, last in locations
    ]
    for word_range in ranges:
        for first, last in _split_coordination(sentence, *word_range):
            if (of_index := _find_of_after_image_noun(sentence, first, last)) is not None:
                phrases.append(NounPhrase(sentence, first, of_index - 1, of_index - 1, NOT_VISUAL))
                first = of_index + 1
            if phrase := make_phrase(sentence, first, last):
                phrases += _extract_possessor(phrase)
    return sorted(phrases, key=lambda phrase: phrase.first)


def make_phrase(sentence: Sentence, first: int, last: int) -> NounPhrase | None:
    """Make a phrase without its leading and trailing punctuation. Return `None` if only articles remain."""
    texts = sentence.texts
    content_indices = [
        index
        for index in range(first, last + 1)
        if is_lexical(texts[index]) and texts[index] not in ("of", "and", "or", "but")
    ]
    if all(texts[index] in lists.ARTICLES for index in content_indices):
        return None
    first, last = content_indices[0], content_indices[-1]
    head = _find_head(sentence, first, last)
    return NounPhrase(sentence, first, last, head, _classify_phrase(sentence, first, last, head))


def _find_head(sentence: Sentence, first: int, last: int) -> int:
    """Return the index of "cup" in "a cup of tea", and of "people" in "a group of people"."""
    texts = sentence.texts
    for index in range(first + 1, last):
        if texts[index] == "of":
            if texts[index - 1] in _PARTITIVES:
                return _find_head(sentence, index + 1, last)
            last = index - 1
            break
    # "player 23", "player number 23", "book third from left"
    while last > first and (texts[last] in lists.ORDINALS or texts[last].isdigit()):
        last -= 1
        if last > first and texts[last] == "number":
            last -= 1
    return last


def _find_noun_first(sentence: Sentence, first: int, head: int) -> int:
    return head + 1 - lexicon.count_noun_words(sentence.texts[first : head + 1])


def _classify_phrase(sentence: Sentence, first: int, last: int, head: int) -> str:
    """Return one of `CATEGORIES`."""
    head_text, previous_text = sentence.texts[head], sentence.get_text(first - 1, first - 1)
    if head_text in lists.NEVER_VISUAL:
        return NOT_VISUAL
    if head_text == "camera":
        # "looks at the camera", but not "looks at a camera" or "holds the camera"
        is_faced = first > 1 and previous_text in lists.CAMERA_DIRECTION_WORDS
        is_viewpoint = is_faced and sentence.get_text(first, last) in ("the camera", "camera")
        return NOT_VISUAL if is_viewpoint else "other"
    if head_text == "orange" and previous_text not in ("in", "and", *lists.WEAR_VERBS):
        return "other"
    if head_text in ("person", "man", "woman", "guy", "girl", "boy", "lady"):
        return "people"
    if head_text == "ground":  # Flickr30k Entities labels it `notvisual`, but users request it.
        return "scene"
    if head_text in lists.IMAGE_NOUNS and _find_of_after_image_noun(sentence, first, last + 2) == last + 1:
        return NOT_VISUAL
    scores = sentence.category_probs[first : last + 1].sum(0) + sentence.category_probs[head]
    if head_text not in lists.MAYBE_NOT_VISUAL:
        scores[CATEGORIES.index(NOT_VISUAL)] = -1
    predicted = CATEGORIES[int(scores.argmax())]
    noun = sentence.get_text(_find_noun_first(sentence, first, head), head)
    # The chunker relies on the last word and the context, so it can classify "hot dog" as an animal or
    # "pangolin" as a person. "A statue of a lion" keeps the lion's category.
    needs_check = (
        predicted in ("people", "animals")
        and head_text not in lists.FUNCTION_WORDS
        and (head == last or lexicon.is_part(head_text))
    )
    if needs_check and not lexicon.may_have_category(noun, predicted):
        return lexicon.category(noun) or predicted
    return predicted


def _find_locations(sentence: Sentence) -> tuple[list[_WordRange], list[_WordRange]]:
    """Return the locations ("on [the far left]") and the spatial prepositions ("to [the left of] a dog")."""
    texts = sentence.texts
    locations, prepositions = [], []
    for first, last in _find_location_runs(texts):
        has_side = not lists.SIDES.isdisjoint(texts[first : last + 1])
        if first and (
            texts[first - 1] == "the" or (has_side and texts[first - 1] in lists.POSSESSIVE_PRONOUNS)
        ):
            first -= 1
        has_preposition = first > 0 and texts[first - 1] in lists.LOCATION_PREPOSITIONS
        if texts[last + 1 : last + 2] == ["of"]:
            noun_index = last + 3 if texts[last + 2 : last + 3] in (["the"], ["this"]) else last + 2
            is_frame = noun_index < len(texts) and texts[noun_index] in lists.FRAME_NOUNS
            if is_frame and _is_phrase_end(sentence, noun_index):
                locations.append((first, noun_index))  # "the left of the picture"
            elif (has_side and first > 0) or sentence.get_text(first - 1, last) in ("in front", "on top"):
                prepositions.append((first, last + 1))
        elif _is_phrase_end(sentence, last) and (has_preposition or _is_bare_location(sentence, first, last)):
            locations.append((first, last))
    return locations, prepositions


def _find_location_runs(texts: list[str]) -> list[_WordRange]:
    """Return maximal runs that name a location: "far left" and "right hand side", but not "right hand"."""
    runs = []
    first = 0
    for index, text in enumerate([*texts, ""]):
        if text not in lists.LOCATION_WORDS:
            if index > first and texts[index - 1] in lists.LOCATIONS:
                runs.append((first, index - 1))
            first = index + 1
    return runs


def _is_phrase_end(sentence: Sentence, index: int) -> bool:
    """Return true for "left" in "on the left smiles", and false for it in "on the left horse"."""
    if index + 1 == len(sentence.words):
        return True
    is_mid_chunk = any(chunk.first <= index < chunk.last for chunk in sentence.chunks)
    return (
        not is_mid_chunk
        or sentence.tags[index + 1] in ("IN", "DT")
        or _is_verb_after_location(sentence, index + 1)
    )


def _is_verb_after_location(sentence: Sentence, index: int) -> bool:
    """Return true for "smiles" in "the man on the left smiles", which is often tagged as a plural noun."""
    if index == len(sentence.words):
        return False
    if sentence.tags[index] in ("VBZ", "VBP"):
        return True
    has_verb = any(tag.startswith("VB") for tag in sentence.tags)
    return not has_verb and sentence.texts[index] in lists.NOUN_LIKE_VERBS


def _is_bare_location(sentence: Sentence, first: int, last: int) -> bool:
    """Accept "zebra far left" and "the background", but not "he left" or "her right side"."""
    texts = set(sentence.texts[first : last + 1])
    is_unambiguous = bool(texts & lists.UNAMBIGUOUS_LOCATIONS)
    chunk = next((chunk for chunk in sentence.chunks if chunk.first <= last <= chunk.last), None)
    if chunk is None:
        follows_chunk = any(other.last == first - 1 for other in sentence.chunks)
        return follows_chunk and last + 1 == len(sentence.words) and is_unambiguous
    if chunk.first >= first:
        is_possessed = bool(texts & lists.POSSESSIVE_PRONOUNS)
        return not is_possessed and (is_unambiguous or chunk.category == NOT_VISUAL)
    return sentence.texts[last] in (*lists.SIDES, "middle") and sentence.tags[first - 1].startswith("NN")


def _subtract_range(word_range: _WordRange, excluded: _WordRange) -> list[_WordRange]:
    left = word_range[0], min(word_range[1], excluded[0] - 1)
    right = max(word_range[0], excluded[1] + 1), word_range[1]
    return [(first, last) for first, last in (left, right) if first <= last]


def _split_coordination(sentence: Sentence, first: int, last: int) -> list[_WordRange]:
    """Split "a van , a taxi" at its second article. "a red , white flag" stays one phrase."""
    texts = sentence.texts
    is_negated = texts[first] == "no" or sentence.get_text(first - 1, first - 1) == "without"
    boundaries = [
        index
        for index in range(first + 1, last)
        if (texts[index] in lists.COORDINATORS and texts[index + 1] in lists.ARTICLES)
        or (texts[index] == "or" and sentence.tags[index - 1].startswith("NN") and is_negated)
    ]
    return [(left + 1, right - 1) for left, right in pairwise([first - 1, *boundaries, last + 1])]


def _find_of_after_image_noun(sentence: Sentence, first: int, last: int) -> int | None:
    """Return the index of "of" in "(takes) a photo of a dog", but `None` in "holds a photo of a dog"."""
    texts = sentence.texts
    if first and texts[first - 1] not in lists.CAPTURE_WORDS:
        return None
    for index in range(first + 1, min(last, len(texts))):
        if texts[index] == "of":
            return index if texts[index - 1] in lists.IMAGE_NOUNS else None
    return None


def _is_possessive_marker(sentence: Sentence, index: int) -> bool:
    text = sentence.texts[index]
    return text == "'s" or (text == "'" and sentence.tags[index] == "POS")


def _extract_possessor(phrase: NounPhrase) -> list[NounPhrase]:
    """Return the phrase, then any possessor: the dog in "a dog's ear", "the ear of a dog" or "a dog ear"."""
    sentence, first, last, head = phrase.sentence, phrase.first, phrase.last, phrase.head
    texts = sentence.texts
    markers = [index for index in range(first + 1, head) if _is_possessive_marker(sentence, index)]
    if markers:
        possessed_range, possessor_range = (markers[-1] + 1, last), (first, markers[-1] - 1)
    elif not lexicon.is_part(texts[head]):
        return [phrase]
    elif head + 1 < last and texts[head + 1] == "of":
        if texts[head + 2] not in lists.DETERMINERS and not lexicon.has_parts(texts[last]):
            return [phrase]  # "a head of lettuce"
        possessed_range, possessor_range = (first, head), (head + 2, last)
    elif head > first and lexicon.has_parts(texts[head - 1]):
        possessed_range, possessor_range = (head, last), (head - 1, head - 1)
    else:
        return [phrase]
    if (possessor := make_phrase(sentence, *possessor_range)) is None:
        return [phrase]
    # The chunker predicts one category for the whole phrase, so the possessor's comes from the lexicon.
    is_pronoun = possessor.head_word.text in lists.PRONOUNS
    category = "people" if is_pronoun else lexicon.category(possessor.noun) or "other"
    phrase = replace(phrase, possessed_range=possessed_range)
    if texts[head] in lists.SIDES:  # "to the man's left"
        phrase = replace(phrase, category=NOT_VISUAL, is_location=True)
    return [phrase, replace(possessor, category=category, parent=phrase)]
