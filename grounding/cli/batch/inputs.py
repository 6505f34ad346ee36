"""Reads a batch's tasks from an image directory, or from a JSON Lines or CSV file."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from grounding.cli.batch.progress import Task, TaskKey
from grounding.datasets.formats.csv import CSV_SUFFIXES, read_csv
from grounding.datasets.formats.jsonl import parse_image_row
from grounding.datasets.formats.paths import resolve_path
from grounding.datasets.formats.problems import Problem, iter_numbered_lines
from grounding.errors import GroundingError
from grounding.preprocessing.image_files import is_image_file, walk_files


class BatchInput:
    """`digest` and `skipped_file_count` are complete once `iter_tasks` is exhausted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_directory = path.is_dir()
        self.unit = "image" if self.is_directory else "row"
        self.root = (path if self.is_directory else path.parent).resolve()
        """The directory that image paths are relative to."""
        self.digest = hashlib.sha256(bytes(self.root))
        """Covers `root` and a file's rows, but not a directory's images, which may change between runs."""
        self.skipped_file_count = 0

    def iter_tasks(self, is_output: Callable[[Path], bool]) -> Iterator[Task]:
        """`is_output` selects the entries of a directory to ignore."""
        if self.is_directory:
            return self._iter_directory_tasks(is_output)
        if is_image_file(self.path):
            raise GroundingError(
                f"'{self.path}' is a single image: give its directory, or use `grounding predict`."
            )
        return self._iter_row_tasks()

    def format_location(self, key: TaskKey) -> str:
        """Return the image's path, or "file:line", for an error message."""
        return str(self.path / key) if isinstance(key, str) else f"{self.path}:{key}"

    def _iter_directory_tasks(self, is_output: Callable[[Path], bool]) -> Iterator[Task]:
        for path in walk_files(self.root, is_output):
            if not is_image_file(path):
                self.skipped_file_count += 1
                continue
            name = path.relative_to(self.root).as_posix()
            escaped_name = name.encode(errors="backslashreplace").decode()
            if escaped_name != name:
                yield Task(escaped_name, input_error="The file name is not valid Unicode: rename it.")
            else:
                yield Task(name, "", str(path), get_fingerprint(path))

    def _iter_row_tasks(self) -> Iterator[Task]:
        is_csv = self.path.suffix.lower() in CSV_SUFFIXES
        for line_number, row in read_csv(self.path) if is_csv else iter_numbered_lines(self.path):
            row_json = row if isinstance(row, str) else json.dumps(row)
            self.digest.update(f"{line_number} {row_json}\n".encode())
            if isinstance(row, Problem):
                yield Task(line_number, input_error=row.message)
                continue
            try:
                image_path = resolve_path(self.root, parse_image_row(row_json).image).resolve()
            except (GroundingError, OSError, RuntimeError, ValueError) as error:
                yield Task(line_number, input_error=str(error))
            else:
                yield Task(line_number, row_json, str(image_path), get_fingerprint(image_path))


def get_fingerprint(image_path: Path) -> str:
    """Return the file's size and modification time, or "" if it is inaccessible."""
    try:
        status = image_path.stat()
    except OSError:  # Reported when the task loads the image.
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"
