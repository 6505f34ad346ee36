"""The training loop, on one process or several."""

import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from random import Random

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor, nn
from tqdm import tqdm

from grounding.checkpoint import CheckpointConfig, save_checkpoint
from grounding.errors import GroundingError
from grounding.evaluation.report import REPORT_DIRECTORY, remove_report
from grounding.modeling.config import ABLATABLE_GRAPHS, Switch
from grounding.modeling.g3raphground import G3raphGround
from grounding.modeling.inputs import ModelInputs
from grounding.modeling.model import GroundingModel
from grounding.training.config import DEFAULT_LOSS_WEIGHTS, HYPERPARAMETERS, LossWeights, TrainConfig
from grounding.training.dataloader import TrainingBatch, TrainingDataset, count_epoch_steps, create_dataloader
from grounding.training.losses import compute_grounding_losses, compute_region_losses
from grounding.training.lr_schedule import compute_lr_scale, set_learning_rate
from grounding.training.metric_logger import CURVES_FILE, MetricLogger
from grounding.training.optimizers import L2SPRegularizer, create_optimizers
from grounding.training.paper_losses import PretrainingLoss, compute_g3raphground_losses, compute_lspn_losses
from grounding.training.state import EpochMetrics, Progress, restore_state, write_state
from grounding.training.targets import Targets
from grounding.training.validation import FineTuneMonitor, Validator

LAST_DIRECTORY = "last"
_TOTAL_LOSS = "total"
_LOSS_FUNCTIONS = {
    "ranking": compute_grounding_losses,
    "g3raphground": compute_g3raphground_losses,
    "lspn": compute_lspn_losses,
}


def create_accelerator(device: torch.device) -> Accelerator:
    """Under torchrun, this joins the process group."""
    handlers = [
        DistributedDataParallelKwargs(find_unused_parameters=True),  # A disabled graph gets no gradient.
        InitProcessGroupKwargs(timeout=timedelta(hours=6)),  # The others wait while rank 0 validates.
    ]
    return Accelerator(cpu=device.type == "cpu", kwargs_handlers=handlers)


class Criterion(nn.Module):
    """A model with its losses, as the one module that `DistributedDataParallel` wraps."""

    def __init__(
        self, model: GroundingModel, config: TrainConfig, weights: LossWeights = DEFAULT_LOSS_WEIGHTS
    ) -> None:
        super().__init__()
        self.model, self._config, self._weights = model, config, weights
        self.pretraining = PretrainingLoss(config.model.width) if config.pretrain_epochs else None

    def forward(self, batch: TrainingBatch, off: frozenset[Switch], epoch: int) -> dict[str, Tensor]:
        """Return the loss terms, each summed over phrases. `epoch` counts from 0 and includes pretraining."""
        losses: dict[str, Tensor] = {}
        region_head = self.model.region_head
        if region_head is not None:
            if batch.region_targets is not None:
                losses |= compute_region_losses(region_head, batch.region_targets, self._weights)
            region_head.eval()  # The graph network trains on the region head's inference-time outputs.
        if batch.graph_batch is not None:
            losses |= self._compute_graph_losses(*batch.graph_batch, off, epoch)
        if losses:
            return losses
        # A process with an empty batch must still join the gradient all-reduce.
        trainable_parameter = next(parameter for parameter in self.parameters() if parameter.requires_grad)
        return {"empty": 0 * trainable_parameter.sum()}

    def _compute_graph_losses(
        self, inputs: ModelInputs, targets: Targets, off: frozenset[Switch], epoch: int
    ) -> dict[str, Tensor]:
        model, config = self.model, self._config
        if self.pretraining is not None and isinstance(model.graph, G3raphGround):
            if epoch < config.pretrain_epochs:
                return self.pretraining.compute_autoencoder_losses(model.graph, inputs)
            if epoch < 2 * config.pretrain_epochs:
                return self.pretraining.compute_alignment_losses(model.graph, inputs, targets)
        region_features = model.compute_region_features(inputs)
        output = model(inputs, off, region_features)
        losses = _LOSS_FUNCTIONS[config.loss](inputs, output, targets, self._weights)
        if targets.absent_features is not None and model.presence_head is not None:
            logits = model.predict_presence(targets.absent_features, region_features)
            losses["absent_samples"] = self._weights.absent_samples * nn.functional.softplus(logits).sum()
        return losses


