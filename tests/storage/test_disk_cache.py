import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest
from diskcache.core import MODE_PICKLE

from grounding import GroundingError
from grounding.storage.disk_cache import DiskCache

KEYS = [f"phrase {index}" for index in range(300)]


def compute_value(key):
    return key.upper().encode() * 9


@pytest.fixture
def computed_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path))
    return []


def create_filled_cache(computed_keys):
    def compute_values(keys):
        computed_keys.extend(keys)
        return map(compute_value, keys)

    cache = DiskCache("fingerprint", compute_values, "Computing")
    cache.compute_missing(KEYS)
    return cache


def find_database(directory):
    (path,) = directory.rglob("*.db")
    return path


def execute_sql(directory, statement, *parameters):
    with closing(sqlite3.connect(find_database(directory), autocommit=True)) as connection:
        connection.execute(statement, parameters)


def test_disk_cache_computes_each_value_once(computed_keys):
    first, second = create_filled_cache(computed_keys), create_filled_cache(computed_keys)
    assert first[KEYS[0]] == second[KEYS[0]] == compute_value(KEYS[0])
    assert sorted(computed_keys) == sorted(KEYS)


def test_disk_cache_recomputes_only_corrupt_entry(computed_keys, tmp_path):
    create_filled_cache(computed_keys)
    path = find_database(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"PHRASE 299", b"PHRASE 000"))
    computed_keys.clear()
    assert create_filled_cache(computed_keys)[KEYS[299]] == compute_value(KEYS[299])
    assert computed_keys == [KEYS[299]]


@pytest.mark.parametrize("seed", range(24))
def test_disk_cache_recovers_from_corrupt_database(computed_keys, tmp_path, seed):
    open_cache, random = create_filled_cache(computed_keys), Random(seed)
    path = find_database(tmp_path)
    content = path.read_bytes()
    offset = random.randrange(len(content) if seed % 2 else 120)
    noise = random.randbytes(3000) if seed % 3 else bytes(3000)
    path.write_bytes(content[:offset] if seed < 6 else content[:offset] + noise + content[offset + 3000 :])
    for cache in (create_filled_cache(computed_keys), open_cache):
        assert [cache[key] for key in KEYS] == list(map(compute_value, KEYS))
        assert cache["new"] == compute_value("new")


@pytest.mark.parametrize("key", ["disk_unknown", "sqlite_not a pragma", 7])
def test_disk_cache_recovers_from_corrupt_settings(computed_keys, tmp_path, key):
    create_filled_cache(computed_keys)
    execute_sql(tmp_path, "INSERT INTO Settings VALUES (?, 1)", key)
    assert create_filled_cache(computed_keys)[KEYS[0]] == compute_value(KEYS[0])


def test_disk_cache_never_unpickles_or_deletes_files(computed_keys, tmp_path, monkeypatch):
    cache, unrelated_file = create_filled_cache(computed_keys), tmp_path / "unrelated.txt"
    unrelated_file.touch()
    statement = "UPDATE Cache SET mode = ?, value = ?, filename = ?"
    execute_sql(tmp_path, statement, MODE_PICKLE, pickle.dumps("value"), str(unrelated_file))
    monkeypatch.setattr(pickle, "load", lambda _: pytest.fail("A value was unpickled."))
    assert cache[KEYS[0]] == compute_value(KEYS[0])
    assert unrelated_file.exists()


def test_disk_cache_never_evicts(computed_keys):
    cache = create_filled_cache(computed_keys)
    cache._cache.reset("size_limit", 1)
    cache.compute_missing(["new"])
    computed_keys.clear()
    cache.compute_missing(KEYS)
    assert not computed_keys


def test_disk_cache_is_shared_between_threads(computed_keys):
    cache, new_keys = create_filled_cache(computed_keys), list("abcdefgh")
    computed_keys.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cache.__getitem__, KEYS + new_keys)) == list(map(compute_value, KEYS + new_keys))
    assert sorted(computed_keys) == new_keys


def test_disk_cache_reports_full_disk_and_keeps_entries(computed_keys):
    cache = create_filled_cache(computed_keys)
    cache._cache.reset("sqlite_max_page_count", 1, update=False)  # SQLite reports this limit as a full disk.
    with pytest.raises(GroundingError, match="disk has no room"):
        cache.compute_missing([key * 2 for key in KEYS])
    computed_keys.clear()
    cache.compute_missing(KEYS)
    assert not computed_keys
