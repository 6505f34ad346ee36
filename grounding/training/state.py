"""The training state: everything that an interrupted run needs to resume, in one safetensors file.

Its metadata is a `Progress`. Its tensors are `weights/NAME`, `SLOT/NAME` for each optimizer slot, and
`init/NAME` for the copy of a shipped initial checkpoint.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load as deserialize_tensors
from safetensors.torch import save as serialize_tensors
from torch import Tensor, nn
from torch.optim import Optimizer

from grounding.checkpoint import CheckpointConfig
from grounding.datasets.formats.example import Example
from grounding.errors import GroundingError
from grounding.language.taught import TaughtWord
from grounding.migrations import STATE_FORMAT_VERSION, ResumeContext, migrate_progress, migrate_state_tensors
from grounding.training.config import TrainConfig
from grounding.utils.files import write_atomically

STATE_FILE = "state.safetensors"
_WEIGHTS_SLOT, _INIT_SLOT = "weights", "init"


class EpochMetrics(BaseModel):
    number: int
    """Counted from 1."""
    loss: float
    """The mean over the epoch's steps of the loss per phrase."""
    accuracy: float
    """The validation accuracy in percent. With `preserve_base_model`, the recall with a correct box."""
    seconds: float
    false_positive_rate: float | None = None
    """In percent, with `preserve_base_model`."""
    selection_score: float | None = None
    """`FineTuneEvaluation.selection_score`, with `preserve_base_model`."""

    def __str__(self) -> str:
        text = f"Epoch {self.number}: loss {self.loss:.3f}, validation {self.accuracy:.1f}%"
        if self.false_positive_rate is None:
            return text
        return f"{text}, false alarms {self.false_positive_rate:.1f}%"


class RunInputs(BaseModel):
    """Identifies a run's data and initial checkpoint. No digest depends on a key or weight name."""

    data_digest: str
    init_digest: str | None = None
    shipped_init_name: str | None = None
    """The name of the initial checkpoint, if it is a shipped model."""

    def has_same_init(self, other: "RunInputs") -> bool:
        """A shipped model matches by name too, since a later release may replace its weights."""
        if self.shipped_init_name is not None and self.shipped_init_name == other.shipped_init_name:
            return True
        return self.init_digest == other.init_digest


class Progress(BaseModel):
    format_version: int = STATE_FORMAT_VERSION
    config: TrainConfig
    """Without local paths."""
    is_config_pinned: bool = False
    """Whether `config` replaces the recipe on resumption, as the shipped recipe may have changed."""
    inputs: RunInputs | None
    """`None` if they are unknown, which matches no job."""
    init_config: CheckpointConfig | None = None
    """The config of a shipped initial checkpoint. The run resumes from this copy and from `init/`."""
    backbone_identity: str = ""
    step: int = 0
    """The number of completed steps."""
    epoch_loss: float = 0.0
    epoch_seconds: float = 0.0
    history: list[EpochMetrics] = []
    baseline_score: float | None = None
    """With `preserve_base_model`, the selection score of the initial weights."""
    is_finished: bool = False

    @property
    def best(self) -> EpochMetrics | None:
        """The best epoch. `None` if no epoch exceeds `baseline_score`."""
        if self.baseline_score is None:
            return max(reversed(self.history), key=lambda epoch: epoch.accuracy, default=None)
        improved_epochs = [
            epoch
            for epoch in self.history
            if epoch.selection_score is not None and epoch.selection_score > self.baseline_score
        ]
        return max(improved_epochs, key=lambda epoch: epoch.selection_score or 0, default=None)


def compute_data_digest(splits: Iterable[Sequence[Example]]) -> str:
    """Hash each split's captions and labels, and the name and byte size of each image."""
    digest = hashlib.sha256()
    for examples in splits:
        digest.update(f"{len(examples)}".encode())
        for example in examples:
            labels = [(label.start, label.end, label.boxes, label.absent) for label in example.labels]
            record = (example.image.name, example.image.stat().st_size, example.caption, labels)
            digest.update(json.dumps(record).encode())
    return digest.hexdigest()


