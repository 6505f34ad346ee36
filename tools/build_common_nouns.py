"""Builds `grounding/language/data/common_nouns.txt`. Run it after `build_lexicon.py`. Needs `wordfreq`.

python tools/build_common_nouns.py flickr30k
"""

import math
import sys
from collections import Counter
from pathlib import Path

from wordfreq import zipf_frequency

from grounding.language import lexicon
from grounding.language.graph import COLOURS, NOT_VISUAL
from grounding.training.parser.samples import read_captions

# The number of nouns from each group. A noun belongs to the first group that matches it.
GROUP_QUOTAS = {
    "person": 90,
    "animal": 190,
    "body": 35,
    "clothing": 140,
    "vehicle": 95,
    "musical instrument": 30,
    "furniture": 40,
    "tableware": 22,
    "kitchen utensil": 15,
    "home appliance": 15,
    "sports equipment": 25,
    "game equipment": 25,
    "tool": 50,
    "container": 85,
    "electronic equipment": 15,
    "device": 150,
    "food": 210,
    "plant": 35,
    "structure": 80,
    "artifact": 150,
    "nature": 25,
}


def find_group(noun: str) -> str | None:
    """Return the first group that is the noun's supersense, one of its tags or one of its hypernyms."""
    sense = lexicon.lookup_sense(lexicon.lookup_entry(noun).sense_ids[0])
    if sense.supersense == "place":
        return None
    for group in GROUP_QUOTAS:
        group_sense_ids = lexicon.lookup_entry(group).sense_ids[:1]
        is_hypernym = group != "nature" and not sense.hypernym_ids.isdisjoint(group_sense_ids)
        if group == sense.supersense or group in sense.tags or is_hypernym:
            return group
    return None


def score_noun(word: str, caption_count: int) -> float | None:
    """Score `word` by its frequency in captions and in general English, or return `None` to reject it."""
    entry, is_compound = lexicon.lookup_entry(word), " " in word
    if not entry.is_concrete or len(word) < 3 or lexicon.is_plural(word) or entry.adjective > entry.noun:
        return None
    if is_compound and word.split()[0] in COLOURS:  # In a caption, a "yellow jacket" is not a wasp.
        return None
    if caption_count < 3 and (is_compound or entry.verb > entry.noun or entry.adjective or entry.adverb):
        return None
    # A word that is common in text but rare in captions mostly has a non-visual sense.
    zipf, log_count = 3 if is_compound else zipf_frequency(word, "en"), math.log10(1 + caption_count)
    if zipf >= 3.8 + 0.7 * log_count + (0.3 if caption_count else 0):
        return None
    return log_count + 0.4 * min(zipf, 4)


def main(flickr_directory: Path) -> None:
    caption_counts = Counter(
        lexicon.get_head_noun(caption[mention.start : mention.end])
        for caption, mentions in read_captions(flickr_directory, "train")
        for mention in mentions
        if NOT_VISUAL not in mention.types
    )
    scores = {}
    for word in lexicon.load_table("words"):
        if (score := score_noun(word, caption_counts[word])) is not None:
            scores[word] = score
    remaining_quotas = dict(GROUP_QUOTAS)
    nouns = []
    for word in sorted(scores, key=lambda word: -scores[word]):
        if (group := find_group(word)) and remaining_quotas[group]:
            remaining_quotas[group] -= 1
            nouns.append(word)
    (lexicon.DATA_DIRECTORY / "common_nouns.txt").write_text("\n".join(sorted(nouns)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
