from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from grounding.storage.memory_cache import MemoryCache


def test_get_or_compute_many_computes_distinct_missing_keys_in_one_call():
    cache = MemoryCache(10)
    cache.put("a", "cached")
    compute = Mock(side_effect=lambda keys: [key.upper() for key in keys])
    for _ in range(2):
        assert cache.get_or_compute_many(["c", "a", "b", "c"], compute) == ["C", "cached", "B", "C"]
    compute.assert_called_once_with(["c", "b"])


def test_get_or_compute_many_returns_more_values_than_max_size():
    assert MemoryCache(1).get_or_compute_many([1, 2, 3], lambda keys: keys) == [1, 2, 3]


def test_put_evicts_least_recently_used_by_size():
    cache = MemoryCache(5, len)
    cache.put("a", "xx")
    cache.put("b", "xx")
    cache.get("a")
    cache.put("c", "xx")
    assert [cache.get(key) for key in "abc"] == ["xx", None, "xx"]


def test_put_keeps_oversized_value_and_evicts_all_others():
    cache = MemoryCache(2, len)
    cache.put("empty", "")
    cache.put("large", "xxxx")
    assert (cache.get("empty"), cache.get("large")) == (None, "xxxx")


def test_get_or_compute_caches_nothing_on_error():
    cache = MemoryCache(1)
    with pytest.raises(ValueError):
        cache.get_or_compute("a", Mock(side_effect=ValueError))
    assert cache.get_or_compute("a", lambda: 1) == 1


def test_get_or_compute_does_not_block_other_threads():
    cache = MemoryCache(2)
    cache.put("a", 1)
    with ThreadPoolExecutor() as executor:
        assert cache.get_or_compute("b", lambda: executor.submit(cache.get, "a").result(timeout=60)) == 1


def test_clear_removes_all_entries():
    cache = MemoryCache(2)
    cache.put("a", 1)
    cache.clear()
    assert cache.get("a") is None
