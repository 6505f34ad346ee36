"""A bounded cache of results for figures, masks and downloads. An evicted result is recomputed."""

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cachetools import Cache, TTLCache

from grounding.grounder import Request
from grounding.language.validation import check_caption
from grounding.pipeline import StoredAttention
from grounding.postprocessing.merge import split_lines
from grounding.preprocessing.image import LazyImage
from grounding.result import Result
from grounding.ui.engine import InferenceEngine, ModelRun
from grounding.ui.schemas import FigureRequest, Prompt, ResultRequest
from grounding.ui.text_input import parse_brackets, split_class_names
from grounding.ui.uploads import RETENTION_SECONDS, open_upload

MAX_CACHE_BYTES = 32 * 2**20
_ENTRY_OVERHEAD_BYTES = 2**20


@dataclass(frozen=True)
class _Entry:
    """The results of one prompt."""

    image: LazyImage
    runs: Mapping[str, ModelRun] = field(default_factory=dict)
    what_if_results: Mapping[object, Result] = field(default_factory=dict)
    """Only the latest, keyed by (model, cut, off)."""


def _estimate_bytes(entries: Collection[_Entry]) -> int:
    """Images stay on disk, and attention that several results share counts once."""
    results = [run.result for entry in entries for run in entry.runs.values()]
    results += [result for entry in entries for result in entry.what_if_results.values()]
    attention_bytes = {
        id(view): view.nbytes
        for result in results
        if isinstance(result.attention_provider, StoredAttention)
        for view in result.attention_provider.views
    }
    explanation_bytes = sum(4 * result.explanation.backbone_scores.nbytes for result in results)
    return len(entries) * _ENTRY_OVERHEAD_BYTES + explanation_bytes + sum(attention_bytes.values())


class ResultCache:
    """Thread-safe. Unlike in a `MemoryCache`, entries expire with their uploads, and can share memory.

    The key is the prompt, which has the client's taught words and a path with the image's content hash.
    So two clients share a result only if both have all of its inputs.
    """

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        self._entries: TTLCache[Prompt, _Entry] = TTLCache(math.inf, RETENTION_SECONDS)
        self._lock = threading.Lock()

    def get_cached_run(self, prompt: Prompt, model: str) -> ModelRun | None:
        entry = self._get_entry(prompt)
        return entry.runs.get(model) if entry else None

    def get_or_compute_runs(self, prompt: Prompt, models: Sequence[str]) -> list[ModelRun]:
        entry = self._get_or_compute_entry(prompt, models, allow_zerogpu=True)
        return [entry.runs[model] for model in models]

    def get_or_compute_result(self, request: ResultRequest) -> Result:
        """Return the result at `request.threshold`, without corrections."""
        run = self._get_or_compute_entry(request.prompt, [request.model]).runs[request.model]
        return run.result.with_threshold(request.threshold)

    def get_or_compute_what_if(self, request: FigureRequest) -> Result:
        entry = self._get_or_compute_entry(request.prompt, [request.model])
        key = request.model, request.cut, request.off
        if key not in entry.what_if_results:
            result = self._engine.what_if(entry.runs[request.model], request.cut, request.off)
            entry = replace(entry, what_if_results={key: result})
            self._put_entry(request.prompt, entry)
        return entry.what_if_results[key].with_threshold(request.threshold)

    def _get_or_compute_entry(
        self, prompt: Prompt, models: Sequence[str], allow_zerogpu: bool = False
    ) -> _Entry:
        """By default it uses no GPU run, so that figures and downloads neither wait nor spend quota."""
        entry = self._get_entry(prompt) or _Entry(open_upload(prompt.image_path))
        if missing_models := [model for model in models if model not in entry.runs]:
            runs = self._compute_runs(prompt, entry.image, missing_models, allow_zerogpu)
            entry = replace(entry, runs={**entry.runs, **{run.model: run for run in runs}})
            self._put_entry(prompt, entry)
        return entry

    def _get_entry(self, prompt: Prompt) -> _Entry | None:
        with self._lock:
            return self._entries.get(prompt)

    def _put_entry(self, prompt: Prompt, entry: _Entry) -> None:
        with self._lock:
            self._entries[prompt] = entry
            # `Cache.__getitem__` reads an entry without marking it as recently used.
            entries = {key: Cache.__getitem__(self._entries, key) for key in self._entries}
            while len(self._entries) > 1 and _estimate_bytes(entries.values()) > MAX_CACHE_BYTES:
                del entries[self._entries.popitem()[0]]

    def _compute_runs(
        self, prompt: Prompt, image: LazyImage, models: Sequence[str], allow_zerogpu: bool
    ) -> list[ModelRun]:
        match prompt.mode:
            case "names":
                names = split_class_names(prompt.text)
                return self._engine.detect(models, image, names, prompt.closer, prompt.words, allow_zerogpu)
            case "lines":
                requests = [Request(image, line, [(0, len(line))]) for line in split_lines(prompt.text)]
            case "marked":
                requests = [Request(image, *parse_brackets(prompt.text))]
            case "caption":
                requests = [Request(image, check_caption(prompt.text))]
        return self._engine.ground(models, requests, prompt.closer, prompt.words, allow_zerogpu)
