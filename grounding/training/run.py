"""A training run, from the arguments of `grounding train` to the finished output directory."""

import hashlib
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from grounding.backbones.registry import load_backbone
from grounding.checkpoint import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    WORD_VECTORS,
    CheckpointConfig,
    check_backbone,
    is_same_backbone,
    is_shipped_checkpoint,
    read_config,
    read_weights,
    resolve_checkpoint,
)
from grounding.datasets.formats.example import Example
from grounding.datasets.loading import list_splits, read_labeled_examples
from grounding.datasets.samples import SampleBuilder
from grounding.datasets.synthetic import build_evaluation_samples
from grounding.errors import GroundingError
from grounding.evaluation.report import REPORT_DIRECTORY, check_report_directory
from grounding.migrations import ResumeContext
from grounding.modeling.model import GroundingModel
from grounding.postprocessing.calibration import Calibration
from grounding.preprocessing.queries import QueryBuilder
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.storage.resources import CHECKPOINTS
from grounding.training.config import HYPERPARAMETERS, TrainConfig, merge_recipes, parse_setting, read_recipe
from grounding.training.dataloader import TrainingDataset, build_training_samples, count_epoch_steps
from grounding.training.initialization import (
    InitialCheckpoint,
    add_class_names,
    create_initial_model,
    teach_missing_words,
)
from grounding.training.metric_logger import CURVES_FILE, LOG_DIRECTORY, plot_curves
from grounding.training.state import (
    STATE_FILE,
    Progress,
    RunInputs,
    compute_data_digest,
    compute_model_digest,
    mark_finished,
    read_init_weights,
    read_progress,
)
from grounding.training.trainer import LAST_DIRECTORY, Trainer, create_accelerator
from grounding.training.validation import FineTuneMonitor, Validator
from grounding.utils.device import resolve_device
from grounding.utils.files import lock_directory, report_disk_full