def compute_model_digest(weights: Mapping[str, Tensor], words: Iterable[TaughtWord] = ()) -> str:
    """Hash the values of weights and taught words, so that a migration leaves the digest unchanged."""
    tensor_digests = sorted(
        hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest() for tensor in weights.values()
    )
    word_values = [
        (word.name, word.placeholder_noun, word.embedding, word.image_count, word.redefined) for word in words
    ]
    return f"sha256:{hashlib.sha256(json.dumps([tensor_digests, word_values]).encode()).hexdigest()}"


def write_state(
    directory: Path,
    progress: Progress,
    module: nn.Module,
    optimizers: Iterable[Optimizer],
    init_weights: Mapping[str, Tensor],
) -> None:
    tensors = {f"{_WEIGHTS_SLOT}/{name}": tensor for name, tensor in module.state_dict().items()}
    tensors |= {f"{_INIT_SLOT}/{name}": tensor for name, tensor in init_weights.items()}
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for optimizer in optimizers:
        for parameter, slots in optimizer.state.items():
            tensors |= {f"{slot}/{names[parameter]}": tensor for slot, tensor in slots.items()}
    _write_state_file(directory, progress, {key: tensor.contiguous() for key, tensor in tensors.items()})


def mark_finished(directory: Path, progress: Progress) -> None:
    """Replace the state with its metadata, as there is nothing left to resume."""
    _write_state_file(directory, progress.model_copy(update={"is_finished": True}), {})


def _write_state_file(directory: Path, progress: Progress, tensors: dict[str, Tensor]) -> None:
    with write_atomically(directory / STATE_FILE) as temporary_path:
        temporary_path.write_bytes(serialize_tensors(tensors, {"progress": progress.model_dump_json()}))


def read_progress(directory: Path, context: ResumeContext | None = None) -> Progress:
    """Read the state's metadata in the current format. A job that may resume the run passes `context`."""
    path = directory / STATE_FILE
    try:
        stored = _read_metadata(path)
        if stored["format_version"] > STATE_FORMAT_VERSION:
            raise GroundingError(
                f"'{path}' has format {stored['format_version']}: upgrade grounding to resume it."
            )
        return Progress.model_validate(migrate_progress(stored, context))
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise GroundingError(
            f"The training state '{path}' is damaged, or is from a later release."
        ) from error


def read_init_weights(directory: Path) -> dict[str, Tensor]:
    """Read the weights that belong to `Progress.init_config`."""
    return _read_tensors(directory)[_INIT_SLOT]


def restore_state(directory: Path, module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """Load the saved weights into `module`, and the saved slots into `optimizers`."""
    tensors_by_slot = _read_tensors(directory)
    tensors_by_slot.pop(_INIT_SLOT, None)
    try:
        module.load_state_dict(tensors_by_slot.pop(_WEIGHTS_SLOT))
    except (RuntimeError, KeyError) as error:
        raise GroundingError(
            f"The weights in '{directory / STATE_FILE}' do not fit the model: choose another --out."
        ) from error
    names = {parameter: name for name, parameter in module.named_parameters()}
    for optimizer in optimizers:
        ordered_names = [
            names[parameter] for group in optimizer.param_groups for parameter in group["params"]
        ]
        state = {}
        for index, name in enumerate(ordered_names):
            if slots := {slot: tensors[name] for slot, tensors in tensors_by_slot.items() if name in tensors}:
                state[index] = slots
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _read_metadata(path: Path) -> Any:
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["progress"])


def _read_tensors(directory: Path) -> dict[str, dict[str, Tensor]]:
    """Return the state's tensors by slot, then by parameter name."""
    path = directory / STATE_FILE
    tensors = deserialize_tensors(path.read_bytes())
    tensors_by_slot: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in migrate_state_tensors(tensors, _read_metadata(path)["format_version"]).items():
        slot, _, name = key.partition("/")
        tensors_by_slot[slot][name] = tensor.clone()
    return tensors_by_slot
