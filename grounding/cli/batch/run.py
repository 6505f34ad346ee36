"""Runs a batch: validates it, starts or resumes it, shards its tasks, and writes the outputs."""

import hashlib
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from grounding.cli.batch.export import BatchExporter
from grounding.cli.batch.inputs import BatchInput, get_fingerprint
from grounding.cli.batch.outputs import BatchOutputs, check_paths_not_existing
from grounding.cli.batch.progress import BatchSettings, ProgressLog, TaskTable, open_task_table
from grounding.cli.prompt import Prompt
from grounding.datasets.formats.problems import Problem
from grounding.errors import GroundingError
from grounding.utils.files import lock_directory

if TYPE_CHECKING:
    from accelerate import PartialState

    from grounding.cli.batch.worker import BatchWorker

logger = logging.getLogger(__name__)

_BARRIER_TIMEOUT = timedelta(days=7)
"""One shard may finish long before another."""


def run_batch(
    input_path: Path, prompt: Prompt, outputs: BatchOutputs, model: str | None, device: str, overwrite: bool
) -> None:
    """If some tasks fail, write the others' results and then raise `GroundingError`."""
    batch_input, progress_log = BatchInput(input_path), ProgressLog(outputs.progress_directory)
    _check_options(batch_input, prompt, outputs)
    with open_task_table() as table, ExitStack() as stack:
        table.add_tasks(batch_input.iter_tasks(outputs.is_batch_output))
        if not table.count_tasks().total:
            raise GroundingError(f"'{input_path}' has no {batch_input.unit}s.")
        input_files = filter(None, [input_path, prompt.class_names_path])
        outputs.check_paths(chain(input_files, table.iter_image_paths()))
        if not overwrite:
            outputs.check_not_existing(progress_log.is_output_replaceable)

        # Imported after the cheap checks, because PyTorch is slow to import.
        from grounding.cli.batch.worker import BatchWorker
        from grounding.grounder import Grounder

        state = stack.enter_context(_join_process_group())
        rank, world_size = (state.process_index, state.num_processes) if state else (0, 1)
        worker = BatchWorker(Grounder.load(model, _select_device(device, state)), prompt, outputs)
        settings = _build_settings(batch_input, prompt, outputs, model)
        if rank == 0:
            stack.callback(_remove_if_empty, progress_log.directory)
            stack.enter_context(lock_directory(progress_log.directory, "batch"))
            stack.enter_context(outputs.lock_paths())
            _start_or_resume(progress_log, settings, table, outputs, overwrite)
        if state:
            state.wait_for_everyone()
        table.store_results(progress_log.iter_results())
        _run_shard(worker, table, progress_log, batch_input, rank, world_size)
        if state:
            state.wait_for_everyone()
        if rank == 0:
            _collect_results(worker, table, progress_log, batch_input)
            if not overwrite:
                outputs.check_not_existing(progress_log.is_output_replaceable)
            _finalize_batch(table, progress_log, batch_input, prompt, outputs)


def _check_options(batch_input: BatchInput, prompt: Prompt, outputs: BatchOutputs) -> None:
    if batch_input.is_directory and not prompt.is_shared:
        raise GroundingError(f"The directory '{batch_input.path}' needs --classes or --caption.")
    if outputs.yolo_directory and not prompt.is_shared:
        raise GroundingError("--yolo needs the same classes for all images: add --classes or --caption.")
    if not 0 <= outputs.val_fraction < 1:
        raise GroundingError(f"--val-fraction must be at least 0 and below 1, not {outputs.val_fraction:g}.")
    if outputs.is_sorted_by_support and prompt.class_names:
        raise GroundingError("--sort support ranks captions, so it cannot be combined with --classes.")
    if outputs.has_masks and not (outputs.jsonl_path or outputs.coco_path or outputs.yolo_directory):
        raise GroundingError("--masks needs an output that stores polygons: --out, --coco or --yolo.")


@contextmanager
def _join_process_group() -> Iterator["PartialState | None"]:
    """Yield Accelerate's state under `torchrun`. Otherwise yield None, which saves Accelerate's import."""
    from torch import distributed

    if not (distributed.is_available() and distributed.is_torchelastic_launched()):
        yield None
        return
    from accelerate import PartialState

    # The group only runs barriers. Gloo, unlike NCCL, lets several processes share a GPU.
    state = PartialState(cpu=True, backend="gloo", timeout=_BARRIER_TIMEOUT)
    try:
        yield state
    finally:
        state.destroy_process_group()


def _select_device(device: str, state: "PartialState | None") -> str:
    """Assign a machine's GPUs to its processes round-robin."""
    import torch

    if state and state.num_processes > 1 and device in ("auto", "cuda") and torch.cuda.is_available():
        return f"cuda:{state.local_process_index % torch.cuda.device_count()}"
    return device


