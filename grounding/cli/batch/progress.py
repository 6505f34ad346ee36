"""Tracks a batch's progress: `ProgressLog` persists task results, and `TaskTable` indexes them."""

import json
import os
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from grounding.cli.batch.file_names import compute_name_digest
from grounding.errors import GroundingError
from grounding.utils.files import report_write_errors, write_atomically

type TaskKey = int | str
"""A row's line number, or an image's path relative to the input directory."""
type BatchSettings = dict[str, str | float | None]
"""Everything that the results depend on. The keys are stored, and appear in error messages."""


class Task(NamedTuple):
    key: TaskKey
    row_json: str = ""
    """Empty for an image of a directory."""
    image_path: str = ""
    """Absolute."""
    fingerprint: str = ""
    """The image file's size and modification time. Empty if the file is inaccessible."""
    input_error: str | None = None
    """Why the task is invalid, if that is known before it runs."""


class TaskResult(NamedTuple):
    """It has either `record_json` or `error`. The progress log stores the fields in this order."""

    key: TaskKey
    fingerprint: str
    record_json: str | None = None
    """A line of the JSON Lines output."""
    error: str | None = None
    content_hash: str | None = None
    """Of the image file's bytes that were labeled."""


class StoredRecord(NamedTuple):
    image_path: Path
    record_json: str
    fingerprint: str
    content_hash: str | None


class TaskCounts(NamedTuple):
    total: int
    succeeded: int
    failed: int


class ProgressLog:
    """The settings and task results of an unfinished batch, in a directory next to its first output.

    Each process of each run appends to a separate file, so a kill can truncate only a file's last line.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._settings_path = directory / "batch-settings.json"
        self._finalizing_marker = directory / "batch-publishing"
        self._results_path = directory / f"batch-{uuid.uuid4().hex}.jsonl"

    def read_settings(self) -> BatchSettings | None:
        """Return the settings of the unfinished batch, or None if there is none."""
        try:
            settings = json.loads(self._settings_path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        from grounding.migrations import migrate_batch_settings  # It imports PyTorch, which is slow.

        return migrate_batch_settings(settings)

    def write_settings(self, settings: BatchSettings) -> None:
        with write_atomically(self._settings_path) as temporary_path:
            temporary_path.write_text(json.dumps(settings), encoding="utf-8")

    def append_results(self, results: Iterable[TaskResult]) -> None:
        with report_write_errors(self.directory), self._results_path.open("a", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(result)}\n" for result in results)
            file.flush()
            os.fsync(file.fileno())

    def iter_results(self) -> Iterator[TaskResult]:
        """Read the oldest file first, so that a task's latest error replaces its earlier ones."""
        for path in sorted(self.directory.glob("batch-*.jsonl"), key=lambda path: path.stat().st_mtime_ns):
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # The line is truncated, so its task runs again.
                        yield TaskResult(*json.loads(line))

    def mark_finalizing(self, output_paths: Iterable[Path]) -> None:
        """Record that the batch starts to write `output_paths`, and has written none of them yet."""
        if not self._finalizing_marker.exists():
            with report_write_errors(self.directory):
                for path in output_paths:
                    self._get_pending_marker(path).touch()
                self._finalizing_marker.touch()

    def mark_output_replaceable(self, output_path: Path) -> None:
        self._get_pending_marker(output_path).unlink(missing_ok=True)

    def is_output_replaceable(self, output_path: Path) -> bool:
        """Return whether this batch wrote `output_path`, so that a resumed run may replace it."""
        return self._finalizing_marker.exists() and not self._get_pending_marker(output_path).exists()

    def _get_pending_marker(self, output_path: Path) -> Path:
        return self.directory / f"batch-pending-{compute_name_digest(str(output_path.resolve()))}"

    def clear(self) -> None:
        """Remove the log's files, and no others."""
        log_paths = [*self.directory.glob("batch-*.jsonl"), *self.directory.glob("batch-pending-*")]
        for path in [self._settings_path, self._finalizing_marker, *log_paths]:
            path.unlink(missing_ok=True)


