"""Measures the activation statistics that OWL-ViT's int8 conversion needs. See docs/speed.md.

    python tools/calibrate_quantization.py flickr30k coco/instances_train.json [--images 320]

Images come from all datasets, and texts from the first.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from safetensors.torch import save_file
from torch import Tensor, nn

from grounding.backbones.owlvit.backbone import OwlViT, download_checkpoint
from grounding.backbones.owlvit.int8 import CALIBRATION_STATS_PATH, HEAD_INPUT_STATS_NAME
from grounding.backbones.owlvit.towers import load_torch_towers, wrap_module
from grounding.datasets.formats.example import Example
from grounding.datasets.loading import read_examples
from grounding.language.class_names import build_noun_query, normalize_text
from grounding.language.lexicon import common_nouns
from grounding.preprocessing.image import LazyImage, load_image

TEXT_BATCH_SIZE = 12
PHRASE_COUNT, NOUN_COUNT, CAPTION_COUNT = 900, 300, 40
CROP_PROBABILITY = 1 / 3
"""The fraction of images that are cropped like a tile of `closer`."""
GRAYSCALE_PROBABILITY = 0.1


class ActivationObserver:
    """Records per-channel statistics of the "vision" or the "text" tower with forward hooks."""

    def __init__(self, tower: Any, tower_name: str) -> None:
        self._tower_name = tower_name
        self._start_token_outputs: dict[str, Tensor] = {}
        self._call_counts = Counter[str]()
        self._sums: dict[str, Any] = defaultdict(float)
        """For each activation, the (3, D) sum over calls of its mean, maximum and minimum."""
        is_vision = tower_name == "vision"
        for index, layer in enumerate((tower.vit if is_vision else tower).encoder.layers):
            modules = dict(chain(layer.self_attn.named_children(), layer.mlp.named_children()))
            for name in ("q_proj", "out_proj", "fc1", "fc2"):
                modules[name].register_forward_pre_hook(partial(self._record_stats, f"{index}.{name}.in"))
            if is_vision:
                for name in ("q_proj", "k_proj"):
                    modules[name].register_forward_hook(partial(self._record_stats, f"{index}.{name}.out"))
            else:
                for name in ("k_proj", "v_proj"):
                    hook = partial(self._record_start_token, f"{index}.{name}.first")
                    modules[name].register_forward_hook(hook)
        if is_vision:
            tower.box_head.register_forward_pre_hook(partial(self._record_stats, HEAD_INPUT_STATS_NAME))

    def compute_stats(self) -> dict[str, Tensor]:
        stats = dict(self._start_token_outputs)
        for name, sums in self._sums.items():
            mean, maximum, minimum = sums / self._call_counts[name]
            stats[f"{name}.mean"] = mean.half()
            stats[f"{name}.peak"] = torch.maximum(maximum - mean, mean - minimum).half()
        return {f"{self._tower_name}.{name}": values for name, values in stats.items()}

    def _record_start_token(
        self, name: str, module: nn.Module, inputs: Sequence[Tensor], output: Tensor
    ) -> None:
        self._start_token_outputs[name] = output[0, 0].clone()

    def _record_stats(
        self, name: str, module: nn.Module, inputs: Sequence[Tensor], output: Tensor | None = None
    ) -> None:
        tokens = (inputs[0] if output is None else output)[0].float()
        if self._tower_name == "text":
            tokens = tokens[1:]  # The int8 graph does not run the start token.
        self._call_counts[name] += 1
        self._sums[name] += torch.stack([tokens.mean(0), tokens.amax(0), tokens.amin(0)])


def sample_texts(examples: Sequence[Example]) -> list[str]:
    phrases = {
        normalize_text(example.caption[label.start : label.end])
        for example in examples
        for label in example.labels
    }
    noun_queries = [build_noun_query(noun) for noun in common_nouns()]
    return [
        *random.sample(sorted(phrases), PHRASE_COUNT),
        *random.sample(noun_queries, NOUN_COUNT),
        *(example.caption for example in random.sample(examples, CAPTION_COUNT)),
    ]


def load_augmented_image(path: Path) -> LazyImage:
    image = load_image(path).decode()
    if random.random() < CROP_PROBABILITY:
        x, y = random.uniform(0, 0.5), random.uniform(0, 0.5)
        image = image.crop(tuple(np.array([x, y, x + 0.5, y + 0.5]) * np.tile(image.size, 2)))
    if random.random() < GRAYSCALE_PROBABILITY:
        image = image.convert("L").convert("RGB")
    return LazyImage(image)


def main(data: list[Path], images: int = 320) -> None:
    random.seed(0)
    datasets = [read_examples(path, "train") for path in data]
    device = torch.device("cpu")
    backbone = OwlViT(device, precision="float32")
    vision_tower, text_tower = load_torch_towers(download_checkpoint())
    vision_observer, text_observer = (
        ActivationObserver(vision_tower, "vision"),
        ActivationObserver(text_tower, "text"),
    )
    backbone.vision_tower = wrap_module(vision_tower, device, torch.bfloat16)
    backbone.text_tower = text_tower

    for texts in batched(sample_texts(datasets[0]), TEXT_BATCH_SIZE):
        backbone.embed_phrases(texts)
    paths_per_dataset = [
        random.sample(sorted({example.image for example in examples}), images // len(datasets))
        for examples in datasets
    ]
    for path in chain.from_iterable(zip(*paths_per_dataset, strict=True)):
        backbone.encode_images([load_augmented_image(path)])
    save_file(vision_observer.compute_stats() | text_observer.compute_stats(), CALIBRATION_STATS_PATH)


if __name__ == "__main__":
    typer.run(main)
