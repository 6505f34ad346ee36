"""Atomic file writes, directory locks, and the messages for write errors."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from grounding.errors import GroundingError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` if the block succeeds.

    An interruption leaves the old content or the new. Any `OSError` becomes a `GroundingError`.
    """
    with write_all_atomically(target) as (temporary_path,):
        yield temporary_path


@contextmanager
def write_all_atomically(*targets: Path) -> Iterator[list[Path]]:
    """Like `write_atomically`, but no target is replaced until all temporary files are on disk."""
    temporary_paths = [target.parent / f".{uuid.uuid4().hex}{target.suffix}" for target in targets]
    for target in targets:
        with report_write_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with report_write_errors(*targets):
            yield temporary_paths
        for temporary_path, target in zip(temporary_paths, targets, strict=True):
            # Without fsync, a power failure could leave the new name with no content.
            with report_write_errors(target), temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        for temporary_path, target in zip(temporary_paths, targets, strict=True):
            with report_write_errors(target):
                temporary_path.replace(target)
    finally:
        for temporary_path in temporary_paths:
            with suppress(OSError):  # On a read-only disk, even a missing file gives EROFS.
                temporary_path.unlink()


@contextmanager
def lock_directory(directory: Path, job_name: str) -> Iterator[None]:
    """Exclude other jobs with this `job_name` from `directory`, until the block or the process ends.

    If the directory had to be created and is left empty, it is removed.
    """
    lock_path = directory / f"{job_name}.lock"
    with report_write_errors(directory):
        is_new = not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(lock_path).acquire(timeout=0)
        except Timeout as error:
            raise GroundingError(
                f"Another {job_name} is working in '{directory}': wait for it to finish."
            ) from error
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # On Windows, releasing the lock removes the file instead.
                    lock_path.unlink()
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def report_write_errors(*targets: Path) -> Iterator[None]:
    """Convert any `OSError` in the block to a `GroundingError` that names `targets`."""
    try:
        with report_disk_full(targets[0]):
            yield
    except OSError as error:
        names = " or ".join(f"'{target}'" for target in targets)
        raise GroundingError(f"{names} cannot be written: {error.strerror or error}.") from error


@contextmanager
def report_disk_full(target: Path) -> Iterator[None]:
    """Convert a full disk or an exceeded quota to a `GroundingError`. Any other `OSError` propagates."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise make_disk_full_error(target) from error


def make_disk_full_error(target: Path) -> GroundingError:
    return GroundingError(f"The disk has no room for '{target}': free some space, and try again.")
