"""Reads and writes checkpoints: directories with `config.json` and `model.safetensors`."""

import filecmp
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError, field_validator
from safetensors import SafetensorError
from safetensors.torch import load as deserialize_weights
from safetensors.torch import save as serialize_weights
from torch import Tensor

from grounding.backbones.base import Backbone
from grounding.backbones.papers import GloVe
from grounding.backbones.registry import BackboneConfig
from grounding.errors import GroundingError, format_validation_error
from grounding.language.taught import MAX_TAUGHT_WORDS, TaughtWord
from grounding.language.vocabulary import TaughtVocabulary
from grounding.migrations import CHECKPOINT_FORMAT_VERSION, migrate_checkpoint_config, migrate_weights
from grounding.modeling.config import ModelConfig
from grounding.modeling.model import GroundingModel
from grounding.postprocessing.calibration import Calibration
from grounding.storage.catalog import DEFAULT_MODEL, SHIPPED_MODELS
from grounding.storage.redaction import redact_command
from grounding.storage.resources import CHECKPOINTS
from grounding.storage.settings import FrozenConfig
from grounding.utils.files import write_all_atomically
from grounding.utils.hub import download_files, get_repository_id

FORMAT_VERSION = CHECKPOINT_FORMAT_VERSION
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
WORD_VECTORS = "word_vectors.txt"
"""A checkpoint's copy of its GloVe file. `backbone.glove` stores this name instead of a local path."""
_PRECISION_PATTERN = re.compile(r" (int8|float16|float32)\b")
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class CheckpointConfig(FrozenConfig):
    format_version: int = FORMAT_VERSION
    model: ModelConfig
    backbone: BackboneConfig = BackboneConfig()
    backbone_identity: str = ""
    """`Backbone.identity` of the backbone whose features the model was trained on."""
    calibration: Calibration = Calibration()
    command: str = ""
    """The command that trained the weights, without local paths."""

    @field_validator("command")
    @classmethod
    def _redact_command(cls, command: str) -> str:
        return redact_command(command)

    def with_words(self, words: Sequence[TaughtWord]) -> "CheckpointConfig":
        """Return a copy whose taught words are `words`."""
        return self.model_copy(update={"model": self.model.model_copy(update={"words": tuple(words)})})


def resolve_checkpoint(name: str | Path | None) -> Path:
    """Return the directory of a shipped model, a local checkpoint or a Hub id. `None` is the default."""
    if name is None:
        return CHECKPOINTS / DEFAULT_MODEL
    if isinstance(name, str) and name.lower() in SHIPPED_MODELS:
        shipped_directory = CHECKPOINTS / name.lower()
        if any(Path(name).glob("*.safetensors")) and not shipped_directory.samefile(name):
            raise GroundingError(
                f"'{name}' is both a local directory and a shipped model:"
                f" write './{name}' or '{shipped_directory}'."
            )
        return shipped_directory
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.name in (CONFIG_FILE, WEIGHTS_FILE) and path.is_file():
        return path.parent
    if isinstance(name, str) and _HUB_ID_PATTERN.fullmatch(name) and not path.parent.is_dir():
        return _download_checkpoint(name)
    raise GroundingError(
        f"Unknown model '{name}': use {', '.join(SHIPPED_MODELS)}, a checkpoint directory or a Hub id."
    )


def _download_checkpoint(repository_id: str) -> Path:
    directory = download_files(repository_id, (CONFIG_FILE, WEIGHTS_FILE))
    if _get_glove_path(read_config(directory)) == directory.absolute() / WORD_VECTORS:
        return download_files(repository_id, (CONFIG_FILE, WEIGHTS_FILE, WORD_VECTORS))
    return directory


def get_model_name(directory: Path) -> str:
    """Return the name that results report for a checkpoint: its Hub id, or else the directory's name."""
    return get_repository_id(directory) or directory.resolve().name


def is_shipped_checkpoint(directory: Path) -> bool:
    return directory.resolve().parent == CHECKPOINTS.resolve()


def read_config(directory: Path) -> CheckpointConfig:
    """Read a checkpoint's config, migrated to the current format."""
    path, stored = directory / CONFIG_FILE, _read_stored_config(directory)
    try:
        config = CheckpointConfig.model_validate(migrate_checkpoint_config(stored))
    except ValidationError as error:
        raise GroundingError(
            f"The checkpoint's '{path}' is damaged: {format_validation_error(error)}."
        ) from error
    if config.backbone.glove == WORD_VECTORS:
        return _replace_glove(config, str(directory.absolute() / WORD_VECTORS))
    return config


