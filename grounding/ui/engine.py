"""`InferenceEngine` runs the models for the page and the API. It keeps no state of any client."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_HUB_CACHE

from grounding.checkpoint import check_taught_words, is_same_backbone
from grounding.errors import GroundingError
from grounding.grounder import Grounder, Request
from grounding.language.class_names import check_names
from grounding.modeling.config import Switch
from grounding.postprocessing.merge import merge_results
from grounding.preprocessing.image import LazyImage, load_image
from grounding.result import Box, Result
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.ui.model_registry import ModelRegistry
from grounding.ui.scheduler import Scheduler
from grounding.ui.schemas import StoredWord
from grounding.ui.zerogpu import ZeroGPUEncoder
from grounding.utils.device import ON_ZEROGPU, resolve_device

_Examples = Sequence[tuple[LazyImage, Sequence[Box]]]


class Edge(NamedTuple):
    """Two nodes that exchange messages, in the graph of `ModelRun.parts[part_index]`."""

    part_index: int
    subject: int
    object: int
    text: str | None
    """The relation's words, or `None` for an edge between phrases of the same category."""


@dataclass(frozen=True)
class ModelRun:
    """One model's output for one request."""

    model: str
    parts: Sequence[Result]
    """One result for a caption, or one for each independent line."""
    seconds: float
    words: Sequence[StoredWord]
    used_zerogpu: bool = False
    """Whether `seconds` includes a ZeroGPU run that encoded the image."""

    @cached_property
    def result(self) -> Result:
        return merge_results(self.parts)

    @cached_property
    def edges(self) -> list[Edge]:
        """The edges that a what-if can cut: the relations, and LSPN's same-category edges."""
        edges = []
        for index, part in enumerate(self.parts):
            relations, propagation = part.explanation.graph.relations, part.explanation.propagation
            edges += [Edge(index, edge.subject, edge.object, edge.text) for edge in relations]
            related_pairs = {frozenset((edge.subject, edge.object)) for edge in relations}
            for first, second in propagation.edges.tolist() if propagation else []:
                if frozenset((first, second)) not in related_pairs:
                    edges.append(Edge(index, first, second, None))
        return edges