_OUTPUT_NAMES = (
    STATE_FILE,
    CONFIG_FILE,
    WEIGHTS_FILE,
    WORD_VECTORS,
    CURVES_FILE,
    LAST_DIRECTORY,
    LOG_DIRECTORY,
    REPORT_DIRECTORY,
)


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of `grounding train`, named after its options."""

    data: Sequence[Path]
    out: Path
    model: str | None = None
    val: Sequence[Path] = ()
    init: str | None = None
    recipe: str | None = None
    epochs: int | None = None
    settings: Sequence[str] = ()
    device: str = "auto"
    overwrite: bool = False
    command: str = ""


@dataclass(frozen=True)
class _Splits:
    train: list[Example]
    validation_sets: list[list[Example]]

    @property
    def validation(self) -> list[Example]:
        return [example for examples in self.validation_sets for example in examples]


@dataclass(frozen=True)
class _RunSetup:
    config: TrainConfig
    """With the class names, taught words and epoch count that the data determines."""
    init: InitialCheckpoint | None
    dataset: TrainingDataset
    validator: Validator | FineTuneMonitor


def train(job: TrainingJob) -> Progress:
    """Run `job`, or resume it if `job.out` holds its unfinished state."""
    init = _read_init(job)
    config = _build_config(job, init)
    if job.out.exists() and not job.out.is_dir():
        raise GroundingError(f"--out '{job.out}' is a file, not a directory.")
    device = resolve_device(job.device)
    accelerator = create_accelerator(device)
    if accelerator.num_processes > 1:
        device = accelerator.device
    lock = lock_directory(job.out, "run") if accelerator.is_main_process else nullcontext()
    with report_disk_full(job.out), lock:
        return _run_job(job, config, init, accelerator, device)


def _run_job(
    job: TrainingJob,
    config: TrainConfig,
    init: InitialCheckpoint | None,
    accelerator: Accelerator,
    device: torch.device,
) -> Progress:
    splits = _read_splits(job, config)
    inputs = _identify_inputs(splits, init)
    previous = _find_unfinished_run(job, config, init, splits, inputs)
    check_report_directory(job.out / REPORT_DIRECTORY)
    setup = _set_up_run(job, init, splits, previous, accelerator, device)
    if previous is not None and not _has_same_settings(previous, setup):
        if not job.overwrite:
            raise _make_occupied_error(job.out, "a run with other settings")
        previous, setup = None, _set_up_run(job, init, splits, None, accelerator, device)
    if previous is not None and accelerator.is_main_process:
        print(f"Resuming '{job.out}' after step {previous.step}.", file=sys.stderr)

    config, init, builder = setup.config, setup.init, setup.dataset.builder
    progress = previous or Progress(config=config, inputs=inputs)
    shipped_init = init if inputs.shipped_init_name or progress.init_config else None
    progress = progress.model_copy(
        update={
            "config": _redact_paths(config),
            "backbone_identity": builder.backbone.identity,
            "init_config": shipped_init.config if shipped_init else None,
        }
    )
    torch.manual_seed(config.seed)
    if previous is None or config.preserve_base_model:  # L2-SP needs the initial weights on resumption too.
        model = create_initial_model(config, init, builder)
    else:
        model = GroundingModel(config.model, builder.backbone.patch_dim, builder.backbone.text_dim)
    trainer = Trainer(
        accelerator,
        model,
        _build_checkpoint_config(job, setup),
        setup.dataset,
        setup.validator,
        progress,
        job.out,
        init_weights=shipped_init.weights if shipped_init else {},
    )
    if previous is not None:
        trainer.restore_state()
    trainer.train()

    if accelerator.is_main_process:
        setup.validator.write_report(job.out, progress)
        plot_curves(progress.history, job.out / CURVES_FILE)
        mark_finished(job.out, progress)
    accelerator.wait_for_everyone()
    return progress


def _set_up_run(
    job: TrainingJob,
    init: InitialCheckpoint | None,
    splits: _Splits,
    previous: Progress | None,
    accelerator: Accelerator,
    device: torch.device,
) -> _RunSetup:
    """Complete the config and cache the features, for a new run or to resume `previous`."""
    if init is not None and previous is not None and previous.init_config is not None:
        init = replace(init, config=previous.init_config, weights=read_init_weights(job.out))
    config = _build_config(job, init)
    if previous is not None and previous.is_config_pinned and not job.overwrite:
        paths = config.model_dump(include={"region_head_checkpoint": True, "backbone": {"glove"}})
        config = _apply_arguments(job, previous.config.model_dump(), paths)
    if not config.preserve_base_model:
        config = add_class_names(config, splits.train, previous.config.model if previous else None)
    backbone = load_backbone(config.backbone, device)
    if init is not None:
        check_backbone(init.directory, init.config, backbone)

    builder = SampleBuilder(backbone, QueryBuilder(config.model))
    views = [(image, False) for image in dict.fromkeys(example.image for example in splits.train)]
    builder.encode_images(views[accelerator.process_index :: accelerator.num_processes])
    validator: Validator | FineTuneMonitor
    with accelerator.local_main_process_first():
        if config.preserve_base_model:
            config = _add_taught_words(config, previous, splits.train, builder)
            builder = SampleBuilder(backbone, QueryBuilder(config.model))
        dataset = TrainingDataset(build_training_samples(splits.train, builder, config), builder, config.seed)
        if init is not None and config.preserve_base_model:
            validator = FineTuneMonitor(init, config.model.words, splits.validation, builder)
        else:
            sample_sets = [build_evaluation_samples(examples, builder) for examples in splits.validation_sets]
            validator = Validator(sample_sets, dataset.samples, builder, config)
    if min(config.batch_size, len(dataset)) < accelerator.num_processes:
        raise GroundingError(
            f"{accelerator.num_processes} processes need as many images in a batch: raise batch_size."
        )
    if job.epochs is None:
        min_epochs = math.ceil(config.min_steps / count_epoch_steps(len(dataset), config.batch_size))
        config = config.model_copy(update={"epochs": max(config.epochs, min_epochs)})
    return _RunSetup(config, init, dataset, validator)


def _add_taught_words(
    config: TrainConfig, previous: Progress | None, examples: Sequence[Example], builder: SampleBuilder
) -> TrainConfig:
    """A resumed run keeps its words, since another machine would round their embeddings differently."""
    if previous is not None and previous.config.preserve_base_model:
        words = previous.config.model.words
    else:
        words = teach_missing_words(config.model, examples, builder)
    if new_names := [word.name for word in words if word not in config.model.words]:
        print(f"Taught: {', '.join(new_names)}.", file=sys.stderr)
    return config.model_copy(update={"model": config.model.model_copy(update={"words": words})})


def _build_checkpoint_config(job: TrainingJob, setup: _RunSetup) -> CheckpointConfig:
    config, init, calibration = setup.config, setup.init, Calibration()
    if init is not None and init.config.model.use_region_head == config.model.use_region_head:
        calibration = init.config.calibration
    return CheckpointConfig(
        model=config.model,
        backbone=config.backbone,
        backbone_identity=setup.dataset.builder.backbone.identity,
        calibration=calibration,
        command=job.command,
    )


def _read_init(job: TrainingJob) -> InitialCheckpoint | None:
    if job.init is None:
        return None
    output_directory = job.out.resolve()
    is_output_name = job.init.lower() in SHIPPED_MODELS and Path(job.init).resolve() == output_directory
    if is_output_name and not job.overwrite:  # `--init lspn --out lspn` still means the shipped model.
        directory = CHECKPOINTS / job.init.lower()
    else:
        directory = resolve_checkpoint(job.init)
        if directory.resolve() in (output_directory, output_directory / LAST_DIRECTORY):
            raise GroundingError(f"--out '{job.out}' holds the --init checkpoint: choose another directory.")
    return InitialCheckpoint(directory, read_config(directory), read_weights(directory))


def _build_config(job: TrainingJob, init: InitialCheckpoint | None) -> TrainConfig:
    """Merge the recipe, then the architecture of `init`, then the command line."""
    if job.model is not None and job.model not in SHIPPED_MODELS:
        raise GroundingError(
            f"Unknown model '{job.model}': use {' or '.join(SHIPPED_MODELS)}, or --init for a checkpoint."
        )
    if not (job.model or job.recipe or init):
        raise GroundingError("Say what to train, with --model, --init or --recipe.")
    recipes = [read_recipe(job.recipe or ("finetune" if init else str(job.model)))]
    if init is not None:
        architecture = init.config.model_dump(include={"model", "backbone"})
        if not init.config.model.use_region_head:  # A recipe may add a region head.
            del architecture["model"]["use_region_head"]
        recipes.append(architecture)
    config = _apply_arguments(job, *recipes)
    # `preserve_base_model` freezes the region head, so it yields to adding, replacing or training one.
    keeps_region_head = (
        init is not None
        and config.model.use_region_head == init.config.model.use_region_head
        and not config.region_head_checkpoint
        and config.trainable != "region_head"
    )
    if config.preserve_base_model and keeps_region_head:
        return config.model_copy(update={"trainable": "graphs"})
    return config.model_copy(update={"preserve_base_model": False})


def _apply_arguments(job: TrainingJob, *recipes: Mapping[str, Any]) -> TrainConfig:
    if job.model is not None:
        recipes = ({"model": {"name": job.model}}, *recipes)
    epochs = {} if job.epochs is None else {"epochs": job.epochs}
    config = merge_recipes(*recipes, *map(parse_setting, job.settings), epochs)
    if config.backbone.glove:  # Backbones are cached by this path, so it must be absolute.
        glove_path = Path(config.backbone.glove).expanduser().resolve()
        config = merge_recipes(config.model_dump(), {"backbone": {"glove": str(glove_path)}})
    if job.model not in (None, config.model.name):
        raise GroundingError(
            f"--model is {job.model}, but '{job.init or job.recipe}' is for {config.model.name}."
        )
    return config


def _read_splits(job: TrainingJob, config: TrainConfig) -> _Splits:
    """Without `--val`, a dataset validates on its val split, or else on images held out of training."""
    splits = _Splits([], [read_labeled_examples(path, None, "val") for path in job.val])
    for path in job.data:
        examples = read_labeled_examples(path, None, "train")
        images = list(dict.fromkeys(example.image for example in examples))[: config.max_images]
        held_out = set()
        if not job.val and "val" in list_splits(path):
            splits.validation_sets.append(read_labeled_examples(path, None, "val"))
        elif not job.val and len(images) > 1:
            images.sort(key=lambda image: hashlib.sha256(image.name.encode(errors="replace")).digest())
            held_out = set(images[-math.ceil(HYPERPARAMETERS.validation_fraction * len(images)) :])
            splits.validation_sets.append([example for example in examples if example.image in held_out])
        train_images = set(images) - held_out
        splits.train.extend(example for example in examples if example.image in train_images)
    if not splits.validation_sets:
        raise GroundingError(
            "Training needs two or more labeled images, since some are held out to validate."
        )
    return splits


def _identify_inputs(splits: _Splits, init: InitialCheckpoint | None) -> RunInputs:
    inputs = RunInputs(data_digest=compute_data_digest([splits.train, *splits.validation_sets]))
    if init is not None:
        inputs.init_digest = compute_model_digest(init.weights, init.config.model.words)
        if is_shipped_checkpoint(init.directory):
            inputs.shipped_init_name = init.directory.resolve().name
    return inputs


def _find_unfinished_run(
    job: TrainingJob, config: TrainConfig, init: InitialCheckpoint | None, splits: _Splits, inputs: RunInputs
) -> Progress | None:
    """Return the progress of an unfinished run on the same inputs, or `None` to start a new run."""
    if not (job.out / STATE_FILE).exists():
        if existing_names := [name for name in _OUTPUT_NAMES if (job.out / name).exists()]:
            raise GroundingError(f"'{job.out}' already has '{existing_names[-1]}': choose another --out.")
        return None
    region_head = config.region_head_checkpoint
    context = ResumeContext(
        output_directory=job.out,
        inputs=inputs.model_dump(),
        examples=splits.train + splits.validation,
        init_directory=init.directory if init else None,
        init_config=init.config.model_dump() if init else None,
        region_head_checkpoint=region_head,
        region_head_directory=None if region_head is None else resolve_checkpoint(region_head),
        region_head_identity=_redact_paths(config).region_head_checkpoint,
    )
    try:
        progress = read_progress(job.out, context)
        if progress.is_finished:
            raise _make_occupied_error(job.out, "a finished run")
        if progress.inputs is None:
            raise _make_occupied_error(job.out, "a run on other data or from another --init")
        if progress.inputs.data_digest != inputs.data_digest:
            raise _make_occupied_error(job.out, "a run on other data")
        if not progress.inputs.has_same_init(inputs):
            raise _make_occupied_error(job.out, "a run from another --init")
    except GroundingError:
        if job.overwrite:
            return None
        raise
    return progress


def _redact_paths(config: TrainConfig) -> TrainConfig:
    """Return `config` as the training state stores it, without local paths.

    `region_head_checkpoint` becomes a shipped model's name, or else the digest of its weights. The
    backbone's identity already has the digest of the GloVe file.
    """
    region_head = config.region_head_checkpoint
    if region_head is not None:
        directory = resolve_checkpoint(region_head)
        if is_shipped_checkpoint(directory):
            region_head = directory.resolve().name
        else:
            region_head = compute_model_digest(read_weights(directory))
    backbone = config.backbone.model_copy(update={"glove": config.backbone.glove and WORD_VECTORS})
    return config.model_copy(update={"region_head_checkpoint": region_head, "backbone": backbone})


def _has_same_settings(previous: Progress, setup: _RunSetup) -> bool:
    stored, current = (
        config.model_dump(exclude={"save_interval_seconds"})
        for config in (previous.config, _redact_paths(setup.config))
    )
    return stored == current and is_same_backbone(previous.backbone_identity, setup.dataset.builder.backbone)


def _make_occupied_error(output_directory: Path, content: str) -> GroundingError:
    return GroundingError(
        f"'{output_directory}' holds {content}: choose another --out, or replace it with --overwrite."
    )
