"""The learning rate (LR) schedule: linear warmup, then linear decay. It has no state to save."""

from collections.abc import Iterable

from torch.optim import Optimizer


def compute_lr_scale(step: int, total_steps: int, warmup_ratio: float) -> float:
    """Return the fraction of the peak LR at `step`. The decay is LSPN's polynomial schedule of power 1."""
    warmup_steps = int(warmup_ratio * total_steps)
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    return (total_steps - step) / (total_steps - warmup_steps)


def set_learning_rate(optimizers: Iterable[Optimizer], scale: float) -> None:
    """Set each parameter group's LR to `scale` times its `peak_lr`."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = scale * group["peak_lr"]
