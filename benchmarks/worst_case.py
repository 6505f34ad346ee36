"""CPU seconds of the most expensive requests that the limits allow, and of the views of their results.

    OMP_NUM_THREADS=1 python benchmarks/worst_case.py [--match chain] [--closer] [--no-views]

Each request starts with its image encoded and with no phrase embedding cached. Encoding has its own row.
"""

import math
import time
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import typer
from PIL import Image
from views import IMAGE_PATH, VIEWS

from grounding import Grounder, GroundingError, Request, Result
from grounding.backbones.cache import get_embedding_cache
from grounding.language.class_names import MAX_NAME_CHARS, MAX_NAMES
from grounding.language.lexicon import common_nouns
from grounding.language.validation import MAX_CAPTION_CHARS, MAX_NORMALIZED_BYTES, MAX_PHRASES, MAX_RELATIONS
from grounding.postprocessing.merge import merge_results
from grounding.preprocessing.image import LazyImage, load_image

Case = Callable[[Grounder, LazyImage, bool], list[Result]]
"""Takes a model, an image and `closer`, and returns one result for each line of the request."""

MODELS = ("g3raphground", "lspn")
NOUNS = [noun for noun in common_nouns() if noun.isalpha()]
PEOPLE = ["man", "woman", "boy", "girl", "child", "skier", "chef", "nurse"]
MAX_SPAN_REPEATS = math.isqrt(MAX_RELATIONS)
"""This many spans on each of two related phrases reach the relation limit."""


def count_normalized_bytes(text: str) -> int:
    return len(unicodedata.normalize("NFKC", text).encode())


def repeat_to_limit(text: str, prefix: str = "", suffix: str = "") -> str:
    """Repeat `text` as often as the limits on characters and on normalized bytes allow."""
    count = min(
        (MAX_CAPTION_CHARS - len(prefix + suffix)) // len(text),
        (MAX_NORMALIZED_BYTES - count_normalized_bytes(prefix + suffix)) // count_normalized_bytes(text),
    )
    return prefix + text * count + suffix


def join_phrases(separator: str, nouns: Iterable[str], template: str = "a {}") -> str:
    return separator.join(template.format(noun) for noun in islice(cycle(nouns), MAX_PHRASES))


def make_caption_case(caption: str, spans: list[tuple[int, int]] | None = None) -> Case:
    return lambda grounder, image, closer: [grounder.ground(image, caption, spans, closer=closer)]


def make_lines_case(lines: list[str]) -> Case:
    """The app's independent phrases: each line is a caption with one span."""
    assert len("\n".join(lines)) <= MAX_CAPTION_CHARS
    return lambda grounder, image, closer: grounder.ground_many(
        [Request(image, line, [(0, len(line))]) for line in lines], closer=closer
    )


def make_names_case(names: list[str]) -> Case:
    return lambda grounder, image, closer: [grounder.detect(image, names, closer=closer)]


