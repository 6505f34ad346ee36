"""Runs a batch's tasks through the model, with many captions in each forward pass."""

import errno
import json
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from grounding.cli.batch.outputs import BatchOutputs, format_relative_path
from grounding.cli.batch.progress import Task, TaskResult
from grounding.cli.prompt import Prompt
from grounding.datasets.formats.example import ResultRecord
from grounding.datasets.formats.jsonl import INVENTORY, parse_image_row, parse_row
from grounding.datasets.formats.polygons import mask_to_polygons
from grounding.errors import GroundingError
from grounding.grounder import Grounder, Request
from grounding.language.validation import check_caption, check_spans
from grounding.postprocessing.masks import compute_mask_windows
from grounding.preprocessing.image import load_image
from grounding.result import Result

MAX_IMAGES_PER_CPU_PASS = 2
"""More would use more memory, and be no faster."""
MAX_IMAGES_PER_GPU_PASS = 8
MAX_ROWS_PER_PASS = 40
MAX_CHARACTERS_PER_PASS = 8000
"""The row count times the length of the longest caption, to which all are padded."""


class _PreparedTask(NamedTuple):
    task: Task
    extra_fields: dict[str, Any]
    """The row's keys that the batch does not use, which are copied to the output."""
    request: Request


class BatchWorker:
    def __init__(self, grounder: Grounder, prompt: Prompt, outputs: BatchOutputs) -> None:
        self._grounder, self._prompt, self._outputs = grounder, prompt, outputs
        self._output_directory = outputs.primary_path.parent.resolve()
        self._load_image = lru_cache(maxsize=1)(load_image)
        self._renamed_keys: set[str] = set()
        if outputs.has_masks:  # Loaded now, so that a failed download is not reported as an image's error.
            from grounding.backbones.sam import load_sam

            load_sam(grounder.device)

    def run_tasks(self, tasks: Iterable[Task]) -> Iterator[list[TaskResult]]:
        """Yield the results of each pass. `tasks` is grouped by image, so that each is encoded once."""
        self._load_image.cache_clear()
        minibatch: list[_PreparedTask] = []
        for task in tasks:
            try:
                prepared = self._prepare_task(task)
            except GroundingError as error:
                yield [TaskResult(task.key, task.fingerprint, error=str(error))]
                continue
            if minibatch and not self._fits_one_pass([*minibatch, prepared]):
                yield self._run_minibatch(minibatch)
                minibatch = []
            minibatch.append(prepared)
        if minibatch:
            yield self._run_minibatch(minibatch)

    def _prepare_task(self, task: Task) -> _PreparedTask:
        if task.input_error:
            raise GroundingError(task.input_error)
        spans = None
        if self._prompt.is_shared:
            extra_fields = parse_image_row(task.row_json).model_extra if task.row_json else None
            caption = self._prompt.caption or ""
        else:
            row = parse_row(task.row_json)
            extra_fields, caption = row.model_extra, check_caption(row.caption)
            if row.phrases:
                spans = check_spans(caption, [(phrase.start, phrase.end) for phrase in row.phrases])
        image = self._load_image(task.image_path)
        return _PreparedTask(task, extra_fields or {}, Request(image, caption, spans))

    def _fits_one_pass(self, minibatch: list[_PreparedTask]) -> bool:
        if self._prompt.class_names or self._prompt.closer or self._outputs.has_masks:
            max_image_count = 1  # These are slow, and an interruption loses the current pass.
        elif self._grounder.device.type == "cpu":
            max_image_count = MAX_IMAGES_PER_CPU_PASS
        else:
            max_image_count = MAX_IMAGES_PER_GPU_PASS
        padded_length = max(len(prepared.request.caption) for prepared in minibatch)
        return (
            len(minibatch) <= MAX_ROWS_PER_PASS
            and len({prepared.task.image_path for prepared in minibatch}) <= max_image_count
            and len(minibatch) * padded_length <= MAX_CHARACTERS_PER_PASS
        )

    def _run_minibatch(self, minibatch: list[_PreparedTask]) -> list[TaskResult]:
        """If the pass fails, retry each task alone, to attribute the error."""
        try:
            results = self._predict([prepared.request for prepared in minibatch])
            return [self._finish_task(*pair) for pair in zip(minibatch, results, strict=True)]
        except GroundingError as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise  # Every later task would fail too, so the batch stops and can be resumed.
            if len(minibatch) > 1:
                return [result for prepared in minibatch for result in self._run_minibatch([prepared])]
            task = minibatch[0].task
            return [TaskResult(task.key, task.fingerprint, error=str(error))]

    def _predict(self, requests: list[Request]) -> list[Result]:
        prompt = self._prompt
        if not prompt.class_names:
            return self._grounder.ground_many(requests, prompt.threshold, closer=prompt.closer)
        return [
            self._grounder.detect(request.image, prompt.class_names, prompt.threshold, closer=prompt.closer)
            for request in requests
        ]

    def _finish_task(self, prepared: _PreparedTask, result: Result) -> TaskResult:
        """Write the annotated image, and serialize the record."""
        task = prepared.task
        if annotated_path := self._outputs.get_annotated_path(task.key):
            from grounding.visualization.box_annotations import save_annotated

            save_annotated(result, annotated_path)
        record: ResultRecord = {"line": task.key} if isinstance(task.key, int) else {}
        record["image"] = format_relative_path(Path(task.image_path), self._output_directory)
        record |= result.to_dict()
        if self._prompt.class_names:
            record[INVENTORY] = True
        if self._outputs.has_masks:
            longest_side = max(result.width, result.height)
            mask_windows = compute_mask_windows(result, self._grounder.device)
            for phrase, windows in zip(record["phrases"], mask_windows, strict=True):
                phrase["polygons"] = [
                    mask_to_polygons(mask, *window[:2], longest_side) for window, mask in windows
                ]
        extra_fields = self._rename_conflicting_keys(prepared.extra_fields, record)
        record_json = json.dumps(extra_fields | record)
        return TaskResult(task.key, task.fingerprint, record_json, content_hash=result.image.content_hash)

    def _rename_conflicting_keys(self, extra_fields: dict[str, Any], record: ResultRecord) -> dict[str, Any]:
        """Return `extra_fields`, with the prefix `input_` on each key that `record` also has."""
        renamed_fields: dict[str, Any] = {}
        for key, value in extra_fields.items():
            new_key = key
            while (
                new_key in record or new_key in renamed_fields or (new_key != key and new_key in extra_fields)
            ):
                new_key = f"input_{new_key}"
            if new_key != key and key not in self._renamed_keys:
                self._renamed_keys.add(key)
                tqdm.write(f"The input key '{key}' is written as '{new_key}'.", sys.stderr)
            renamed_fields[new_key] = value
        return renamed_fields
