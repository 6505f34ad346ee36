"""Measures the localization and faithfulness of `Result.heatmap`.

    python benchmarks/heatmaps.py FLICKR_DIRECTORY [--images 60] [--split val] [--model lspn]

Localization is scored on the found phrases of a seeded sample of images, given their labeled spans.
Faithfulness is a deletion test on one phrase of each image: the top 10% of the map is filled with the
image's mean color, and the model runs again. The control is the same mask at a random offset.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import typer
from tqdm import tqdm

from grounding import Grounder, Request, Result
from grounding.datasets.formats.example import Example
from grounding.datasets.loading import read_labeled_examples
from grounding.evaluation.metrics import is_phrase_correct, make_proportion_metric
from grounding.result import Box
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.visualization.style import DEFAULT_VISUALIZATION_CONFIG

MASKED_FRACTION = 0.1
Measurements = Iterator[tuple[str, float]]
"""Pairs of a metric's name and one observation of it."""


def measure_localization(heatmap: np.ndarray, target_boxes: Sequence[Box]) -> Measurements:
    is_active = heatmap >= DEFAULT_VISUALIZATION_CONFIG.contour_level
    is_target = np.zeros(heatmap.shape, bool)
    for x1, y1, x2, y2 in np.round(target_boxes).astype(int).clip(0):
        is_target[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)] = True
    yield "peak inside a labeled box", is_target.flat[heatmap.argmax()]
    yield "random point inside a labeled box", is_target.mean()
    yield "at least 25% of the labeled area active", is_active[is_target].mean() >= 0.25
    yield "active area inside the labeled boxes", is_target[is_active].mean()


def measure_faithfulness(
    grounder: Grounder, result: Result, phrase_index: int, rng: np.random.Generator
) -> Measurements:
    heatmap, before = result.heatmap(phrase_index), result.phrases[phrase_index]
    top_mask = heatmap > np.quantile(heatmap, 1 - MASKED_FRACTION)
    random_mask = np.roll(top_mask, tuple(rng.integers(heatmap.shape)), (0, 1))
    spans = [(phrase.start, phrase.end) for phrase in result.phrases]
    for mask_name, mask in (("the top 10%", top_mask), ("a random 10%", random_mask)):
        pixels = np.array(result.image.decode())
        pixels[mask] = pixels.mean((0, 1))
        after = grounder.ground(pixels, result.caption, spans).phrases[phrase_index]
        yield f"score drop after masking {mask_name}", 1 - after.score / before.score
        yield f"box lost or moved after masking {mask_name}", not is_phrase_correct(after, [before.box])


def measure_image(grounder: Grounder, examples: Sequence[Example], rng: np.random.Generator) -> Measurements:
    """Measure `examples`, which are the captions of one image."""
    requests = [
        Request(example.image, example.caption, [(label.start, label.end) for label in example.labels])
        for example in examples
    ]
    found_phrases = [
        (result, index, label.boxes)
        for result, example in zip(grounder.ground_many(requests), examples, strict=True)
        for index, label in enumerate(example.labels)
        if label.boxes and result.phrases[index].found
    ]
    for result, index, target_boxes in found_phrases:
        yield from measure_localization(result.heatmap(index), target_boxes)
    if found_phrases:
        result, index, _ = found_phrases[rng.integers(len(found_phrases))]
        yield from measure_faithfulness(grounder, result, index, rng)


def main(data: Path, images: int = 60, split: str = "val", model: list[str] | None = None) -> None:
    examples_by_image = defaultdict(list)
    for example in read_labeled_examples(data, split, split):
        examples_by_image[example.image].append(example)
    paths, rng = sorted(examples_by_image), np.random.default_rng(0)
    grounders = [Grounder.load(name) for name in model or SHIPPED_MODELS]
    observations: dict[str, dict[str, list[tuple[Path, float]]]] = defaultdict(lambda: defaultdict(list))
    for path in tqdm([paths[index] for index in rng.permutation(len(paths))[:images]], disable=None):
        for grounder in grounders:
            for metric_name, value in measure_image(grounder, examples_by_image[path], rng):
                observations[grounder.name][metric_name].append((path, value))
    for model_name, metrics in observations.items():
        print(f"\n{model_name}, in percent, with 95% intervals")
        for metric_name, pairs in metrics.items():
            proportion = make_proportion_metric(metric_name, *zip(*pairs, strict=True))[metric_name]
            print(f"{metric_name:52}{proportion}")


if __name__ == "__main__":
    typer.run(main)