def _build_settings(
    batch_input: BatchInput, prompt: Prompt, outputs: BatchOutputs, model: str | None
) -> BatchSettings:
    from grounding.checkpoint import CONFIG_FILE, WEIGHTS_FILE, resolve_checkpoint
    from grounding.result import check_threshold

    directory = resolve_checkpoint(model)
    checkpoint_bytes = (directory / CONFIG_FILE).read_bytes() + (directory / WEIGHTS_FILE).read_bytes()
    return {
        "input": batch_input.digest.hexdigest(),
        "model": hashlib.sha256(checkpoint_bytes).hexdigest(),
        "threshold": None if prompt.threshold is None else check_threshold(prompt.threshold),
        "--caption": prompt.caption,
        "--classes": "\n".join(prompt.class_names),
        "--closer": prompt.closer,
        "--masks": outputs.has_masks,
        **{option: str(path.resolve()) if path else None for option, path in outputs.paths_by_option.items()},
    }


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _start_or_resume(
    progress_log: ProgressLog,
    settings: BatchSettings,
    table: TaskTable,
    outputs: BatchOutputs,
    overwrite: bool,
) -> None:
    if not overwrite:  # Another batch may have finished before the locks were acquired.
        outputs.check_not_existing(progress_log.is_output_replaceable)
    stored_settings = progress_log.read_settings()
    if stored_settings is not None:
        changed_keys = [key for key, value in settings.items() if stored_settings.get(key) != value]
        if not changed_keys:
            print(f"Resuming from '{progress_log.directory}'.", file=sys.stderr)
            return
        if not overwrite:
            raise GroundingError(
                f"The unfinished batch in '{progress_log.directory}' has a different"
                f" {' and '.join(changed_keys)}: repeat its command, choose other outputs,"
                " or add --overwrite to restart."
            )
    if not overwrite:
        outputs.check_not_existing(lambda _: False)
        check_paths_not_existing(outputs.find_annotated_images(table.iter_keys()))
    progress_log.clear()
    for path in outputs.find_annotated_images(table.iter_keys()):
        path.unlink()
    progress_log.write_settings(settings)


def _run_shard(
    worker: "BatchWorker",
    table: TaskTable,
    progress_log: ProgressLog,
    batch_input: BatchInput,
    rank: int,
    world_size: int,
    retry_failed: bool = True,
) -> None:
    task_count = sum(1 for _ in table.iter_pending_tasks(rank, world_size, retry_failed))
    logger.info("Process %d of %d has %d pending %ss", rank + 1, world_size, task_count, batch_input.unit)
    with tqdm(total=task_count, unit=batch_input.unit, disable=None if rank == 0 else True) as progress_bar:
        for results in worker.run_tasks(table.iter_pending_tasks(rank, world_size, retry_failed)):
            progress_log.append_results(results)
            progress_bar.update(len(results))
            for result in results:
                if result.error:
                    tqdm.write(
                        str(Problem(batch_input.format_location(result.key), result.error)), sys.stderr
                    )


def _collect_results(
    worker: "BatchWorker", table: TaskTable, progress_log: ProgressLog, batch_input: BatchInput
) -> None:
    """Load the results of all processes, and rerun the tasks whose image changed during the run."""
    table.store_results(progress_log.iter_results())
    counts = table.count_tasks()
    if counts.succeeded + counts.failed < counts.total:
        raise GroundingError(
            f"Some {batch_input.unit}s were not processed:"
            " all processes must see the same images and output directory."
        )
    if table.reset_modified_tasks(get_fingerprint):
        _run_shard(worker, table, progress_log, batch_input, rank=0, world_size=1, retry_failed=False)
        table.store_results(progress_log.iter_results())


def _finalize_batch(
    table: TaskTable,
    progress_log: ProgressLog,
    batch_input: BatchInput,
    prompt: Prompt,
    outputs: BatchOutputs,
) -> None:
    progress_log.mark_finalizing(outputs.exported_paths)
    BatchExporter(table, progress_log, batch_input, prompt, outputs).write_outputs()
    progress_log.clear()
    counts = table.count_tasks()
    if batch_input.skipped_file_count:
        print(f"Skipped files that are not images: {batch_input.skipped_file_count:,}.", file=sys.stderr)
    paths = ", ".join(f"'{path}'" for path in outputs.paths_by_option.values() if path)
    summary = f"Wrote {counts.succeeded:,} of {counts.total:,} {batch_input.unit}s to {paths}"
    if counts.failed:
        raise GroundingError(f"{summary}; '{outputs.errors_path}' lists the errors.")
    print(f"{summary}.", file=sys.stderr)
