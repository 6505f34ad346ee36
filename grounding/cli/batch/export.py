"""Writes a batch's outputs from the results in its task table."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from grounding.cli.batch.file_names import append_suffix, compute_name_digest
from grounding.cli.batch.inputs import BatchInput, get_fingerprint
from grounding.cli.batch.outputs import BatchOutputs, format_relative_path
from grounding.cli.batch.progress import ProgressLog, StoredRecord, TaskTable
from grounding.cli.prompt import Prompt
from grounding.datasets.formats.coco_writer import write_coco
from grounding.datasets.formats.csv_writer import write_csv
from grounding.datasets.formats.example import ResultRecord
from grounding.datasets.formats.image_writer import (
    encode_portable_image,
    encode_upright_image,
    has_orientation_tag,
    remove_image_directory,
    write_image_directory,
)
from grounding.datasets.formats.yolo_writer import write_yolo
from grounding.errors import GroundingError
from grounding.preprocessing.image import LazyImage, load_image
from grounding.utils.files import write_atomically


class BatchExporter:
    """Streams the records to each output, so that no output is held in memory."""

    def __init__(
        self,
        table: TaskTable,
        progress_log: ProgressLog,
        batch_input: BatchInput,
        prompt: Prompt,
        outputs: BatchOutputs,
    ) -> None:
        self._table, self._progress_log = table, progress_log
        self._input, self._prompt, self._outputs = batch_input, prompt, outputs
        self._coco_copy_paths: dict[Path, Path] = {}
        """For a file of rows: the upright copy of each image that has an orientation tag."""

    def write_outputs(self) -> None:
        """Images come first, since a copy can fail its task. JSON Lines comes last, to signal completion."""
        outputs, class_names = self._outputs, self._get_class_names()
        has_captions = not self._prompt.class_names
        if outputs.yolo_directory:
            self._progress_log.mark_output_replaceable(outputs.yolo_directory)
            images = self._iter_encoded_images(encode_portable_image)
            records = (
                (
                    self._format_name(stored.image_path, self._input.root),
                    image,
                    json.loads(stored.record_json),
                )
                for stored, image in images
            )
            write_yolo(outputs.yolo_directory, records, class_names or {}, outputs.val_fraction)
        image_root = self._write_coco_images()
        self._write_errors()
        if outputs.coco_path:
            directory = outputs.coco_path.parent.resolve()
            image_directory = (
                format_relative_path(image_root, directory) if self._input.is_directory else None
            )
            coco_records = partial(self._iter_named_records, directory, self._coco_copy_paths)
            with self._open_output(outputs.coco_path) as file:
                write_coco(file, coco_records, class_names, has_captions, image_directory)
        if outputs.csv_path:
            csv_records = partial(self._iter_named_records, outputs.csv_path.parent.resolve(), {})
            with self._open_output(outputs.csv_path) as file:
                write_csv(file, csv_records, class_names, has_captions)
        if outputs.jsonl_path:
            with self._open_output(outputs.jsonl_path) as file:
                for stored in self._table.iter_records(outputs.is_sorted_by_support):
                    file.write(f"{stored.record_json}\n")

    def _get_class_names(self) -> dict[str, str] | None:
        if self._prompt.caption and (stored := next(self._table.iter_records(False), None)):
            phrases = json.loads(stored.record_json)["phrases"]
            return {phrase["text"]: " ".join(phrase["text"].split()) for phrase in phrases}
        return self._prompt.class_names_by_phrase or None

    def _format_name(self, image_path: Path, output_directory: Path) -> str:
        """Labeling tools expect names relative to an input directory. A row's is relative to the output."""
        start = self._input.root if self._input.is_directory else output_directory
        return format_relative_path(image_path, start)

    def _iter_named_records(
        self, output_directory: Path, copy_paths: dict[Path, Path]
    ) -> Iterator[tuple[str, ResultRecord]]:
        for stored in self._table.iter_records(self._outputs.is_sorted_by_support, self._prompt.is_shared):
            image_path = copy_paths.get(stored.image_path, stored.image_path)
            yield self._format_name(image_path, output_directory), json.loads(stored.record_json)

    def _iter_encoded_images[Encoded](
        self,
        encode_image: Callable[[LazyImage, Path], Encoded],
        is_selected: Callable[[Path], bool] = lambda _: True,
    ) -> Iterator[tuple[StoredRecord, Encoded]]:
        """Yield each labeled image once. Fail the tasks of an image that is not the one that was labeled."""
        errors_by_path = {}
        records = self._table.iter_records(sort_by_support=False, one_per_image=True)
        for stored in tqdm(records, "Copying", self._table.count_tasks().succeeded, delay=2, disable=None):
            if not is_selected(stored.image_path):
                continue
            try:
                encoded_image = encode_image(_load_unmodified_image(stored), stored.image_path)
            except GroundingError as error:
                errors_by_path[stored.image_path] = str(error)
                tqdm.write(str(error), sys.stderr)
            else:
                yield stored, encoded_image
        self._table.fail_images(errors_by_path)

    def _write_coco_images(self) -> Path:
        """Write upright copies if an image has an orientation tag. Return the root of the COCO file's names.

        A directory's other images are linked beside the copies, since loaders such as supervision's reject
        a `file_name` outside the image directory.
        """
        root, directory = self._input.root, self._outputs.coco_image_directory
        if directory is None:
            return root
        self._progress_log.mark_output_replaceable(directory)
        records = self._table.iter_records(sort_by_support=False, one_per_image=True)
        tagged_paths = {stored.image_path for stored in records if has_orientation_tag(stored.image_path)}
        if not tagged_paths:
            remove_image_directory(directory)
            return root
        directory = directory.resolve()
        write_image_directory(directory, self._iter_coco_images(directory, tagged_paths))
        print(
            f"Images with an orientation tag: {len(tagged_paths):,}. '{self._outputs.coco_path}' refers to"
            f" upright copies in '{self._outputs.coco_image_directory}'.",
            file=sys.stderr,
        )
        return directory

    def _iter_coco_images(
        self, directory: Path, tagged_paths: set[Path]
    ) -> Iterator[tuple[str, bytes | Path]]:
        def encode_if_tagged(image: LazyImage, path: Path) -> bytes | Path:
            return encode_upright_image(image, path) if path in tagged_paths else path

        if self._input.is_directory:
            for stored, source in self._iter_encoded_images(encode_if_tagged):
                yield self._format_name(stored.image_path, directory), source
            return
        for stored, content in self._iter_encoded_images(encode_upright_image, tagged_paths.__contains__):
            path = stored.image_path
            copy_path = append_suffix(
                directory / path.stem, f"-{compute_name_digest(str(path))}{path.suffix}"
            )
            self._coco_copy_paths[path] = copy_path
            yield copy_path.name, content

    def _write_errors(self) -> None:
        """Also remove the annotated images of the failed tasks, which show an earlier image."""
        if not self._table.count_tasks().failed:
            self._outputs.errors_path.unlink(missing_ok=True)
            return
        key_name = "image" if self._input.is_directory else "line"
        with self._open_output(self._outputs.errors_path) as file:
            for key, error in self._table.iter_errors():
                file.write(f"{json.dumps({key_name: key, 'error': error})}\n")
                annotated_path = self._outputs.get_annotated_path(key)
                if annotated_path and annotated_path.is_file():
                    annotated_path.unlink()

    @contextmanager
    def _open_output(self, path: Path) -> Iterator[TextIO]:
        """`write_atomically` syncs the file, which matters because the progress log is deleted next."""
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            yield file
        self._progress_log.mark_output_replaceable(path)


def _load_unmodified_image(stored: StoredRecord) -> LazyImage:
    image = load_image(stored.image_path)
    if stored.content_hash:
        is_modified = image.content_hash != stored.content_hash
    else:
        is_modified = get_fingerprint(stored.image_path) != stored.fingerprint
    if is_modified:
        raise GroundingError(
            f"{image.name} changed after it was labeled: repeat the command with --overwrite."
        )
    return image