class InferenceEngine:
    """Thread-safe. The models load in the background, so that the server can listen meanwhile."""

    def __init__(self, extra_models: Sequence[str] = (), device: str = "auto") -> None:
        """`extra_models` are checkpoint directories or Hub ids, offered after the shipped models."""
        self.device = resolve_device("cpu" if ON_ZEROGPU else device)
        self.scheduler = Scheduler()
        self._zerogpu = ZeroGPUEncoder() if ON_ZEROGPU else None
        self._start_time = time.time() - 2  # File timestamps are coarser than the clock.
        self._registry = ModelRegistry(extra_models, self.device)
        self.initial_model = self._registry.initial_model
        self._initial_load = self.scheduler.submit_load(self._registry.load_all_models)

    @property
    def titles(self) -> Mapping[str, str]:
        """Each model's display title, by its name."""
        return self._registry.titles

    @property
    def is_loading(self) -> bool:
        """Whether the initial load of all models is still running."""
        return not self._initial_load.done()

    @property
    def loaded_models(self) -> list[str]:
        return [model for model in self.titles if model in self._registry.grounders]

    def get_grounder(self, model: str, words: Sequence[StoredWord] = ()) -> Grounder:
        """Return a loaded model. With `words`, it is a copy, and the shared model is unchanged."""
        grounder = self._registry.grounders[model]
        if not words:
            return grounder
        taught = grounder.with_words(stored.word for stored in words)
        taught.name = f"{grounder.name}, taught"
        return taught

    def prepare_models(self, models: Sequence[str], words: Sequence[StoredWord] = ()) -> None:
        """Load `models` if needed. Raise `GroundingError` unless each is offered and accepts `words`."""
        self._registry.check_names(models)
        for model in models:
            if model not in self._registry.grounders:
                self.scheduler.submit_load(partial(self._registry.load_model, model)).result()
            backbone = self.get_grounder(model).backbone
            for stored in words:
                if not is_same_backbone(stored.backbone, backbone):
                    raise GroundingError(
                        f"“{stored.word.name}” was taught to a model with another backbone than"
                        f" {self.titles[model]}: choose that model, or forget the word and teach it again."
                    )
            check_taught_words([stored.word for stored in words], backbone)

    def iter_loading_status(self) -> Iterator[str]:
        """Yield status messages until loading ends. Raise if no shipped model loaded; a request retries."""
        while wait([self._initial_load], timeout=0.5).not_done:
            if byte_count := _count_downloaded_bytes(self._start_time):
                yield f"Downloading the backbone, which happens once: {byte_count // 10**6} MB so far."
            else:
                yield "Loading the models. The first start also prepares the backbone for this machine."
        if not any(model in self._registry.grounders for model in SHIPPED_MODELS):
            self._initial_load.result()

    def ground(
        self,
        models: Sequence[str],
        requests: Sequence[Request],
        closer: bool = False,
        words: Sequence[StoredWord] = (),
        allow_zerogpu: bool = True,
    ) -> list[ModelRun]:
        """Run `Grounder.ground_many` with each of `models`."""
        self.prepare_models(models, words)
        start_time = time.perf_counter()
        images = [load_image(request.image) for request in requests]
        used_zerogpu = allow_zerogpu and self._prefetch_features(models[0], images, closer, requests)
        return self._run_models(
            models,
            words,
            lambda grounder: grounder.ground_many(requests, closer=closer),
            time.perf_counter() - start_time,
            used_zerogpu,
        )

    def detect(
        self,
        models: Sequence[str],
        image: LazyImage,
        class_names: Sequence[str],
        closer: bool = False,
        words: Sequence[StoredWord] = (),
        allow_zerogpu: bool = True,
    ) -> list[ModelRun]:
        """Run `Grounder.detect` with each of `models`."""
        class_names = check_names(class_names)
        self.prepare_models(models, words)
        start_time = time.perf_counter()
        used_zerogpu = allow_zerogpu and self._prefetch_features(models[0], [image], closer)
        return self._run_models(
            models,
            words,
            lambda grounder: [grounder.detect(image, class_names, closer=closer)],
            time.perf_counter() - start_time,
            used_zerogpu,
        )

    def teach(self, model: str, support_sets: Sequence[tuple[str, _Examples]]) -> list[StoredWord]:
        """Fit one word for each (name, examples) pair. The names come from `check_word_name`."""
        self.prepare_models([model])
        self._prefetch_features(model, [image for _, examples in support_sets for image, _ in examples])
        grounder = self.get_grounder(model)

        def fit_word(name: str, examples: _Examples) -> StoredWord:
            word = next(word for word in grounder.teach(name, examples).words if word.name == name)
            return StoredWord(word=word, backbone=grounder.backbone.identity)

        return self.scheduler.run_model(lambda: [fit_word(name, examples) for name, examples in support_sets])

    def what_if(self, run: ModelRun, cut: Collection[int], off: Collection[Switch]) -> Result:
        """Run `Grounder.what_if` on each affected part. `cut` holds indices into `run.edges`."""
        self.get_grounder(run.model).config.model.check_graphs(off)
        cut_pairs: list[list[tuple[int, int]]] = [[] for _ in run.parts]
        for index, edge in enumerate(run.edges):
            if index in cut:
                cut_pairs[edge.part_index].append((edge.subject, edge.object))
        if not (off or any(cut_pairs)):
            return run.result

        def recompute_parts() -> list[Result]:
            grounder = self.get_grounder(run.model, run.words)
            return [
                grounder.what_if(part, pairs, off) if pairs or off else part
                for part, pairs in zip(run.parts, cut_pairs, strict=True)
            ]

        return merge_results(self.scheduler.run_model(recompute_parts))

    def _prefetch_features(
        self, model: str, images: Sequence[LazyImage], closer: bool = False, requests: Sequence[Request] = ()
    ) -> bool:
        """Wait for ZeroGPU in the caller's thread, so that the model thread keeps serving other requests."""
        if self._zerogpu is None:
            return False
        return self._zerogpu.prefetch_features(self.get_grounder(model).backbone, images, closer, requests)

    def _run_models(
        self,
        models: Sequence[str],
        words: Sequence[StoredWord],
        predict: Callable[[Grounder], list[Result]],
        prefetch_seconds: float,
        used_zerogpu: bool,
    ) -> list[ModelRun]:
        """Time `predict` for each model. The prefetch is attributed to the first."""

        def run_model(model: str) -> ModelRun:
            start_time = time.perf_counter()
            parts = predict(self.get_grounder(model, words))
            return ModelRun(model, parts, time.perf_counter() - start_time, words)

        first, *others = self.scheduler.run_model(lambda: list(map(run_model, models)))
        return [replace(first, seconds=first.seconds + prefetch_seconds, used_zerogpu=used_zerogpu), *others]


def _count_downloaded_bytes(start_time: float) -> int:
    """Sum the sizes of the Hub cache's partial downloads that were modified since `start_time`."""
    byte_count = 0
    for path in Path(HF_HUB_CACHE).glob("models--*/blobs/*.incomplete"):
        with suppress(FileNotFoundError):
            file_stat = path.stat()
            if file_stat.st_mtime >= start_time:
                byte_count += file_stat.st_size
    return byte_count
