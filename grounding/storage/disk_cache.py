"""A persistent cache of the bytes that a slow function computes for each text key."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import DBNAME, MODE_RAW
from tqdm import tqdm

from grounding.errors import GroundingError
from grounding.storage.resources import get_cache_directory
from grounding.utils.files import make_disk_full_error

logger = logging.getLogger(__name__)

_BATCH_SIZE = 1024
_CHECKSUM_BYTES = 4
_LOCK_TIMEOUT_SECONDS = 600
_SETTINGS = {
    "eviction_policy": "none",
    "cull_limit": 0,
    # Write-ahead logging does not work on network file systems.
    "sqlite_journal_mode": "delete",
    # Reading a truncated file through a memory map raises SIGBUS.
    "sqlite_mmap_size": 0,
}
# `diskcache` applies its stored settings without validation, so corrupt ones raise built-in errors.
_DATABASE_ERRORS = (sqlite3.DatabaseError, diskcache.Timeout, AttributeError, TypeError, ValueError)


class _BytesDisk(diskcache.Disk):
    """Stores bytes inline. The default `Disk` unpickles values and opens the files that a row names."""

    def store(self, value: bytes, read: bool, key: Any = None) -> tuple[int, int, None, bytes]:
        return 0, MODE_RAW, None, value

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> bytes | None:
        return value if isinstance(value, bytes) else None

    def remove(self, file_path: Any) -> None:
        """Do nothing: no entry has a file, so `file_path` comes from a corrupt row."""


class DiskCache:
    """A `diskcache.Cache` without eviction, which threads and processes may share.

    An entry that fails its checksum is recomputed, and an unreadable database is recreated.
    """

    def __init__(
        self, fingerprint: str, compute: Callable[[list[str]], Iterable[bytes]], description: str
    ) -> None:
        """`fingerprint` identifies all that the values depend on. `description` labels the progress bar."""
        self._name = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
        self._compute, self._description = compute, description
        self._cache: diskcache.Cache | None = None

    def compute_missing(self, keys: Iterable[str]) -> None:
        """Compute and store the values of the uncached `keys`, in batches of similar length."""
        missing_keys = sorted((key for key in sorted(set(keys)) if self._read_entry(key) is None), key=len)
        starts = range(0, len(missing_keys), _BATCH_SIZE)
        for start in tqdm(starts, self._description, leave=False, disable=None) if starts[1:] else starts:
            self._compute_and_store(missing_keys[start : start + _BATCH_SIZE])

    def __getitem__(self, key: str) -> bytes:
        value = self._read_entry(key)
        return self._compute_and_store([key])[0] if value is None else value

    def _read_entry(self, key: str) -> bytes | None:
        entry = self._run_with_recovery(lambda cache: cache.get(key)) or b""
        checksum, value = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return value if checksum == _compute_checksum(key, value) else None

    def _compute_and_store(self, keys: list[str]) -> list[bytes]:
        values = list(self._compute(keys))
        entries = {
            key: _compute_checksum(key, value) + value for key, value in zip(keys, values, strict=True)
        }

        def write_entries(cache: diskcache.Cache) -> None:
            with cache.transact():
                for key, entry in entries.items():
                    cache.set(key, entry)

        self._run_with_recovery(write_entries)
        return values

    def _run_with_recovery[Value](
        self, operation: Callable[[diskcache.Cache], Value], failure_count: int = 0
    ) -> Value:
        """After one error reopen the database, which another process may have replaced; then recreate it."""
        try:
            if self._cache is None:
                directory = self._get_database_path().parent
                self._cache = diskcache.Cache(directory, _LOCK_TIMEOUT_SECONDS, _BytesDisk, **_SETTINGS)
            return operation(self._cache)
        except _DATABASE_ERRORS as error:
            if self._cache is not None:
                self._cache.close()
            self._cache, path = None, self._get_database_path()
            if _is_disk_full(error):
                raise make_disk_full_error(path) from error
            if failure_count == 2:
                cause = error.__context__ or error
                raise GroundingError(f"The cache '{path}' cannot be used: {cause}.") from error
            if failure_count == 1:
                logger.info("Recreating the unreadable cache %s", path)
                path.unlink(missing_ok=True)
        return self._run_with_recovery(operation, failure_count + 1)

    def _get_database_path(self) -> Path:
        return get_cache_directory(f"text/{self._name}") / DBNAME


def _compute_checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(key.encode() + value).to_bytes(_CHECKSUM_BYTES)


def _is_disk_full(error: BaseException | None) -> bool:
    """Search the exception chain, as `diskcache` masks `SQLITE_FULL` by a timeout or a failed rollback."""
    while error is not None:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return True
        error = error.__context__
    return False