CHAIN = join_phrases(" next to ", ["man"])
MIXED_CHAIN = join_phrases(" next to ", NOUNS, "a tall red {}")[:MAX_CAPTION_CHARS]
SHORT_CHAIN = " next to ".join(["a man"] * (MAX_RELATIONS // MAX_PHRASES + 1))
"""Each span on its first phrase inherits a relation to every other phrase."""
MIXED_LIST = join_phrases(" and ", NOUNS, "a tall red {}")[:MAX_CAPTION_CHARS]
LONG_CHAIN = repeat_to_limit(" by a man", "a man")
REPEATED_COLORS = repeat_to_limit("big red ", "a ", "dog sleeps")
CASES: dict[str, Case] = {
    "Ordinary caption": make_caption_case("A woman in an orange suit next to a flag"),
    "Relation chain": make_caption_case(CHAIN),
    "Relation chain, distinct nouns": make_caption_case(MIXED_CHAIN),
    "Same category": make_caption_case(join_phrases(" and ", PEOPLE) + " stand"),
    "Same category, identical": make_caption_case(join_phrases(" and ", ["man"]) + " stand"),
    "Same category, plural": make_caption_case(join_phrases(" near ", ["men"], "twelve {}")),
    "Subjects times objects": make_caption_case(
        " and ".join(["a man"] * 64) + " hold " + " and ".join(["a cup"] * 64)
    ),
    "Spans, identical": make_caption_case(SHORT_CHAIN, [(0, len(SHORT_CHAIN))] * MAX_PHRASES),
    "Spans, overlapping": make_caption_case(
        MIXED_LIST, [(start, len(MIXED_LIST) - 3 * start) for start in range(MAX_PHRASES)]
    ),
    "Spans, among 444 phrases": make_caption_case(
        LONG_CHAIN, [(start, start + 5) for start in range(0, 27 * MAX_PHRASES, 27)]
    ),
    "Spans, repeated colors": make_caption_case(REPEATED_COLORS, [(0, len(REPEATED_COLORS))] * MAX_PHRASES),
    "Spans, most relations": make_caption_case("a man near a dog", [(0, 5), (11, 16)] * MAX_SPAN_REPEATS),
    "Lines, 128": make_lines_case([f"red {noun} by a man on a bed"[:30] for noun in NOUNS[:MAX_PHRASES]]),
    "Lines, 5 chains": make_lines_case([join_phrases(" by ", ["men"], "{}")[:798]] * 5),
    "One line": make_lines_case([LONG_CHAIN]),
    "Long caption, adjectives": make_caption_case(REPEATED_COLORS),
    "Long caption, compound noun": make_caption_case(repeat_to_limit("dog ", "a ", "sleeps")),
    "Long caption, verbs": make_caption_case(repeat_to_limit(" and runs", "a dog sits")),
    "Long caption, prepositions": make_caption_case(repeat_to_limit("on in ", "a dog ", "a bed")),
    "Long caption, punctuation": make_caption_case(repeat_to_limit(",", "a dog sits", " on a bed")),
    "Long caption, sentences": make_caption_case(repeat_to_limit(" Go.", "A dog sits on a bed.")),
    "Long caption, one word": make_caption_case(repeat_to_limit("xq")),
    "Long caption, emoji": make_caption_case(repeat_to_limit("🐕", "a dog near a ")),
    # NFKC expands U+FDFA to 18 characters, which are 33 bytes.
    "Long caption, most tokens": make_caption_case(repeat_to_limit("\ufdfa", "a dog near a ", " cup")),
    "Long caption, one long phrase of 128": make_caption_case(
        repeat_to_limit("🐕", "a big ", " man holds " + " and ".join(["a cup"] * (MAX_PHRASES - 1)))
    ),
    "Class list": make_names_case(list(common_nouns()[:MAX_NAMES])),
    "Class list, long names": make_names_case(
        [
            f"{f'red {noun} ' * MAX_NAME_CHARS:.{MAX_NAME_CHARS - 4}} cup"
            for noun in common_nouns()[:MAX_NAMES]
        ]
    ),
}


def measure_cpu_time[Value](function: Callable[[], Value]) -> tuple[Value, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def run_what_if(grounder: Grounder, results: list[Result]) -> list[Result]:
    return [
        grounder.what_if(result, cut=[(0, len(result.explanation.graph.nodes) - 1)]) for result in results
    ]


def find_slowest_view(result: Result) -> str:
    seconds = {}
    for title, view in VIEWS.items():
        with suppress(GroundingError):  # Not every result has every view.
            seconds[title] = measure_cpu_time(partial(view, result, result))[1]
    slowest = max(seconds, key=seconds.__getitem__)
    return f"{seconds[slowest]:.1f} ({slowest})"


def load_test_image(closer: bool) -> LazyImage:
    """A panorama needs the most tiles."""
    return load_image(Image.open(IMAGE_PATH).resize((12000, 1500)) if closer else IMAGE_PATH)


def main(match: str = "", closer: bool = False, views: bool = True) -> None:
    grounders, image = [Grounder.load(name, "cpu") for name in MODELS], load_test_image(closer)
    cache = get_embedding_cache(grounders[0].backbone)
    print("| CPU seconds | Model | Request | What-if | Slowest view |\n|---|---|---|---|---|")
    _, seconds = measure_cpu_time(partial(cache.encode_images, [image], closer))
    print(f"| Encoding | both | {seconds:.1f} | | |")
    if views:
        _, seconds = measure_cpu_time(partial(cache.compute_attention, image, closer))
        print(f"| Attention | both | | | {seconds:.1f} |")
    for title, case in CASES.items():
        if match.lower() not in title.lower():
            continue
        for grounder in grounders:
            cache._phrases.clear()
            results, request_seconds = measure_cpu_time(partial(case, grounder, image, closer))
            _, what_if_seconds = measure_cpu_time(partial(run_what_if, grounder, results))
            slowest = find_slowest_view(merge_results(results).with_threshold(0)) if views else ""
            print(
                f"| {title} | {grounder.name} | {request_seconds:.1f} | {what_if_seconds:.1f} | {slowest} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
