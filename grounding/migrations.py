"""Upgrades stored data to the current format at load. No other module knows an earlier format.

Format 3 of checkpoints renames config keys and weights. Format 3 of the training state also renames recipe
keys and progress keys, and splits the digest of a run's inputs. Format 2 only added optional keys to
format 1. Recipes and `--set` keys have no version, so they are always migrated.

A value of the wrong type is passed through, for validation to report.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHECKPOINT_FORMAT_VERSION = 3
STATE_FORMAT_VERSION = 3

_MODEL_KEYS = {"sighted": "use_region_head", "names": "class_names", "lookalikes": "negative_count"}
_SWITCHES = {"rivals": "candidate_messages", "like_edges": "category_edges", "colours": "colors"}
_CALIBRATION_KEYS = {"fitting": "instance_slopes", "conditions": "constraint_exponent"}
_TAUGHT_WORD_KEYS = {"stand_in": "placeholder_noun", "photographs": "image_count"}
_RECIPE_NAMES = {"eye": "region-head", "reading": "graphs"}
_RECIPE_KEYS = {
    "batch_images": "batch_size",
    "warmup": "warmup_ratio",
    "made_per_image": "synthetic_per_image",
    "parts": "trainable",
    "eye": "region_head_checkpoint",
    "careful": "preserve_base_model",
    "leash": "l2_sp_weight",
    "mirror": "horizontal_flip",
    "drop_graphs": "graph_drop_rate",
    "save_seconds": "save_interval_seconds",
}
_PROGRESS_KEYS = {"start_merit": "baseline_score", "finished": "is_finished"}
_EPOCH_KEYS = {"false_alarms": "false_positive_rate", "merit": "selection_score"}

_FORMAT_2_WORD_FIELDS = ("name", "stand_in", "embedding", "photographs", "redefined")
_FORMAT_2_SHIPPED_DIGESTS = {
    "1122a684b6106ff72c58891e5cb43e8a45f460e923ee5b693c7565154447cac9",
    "709ba4e8506cee1a3f36dea80b28ef93d0cba4189df6e163e2c01095f4885cfe",
}
"""The SHA-256 of each `model.safetensors` that version 0.2.0 shipped."""

_MIGRATED_MODEL_DIGESTS = {
    # g3raphground
    "f385235cad60224e2e76ea0b3d2f6eda396035c3dfecbe5d683a5f356e3efbd6": (
        "b7565a61150fe415c3a3c1064debca19578e3196fa2db3eb4fec5b535d41f21f"
    ),
    # lspn
    "97e7dd1263228dc117dfb5b0a55ac60e559b168fcb762686083242e778bebf6a": (
        "3f05bb70c290f500d58baa037f60213ac7ec7dab1b8605665d43dd4e676aea74"
    ),
}
"""Maps the digest of each checkpoint that 0.2.0 shipped to that of the same model with a redacted config."""

_MODULE_NAMES = {
    "": {"eye": "region_head", "presence": "presence_head"},
    "eye": {"detector": "instance_head", "colours": "color_head", "modifiers": "modifier_head"},
    "eye.detector": {
        "nouns": "negative_embeddings",
        "cell": "patch_proj",
        "shape": "box_proj",
        "mix": "context_mlp",
        "scene": "global_proj",
        "refine": "box_regressor",
        "thing": "objectness",
        "classes": "class_embeddings",
        "shared": "shared_prompt",
        "word": "query_proj",
        "clues": "score_proj",
        "looks": "box_hidden_proj",
        "judge": "classifier",
        "there": "presence_mlp",
    },
    "eye.colours": {
        "cell": "patch_proj",
        "tints": "pixel_proj",
        "where": "spatial_attention",
        "wanted": "color_query",
        "judge": "classifier",
    },
    "eye.modifiers": {
        "word": "word_proj",
        "cell": "patch_proj",
        "matches": "feature_proj",
        "direct": "skip",
        "judge": "classifier",
    },
    "presence": {
        "seen": "region_proj",
        "query": "query_proj",
        "cell": "patch_proj",
        "summary": "global_proj",
        "peaks": "logit_proj",
        "judge": "classifier",
    },
    "head": {"sets": "set_scorer"},
    "head.sets": {"member": "member_proj", "size": "size_prior", "score": "classifier"},
    "graph": {
        "words": "text_projection",
        "rivals": "candidate_messages",
        "relations": "relation_messages",
        # G³raphGround.
        "in_caption": "span_proj",
        "pair_words": "pair_mlp",
        "pair_gap": "offset_embedding",
        "neighbours": "neighbor_messages",
        "from_neighbours": "neighbor_proj",
        "beliefs": "auxiliary_heads",
        # LSPN.
        "conv1_cells": "conv1_patches",
        "conv1_words": "conv1_phrase",
        "from_rivals": "candidate_mlps",
        "belief": "auxiliary_head",
        "nearest_words": "context_edge_mlp",
        "nearest_weight": "context_edge_weight",
    },
    "graph.words": {"traits": "flag_proj", "tokens": "token_proj", "queries": "query_proj"},
    "graph.proposals": {
        "cell": "patch_proj",
        "box": "box_mlp",
        "phrase": "phrase_proj",
        "clues": "feature_proj",
        "trust": "region_gate",
        "seen": "region_score_proj",
    },
    "graph.rivals": {"standings": "rank_proj", "weights": "weight_proj", "read": "film"},
    "graph.relations": {
        "link": "type_embedding",
        "words": "token_proj",
        "context": "context_mlp",
        "pairs": "pair_film",
        "fit": "pair_classifier",
        "look": "appearance_key",
        "wanted": "appearance_query",
        "judge": "pooled_film",
        "holds": "classifier",
        "message": "message_proj",
    },
    "graph.visual_graph": {"place": "position_proj"},
    "graph.fusion_graph": {"phrase": "phrase_proj", "region": "region_proj", "mix": "output_proj"},
    "graph.neighbours": {"read": "film"},
    "graph.to_subject": {"neighbours": "neighbor_messages"},
    "graph.to_subject.neighbours": {"read": "film"},
    "graph.to_object": {"neighbours": "neighbor_messages"},
    "graph.to_object.neighbours": {"read": "film"},
}
"""For each module path of format 2, without list indices: the new names of its attributes."""


@dataclass(frozen=True)
class ResumeContext:
    """The job that would resume a training state. Formats 1 and 2 are verified against it."""

    output_directory: Path
    inputs: Mapping[str, Any]
    """The job's `RunInputs`."""
    examples: Sequence[Any]
    """The training examples, then those of each validation set."""
    init_directory: Path | None
    init_config: Mapping[str, Any] | None
    """The `CheckpointConfig` in `init_directory`."""
    region_head_checkpoint: str | None
    """The setting as the user wrote it."""
    region_head_directory: Path | None
    region_head_identity: str | None
    """The setting as the current format stores it."""


