"""Few-shot accuracy of `Grounder.teach` on ten COCO classes under pseudoword names, with 1, 5 and 20 shots.

python benchmarks/teaching.py coco/instances_train.json coco/instances_val.json

The classes are every eighth of COCO's list. The support images are sampled from the full-size images of the
first file. The second may be the same file: a word is never evaluated on its support images, nor on the
background images that ship with the package.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from itertools import chain, product
from pathlib import Path
from random import Random
from statistics import mean
from typing import Annotated, NamedTuple

import torch
import typer
from tqdm import tqdm

from grounding import Grounder, Phrase, Request
from grounding.backbones.base import ImageEmbedding
from grounding.datasets.feature_cache import ImageFeatureCache
from grounding.datasets.loading import read_examples
from grounding.datasets.samples import ImageSample, parse_class_names
from grounding.few_shot.background import load_background
from grounding.language.lexicon import add_article
from grounding.preprocessing.image import LazyImage, load_image, read_image_size
from grounding.result import Box
from grounding.utils.boxes import box_iou

SHOT_COUNTS = (1, 5, 20)
ZERO_SHOT = 0
"""The shot count of the baseline, which uses the class's real name."""
CONTROL_CAPTIONS = ("a man on the left holds a red cup", "two people without hats", "chair, dog")

type Outcomes = dict[tuple[str, int], dict[str, list[bool]]]
"""One boolean for each image, by (method, shot count) and class name. The method is `ground` or `detect`."""


class Query(NamedTuple):
    class_name: str
    shot_count: int
    word: str
    support_image_names: list[str]


