"""Records a run's metrics as TensorBoard events and as a plot."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from grounding.training.state import EpochMetrics
from grounding.utils.files import write_atomically

LOG_DIRECTORY = "logs"
CURVES_FILE = "curves.png"


class MetricLogger:
    """Writes events in the calling thread. `SummaryWriter`'s thread prints a traceback on a full disk."""

    def __init__(self, output_directory: Path, start_step: int) -> None:
        """TensorBoard discards earlier events after `start_step`, which the training state never saved."""
        log_directory = output_directory / LOG_DIRECTORY
        log_directory.mkdir(exist_ok=True)
        if start_step == 0:
            for stale_path in log_directory.glob("events.out.tfevents.*"):
                stale_path.unlink()
        self._path = log_directory / f"events.out.tfevents.{time.time():.6f}"
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=step, summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def plot_curves(history: Sequence[EpochMetrics], path: Path) -> None:
    """Save a plot of the training loss and the validation accuracy by epoch."""
    figure = Figure((9, 3.5), layout="constrained")
    curves = {
        "Training loss": [epoch.loss for epoch in history],
        "Validation accuracy (%)": [epoch.accuracy for epoch in history],
    }
    for axes, (title, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot([epoch.number for epoch in history], values, marker="o")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
