"""The server's threads. An expensive request runs on a separate one, so no ordinary request waits for it."""

import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import Literal

from gradio.context import LocalContext

from grounding.errors import GroundingError
from grounding.utils.device import ON_ZEROGPU

QueueName = Literal["loading", "inference", "rendering", "archives", "masks"]

THREAD_COUNTS: dict[QueueName, int] = {
    "loading": 8,
    # At most one request waits for a GPU, so the second thread always serves other clients.
    "inference": 2 if ON_ZEROGPU else 1,
    "rendering": 2,
    "archives": 1,
    # SAM is slow, and is downloaded at first use, so no other endpoint shares its queue.
    "masks": 1,
}
"""How many ordinary requests of each queue run at once."""
MAX_ORDINARY_SECONDS = 3.0
"""A request with a higher estimated cost is expensive."""
MAX_EXPENSIVE_REQUESTS = 4
"""Running and waiting, over all queues. Each holds one of Gradio's slots, so more are refused."""

_DISCONNECT_POLL_SECONDS = 0.2
_M_ARENA_MAX = -8
_on_expensive_thread = ContextVar("on_expensive_thread", default=False)


def get_concurrency_limit(queue: QueueName) -> int:
    """Return Gradio's limit for `queue`. Whatever expensive requests hold, each thread has a slot left."""
    return THREAD_COUNTS[queue] + MAX_EXPENSIVE_REQUESTS


class Scheduler:
    """Runs ordinary requests on their queue's threads, and expensive requests in order on one thread."""

    def __init__(self) -> None:
        self._queue_executors = {
            queue: ThreadPoolExecutor(count, f"grounding-{queue}") for queue, count in THREAD_COUNTS.items()
        }
        self._expensive_executor = ThreadPoolExecutor(1, "grounding-expensive")
        self._expensive_slots = threading.BoundedSemaphore(MAX_EXPENSIVE_REQUESTS)
        # With one thread, a forward pass has all the cores and the allocator keeps one set of large buffers.
        self._model_executor = ThreadPoolExecutor(1, "grounding-model")

    def run_request[Reply](
        self, queue: QueueName, estimated_seconds: float, handler: Callable[[], Reply]
    ) -> Reply:
        """Return `handler()`. Raise `GroundingError` if too many expensive requests are pending."""
        if estimated_seconds <= MAX_ORDINARY_SECONDS:
            return _run_unless_disconnected(self._queue_executors[queue], handler)
        if not self._expensive_slots.acquire(blocking=False):
            raise GroundingError("The server is busy with other large requests: try again in a minute.")

        def run_expensive_handler() -> Reply:
            _on_expensive_thread.set(True)
            return handler()

        try:
            return _run_unless_disconnected(self._expensive_executor, run_expensive_handler)
        finally:
            self._expensive_slots.release()
            self._expensive_executor.submit(_trim_heap)

    def run_model[Output](self, task: Callable[[], Output]) -> Output:
        """Return `task()`, computed on the model thread. An expensive request stays on its thread."""
        if _on_expensive_thread.get():
            return task()
        future = self._model_executor.submit(task)
        self._model_executor.submit(_trim_heap)
        return future.result()

    def submit_load(self, load: Callable[[], None]) -> Future[None]:
        """Run `load` on the model thread, so that no two threads load the same model."""
        return self._model_executor.submit(load)


def _run_unless_disconnected[Reply](executor: ThreadPoolExecutor, handler: Callable[[], Reply]) -> Reply:
    """Like Gradio's queue, drop a waiting request whose client has left. The page aborts outdated ones."""
    # The context carries the client's ZeroGPU token, and the Gradio event that receives log messages.
    future = executor.submit(copy_context().run, handler)
    while wait([future], _DISCONNECT_POLL_SECONDS).not_done:
        if _is_client_disconnected() and future.cancel():
            raise GroundingError("The request was canceled.")
    return future.result()


def _is_client_disconnected() -> bool:
    """Gradio only flags an event that has left its queue, and has no public accessor for the flag."""
    blocks, event_id = LocalContext.blocks.get(None), LocalContext.event_id.get(None)
    event = blocks._queue.event_ids_to_events.get(event_id) if blocks and event_id else None
    return event is not None and not event.alive


def limit_malloc_arenas() -> None:
    """Make glibc use one heap. Otherwise, memory that a thread frees is kept for that thread alone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _trim_heap() -> None:
    """Release freed memory. glibc only releases the heap's top, so one cached image can pin all below it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
