"""Optional image encoding on ZeroGPU. It only fills the embedding cache; the CPU encodes what is missing."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from itertools import accumulate
from typing import Any

import gradio as gr
import torch

from grounding.backbones.base import Backbone, ImageEmbedding, PrecomputedEmbedding
from grounding.backbones.cache import get_embedding_cache
from grounding.backbones.registry import BackboneConfig, load_backbone
from grounding.checkpoint import is_same_backbone
from grounding.grounder import Request
from grounding.language.parser import Parser
from grounding.preprocessing.image import MIN_SIDE, LazyImage
from grounding.preprocessing.tiling import compute_windows

MIN_VIEW_COUNT = 5
"""A view is an image or a tile, and takes 0.3 s on a CPU. Fewer do not justify starting a GPU process."""
MAX_VIEW_COUNT = 55
"""The number of views whose features fit in the embedding cache."""
GPU_SECONDS = 15
"""The quota that one run reserves, and its timeout."""
QUEUE_TIMEOUT_SECONDS = 3
COOLDOWN_SECONDS = 60
"""How long no GPU is requested after a timeout or a failure."""

_log = logging.getLogger(__name__)


class ZeroGPUEncoder:
    """Thread-safe. One request at a time waits for a GPU; concurrent requests use the CPU immediately.

    `spaces` accepts CUDA weights only from the main thread, before the server starts.
    """

    def __init__(self) -> None:
        import spaces

        self._backbone = load_backbone(BackboneConfig(), torch.device("cuda"))
        self._parser = Parser.load()
        self._run_lock = threading.Lock()
        self._cooldown_end = 0.0

        @spaces.GPU(duration=GPU_SECONDS)
        def encode_on_gpu(images: Sequence[LazyImage], closer: bool) -> bytes:
            # `spaces` would send tensors as shared memory, each holding a file descriptor while it is cached.
            return pickle.dumps(_encode_images(self._backbone, images, closer))

        self._encode_on_gpu = encode_on_gpu

    def prefetch_features(
        self, backbone: Backbone, images: Sequence[LazyImage], closer: bool, requests: Sequence[Request] = ()
    ) -> bool:
        """Add uncached `images` to `backbone`'s cache in one GPU run, and return whether that happened.

        An invalid image or caption of `requests` raises `GroundingError` before any quota is spent.
        """
        if time.monotonic() < self._cooldown_end or not is_same_backbone(self._backbone.identity, backbone):
            return False
        cache = get_embedding_cache(backbone)
        images = cache.find_uncached(images, closer)
        view_totals = list(accumulate(len(compute_windows(image.size, closer)) for image in images))
        if max(view_totals, default=0) < MIN_VIEW_COUNT:
            return False
        images = [image for image, total in zip(images, view_totals, strict=True) if total <= MAX_VIEW_COUNT]
        for request in requests:
            self._parser.parse(request.caption, request.spans)
        for image in images:
            image.make_preview(MIN_SIDE)
        if (features := self._try_encode(images, closer)) is not None:
            cache.store_features(images, closer, features)
        return features is not None

    def _try_encode(self, images: Sequence[LazyImage], closer: bool) -> list[ImageEmbedding] | None:
        from spaces.zero import ZeroGPUClientError

        if not self._run_lock.acquire(blocking=False):
            return None
        output: Future[bytes] = Future()
        dequeued, cancelled = threading.Event(), threading.Event()

        def run_task() -> None:
            try:
                try:
                    _install_queue_hooks(dequeued.set, cancelled.is_set)
                    payload = self._encode_on_gpu(images, closer)
                finally:
                    self._run_lock.release()  # Before the caller resumes, so its next request can acquire it.
                output.set_result(payload)
            except Exception as error:
                output.set_exception(error)
            dequeued.set()

        # The context carries the visitor's quota token, and the Gradio event that receives log messages.
        threading.Thread(target=copy_context().run, args=(run_task,), daemon=True).start()
        try:
            return pickle.loads(output.result(GPU_SECONDS if dequeued.wait(QUEUE_TIMEOUT_SECONDS) else 0))
        except ZeroGPUClientError as error:  # The scheduler refuses without queueing, so retries are cheap.
            _log.info("ZeroGPU refused the run: %r", error)
        except Exception as error:
            _log.warning("ZeroGPU is disabled for %d seconds after %r", COOLDOWN_SECONDS, error)
            self._cooldown_end = time.monotonic() + COOLDOWN_SECONDS
        cancelled.set()
        gr.Info("No GPU is available. Using the CPU.")
        return None


def _install_queue_hooks(on_scheduled: Callable[[], None], is_cancelled: Callable[[], bool]) -> None:
    """`spaces.GPU` has no queue timeout, so hook into the context that `spaces` creates for each event.

    It calls `worker_contextualizer` once a GPU is assigned, and leaves the queue when `disconnect_detector`
    returns true.
    """
    from spaces.zero import context

    event_context = context.get()
    contextualize, is_disconnected = event_context.worker_contextualizer, event_context.disconnect_detector

    def notify_and_contextualize() -> Any:
        on_scheduled()
        return contextualize()

    event_context.worker_contextualizer = notify_and_contextualize
    event_context.disconnect_detector = lambda: is_cancelled() or bool(is_disconnected and is_disconnected())


def _encode_images(backbone: Backbone, images: Sequence[LazyImage], closer: bool) -> list[ImageEmbedding]:
    """Return CPU tensors. This runs in a forked process, so it must take no lock of the server's."""
    encoded = []
    for image, device_features in zip(images, backbone.encode_images(images, closer), strict=True):
        features = device_features.to(torch.device("cpu"))
        if len(compute_windows(image.size, closer)) > 1:
            attention = [view.numpy() for view in backbone.compute_attention(image, closer)]
            features = PrecomputedEmbedding(**vars(features), attention=attention)
        encoded.append(features)
    return encoded
