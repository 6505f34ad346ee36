"""The in-memory LRU cache behind every per-image and per-text cache."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence

from cachetools import LRUCache


class MemoryCache[Key: Hashable, Value]:
    """A thread-safe LRU cache. Values are computed outside the lock, so two threads may both compute one."""

    def __init__(self, max_size: int, get_size: Callable[[Value], int] = lambda _: 1) -> None:
        """`max_size` bounds the sum of `get_size`. A larger value is kept, and evicts all others."""
        self._entries: LRUCache[Key, Value] = LRUCache(
            max_size, lambda value: min(max(1, get_size(value)), max_size)
        )
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        """Return the cached value or `None`, and mark it as recently used."""
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self._entries[key] = value

    def get_or_compute(self, key: Key, compute: Callable[[], Value]) -> Value:
        return self.get_or_compute_many([key], lambda _: [compute()])[0]

    def get_or_compute_many(
        self, keys: Sequence[Key], compute: Callable[[list[Key]], Iterable[Value]]
    ) -> list[Value]:
        """Return a value for each key. `compute` is called at most once, with the distinct missing keys."""
        with self._lock:
            values = {key: self._entries[key] for key in keys if key in self._entries}
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in values]:
            computed = dict(zip(missing_keys, compute(missing_keys), strict=True))
            with self._lock:
                self._entries.update(computed)
            values |= computed
        return [values[key] for key in keys]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