def _read_stored_config(directory: Path) -> dict[str, Any]:
    """Parse `CONFIG_FILE`, and check that this release supports its `format_version`."""
    path = directory / CONFIG_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise GroundingError(
                f"The checkpoint '{directory}' has format {stored['format_version']}:"
                " upgrade grounding to open it."
            )
    except OSError as error:
        raise GroundingError(
            f"'{directory}' is not a checkpoint: it has no readable {CONFIG_FILE}."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise GroundingError(f"'{path}' is damaged, or is not a grounding checkpoint's config.") from error
    return stored


def read_weights(directory: Path) -> dict[str, Tensor]:
    """Read a checkpoint's state dict in its stored dtype, migrated to the current names."""
    path = directory / WEIGHTS_FILE
    try:
        weights = deserialize_weights(path.read_bytes())
    except OSError as error:
        raise GroundingError(
            f"'{directory}' is not a checkpoint: it has no readable {WEIGHTS_FILE}."
        ) from error
    except SafetensorError as error:
        raise GroundingError(f"The checkpoint's '{path}' is damaged or truncated.") from error
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise GroundingError(f"The checkpoint's '{path}' is damaged: some weights are not finite.")
    return migrate_weights(weights, _read_stored_config(directory)["format_version"])


def load_model(
    directory: Path, config: CheckpointConfig, backbone: Backbone, weights: Mapping[str, Tensor] | None = None
) -> GroundingModel:
    """Return the model in eval mode on the backbone's device. `weights` replace those in `directory`."""
    check_backbone(directory, config, backbone)
    check_taught_words(config.model.words, backbone)
    model = GroundingModel(config.model, backbone.patch_dim, backbone.text_dim)
    try:
        model.load_state_dict(read_weights(directory) if weights is None else weights)
    except RuntimeError as error:
        raise GroundingError(
            f"The weights in '{directory / WEIGHTS_FILE}' do not fit the model in {CONFIG_FILE}."
        ) from error
    return model.to(backbone.device).eval()


def is_same_backbone(identity: str, backbone: Backbone) -> bool:
    """Return whether `identity` names `backbone` at any precision. An empty identity matches all."""
    if not identity:
        return True
    return _PRECISION_PATTERN.sub("", identity) == _PRECISION_PATTERN.sub("", backbone.identity)


def check_backbone(directory: Path, config: CheckpointConfig, backbone: Backbone) -> None:
    if not is_same_backbone(config.backbone_identity, backbone):
        cause = "another backbone or other word vectors" if config.backbone.glove else "another backbone"
        raise GroundingError(
            f"The checkpoint '{directory}' was trained on {cause}:"
            f" '{config.backbone_identity}', not '{backbone.identity}'."
        )


def check_taught_words(words: Sequence[TaughtWord], backbone: Backbone) -> None:
    if len(words) > MAX_TAUGHT_WORDS:
        raise GroundingError(f"A model holds {MAX_TAUGHT_WORDS:,} taught words at most.")
    for word in words:
        if len(word.vector) != backbone.text_dim:
            raise GroundingError(f"The word '{word.name}' is damaged, or was taught on another backbone.")


def collect_checkpoint_files(directory: Path) -> dict[str, Path | bytes]:
    """Return the files to upload, by name, in the current format and without local paths."""
    config = read_config(directory)
    files: dict[str, Path | bytes] = {
        CONFIG_FILE: _serialize_config(config),
        WEIGHTS_FILE: serialize_weights(read_weights(directory)),
    }
    if glove_path := _get_glove_path(config):
        # The config may name any local file, so upload it only if it holds the model's word vectors.
        identity = GloVe(glove_path).identity
        if config.backbone_identity and identity not in config.backbone_identity:
            raise GroundingError(
                f"The checkpoint '{directory}' was trained on other word vectors than '{glove_path}'."
            )
        files[WORD_VECTORS] = glove_path
    return files


def save_checkpoint(
    directory: Path, config: CheckpointConfig, weights: Mapping[str, Tensor], as_float16: bool = False
) -> None:
    """Write a checkpoint. `as_float16` only affects storage: a loaded model is float32."""
    tensors = {
        name: (tensor.half() if as_float16 and tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in weights.items()
    }
    _write_checkpoint(directory, config, serialize_weights(tensors))


def save_taught_checkpoint(
    directory: Path, config: CheckpointConfig, weights: bytes, overwrite: bool
) -> None:
    """Write a checkpoint whose `weights` are the serialized result of `read_weights`.

    Without `overwrite`, replace only the same model with a subset of the taught words.
    """
    try:
        check_writable(directory)
        conflict = None if overwrite else _describe_conflict(directory, config, weights)
        if conflict:
            raise GroundingError(
                f"'{directory}' holds {conflict}: choose another directory, or ask to overwrite it."
            )
        _write_checkpoint(directory, config, weights)
    except OSError as error:  # The checks read `directory`, which may be inaccessible too.
        raise GroundingError(f"The model cannot be saved to '{directory}': {error.strerror}.") from error


def check_writable(directory: Path) -> None:
    """Raise `GroundingError` if `directory` is a file, or belongs to the package or the Hub cache."""
    if directory.exists() and not directory.is_dir():
        raise GroundingError(f"'{directory}' is a file: a model needs a directory.")
    if directory.resolve().is_relative_to(CHECKPOINTS.resolve()) or get_repository_id(directory.resolve()):
        raise GroundingError(f"'{directory}' is for shipped or downloaded models: choose another directory.")


def _describe_conflict(directory: Path, config: CheckpointConfig, weights: bytes) -> str | None:
    """Describe the data that writing the checkpoint to `directory` would destroy, if any."""
    existing_files = [name for name in (CONFIG_FILE, WEIGHTS_FILE) if (directory / name).exists()]
    if not existing_files:
        if (directory / WORD_VECTORS).exists() and _find_glove_to_copy(directory, config):
            return f"another {WORD_VECTORS}"
        return None
    try:
        existing_config, existing_weights = read_config(directory), read_weights(directory)
    except GroundingError:
        return f"a {existing_files[0]} that is no checkpoint's"
    if serialize_weights(existing_weights) != weights:
        return "another model"
    if _serialize_config(existing_config.with_words(config.model.words)) != _serialize_config(config):
        return "another model"
    vocabulary = TaughtVocabulary(config.model.words)
    for word in existing_config.model.words:
        if not vocabulary.find_word(word.name):
            return f"the word '{word.name}'"
    return None


def _write_checkpoint(directory: Path, config: CheckpointConfig, weights: bytes) -> None:
    glove_path = _find_glove_to_copy(directory, config)
    names = (WEIGHTS_FILE, CONFIG_FILE, WORD_VECTORS) if glove_path else (WEIGHTS_FILE, CONFIG_FILE)
    with write_all_atomically(*(directory / name for name in names)) as temporary_paths:
        temporary_paths[0].write_bytes(weights)
        temporary_paths[1].write_bytes(_serialize_config(config))
        if glove_path:
            shutil.copyfile(glove_path, temporary_paths[2])


def _serialize_config(config: CheckpointConfig) -> bytes:
    """Return the content of `CONFIG_FILE`, which has no local paths."""
    portable_config = _replace_glove(config, WORD_VECTORS if _get_glove_path(config) else None)
    return f"{portable_config.model_dump_json(indent=2)}\n".encode()


def _replace_glove(config: CheckpointConfig, glove: str | None) -> CheckpointConfig:
    return config.model_copy(update={"backbone": config.backbone.model_copy(update={"glove": glove})})


def _get_glove_path(config: CheckpointConfig) -> Path | None:
    """Return the GloVe file that the backbone reads. The OWL-ViT backbones ignore `backbone.glove`."""
    if not config.backbone.glove or config.backbone.name.startswith("owlvit"):
        return None
    return Path(config.backbone.glove).expanduser()


def _find_glove_to_copy(directory: Path, config: CheckpointConfig) -> Path | None:
    """Return the GloVe file of `config`, unless there is none or `directory` already has a copy."""
    source, target = _get_glove_path(config), directory / WORD_VECTORS
    if source is None:
        return None
    if not source.is_file():
        raise GroundingError(f"The word vectors '{source}' cannot be copied: the file does not exist.")
    return None if target.is_file() and filecmp.cmp(source, target, shallow=False) else source