def migrate_checkpoint_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the parsed `config.json` of a checkpoint."""
    if config["format_version"] >= CHECKPOINT_FORMAT_VERSION:
        return dict(config)
    return {
        **config,
        "format_version": CHECKPOINT_FORMAT_VERSION,
        "model": migrate_model_config(config.get("model")),
        "calibration": _rename_keys(config.get("calibration", {}), _CALIBRATION_KEYS),
    }


def migrate_model_config(config: Any) -> Any:
    """Upgrade a `model` table."""
    config = _rename_keys(config, _MODEL_KEYS)
    if not isinstance(config, dict):
        return config
    if isinstance(switches := config.get("off"), list):
        config["off"] = [_SWITCHES.get(name, name) if isinstance(name, str) else name for name in switches]
    if isinstance(words := config.get("words"), list):
        config["words"] = list(map(migrate_taught_word, words))
    return config


def migrate_taught_word(word: Any) -> Any:
    """Upgrade the fields of a taught word, which has no format version of its own."""
    return _rename_keys(word, _TAUGHT_WORD_KEYS)


def migrate_weights[Value](weights: Mapping[str, Value], format_version: int) -> dict[str, Value]:
    """Upgrade the names in a model's state dict, which was stored in checkpoint format `format_version`."""
    if format_version >= CHECKPOINT_FORMAT_VERSION:
        return dict(weights)
    return {_migrate_weight_name(name): value for name, value in weights.items()}


def migrate_recipe_name(name: str) -> str:
    return _RECIPE_NAMES.get(name, name)


def migrate_recipe_key(key: str) -> str:
    """Upgrade a top-level key of a recipe."""
    return _RECIPE_KEYS.get(key, key)


def migrate_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade any subset of a `TrainConfig`'s keys. The values of `--set` are still strings."""
    migrated = _rename_keys(recipe, _RECIPE_KEYS)
    if "model" in recipe:
        migrated["model"] = migrate_model_config(recipe["model"])
    if recipe.get("parts") == "eye":
        migrated["trainable"] = "region_head"
    with suppress(KeyError, TypeError, ValueError):
        step_count = float(recipe["leash"])  # The reciprocal of the weight. 0 disables both.
        if step_count >= 1:
            migrated["l2_sp_weight"] = 1 / step_count
    return migrated


def migrate_batch_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the settings of an unfinished batch, which have no format version."""
    digest = str(settings.get("model"))
    return {**settings, "model": _MIGRATED_MODEL_DIGESTS.get(digest, digest)}


def migrate_state_tensors[Value](tensors: Mapping[str, Value], format_version: int) -> dict[str, Value]:
    """Upgrade the `slot/parameter` keys of a training state's weights and optimizer state."""
    if format_version >= STATE_FORMAT_VERSION:
        return dict(tensors)
    migrated = {}
    for key, tensor in tensors.items():
        slot, separator, name = key.partition("/model.")
        if not separator:
            migrated[key.replace("/pretraining.out.", "/pretraining.output_proj.")] = tensor
            continue
        name = _migrate_weight_name(name)
        migrated[f"{slot}/model.{name}"] = tensor
        if slot == "weights":  # There is no copy of the initial weights, and these are the closest.
            migrated[f"init/{name}"] = tensor
    return migrated


