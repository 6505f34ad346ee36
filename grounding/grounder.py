"""`Grounder`, the library's entry point: an image and a caption in, a `Result` out."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched, starmap
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load as deserialize_weights
from safetensors.torch import save as serialize_weights

from grounding.backbones.cache import get_embedding_cache
from grounding.backbones.registry import load_backbone
from grounding.checkpoint import (
    CheckpointConfig,
    check_taught_words,
    get_model_name,
    load_model,
    read_config,
    read_weights,
    resolve_checkpoint,
    save_taught_checkpoint,
)
from grounding.errors import GroundingError
from grounding.few_shot.fit import fit_word
from grounding.few_shot.support_set import LabeledImage, build_support_set
from grounding.language.class_names import build_names_graph, check_names
from grounding.language.graph import CaptionGraph
from grounding.language.parser import Parser
from grounding.language.taught import TaughtWord, check_word_name
from grounding.language.vocabulary import TaughtVocabulary
from grounding.modeling.config import Switch
from grounding.pipeline import FrameEncoder, Pipeline
from grounding.preprocessing.image import ImageSource, LazyImage, load_image
from grounding.preprocessing.video import DEFAULT_FRAME_RATE, VideoSource, is_image_iterable, load_video
from grounding.result import Result, check_threshold
from grounding.utils.device import resolve_device
from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)

DEFAULT_KEY_FRAME_INTERVAL = 0.4
"""In seconds. On two CPU cores, the key frames then take about as long as the video."""
_DETECTION_BATCH_SIZE = 16

Spans = Sequence[tuple[int, int]]
"""Half-open (start, end) character ranges of a caption."""


@dataclass(frozen=True)
class Request:
    """The arguments of one `Grounder.ground` call, for `Grounder.ground_many`."""

    image: ImageSource
    caption: str
    spans: Spans | None = None


@cache
def _load_default_parser() -> Parser:
    return Parser.load()


class Grounder:
    """A trained model with its backbone and parser. It is thread-safe and can be pickled."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        """Load the checkpoint in `directory`. `load` also takes a model's name or a Hub id."""
        config, weights = read_config(directory), serialize_weights(read_weights(directory))
        self._initialize(get_model_name(directory), config, weights, directory, device)

    def _initialize(
        self, name: str, config: CheckpointConfig, weights: bytes, directory: Path, device: torch.device
    ) -> None:
        """`weights` is kept for `save` and pickling. `directory` only appears in error messages."""
        self.name, self.config, self.device = name, config, device
        self._weights, self._directory = weights, directory
        # Loading the backbone mostly releases the GIL, so the parser loads in parallel.
        with log_duration(logger, "Loaded model '%s' on %s", name, device), ThreadPoolExecutor(1) as executor:
            parser = executor.submit(_load_default_parser)
            self.backbone = load_backbone(config.backbone, device)
            self._model = load_model(directory, config, self.backbone, deserialize_weights(weights))
            self._parser = parser.result()
        self._build_pipeline()

    def _build_pipeline(self) -> None:
        self._vocabulary = TaughtVocabulary(self.config.model.words)
        self._cache = get_embedding_cache(self.backbone)
        self._pipeline = Pipeline(
            self.backbone, self._cache, self._model, self.config.calibration, self.config.backbone
        )

    def __getstate__(self) -> tuple[Any, ...]:
        """The backbone and the parser are not pickled: the receiving process loads its own."""
        return self.name, self.config, self._weights, self._directory, self.device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        name, config, weights, directory, device = state
        self._initialize(name, config, weights, directory, resolve_device(device))

    def __copy__(self) -> "Grounder":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    @classmethod
    def load(cls, name: str | Path | None = None, device: str | torch.device = "auto") -> "Grounder":
        """`name` is "g3raphground", "lspn", a checkpoint directory or a Hub id; by default the best model."""
        return cls(resolve_checkpoint(name), resolve_device(device))

    @property
    def threshold(self) -> float:
        """The default threshold for a caption. It has a recall of 95% on the model's validation set."""
        return self.config.calibration.threshold

    @property
    def switches(self) -> dict[Switch, str]:
        """The components that `what_if` can disable, with their descriptions."""
        return self.config.model.graphs

    @property
    def words(self) -> tuple[TaughtWord, ...]:
        """The taught words."""
        return self.config.model.words

    def ground(
        self,
        image: ImageSource,
        caption: str,
        spans: Spans | None = None,
        threshold: float | None = None,
        closer: bool = False,
    ) -> Result:
        """Find the phrases of `caption` in `image`.

        `spans` replace the parser's phrases. A phrase is found if its score reaches `threshold`, so 0.0
        always gives a box. `closer` also encodes the image in tiles, for small objects.
        """
        return self.ground_many([Request(image, caption, spans)], threshold, closer)[0]

    def ground_many(
        self, requests: Iterable[Request], threshold: float | None = None, closer: bool = False
    ) -> list[Result]:
        """Run `ground` for each request in one forward pass. Each distinct image is encoded once."""
        threshold = None if threshold is None else check_threshold(threshold)
        requests = _check_items(requests, Request, "requests", "Request(image, caption)")
        images = [load_image(request.image) for request in requests]
        graphs = self._parse_captions([(request.caption, request.spans) for request in requests])
        return self._pipeline.run(images, graphs, self.name, threshold, closer) if requests else []

    def detect(
        self, image: ImageSource, names: Iterable[str], threshold: float | None = None, closer: bool = False
    ) -> Result:
        """Find every instance of each class name. Each name is one phrase, and is not parsed."""
        return self.detect_many([image], names, threshold, closer)[0]

    def detect_many(
        self,
        images: Iterable[ImageSource],
        names: Iterable[str],
        threshold: float | None = None,
        closer: bool = False,
    ) -> list[Result]:
        """Run `detect` on each image, in batches."""
        threshold = None if threshold is None else check_threshold(threshold)
        if not is_image_iterable(images):
            raise GroundingError(f"`images` must be a list of images, not one {type(images).__name__}.")
        graph, results = self._build_names_graph(names), []
        for batch in batched(map(load_image, images), _DETECTION_BATCH_SIZE):
            results += self._pipeline.run(
                batch, [graph] * len(batch), self.name, threshold, closer, as_class_names=True
            )
        return results

    def track(
        self,
        video: VideoSource,
        caption: str | Iterable[str],
        spans: Spans | None = None,
        threshold: float | None = None,
        closer: bool = False,
        *,
        key_frame_interval: float = DEFAULT_KEY_FRAME_INTERVAL,
        frame_rate: float = DEFAULT_FRAME_RATE,
    ) -> Iterator[Result]:
        """Yield a result for each frame of `video`, in which each box has its object's id.

        `video` is a path, or an iterable of images at `frame_rate` frames per second. `caption` is as for
        `ground`, or a list of names as for `detect`. The model runs every `key_frame_interval` seconds of
        video, and optical flow moves the boxes in between.
        """
        from grounding.postprocessing.tracking import TrackingConfig, track_video

        threshold = None if threshold is None else check_threshold(threshold)
        config = TrackingConfig(_check_positive(key_frame_interval, "key_frame_interval"))
        loaded_video = load_video(video, _check_positive(frame_rate, "frame_rate"))
        if isinstance(caption, str):
            graph = self._parse_captions([(caption, spans)])[0]
        elif spans is None:
            graph = self._build_names_graph(caption)
        else:
            raise GroundingError("`spans` needs a caption, not a list of names.")
        encoder = FrameEncoder(self.backbone)
        pipeline = Pipeline(
            self.backbone, encoder, self._model, self.config.calibration, self.config.backbone
        )

        def ground_image(image: LazyImage) -> Result:
            return pipeline.run(
                [image], [graph], self.name, threshold, closer, as_class_names=not isinstance(caption, str)
            )[0]

        return track_video(loaded_video, ground_image, config)

    def _parse_captions(self, captions: list[tuple[str, Spans | None]]) -> list[CaptionGraph]:
        return self._vocabulary.parse(captions, partial(starmap, self._parser.parse))

    def _build_names_graph(self, names: Iterable[str]) -> CaptionGraph:
        return build_names_graph(check_names(names), self._vocabulary.build_name_node)

    def teach(self, name: str, examples: Iterable[LabeledImage]) -> "Grounder":
        """Return a new `Grounder` that also knows the word `name`.

        Each example is an image with the box of every instance; without boxes it is a negative. The
        name's previous meaning is kept if it matches the boxes, and is replaced otherwise.
        """
        name = check_word_name(name)
        samples = build_support_set(examples, lambda image: self._cache.encode_images([image])[0])
        return self.with_words(
            [fit_word(name, samples, self._vocabulary.find_word(name), self._cache.embed_phrases)]
        )

    def with_words(self, words: Iterable[TaughtWord]) -> "Grounder":
        """Return a new `Grounder` that also knows `words`, which replace its words of the same names.

        A word suits any model on the same backbone. No weight is copied, no device is used, and no word
        enters a shared cache, so a server can add each visitor's words for one request.
        """
        words = _check_items(words, TaughtWord, "words", "words from `Grounder.words`")
        words = list(TaughtVocabulary([*self.words, *words]).words)
        check_taught_words(words, self.backbone)
        grounder = copy(self)
        grounder.config, grounder._model = self.config.with_words(words), copy(self._model)
        grounder._model.config = grounder.config.model
        grounder._build_pipeline()
        return grounder

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a checkpoint for `load` and `--model` to the directory `folder`. No device is used.

        Without `overwrite`, refuse a directory that holds another model, or a word that this one lacks.
        """
        save_taught_checkpoint(Path(folder).expanduser(), self.config, self._weights, overwrite)

    def what_if(
        self, result: Result, cut: Iterable[tuple[int, int]] = (), off: Iterable[Switch] = ()
    ) -> Result:
        """Recompute `result` without the edges between each pair in `cut`, and without the components `off`.

        The pairs index `result.explanation.graph.nodes`, which starts with `result.phrases`.
        """
        graph, cut, off = result.explanation.graph, list(cut), self.config.model.check_graphs(off)
        nodes = range(len(graph.nodes))
        if not all(isinstance(pair, Sequence) and len(pair) == 2 and set(pair) <= set(nodes) for pair in cut):
            raise GroundingError(f"A cut is a pair of phrase numbers from 0 to {nodes[-1]}.")
        as_class_names = bool(result.explanation.is_class_name.all())
        (changed,) = self._pipeline.run(
            [result.image], [graph], self.name, result.threshold, result.closer, cut, off, as_class_names
        )
        notes = [f"Cut between “{graph.nodes[a].text}” and “{graph.nodes[b].text}”." for a, b in cut]
        notes += [f"Switched off: {self.switches[name].partition(':')[0]}." for name in sorted(off)]
        return replace(changed, notes=(*changed.notes, *notes))


def _check_positive(value: float, parameter: str) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise GroundingError(f"`{parameter}` must be a positive number, not {value!r}.")
    return float(value)


def _check_items[Item](
    items: Iterable[Item], item_type: type[Item], parameter: str, expected: str
) -> list[Item]:
    """Return `items` as a list, or raise `GroundingError` if one is not an `item_type`."""
    if not isinstance(items, Iterable):
        raise GroundingError(f"`{parameter}` must be a list of {expected}, not {type(items).__name__}.")
    items = list(items)
    for index, item in enumerate(items):
        if not isinstance(item, item_type):
            raise GroundingError(
                f"`{parameter}` must be a list of {expected}, but item {index} is {type(item).__name__}."
            )
    return items
