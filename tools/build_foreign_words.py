"""Builds the word scores that `english.py` reads. Run it after `build_lexicon.py`.

pip install wordfreq
python tools/build_foreign_words.py
"""

from collections import defaultdict

from wordfreq import iter_wordlist, zipf_frequency

from grounding.language.lexicon import write_table
from grounding.language.tokenizer import split_words

LANGUAGES = "ca cs da de es fi fil fr hu id it nb nl pl pt ro sv tr vi"
# On the Zipf scale, 3 is once in a million words and each step is a factor of 10.
MIN_FOREIGN_ZIPF = 4.0
MIN_ENGLISH_ZIPF = 2.9


def score_word(foreign_zipf: float, english_zipf: float) -> int:
    """Return 1 if the word is 100 times rarer in English, 2 if English also lacks it, and otherwise 0."""
    if foreign_zipf < english_zipf + 2:
        return 0
    return 2 if english_zipf < MIN_ENGLISH_ZIPF else 1


def main() -> None:
    scores: dict[str, dict[str, int]] = defaultdict(dict)
    for language in LANGUAGES.split():
        for word in iter_wordlist(language):
            foreign_zipf = zipf_frequency(word, language)
            if foreign_zipf < MIN_FOREIGN_ZIPF:
                break
            tokens = split_words(word)
            if not word.isalpha() or len(tokens) != 1:
                continue
            text = tokens[0].text  # Normalized as in the parser, without accents.
            english_zipf = max(zipf_frequency(text, "en"), zipf_frequency(word, "en"))
            if foreign_zipf > english_zipf - 0.7:
                scores[text].setdefault(language, score_word(foreign_zipf, english_zipf))
    rows = [
        word + "\t" + " ".join(f"{language}{score}" for language, score in language_scores.items())
        for word, language_scores in sorted(scores.items())
    ]
    write_table("foreign_words", rows)


if __name__ == "__main__":
    main()
