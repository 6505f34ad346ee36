"""A batch's output paths: validates and locks them, so that nothing else is overwritten."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import Timeout

from grounding.cli.batch.file_names import append_suffix, compute_name_digest
from grounding.cli.batch.progress import TaskKey
from grounding.datasets.formats.export_manifest import MANIFEST_NAME, ExportManifest
from grounding.datasets.formats.yolo_writer import SPLIT_LIST_NAMES, YOLO_ENTRY_NAMES
from grounding.errors import GroundingError
from grounding.preprocessing.image_files import is_image_file
from grounding.utils.files import lock_directory

_ANNOTATED_ROW_PATTERN = re.compile(r"line-\d{6,}\.jpg")
_ANNOTATED_IMAGE_SUFFIX = ".boxes.jpg"
_COCO_IMAGES_SUFFIX = ".images"


@dataclass(frozen=True)
class BatchOutputs:
    jsonl_path: Path | None = None
    coco_path: Path | None = None
    csv_path: Path | None = None
    yolo_directory: Path | None = None
    annotated_directory: Path | None = None
    has_masks: bool = False
    is_sorted_by_support: bool = False
    val_fraction: float = 0.0
    """The fraction of the YOLO dataset's images in its val split."""

    @cached_property
    def paths_by_option(self) -> dict[str, Path | None]:
        return {
            "--out": self.jsonl_path,
            "--coco": self.coco_path,
            "--csv": self.csv_path,
            "--yolo": self.yolo_directory,
            "--pictures": self.annotated_directory,
        }

    @cached_property
    def primary_path(self) -> Path:
        """The first output. The progress log and the error file are next to it."""
        for path in filter(None, self.paths_by_option.values()):
            return path if path.name not in ("", "..") else path.resolve()
        raise GroundingError(f"No output is given: add one or more of {', '.join(self.paths_by_option)}.")

    @property
    def errors_path(self) -> Path:
        return append_suffix(self.primary_path.parent / self.primary_path.stem, ".errors.jsonl")

    @property
    def progress_directory(self) -> Path:
        return append_suffix(self.primary_path, ".unfinished")

    @property
    def coco_image_directory(self) -> Path | None:
        """It is written only if an image has an orientation tag."""
        return self.coco_path and append_suffix(self.coco_path, _COCO_IMAGES_SUFFIX)

    @property
    def exported_paths(self) -> list[Path]:
        """The files and directories that are written when the batch ends."""
        return [*self._file_paths, *filter(None, (self.yolo_directory, self.coco_image_directory))]

    @property
    def _file_paths(self) -> list[Path]:
        return [path for path in (self.jsonl_path, self.errors_path, self.coco_path, self.csv_path) if path]

    @property
    def _yolo_paths(self) -> list[Path]:
        """The entries of `yolo_directory` that a batch writes."""
        return [self.yolo_directory / name for name in YOLO_ENTRY_NAMES] if self.yolo_directory else []

    @cached_property
    def _resolved_paths(self) -> set[Path]:
        return {path.resolve() for path in (*self._file_paths, self.progress_directory)}

    def get_annotated_path(self, key: TaskKey) -> Path | None:
        if self.annotated_directory is None:
            return None
        if isinstance(key, int):
            return self.annotated_directory / f"line-{key:06}.jpg"
        return append_suffix(self.annotated_directory / key, _ANNOTATED_IMAGE_SUFFIX)

    def find_annotated_images(self, keys: Iterable[TaskKey]) -> Iterator[Path]:
        """Yield the existing annotated images of any row, and of the image files in `keys`."""
        if self.annotated_directory is None:
            return
        for row_path in self.annotated_directory.glob("line-*.jpg"):
            if _ANNOTATED_ROW_PATTERN.fullmatch(row_path.name):
                yield row_path
        for path in (self.get_annotated_path(key) for key in keys if isinstance(key, str)):
            if path and path.exists():
                yield path

    def is_batch_output(self, path: Path) -> bool:
        """Return whether a batch wrote this entry of an input directory.

        An image at an output file's path counts as an input, so that `check_paths` protects it.
        """
        if path.name in YOLO_ENTRY_NAMES and (path.parent / MANIFEST_NAME).exists():
            return True
        if path.name.endswith(_COCO_IMAGES_SUFFIX) and (path / MANIFEST_NAME).exists():
            return True
        if path.name.endswith(_ANNOTATED_IMAGE_SUFFIX):
            return True
        return path in self._resolved_paths and not is_image_file(path)

    def check_paths(self, input_paths: Iterable[Path]) -> None:
        """Reject outputs that cannot be written, or that would overwrite each other or an input."""
        directories = [path for path in (self.yolo_directory, self.annotated_directory) if path]
        self._check_writable(directories)
        replaced_paths = [path.resolve() for path in (*self._yolo_paths, self.coco_image_directory) if path]
        file_paths = [path.resolve() for path in self._file_paths]
        output_paths = [*file_paths, *(path.resolve() for path in directories)]
        has_duplicates = len(set(output_paths)) < len(output_paths)
        if has_duplicates or any(_is_inside_any(path, replaced_paths) for path in output_paths):
            raise GroundingError(f"{', '.join(self.paths_by_option)} must be different paths.")
        self._check_manifests()
        annotated_directory = self.annotated_directory and self.annotated_directory.resolve()
        for path in map(Path.resolve, input_paths):
            is_annotated_row = path.parent == annotated_directory and _ANNOTATED_ROW_PATTERN.fullmatch(
                path.name
            )
            if is_annotated_row or path in file_paths or _is_inside_any(path, replaced_paths):
                raise GroundingError(f"'{path}' is an input and would be overwritten: choose another path.")

    def _check_manifests(self) -> None:
        """Reject a directory in which an export would replace files that no batch wrote."""
        if self.yolo_directory:
            manifest = ExportManifest(self.yolo_directory)
            if not manifest.path.exists() and any(path.exists() for path in self._yolo_paths):
                raise GroundingError(
                    f"'{self.yolo_directory}' contains a dataset that no batch wrote: choose another --yolo."
                )
            for path in (self.yolo_directory / name for name in SPLIT_LIST_NAMES):
                if path.exists() and path.name not in manifest.iter_entries():
                    raise GroundingError(f"No batch wrote '{path}': move it, or choose another --yolo.")
        directory = self.coco_image_directory
        if directory and directory.exists() and not (directory / MANIFEST_NAME).exists():
            raise GroundingError(f"No batch wrote '{directory}': move it, or choose another --coco.")

    def _check_writable(self, directories: list[Path]) -> None:
        for path in self._file_paths:
            if path.is_dir():
                raise GroundingError(f"'{path}' is a directory: give the path of a file.")
        for option, directory in self.paths_by_option.items():
            if directory and directory in directories and directory.is_file():
                raise GroundingError(f"{option} must be a directory, and '{directory}' is a file.")
        for parent in map(Path.resolve, (*(path.parent for path in self._file_paths), *directories)):
            existing_ancestor = next(path for path in (parent, *parent.parents) if path.exists())
            if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
                raise GroundingError(f"'{existing_ancestor}' is not a writable directory.")

    def check_not_existing(self, is_replaceable: Callable[[Path], bool]) -> None:
        """Reject each of `exported_paths` that exists, unless `is_replaceable` accepts it."""
        for path in self.exported_paths:
            if not is_replaceable(path):
                check_paths_not_existing(self._yolo_paths if path == self.yolo_directory else [path])

    @contextmanager
    def lock_paths(self) -> Iterator[None]:
        """Exclude other batches from every output. The lock files are hidden, and removed afterward."""
        locks = [(path, path.parent, path.name) for path in self._file_paths]
        locks += [(path, path, "") for path in (self.yolo_directory, self.annotated_directory) if path]
        with ExitStack() as stack:
            for path, directory, file_name in locks:
                try:
                    stack.enter_context(lock_directory(directory, f".batch-{compute_name_digest(file_name)}"))
                except GroundingError as error:
                    if not isinstance(error.__cause__, Timeout):
                        raise
                    raise GroundingError(
                        f"Another batch is writing '{path}': choose another path, or wait for it to finish."
                    ) from error
            yield


def check_paths_not_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists():
            raise GroundingError(f"'{path}' already exists: choose another path, or add --overwrite.")


def format_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to the directory `start`, unless it is on another drive. Both are absolute."""
    return (Path(os.path.relpath(path, start)) if path.drive == start.drive else path).as_posix()


def _is_inside_any(path: Path, parents: list[Path]) -> bool:
    return any(map(path.is_relative_to, parents))