def use_feature_cache(grounder: Grounder) -> None:
    """Share the disk cache of `train` and `evaluate`. Each image's name must be its path."""
    cache = ImageFeatureCache(copy(grounder.backbone))

    def encode_images(images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        return [cache[Path(image.name), False] for image in images]

    grounder.backbone.encode_images = encode_images


def get_image_path(sample: ImageSample) -> Path:
    return sample.view[0]


def load_sample_image(sample: ImageSample) -> LazyImage:
    path = get_image_path(sample)
    return LazyImage(load_image(path).content, str(path))


def read_samples(path: Path) -> list[ImageSample]:
    examples = sorted(read_examples(path), key=lambda example: example.image.name)
    return [
        ImageSample((example.image, False), (), inventory=example)
        for example in examples
        if max(read_image_size(example.image)) > 256
    ]


def is_correct(phrase: Phrase, boxes: list[Box]) -> bool:
    """Return whether `phrase` is found, and its top box matches one of `boxes`."""
    return phrase.found and bool(box_iou(torch.tensor(phrase.boxes[0]), torch.tensor(boxes)).max() > 0.5)


def teach_words(
    grounder: Grounder, samples: list[ImageSample], class_names: Sequence[str], draw_count: int
) -> tuple[Grounder, list[Query], dict[int, float]]:
    """Return the taught model, the queries, and the maximum CPU seconds for each shot count."""
    queries, max_seconds = [], dict.fromkeys(SHOT_COUNTS, 0.0)
    for class_index, class_name in enumerate(class_names):
        positives = [sample for sample in samples if class_name in sample.instances]
        queries.append(Query(class_name, ZERO_SHOT, class_name, []))
        for draw, shot_count in product(range(draw_count), SHOT_COUNTS):
            generator = Random(f"{class_name} {draw}")
            support_set = generator.sample(positives, min(len(positives), SHOT_COUNTS[-1]))[:shot_count]
            examples = [(load_sample_image(sample), sample.instances[class_name]) for sample in support_set]
            word, start = f"zorp {class_index}.{draw}.{shot_count}", time.process_time()
            grounder = grounder.teach(word, examples)
            max_seconds[shot_count] = max(max_seconds[shot_count], time.process_time() - start)
            image_names = [get_image_path(sample).name for sample in support_set]
            queries.append(Query(class_name, shot_count, word, image_names))
    return grounder, queries, max_seconds


def assign_queries(
    queries: list[Query], samples: list[ImageSample], class_names: Sequence[str], max_image_count: int
) -> dict[ImageSample, list[Query]]:
    """Give each class's queries up to `max_image_count` positive images, and as many negative ones."""
    queries_by_sample = defaultdict(list)
    for class_name, is_present in product(class_names, (True, False)):
        matching_samples = [sample for sample in samples if (class_name in sample.instances) is is_present]
        for sample in matching_samples[:max_image_count]:
            image_name = get_image_path(sample).name
            queries_by_sample[sample] += [
                query
                for query in queries
                if query.class_name == class_name and image_name not in query.support_image_names
            ]
    return queries_by_sample


def run_queries(
    grounder: Grounder, queries_by_sample: dict[ImageSample, list[Query]]
) -> tuple[Outcomes, Outcomes]:
    """Return the hits on positive images, and the false positives on negative images."""
    hits: Outcomes = defaultdict(lambda: defaultdict(list))
    false_positives: Outcomes = defaultdict(lambda: defaultdict(list))
    for sample, queries in tqdm(queries_by_sample.items(), disable=None):
        image, words, instances = (
            load_sample_image(sample),
            [query.word for query in queries],
            sample.instances,
        )
        results = grounder.ground_many(Request(image, add_article(word)) for word in words)
        phrases_by_method = {
            "ground": [result.phrases[0] for result in results],
            "detect": grounder.detect(image, words).phrases,
        }
        for method, phrases in phrases_by_method.items():
            for query, phrase in zip(queries, phrases, strict=True):
                key, class_name = (method, query.shot_count), query.class_name
                if class_name in instances:
                    hits[key][class_name].append(is_correct(phrase, instances[class_name]))
                else:
                    false_positives[key][class_name].append(phrase.found)
    return hits, false_positives


def print_table(hits: Outcomes, false_positives: Outcomes, class_names: Sequence[str]) -> None:
    print("Percent of images. A class's column is recall / false positive rate.\n")
    print(f"| Shots | Macro recall | Micro recall | False positive rate | {' | '.join(class_names)} |")
    for method, shot_count in product(("ground", "detect"), (*SHOT_COUNTS, ZERO_SHOT)):
        class_hits, class_errors = hits[method, shot_count], false_positives[method, shot_count]
        averages = (
            mean(map(mean, class_hits.values())),
            mean(chain(*class_hits.values())),
            mean(map(mean, class_errors.values())),
        )
        columns = [f"{method}, {shot_count or 'real name'}", *(f"{100 * value:.1f}" for value in averages)]
        columns += [
            f"{100 * mean(class_hits[name]):.0f} / {100 * mean(class_errors[name]):.0f}"
            if name in class_hits
            else ""
            for name in class_names
        ]
        print(f"| {' | '.join(columns)} |")
    positive_counts = [len(hits["ground", ZERO_SHOT].get(name, ())) for name in class_names]
    print("\nPositive images of each class:", *positive_counts)


def main(
    train_path: Path,
    evaluation_path: Path,
    model: str | None = None,
    draws: Annotated[int, typer.Option(min=1, help="Support sets for each class and shot count.")] = 2,
    max_images: Annotated[
        int, typer.Option(help="Positive images, and negative ones, for each class.")
    ] = 150,
) -> None:
    base_grounder = Grounder.load(model, "cpu")
    use_feature_cache(base_grounder)
    train_samples = read_samples(train_path)
    class_names = parse_class_names(train_samples[0].inventory.caption)[7::8]
    background_names = set(load_background().image_names)
    samples = [
        sample
        for sample in read_samples(evaluation_path)
        if get_image_path(sample).name not in background_names
    ]
    Random(0).shuffle(samples)

    grounder, queries, max_seconds = teach_words(base_grounder, train_samples, class_names, draws)
    hits, false_positives = run_queries(grounder, assign_queries(queries, samples, class_names, max_images))
    print_table(hits, false_positives, class_names)
    is_unchanged = all(
        base_grounder.ground(image, caption).to_dict() == grounder.ground(image, caption).to_dict()
        for image in map(load_sample_image, samples[:5])
        for caption in CONTROL_CAPTIONS
    )
    print("Captions without a taught word:", "identical" if is_unchanged else "DIFFERENT")
    timings = (f"{seconds:.2f} for {shot_count} shots" for shot_count, seconds in max_seconds.items())
    print("Maximum CPU seconds to teach:", "; ".join(timings))


if __name__ == "__main__":
    typer.run(main)
