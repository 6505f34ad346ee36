"""Finds color attributes in text. The color names are in `data/colors.txt`. Needs no spaCy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

from grounding.language import lexicon
from grounding.language import word_lists as lists
from grounding.language.graph import COLOURS, ColorAttribute
from grounding.language.lexicon import MAX_COMPOUND_WORDS, compound
from grounding.language.tokenizer import Word, is_lexical, split_words

_TONES = lists.make_word_set("dark light pale bright deep neon vivid pastel darker lighter")
# These modify only specific colors: "sky blue", but not "a sky red at dusk".
_TONES_BY_COLOR = {
    "blue": ("sky", "baby", "royal", "powder"),
    "green": ("forest", "sea"),
    "pink": ("hot", "baby"),
    "black": ("jet",),
}
_COLOR_MARKERS = lists.make_word_set("colored coloured color colour painted")
_CONJUNCTIONS = lists.make_word_set("and & , / - or")
_FRUIT_PARTS = lists.make_word_set(
    "slice slices wedge wedges peel peels half halves segment segments rind fruit"
)
_PROPER_NAMES = {("red", "sox"), ("white", "sox"), ("red", "bull"), ("red", "cross"), ("green", "bay")}
_MAX_COLOR_WORDS = 5
_AMBIGUOUS_SUFFIX = "*"
"""In `data/colors.txt`, marks a color name that more often names an object."""


def colours_in(name: str) -> tuple[ColorAttribute, ...]:
    """Return the colors of a class name such as "red cup". Their spans index `name`."""
    words = split_words(name)
    terminators = lists.PREPOSITIONS | {"("}
    end = next((index for index, word in enumerate(words) if index and word.text in terminators), None)
    words = words[:end]
    while words and not is_lexical(words[-1].text):
        words.pop()
    return find_noun_colors(name, words, lexicon.category(name) or "other") if words else ()


def find_noun_colors(caption: str, words: Sequence[Word], category: str) -> tuple[ColorAttribute, ...]:
    """Return the colors that modify the last of `words`, a noun of `category`."""
    if category == "people":  # In "a white man" and "the red player", it is not the color of the box.
        return ()
    colors: list[ColorAttribute] = []
    first, modifiers = 0, words[:-1]
    while first < len(modifiers):
        matched, end = match_colors(modifiers, first, allow_ambiguous=category == "clothing")
        if matched and _is_color_of_head(caption, words, end):
            colors += matched
        first = max(end, first + 1)
    return tuple(colors)


def match_colors(
    words: Sequence[Word], first: int, allow_ambiguous: bool = False
) -> tuple[list[ColorAttribute], int]:
    """Return the list of colors that starts at `words[first]`, and the index of the word after it.

    `allow_ambiguous` accepts names such as "olive", which more often name an object.
    """
    colors: list[ColorAttribute] = []
    end = index = first
    while (match := _match_color_term(words, index, allow_ambiguous or bool(colors))) is not None:
        matched, end = match
        if colors and words[index - 1].text == "or":
            matched = [_merge_alternatives([colors.pop(), *matched])]
        colors += matched
        index = end
        while index < len(words) and words[index].text in _CONJUNCTIONS:
            index += 1
    return colors, end


def is_unambiguous_color(text: str) -> bool:
    """Return whether the word can only be a color: "red", but not "orange" or "gold"."""
    return text != "orange" and (text in COLOURS or text == "gray")


def _match_color_term(
    words: Sequence[Word], first: int, allow_ambiguous: bool
) -> tuple[list[ColorAttribute], int] | None:
    """Match "dark blue", "reddish brown" or "red-colored". "black-and-white" is one term with two colors."""
    if first >= len(words) or not _may_start_color(words[first].text):
        return None
    pieces: list[str] = []
    word_indices: list[int] = []
    for word_index in range(first, min(first + _MAX_COLOR_WORDS, len(words))):
        for piece in _split_hyphens(words[word_index].text):
            pieces.append(piece)
            word_indices.append(word_index)
    pieces += ["", ""]  # Padding for the lookahead.

    def is_inside_word(index: int) -> bool:
        return index < len(word_indices) and word_indices[index] == word_indices[index - 1]

    is_negated = pieces[0] == "non"
    index = 1 if is_negated else 0
    while pieces[index] in _TONES or pieces[index] in _TONES_BY_COLOR.get(pieces[index + 1], ()):
        index += 1
    groups: list[list[str]] = [[]]
    while _lookup_shades(pieces[index]):
        if groups[-1] and not is_inside_word(index) and is_unambiguous_color(pieces[index - 1]):
            break  # "red white and blue"
        groups[-1].append(pieces[index])
        index += 1
        if pieces[index] == "and" and is_inside_word(index):
            groups.append([])
            index += 1
    has_marker = pieces[index] in _COLOR_MARKERS
    if has_marker:
        index += 1
    if not all(groups) or is_inside_word(index):  # "red-haired"
        return None
    if not (allow_ambiguous or has_marker) and groups[0][-1] + _AMBIGUOUS_SUFFIX in _load_color_names():
        return None
    last = word_indices[index - 1]
    span = words[first].start, words[last].end
    colors = [
        _merge_alternatives([ColorAttribute(span, _lookup_shades(name), is_negated) for name in group])
        for group in groups
    ]
    return colors, last + 1


@lru_cache(maxsize=2**12)
def _may_start_color(text: str) -> bool:
    piece = _split_hyphens(text)[0]
    is_tone = piece in _TONES or any(piece in tones for tones in _TONES_BY_COLOR.values())
    return is_tone or piece == "non" or bool(_lookup_shades(piece))


def _split_hyphens(text: str) -> list[str]:
    return [text] if text in _load_color_names() or text == "-" else text.split("-")


def _lookup_shades(text: str) -> tuple[str, ...]:
    forms = [text, text + _AMBIGUOUS_SUFFIX]
    if text.endswith("ish"):  # "greenish", "bluish", "reddish"
        stem = text.removesuffix("ish")
        forms += [stem, stem + "e", stem[:-1]]
    color_names = _load_color_names()
    return next((color_names[form] for form in forms if form in color_names), ())


def _merge_alternatives(colors: list[ColorAttribute]) -> ColorAttribute:
    """Return one attribute that any shade of `colors` satisfies."""
    shades = tuple(dict.fromkeys(shade for color in colors for shade in color.shades))
    return replace(colors[0], span=(colors[0].span[0], colors[-1].span[1]), shades=shades)


def _is_color_of_head(caption: str, words: Sequence[Word], color_end: int) -> bool:
    """Return whether the color that ends before `words[color_end]` modifies the last word."""
    color_word, next_word = words[color_end - 1], words[color_end]
    texts = [word.text for word in words[color_end - 1 : color_end + MAX_COMPOUND_WORDS + 1]]
    if compound(texts[:2]) or compound(texts[:3]) or (color_word.text, next_word.text) in _PROPER_NAMES:
        return False
    if color_word.text == "orange" and next_word.text in _FRUIT_PARTS:
        return False
    if color_end == len(words) - 1:
        return True
    is_title_case = caption[color_word.start : next_word.end].istitle() and caption[words[-1].start].islower()
    if is_title_case and not lexicon.lookup_entry(next_word.text).adjective:  # "a Blue Jays cap"
        return False
    # In "a blue eyed cat" and "a red roof house", it is the color of a part.
    stems = (next_word.text, next_word.text.removesuffix("ed"), next_word.text.removesuffix("d"))
    return compound(texts[1:]) is not None or not any(lexicon.is_part(stem) for stem in stems)


@cache
def _load_color_names() -> dict[str, tuple[str, ...]]:
    rows = (line.split(": ") for line in lexicon.read_data_lines("colors.txt"))
    return {name: tuple(shades.split()) for name, shades in rows}
