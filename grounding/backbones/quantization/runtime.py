"""ONNX Runtime sessions, and the disk cache of converted models."""

import logging
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from grounding.storage.resources import get_cache_directory
from grounding.utils.files import report_write_errors, write_all_atomically
from grounding.utils.timing import log_duration

# ONNX Runtime reads this at import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

type Tower = Callable[..., Sequence[Tensor]]
"""An encoder as a function from tensors to float32 tensors, in either runtime."""

_CHECKSUM_BLOCK_BYTES = 2**24
"""Large, because each block waits for the GIL while other threads load their models."""

_logger = logging.getLogger(__name__)


def get_or_convert_model(cache_name: str, model_name: str, convert_model: Callable[[], bytes]) -> Path:
    """Return the path of a cached ONNX model. `convert_model` is called if the file is missing or corrupt."""
    path = get_cache_directory(cache_name) / f"{model_name}.onnx"
    if _has_valid_checksum(path):
        return path
    with report_write_errors(path):
        lock = FileLock(path.with_suffix(".lock")).acquire()
    with lock:
        if not _has_valid_checksum(path):  # Another process may have converted it while this one waited.
            with (
                log_duration(_logger, "Converted '%s'", path),
                write_all_atomically(path, path.with_suffix(".crc32")) as (model_path, checksum_path),
            ):
                model_path.write_bytes(convert_model())
                checksum_path.write_bytes(_compute_checksum(model_path))
    return path


def create_session(path: Path) -> Tower:
    """Return a function that runs the ONNX model on the CPU, with positional tensors as its inputs."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows' event tracing ignores `ORT_DISABLE_TELEMETRY`.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would keep spinning on the cores that the next stage needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The graphs already use fused operators, so optimization would only slow the start.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    input_names = [value.name for value in session.get_inputs()]

    def run_session(*inputs: Tensor) -> list[Tensor]:
        arrays = {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, arrays)]

    return run_session


def _has_valid_checksum(path: Path) -> bool:
    try:
        return path.with_suffix(".crc32").read_bytes() == _compute_checksum(path)
    except FileNotFoundError:
        return False


def _compute_checksum(path: Path) -> bytes:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}\n".encode()
