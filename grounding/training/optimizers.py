"""The optimizers with their parameter groups, and L2-SP regularization."""

from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon, Optimizer, RMSprop

from grounding.training.config import HYPERPARAMETERS, TrainConfig

_MIN_MATRIX_DIM = 8


def create_optimizers(module: nn.Module, config: TrainConfig) -> list[Optimizer]:
    """Only matrices have weight decay. Each parameter group stores its initial LR as `peak_lr`."""
    matrices: list[nn.Parameter] = []
    other_parameters: list[nn.Parameter] = []
    cnn_parameters: list[nn.Parameter] = []
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        is_matrix = parameter.ndim == 2 and min(parameter.shape) >= _MIN_MATRIX_DIM
        if "pyramid.cnn." in name:
            cnn_parameters.append(parameter)
        # Each class embedding belongs to one class, so Muon must not orthogonalize the table.
        elif is_matrix and "instance_head.class_embeddings" not in name:
            matrices.append(parameter)
        else:
            other_parameters.append(parameter)
    lr = config.learning_rate
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": other_parameters, "weight_decay": 0},
        {"params": cnn_parameters, "weight_decay": 0, "lr": HYPERPARAMETERS.cnn_learning_rate_scale * lr},
    ]
    optimizers: list[Optimizer]
    if config.optimizer == "adamw":
        optimizers = [AdamW(groups, lr, fused=True)]
    elif config.optimizer == "rmsprop":
        optimizers = [RMSprop(groups, lr)]
    else:
        optimizers = [Muon(groups[:1], lr, adjust_lr_fn="match_rms_adamw"), AdamW(groups[1:], lr, fused=True)]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


class L2SPRegularizer:
    """Decoupled weight decay toward the values that the trainable parameters have at construction.

    An update moves a parameter by about the LR, so its drift is at most about LR / `weight`.
    """

    def __init__(self, module: nn.Module, weight: float) -> None:
        self._weight = weight
        self._initial_values = {
            parameter: parameter.detach().clone()
            for parameter in module.parameters()
            if parameter.requires_grad
        }

    @torch.no_grad()
    def apply_decay(self, lr_scale: float) -> None:
        """The decay follows the LR schedule. Otherwise the last steps would undo the earlier ones."""
        for parameter, initial_value in self._initial_values.items():
            parameter.lerp_(initial_value, self._weight * lr_scale)
