import pickle
from dataclasses import replace

import numpy as np
import pytest

from grounding import Request
from grounding.pipeline import StoredAttention
from grounding.ui import result_cache
from grounding.ui.result_cache import ResultCache
from grounding.ui.schemas import FigureRequest, Prompt
from grounding.ui.uploads import get_upload_directory
from helpers.app import IMAGE_PATH, make_prompt

pytestmark = pytest.mark.slow


@pytest.fixture
def cache(engine):
    return ResultCache(engine)


def get_run(cache, prompt):
    return cache.get_or_compute_runs(prompt, ["lspn"])[0]


def test_result_cache_recomputes_evicted_result(cache, monkeypatch):
    monkeypatch.setattr(result_cache, "MAX_CACHE_BYTES", 3 * 2**20)
    prompts = [Prompt(**make_prompt(f"{count} cups")) for count in range(2, 6)]
    first, *_, last = (get_run(cache, prompt) for prompt in prompts)
    assert cache.get_or_compute_runs(prompts[-1], ["g3raphground", "lspn"])[1] is last
    recomputed = get_run(cache, prompts[0])
    assert recomputed is not first and recomputed.result.to_dict() == first.result.to_dict()


def test_result_cache_retains_no_image_content(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    get_upload_directory().mkdir()
    path = get_upload_directory() / "large.jpg"
    path.write_bytes(IMAGE_PATH.read_bytes() + bytes(8 * 2**20))
    prompts = [Prompt(**make_prompt(f"{count} cups", path)) for count in range(2, 8)]
    runs = [get_run(cache, prompt) for prompt in prompts]
    assert all(get_run(cache, prompt) is run for prompt, run in zip(prompts, runs, strict=True))
    assert len(pickle.dumps(runs[0].result.image)) < 1000


def test_result_cache_counts_shared_attention_once_and_evicts_least_recently_used(engine, cache, monkeypatch):
    monkeypatch.setattr(result_cache, "MAX_CACHE_BYTES", 12 * 2**20)
    (run,) = engine.ground(["lspn"], [Request(IMAGE_PATH, "a cup")])
    attention = StoredAttention([np.zeros(8 * 2**20, np.uint8)])
    run, computed_captions = replace(run, parts=[replace(run.result, attention_provider=attention)]), []

    def record_caption(_models, requests, *_):
        computed_captions.append(requests[0].caption)
        return [run]

    monkeypatch.setattr(engine, "ground", record_caption)
    for caption in "abcadacb":
        get_run(cache, Prompt(**make_prompt(caption)))
    assert computed_captions == list("abcdb")


def test_result_cache_computes_what_if_once_for_all_thresholds(cache):
    requests = (FigureRequest(question=make_prompt(), model="lspn", threshold=t, cut=[0]) for t in (0, 1))
    low, high = map(cache.get_or_compute_what_if, requests)
    assert low.explanation is high.explanation and low.phrases[0].found and not high.phrases[0].found
