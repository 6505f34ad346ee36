"""Splits a caption into lines, sentences and normalized words with their character offsets.

The spaCy pipeline sees only these words, so case, accents, quote styles, emoji and markup cannot change a
parse.
"""

import re
import unicodedata
from typing import NamedTuple

# Combining accents and the soft hyphen are part of a word.
_LETTER = r"(?:[^\W_]|[\u0300-\u036f\u00ad])"
_HTML_TAGS = "a|b|i|u|p|em|strong|span|div|img|script|style|code|mark|li|ul|ol|h[1-6]"
_TOKEN_PATTERN = re.compile(
    rf"""
      (?P<line_break>[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]|<br\s?/?>)
    | (?P<markup></?(?:{_HTML_TAGS})(?:\s[\w-]+=[^<>\n]{{0,200}})?/?>|&(?:nbsp|lt|gt|quot);)
    | (?:mrs?|ms|dr|st|mt|jr|vs)\.                     # St. Patrick
    | (?:[a-z]\.){{2,}}(?!{_LETTER})                   # U.S.
    | no\.(?=\s?\d)                                    # no. 7
    | w/(?:o(?:ut)?(?!{_LETTER}))?                     # w/ and w/o
    | \d+(?:[.,:]\d+)+                                 # 1,000
    | '(?:s|re|ve|ll|d|m)(?!{_LETTER})
    | n't(?!{_LETTER}) | {_LETTER}+?(?=n't(?!{_LETTER}))
    | {_LETTER}+(?:(?:-|'(?!(?:s|re|ve|ll|d|m)\b)){_LETTER}+)*   # dark-haired, o'clock
    | &amp; | \.+ | -+ | [,;:!?()"'&/#$%]
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PUNCTUATION_VARIANTS = {
    "'": "‘’‚‛ʼ´`′",
    '"': "“”„‟«»″",
    "-": "‐‑",
    ",": "，、|•·–—",
    ".": "…。",
    ";": "；",
    "(": "[{（",
    ")": "]}）",
}
# Maps one character to one character, which preserves offsets.
_ASCII_PUNCTUATION = str.maketrans(
    {variant: mark for mark, variants in _PUNCTUATION_VARIANTS.items() for variant in variants}
)
_SENTENCE_TERMINATORS = frozenset(".!?")
_ABBREVIATIONS = {"&amp;": "&", "no.": "number", "w/": "with", "w/o": "without", "w/out": "without"}
_MAX_WORD_CHARS = 40


class Word(NamedTuple):
    """A token. `text` is the normalized form of `caption[start:end]`."""

    text: str
    start: int
    end: int


def split_sentences(caption: str) -> list[list[list[Word]]]:
    """Return the words of each sentence of each line, without sentences that are only punctuation."""
    lines: list[list[list[Word]]] = [[[]]]
    for match in _TOKEN_PATTERN.finditer(caption.translate(_ASCII_PUNCTUATION)):
        if match["line_break"]:
            lines.append([[]])
        elif not match["markup"] and (text := _normalize_token(match[0])):
            sentence = lines[-1][-1]
            if sentence or text.isalnum() or len(text) > 1 or text in '"(#$':
                sentence.append(Word(text, match.start(), match.end()))
            if text in _SENTENCE_TERMINATORS:
                lines[-1].append([])
    lines = [[words for words in line if any(is_lexical(word.text) for word in words)] for line in lines]
    return [line for line in lines if line]


def split_words(caption: str) -> list[Word]:
    return [word for line in split_sentences(caption) for sentence in line for word in sentence]


def is_lexical(text: str) -> bool:
    """Return whether `text` has a letter or a digit, and so is not punctuation."""
    return text.isalnum() or any(character.isalnum() for character in text)


def _normalize_token(text: str) -> str:
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(character for character in decomposed if unicodedata.category(character)[0] in "LNP")
    text = text.casefold()
    if text[:1] in (".", "-"):
        return text[0]
    return _ABBREVIATIONS.get(text, text[:_MAX_WORD_CHARS])