class TaskTable:
    """Tasks and their results in a temporary database, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # On disk, and deleted when it is closed.
        self._database.execute(
            "CREATE TABLE task"
            " (key PRIMARY KEY, row_json, image_path, fingerprint, input_error,"
            " record_json, error, content_hash)"
        )
        self._database.create_function("support", 1, lambda record_json: json.loads(record_json)["support"])

    def close(self) -> None:
        self._database.close()

    def add_tasks(self, tasks: Iterable[Task]) -> None:
        self._database.executemany("INSERT INTO task VALUES (?, ?, ?, ?, ?, NULL, NULL, NULL)", tasks)

    def store_results(self, results: Iterable[TaskResult]) -> None:
        """Ignore a result if its image has changed since, or if its task has already succeeded."""
        self._database.executemany(
            "UPDATE task SET record_json = :record_json, error = :error, content_hash = :content_hash"
            " WHERE key = :key AND fingerprint = :fingerprint AND record_json IS NULL",
            (result._asdict() for result in results),
        )

    def reset_modified_tasks(self, get_fingerprint: Callable[[Path], str]) -> int:
        """Discard the result of each task whose image has changed or vanished, and return their number."""
        self._database.create_function("get_fingerprint", 1, lambda path: get_fingerprint(Path(path)))
        return self._database.execute(
            "UPDATE task SET fingerprint = get_fingerprint(image_path), record_json = NULL, error = NULL"
            " WHERE image_path != '' AND fingerprint != get_fingerprint(image_path)"
        ).rowcount

    def fail_images(self, errors_by_path: Mapping[Path, str]) -> None:
        """Replace the records of each image with its error."""
        if errors_by_path:
            self._database.execute("CREATE INDEX IF NOT EXISTS task_image_path ON task (image_path)")
            self._database.executemany(
                "UPDATE task SET record_json = NULL, error = ? WHERE image_path = ? AND error IS NULL",
                ((error, str(path)) for path, error in errors_by_path.items()),
            )

    def count_tasks(self) -> TaskCounts:
        query = "SELECT count(*), count(record_json), count(error) FROM task"
        return TaskCounts(*self._database.execute(query).fetchone())

    def iter_keys(self) -> Iterator[TaskKey]:
        return (key for (key,) in self._database.execute("SELECT key FROM task"))

    def iter_image_paths(self) -> Iterator[Path]:
        """Yield each distinct image that exists."""
        rows = self._database.execute("SELECT DISTINCT image_path FROM task WHERE fingerprint != ''")
        return (Path(image_path) for (image_path,) in rows)

    def iter_pending_tasks(self, rank: int, world_size: int, retry_failed: bool = True) -> Iterator[Task]:
        """Yield one process's shard, grouped by image. The sharding does not depend on the results so far."""
        rows = self._database.execute(
            "SELECT key, row_json, image_path, fingerprint, input_error"
            " FROM (SELECT key, row_json, image_path, fingerprint, input_error,"
            " record_json IS NULL AND (? OR error IS NULL) AS is_pending,"
            " dense_rank() OVER (ORDER BY image_path) AS image_number FROM task)"
            " WHERE image_number % ? = ? AND is_pending ORDER BY image_path, key",
            (retry_failed, world_size, rank),
        )
        return map(Task._make, rows)

    def iter_records(self, sort_by_support: bool, one_per_image: bool = False) -> Iterator[StoredRecord]:
        """Yield the records, ordered by key or by ascending support."""
        query = "SELECT image_path, record_json, fingerprint, content_hash FROM task"
        query += " WHERE record_json IS NOT NULL"
        if one_per_image:
            query += (
                " AND key IN (SELECT min(key) FROM task WHERE record_json IS NOT NULL GROUP BY image_path)"
            )
        query += " ORDER BY support(record_json), key" if sort_by_support else " ORDER BY key"
        return (StoredRecord(Path(row[0]), *row[1:]) for row in self._database.execute(query))

    def iter_errors(self) -> Iterator[tuple[TaskKey, str]]:
        return self._database.execute("SELECT key, error FROM task WHERE error IS NOT NULL ORDER BY key")


@contextmanager
def open_task_table() -> Iterator[TaskTable]:
    """Yield an empty table, and convert SQLite's error for a full disk to a `GroundingError`."""
    try:
        with closing(TaskTable()) as table:
            yield table
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
            raise
        raise GroundingError(
            "The disk of the temporary directory is full: free some space, or set TMPDIR to another disk."
        ) from error
