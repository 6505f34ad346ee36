"""Language identification: detects captions that are clearly not English."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from grounding.language.lexicon import get_verb_lemmas, load_table, lookup_entry, singular
from grounding.language.tokenizer import split_words
from grounding.language.word_lists import FUNCTION_WORDS


@dataclass(frozen=True)
class LanguageIdConfig:
    foreign_score_threshold: int = 3
    """The score at which another language wins. A word scores at most 2, so one loanword never decides."""
    english_word_penalty: int = 2
    """Subtracted from a language's score for each English word that the language does not have."""
    min_english_words: int = 2
    """The English words that a caption needs if most of its letters are not Latin."""
    max_non_latin_fraction: float = 0.8
    """A caption with at least this fraction of non-Latin letters is not English."""


DEFAULT_LANGUAGE_ID_CONFIG = LanguageIdConfig()


def is_english(caption: str, config: LanguageIdConfig = DEFAULT_LANGUAGE_ID_CONFIG) -> bool:
    """Return false for other scripts, common Latin-script languages and text without words."""
    words = [word.text for word in split_words(caption) if word.text[0].isalnum()]
    if not words:
        return False
    letters = [character for word in words for character in word if character.isalpha()]
    non_latin_count = sum(not unicodedata.name(letter, "").startswith("LATIN") for letter in letters)
    tokens = [token for word in _drop_loanwords(words) for token in re.split("['-]", word) if token.isalpha()]
    unique_tokens = set(tokens)
    english_tokens = set(filter(_is_english_word, unique_tokens))
    if 2 * non_latin_count > len(letters):
        # "A sign that says 欢迎光临" is English.
        has_english_words = len(english_tokens) >= config.min_english_words
        return has_english_words and non_latin_count < config.max_non_latin_fraction * len(letters)
    if english_tokens == unique_tokens:
        return True
    # An English last word counts twice, as it is often the head noun: "a dia de los muertos mask".
    scored_tokens = [*unique_tokens, *english_tokens.intersection(tokens[-1:])]
    scores: Counter[str] = Counter()
    total_penalty = 0
    for token in scored_tokens:
        penalty = config.english_word_penalty if token in english_tokens else 0
        total_penalty += penalty
        for label in load_table("foreign_words").get(token, "").split():  # "es2" scores 2 for Spanish.
            scores[label[:-1]] += int(label[-1]) + penalty
    return max(scores.values(), default=0) - total_penalty < config.foreign_score_threshold


def _drop_loanwords(words: list[str]) -> list[str]:
    """Remove the expressions that WordNet lists whole: "cafe au lait", "tutti-frutti"."""
    dropped = {index for index, word in enumerate(words) if not word.isalpha() and any(lookup_entry(word))}
    for length in (2, 3):
        for first in range(len(words) - length + 1):
            ngram = words[first : first + length]
            if not all(map(_is_english_word, ngram)) and any(lookup_entry(" ".join(ngram))):
                dropped.update(range(first, first + length))
    return [word for index, word in enumerate(words) if index not in dropped]


def _is_english_word(word: str) -> bool:
    return word in FUNCTION_WORDS or any(
        any(lookup_entry(lemma)) for lemma in (singular(word), *get_verb_lemmas(word))
    )
