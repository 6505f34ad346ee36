"""Parses examples, groups them by image into samples, and fills the feature caches."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from grounding.backbones.base import Backbone
from grounding.datasets.feature_cache import ImageFeatureCache, ImageView, TextFeatureCache
from grounding.datasets.formats.example import Example, Label
from grounding.language.class_names import normalize_text
from grounding.language.graph import CaptionGraph, Node
from grounding.language.parser import Parser
from grounding.language.vocabulary import ParseRequest
from grounding.preprocessing.queries import QueryBuilder
from grounding.result import Box
from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)

_ENCODE_BATCH_SIZE = 16
_MIN_SENTENCES = 3


@dataclass(frozen=True, slots=True)
class ParsedExample:
    """An example with its graph, whose first nodes correspond to the example's labels."""

    example: Example
    graph: CaptionGraph

    def iter_boxed_labels(self) -> Iterator[tuple[int, Node, Label]]:
        """Yield the node index, the node and the label for each label that has boxes."""
        for index, (node, label) in enumerate(zip(self.graph.nodes, self.example.labels, strict=False)):
            if label.boxes:
                yield index, node, label


@dataclass(frozen=True, slots=True)
class ImageSample:
    """One image with its captions. Boxes are in the file's coordinates, even if `view` is mirrored."""

    view: ImageView
    examples: tuple[ParsedExample, ...]
    synthetic_examples: tuple[ParsedExample, ...] = ()
    """Each training step draws a few of these."""
    inventory: Example | None = None
    """Exhaustive detection labels for a list of classes."""

    @property
    def instances(self) -> dict[str, list[Box]]:
        """The boxes of each class of the inventory that has any."""
        if self.inventory is None:
            return {}
        caption, labels = self.inventory.caption, self.inventory.labels
        return {
            normalize_text(caption[label.start : label.end]): list(label.boxes)
            for label in labels
            if label.boxes
        }

    @property
    def absent_names(self) -> list[str]:
        """The classes of the inventory that the image does not contain."""
        if self.inventory is None:
            return []
        caption = self.inventory.caption
        present_names = {normalize_text(caption[start:end]) for start, end in self.inventory.spans}
        return [name for name in parse_class_names(caption) if name not in present_names]

    @property
    def has_sentences(self) -> bool:
        """Whether enough full sentences describe the image that an unmentioned object is likely absent."""
        graphs = (parsed.graph for parsed in self.examples)
        count = sum(graph.nodes[0].text != graph.caption and "\n" not in graph.caption for graph in graphs)
        return count >= _MIN_SENTENCES


@lru_cache(maxsize=16)
def parse_class_names(caption: str) -> tuple[str, ...]:
    """Return the distinct, normalized class names in an inventory's caption."""
    return tuple(dict.fromkeys(map(normalize_text, caption.split("\n"))))


def normalize_target_boxes(boxes: Sequence[Box], size: tuple[int, int], mirrored: bool) -> Tensor:
    """Convert pixel `boxes` to an (N, 4) tensor in [0, 1], flipped horizontally if `mirrored`."""
    width, height = size
    normalized = [(x1 / width, y1 / height, x2 / width, y2 / height) for x1, y1, x2, y2 in boxes]
    if mirrored:
        normalized = [(1 - x2, y1, 1 - x1, y2) for x1, y1, x2, y2 in normalized]
    return torch.tensor(normalized).view(-1, 4)


class SampleBuilder:
    """Builds `ImageSample`s, running the parser and the backbone once for each distinct input."""

    def __init__(self, backbone: Backbone, query_builder: QueryBuilder) -> None:
        self.backbone, self.query_builder = backbone, query_builder
        self.image_cache = ImageFeatureCache(backbone)
        self.text_cache = TextFeatureCache(backbone, Parser.load(), query_builder)

    def parse_examples(self, examples: Sequence[Example]) -> list[ParsedExample]:
        """Parse each caption with its labels' spans as the phrases."""
        graphs = self.parse_captions([(example.caption, example.spans) for example in examples])
        return [ParsedExample(example, graph) for example, graph in zip(examples, graphs, strict=True)]

    def parse_without_spans(self, examples: Sequence[Example]) -> list[ParsedExample | None]:
        """Let the parser find the phrases. Give `None` where they do not match the labels one to one."""
        graphs = self.parse_captions([(example.caption, None) for example in examples])
        return [
            ParsedExample(example, graph) if _are_phrases_aligned(example, graph) else None
            for example, graph in zip(examples, graphs, strict=True)
        ]

    def parse_captions(self, requests: Sequence[ParseRequest]) -> list[CaptionGraph]:
        """Parse (caption, spans) pairs, and cache the embeddings of their text queries."""
        graphs = self.text_cache.parse(requests)
        self.text_cache.add(text for graph in graphs for text in self.query_builder.list_texts(graph))
        return graphs

    def build_samples(self, examples: Iterable[Example], mirrored: bool = False) -> list[ImageSample]:
        """Run `group_by_image`, and encode the images."""
        samples = self.group_by_image(examples, mirrored)
        self.encode_images([sample.view for sample in samples])
        return samples

    def group_by_image(self, examples: Iterable[Example], mirrored: bool = False) -> list[ImageSample]:
        """Return one sample for each image, in order of first occurrence."""
        examples = list(examples)
        parsed_by_image: dict[Path, list[ParsedExample]] = defaultdict(list)
        for parsed in self.parse_examples([example for example in examples if not example.inventory]):
            parsed_by_image[parsed.example.image].append(parsed)
        inventories = {example.image: example for example in examples if example.inventory}
        return [
            ImageSample((image, mirrored), tuple(parsed_by_image[image]), inventory=inventories.get(image))
            for image in dict.fromkeys(example.image for example in examples)
        ]

    def encode_images(self, views: Sequence[ImageView]) -> None:
        """Add `views` to the image feature cache."""
        with (
            log_duration(logger, "Cached the features of %d images", len(views)),
            tqdm(desc="Encoding images", total=len(views), delay=2, leave=False, disable=None) as progress,
        ):
            for start in range(0, len(views), _ENCODE_BATCH_SIZE):
                batch = views[start : start + _ENCODE_BATCH_SIZE]
                self.image_cache.add(batch)
                progress.update(len(batch))


def _are_phrases_aligned(example: Example, graph: CaptionGraph) -> bool:
    return graph.asked == len(example.labels) and all(
        node.start < label.end and label.start < node.end
        for node, label in zip(graph.nodes, example.labels, strict=False)
    )
