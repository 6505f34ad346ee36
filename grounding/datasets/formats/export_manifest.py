"""The list of files that an export wrote into a directory, which are the only ones that it replaces."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from grounding.datasets.formats.problems import iter_numbered_lines

MANIFEST_NAME = ".grounding-files"


class ExportManifest:
    """One JSON string per line. An entry is appended before its file is written."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST_NAME

    def iter_entries(self) -> Iterator[str]:
        if self.path.exists():
            for _, line in iter_numbered_lines(self.path):
                with suppress(ValueError):  # A truncated line's file was never written.
                    yield json.loads(line)

    def clear_entries(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(b"")

    def append_entry(self, entry: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(entry)}\n")
