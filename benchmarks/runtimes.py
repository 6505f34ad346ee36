"""Measures how much predictions differ between the int8 and the float32 backbone, with parsed captions.

python benchmarks/runtimes.py FLICKR_DIRECTORY [--images 60]
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import typer

from grounding.backbones.cache import get_embedding_cache
from grounding.backbones.owlvit.backbone import OwlViT
from grounding.checkpoint import load_model, read_config, resolve_checkpoint
from grounding.datasets.loading import read_examples
from grounding.language.parser import Parser
from grounding.pipeline import Pipeline
from grounding.preprocessing.image import load_image
from grounding.result import Result
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.utils.boxes import box_iou

MIN_MATCH_IOU = 0.5


class PhraseDifference(NamedTuple):
    is_found_different: bool
    is_box_different: bool
    score_difference: float


def create_pipeline(backbone: OwlViT, model_name: str) -> Pipeline:
    directory = resolve_checkpoint(model_name)
    config = read_config(directory)
    model = load_model(directory, config, backbone)
    return Pipeline(backbone, get_embedding_cache(backbone), model, config.calibration)


def compare_results(first: Result, second: Result) -> Iterator[PhraseDifference]:
    for phrase, other_phrase, raw_phrase, other_raw_phrase in zip(
        first.phrases, second.phrases, first.raw_phrases, second.raw_phrases, strict=True
    ):
        is_box_different = (
            phrase.found
            and other_phrase.found
            and float(box_iou(torch.tensor(raw_phrase.box), torch.tensor(other_raw_phrase.box)))
            < MIN_MATCH_IOU
        )
        yield PhraseDifference(
            phrase.found != other_phrase.found, is_box_different, abs(phrase.score - other_phrase.score)
        )


def main(flickr: Path, images: int = 60) -> None:
    examples, parser = read_examples(flickr, "val"), Parser.load()
    backbones = [OwlViT(torch.device("cpu"), precision=precision) for precision in ("int8", "float32")]
    pipelines = {name: [create_pipeline(backbone, name) for backbone in backbones] for name in SHIPPED_MODELS}
    differences: dict[str, list[PhraseDifference]] = {name: [] for name in SHIPPED_MODELS}
    for path in list(dict.fromkeys(example.image for example in examples))[:images]:
        graphs = [parser.parse(example.caption) for example in examples if example.image == path]
        for name in SHIPPED_MODELS:
            int8_results, float32_results = (
                pipeline.run([load_image(path)] * len(graphs), graphs, name) for pipeline in pipelines[name]
            )
            for int8_result, float32_result in zip(int8_results, float32_results, strict=True):
                differences[name].extend(compare_results(int8_result, float32_result))
    print("| Model | Phrases | `found` differs | Box differs | Median score difference | 95th percentile |")
    print("|---" * 6 + "|")
    for name, rows in differences.items():
        found_rate, box_rate, _ = np.mean(rows, 0)
        median, p95 = np.percentile([row.score_difference for row in rows], [50, 95])
        print(f"| {name} | {len(rows)} | {found_rate:.1%} | {box_rate:.1%} | {median:.3f} | {p95:.3f} |")


if __name__ == "__main__":
    typer.run(main)