class Trainer:
    """Writes the best epoch's checkpoint to the output directory, and the latest epoch's to `last/`."""

    def __init__(
        self,
        accelerator: Accelerator,
        model: GroundingModel,
        checkpoint_config: CheckpointConfig,
        dataset: TrainingDataset,
        validator: Validator | FineTuneMonitor,
        progress: Progress,
        output_directory: Path,
        init_weights: Mapping[str, Tensor],
    ) -> None:
        """L2-SP decays toward the current weights of `model`. `init_weights` are copied into the state."""
        self._accelerator, self._dataset, self._validator = accelerator, dataset, validator
        self._checkpoint_config, self._output_directory = checkpoint_config, output_directory
        self._progress, self._init_weights = progress, init_weights
        self._config = config = progress.config
        self._device = dataset.builder.backbone.device
        _freeze_modules(model, config)
        self._criterion = Criterion(model, config).to(self._device)
        self._regularizer = None
        if config.preserve_base_model and config.l2_sp_weight:
            self._regularizer = L2SPRegularizer(model, config.l2_sp_weight)
        self._optimizers = create_optimizers(self._criterion, config)
        self._epoch_steps = count_epoch_steps(len(dataset), config.batch_size)
        self._total_steps = (config.epochs + 2 * config.pretrain_epochs) * self._epoch_steps

    def restore_state(self) -> None:
        restore_state(self._output_directory, self._criterion, self._optimizers)

    def train(self) -> None:
        """Run the steps from `progress.step` on, and update `progress`."""
        accelerator, progress = self._accelerator, self._progress
        distributed_criterion = accelerator.prepare_model(self._criterion, device_placement=False)
        steps = range(progress.step, self._total_steps)
        dataloader = create_dataloader(
            self._dataset, self._config, steps, accelerator.process_index, accelerator.num_processes
        )
        metric_logger = None
        if accelerator.is_main_process:
            if progress.step == 0:
                if isinstance(self._validator, FineTuneMonitor):
                    progress.baseline_score = self._validator.baseline.selection_score
                self._save_state()  # The state file marks the directory as this run's.
            metric_logger = MetricLogger(self._output_directory, progress.step)
        disable = None if accelerator.is_main_process else True
        with tqdm(desc="Training", total=self._total_steps, initial=progress.step, disable=disable) as bar:
            save_time = step_start_time = time.monotonic()
            for batch in dataloader:
                losses = self._train_step(distributed_criterion, batch)
                progress.step += 1
                progress.epoch_loss += losses[_TOTAL_LOSS] / self._epoch_steps
                progress.epoch_seconds += time.monotonic() - step_start_time
                bar.set_postfix(loss=f"{losses[_TOTAL_LOSS]:.2f}", refresh=False)
                bar.update()
                if metric_logger is None:
                    continue
                metric_logger.log_scalars(progress.step, {f"loss/{name}": losses[name] for name in losses})
                is_epoch_end = progress.step % self._epoch_steps == 0
                if is_epoch_end:
                    epoch = self._finish_epoch()
                    metric_logger.log_scalars(progress.step, {"validation/accuracy": epoch.accuracy})
                    bar.write(str(epoch))
                if is_epoch_end or time.monotonic() - save_time >= self._config.save_interval_seconds:
                    self._save_state()
                    save_time = time.monotonic()
                step_start_time = time.monotonic()

    def _train_step(self, criterion: nn.Module, batch: TrainingBatch) -> dict[str, float]:
        """Run one update. Return the total loss per phrase over all processes, and this process's terms."""
        accelerator, config, step = self._accelerator, self._config, self._progress.step
        rng = Random(f"{config.seed} {step}")
        off: frozenset[Switch] = frozenset()
        if rng.random() < config.graph_drop_rate:
            off = frozenset([rng.choice(list(ABLATABLE_GRAPHS[config.model.name]))])
        torch.manual_seed(rng.getrandbits(48) + accelerator.process_index)
        criterion.train()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            losses = criterion(batch, off, step // self._epoch_steps)
        # Gradients are averaged over processes, so each process divides by the mean phrase count.
        phrase_count = accelerator.reduce(
            torch.tensor(float(batch.phrase_count), device=self._device), "mean"
        )
        terms = torch.stack(list(losses.values())) / phrase_count
        accelerator.backward(terms.sum())
        norm = nn.utils.clip_grad_norm_(self._criterion.parameters(), HYPERPARAMETERS.max_gradient_norm)
        if not norm.isfinite():
            raise GroundingError(f"Training diverged at step {step + 1}: lower learning_rate.")
        lr_scale = compute_lr_scale(step, self._total_steps, config.warmup_ratio)
        set_learning_rate(self._optimizers, lr_scale)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if self._regularizer is not None:
            self._regularizer.apply_decay(lr_scale)
        total = accelerator.reduce(terms.detach().sum(), "mean")
        return {_TOTAL_LOSS: total.item(), **dict(zip(losses, terms.tolist(), strict=True))}

    @property
    def _uses_bfloat16(self) -> bool:
        if self._device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return self._device.type == "cpu" and self._config.cpu_bfloat16

    def _finish_epoch(self) -> EpochMetrics:
        """Validate, extend the history and write the checkpoints."""
        progress, validator, directory = self._progress, self._validator, self._output_directory
        model, as_float16 = self._criterion.model.eval(), self._config.store_float16
        result = validator.validate(model, self._checkpoint_config.calibration)
        epoch = EpochMetrics(
            number=len(progress.history) + 1,
            loss=progress.epoch_loss,
            accuracy=result.accuracy,
            seconds=progress.epoch_seconds,
            false_positive_rate=result.false_positive_rate,
            selection_score=result.selection_score,
        )
        progress.history.append(epoch)
        progress.epoch_loss = progress.epoch_seconds = 0.0

        checkpoint_config = self._checkpoint_config.model_copy(update={"calibration": result.calibration})
        save_checkpoint(directory / LAST_DIRECTORY, checkpoint_config, model.state_dict(), as_float16)
        if progress.best is epoch:
            save_checkpoint(directory, checkpoint_config, model.state_dict(), as_float16)
            if isinstance(validator, Validator):
                validator.best_records = result.records
        elif isinstance(validator, FineTuneMonitor) and epoch.number == 1:
            validator.save_baseline(directory, checkpoint_config.command, as_float16)
        else:
            return epoch
        # The report and the plot describe the weights that were just replaced.
        remove_report(directory / REPORT_DIRECTORY)
        (directory / CURVES_FILE).unlink(missing_ok=True)
        return epoch

    def _save_state(self) -> None:
        write_state(
            self._output_directory, self._progress, self._criterion, self._optimizers, self._init_weights
        )


def _freeze_modules(model: GroundingModel, config: TrainConfig) -> None:
    if config.trainable != "all":
        model.requires_grad_(config.trainable == "graphs")
        if model.region_head is not None:
            model.region_head.requires_grad_(config.trainable == "region_head")
    # The region head and the presence head serve all classes. On mostly positive data, they would learn
    # that every object is present.
    if config.preserve_base_model and model.presence_head is not None:
        model.presence_head.requires_grad_(False)