def migrate_progress(progress: Mapping[str, Any], context: ResumeContext | None) -> dict[str, Any]:
    """Upgrade the metadata of a training state.

    Formats 1 and 2 have one digest of both the data and the initial checkpoint, which cannot be split. They
    get the `inputs` of `context` unless that digest shows other inputs, and `None` otherwise.
    """
    version = progress["format_version"]
    if version >= STATE_FORMAT_VERSION:
        return dict(progress)
    config = migrate_recipe(progress["config"])
    if config["backbone"].get("glove"):
        config["backbone"] = {**config["backbone"], "glove": "word_vectors.txt"}
    migrated = _rename_keys(progress, _PROGRESS_KEYS) | {
        "format_version": STATE_FORMAT_VERSION,
        "config": config,
        "history": [_rename_keys(epoch, _EPOCH_KEYS) for epoch in progress["history"]],
        "inputs": None,
        "is_config_pinned": version == 1,  # The shipped recipes changed with format 2.
    }
    if context is None:
        return migrated
    if _is_same_region_head(config.get("region_head_checkpoint"), context):
        config["region_head_checkpoint"] = context.region_head_identity
    init_weights = b"" if context.init_directory is None else _read_format_2_weights(context.init_directory)
    if progress["inputs"] == _compute_format_2_digest(init_weights, context):
        migrated["inputs"] = context.inputs
    elif context.init_config is not None and context.inputs["shipped_init_name"] == config["model"]["name"]:
        is_replaced = (
            version == 1 or hashlib.sha256(init_weights).hexdigest() not in _FORMAT_2_SHIPPED_DIGESTS
        )
        if is_replaced:  # The digest covers weights that are gone, so the data cannot be verified.
            migrated["inputs"], migrated["is_config_pinned"] = context.inputs, True
            migrated["init_config"] = _reconstruct_init_config(migrated, context.init_config, context)
    return migrated


def _is_same_region_head(stored: str | None, context: ResumeContext) -> bool:
    """Format 2 stored the setting as written, or the digest of the checkpoint's weights file."""
    if context.region_head_directory is None:
        return False
    digest = hashlib.sha256(_read_format_2_weights(context.region_head_directory)).hexdigest()
    return stored in (context.region_head_checkpoint, f"sha256:{digest}")


def _compute_format_2_digest(init_weights: bytes, context: ResumeContext) -> str:
    digest = hashlib.sha256(init_weights)
    if context.init_config is not None and context.init_config["model"]["words"]:
        words = [
            {field: word[_TAUGHT_WORD_KEYS.get(field, field)] for field in _FORMAT_2_WORD_FIELDS}
            for word in context.init_config["model"]["words"]
        ]
        digest.update(ascii(words).encode())
    for example in context.examples:
        labels = [(label.start, label.end, label.boxes) for label in example.labels]
        record = (example.image.name, example.image.stat().st_size, example.caption, labels)
        digest.update(ascii(record).encode())
    return digest.hexdigest()


def _read_format_2_weights(directory: Path) -> bytes:
    """Return a checkpoint's weights file as format 2 wrote it, even if it has been saved again since."""
    content = (directory / "model.safetensors").read_bytes()
    if json.loads((directory / "config.json").read_bytes())["format_version"] <= 2:
        return content
    from safetensors import torch as safetensors_torch  # The parser imports this module, and needs no torch.

    weights = safetensors_torch.load(content)
    return safetensors_torch.save({_revert_weight_name(name): tensor for name, tensor in weights.items()})


def _reconstruct_init_config(
    progress: Mapping[str, Any], replacement: Mapping[str, Any], context: ResumeContext
) -> dict[str, Any]:
    """Return the config of the shipped model that a run started from, as far as the run's files show it."""
    model = {**progress["config"]["model"], "words": []}
    calibration = {}
    last_config = context.output_directory / "last" / "config.json"
    if progress["history"] and last_config.is_file():
        calibration = migrate_checkpoint_config(json.loads(last_config.read_bytes()))["calibration"]
    elif model.get("use_region_head", False) == replacement["model"]["use_region_head"]:
        calibration = replacement["calibration"]
    return {
        "model": model,
        "backbone": progress["config"]["backbone"],
        "backbone_identity": progress.get("backbone_identity", ""),
        "calibration": calibration,
    }


def _get_attribute_names(format_2_path: Sequence[str]) -> dict[str, str]:
    return _MODULE_NAMES.get(re.sub(r"\.\d+", "", ".".join(format_2_path)), {})


def _migrate_weight_name(name: str) -> str:
    parts = name.split(".")
    return ".".join(_get_attribute_names(parts[:index]).get(part, part) for index, part in enumerate(parts))


def _revert_weight_name(name: str) -> str:
    """Invert `_migrate_weight_name`."""
    parts: list[str] = []
    for part in name.split("."):
        old_names = {new: old for old, new in _get_attribute_names(parts).items()}
        parts.append(old_names.get(part, part))
    return ".".join(parts)


def _rename_keys(table: Any, new_keys: Mapping[str, str]) -> Any:
    if not isinstance(table, Mapping):
        return table
    return {new_keys.get(key, key): value for key, value in table.items()}
