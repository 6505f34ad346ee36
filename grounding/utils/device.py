"""Device selection. Importing this module does not import PyTorch, so ZeroGPU can be set up before it."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from grounding.errors import GroundingError

if TYPE_CHECKING:
    import torch

ON_ZEROGPU = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
"""Parsed as `spaces` parses it. That package is installed on every Space, so its presence shows nothing."""


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Validate a device name. `auto` is the first usable CUDA GPU, or else MPS, or else the CPU.

    This also calls `limit_threads_to_quota`, which must precede loading a backbone.
    """
    import torch

    from grounding.utils.threads import limit_threads_to_quota

    limit_threads_to_quota()
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    is_available = {"cuda": bool(gpu_indices), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        for gpu_index in filter(_has_cuda_kernels, gpu_indices):
            return torch.device(f"cuda:{gpu_index}" if gpu_index else "cuda")
        return torch.device("mps" if is_available["mps"] else "cpu")
    device_type, _, index = str(name).partition(":")
    if device_type not in is_available or (index and not index.isdecimal()):
        raise GroundingError(f"Unknown device '{name}': use auto, cpu, cuda, cuda:N or mps.")
    if not is_available[device_type] or (device_type == "cuda" and int(index or 0) not in gpu_indices):
        raise GroundingError(f"This machine has no '{name}' device that PyTorch can use.")
    if device_type == "cuda" and not _has_cuda_kernels(int(index or 0)):
        raise GroundingError(
            f"This build of PyTorch has no kernels for '{name}': install one that has, or use the CPU."
        )
    return torch.device(name)


def _has_cuda_kernels(gpu_index: int) -> bool:
    """Return whether this PyTorch build supports the GPU's compute capability.

    A binary (sm) runs on later GPUs of the same major version, and PTX (compute) on any later GPU.
    A ROCm build lists neither.
    """
    import torch

    if ON_ZEROGPU:  # Its forked workers cannot initialize CUDA once the server has queried the list.
        return True
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(gpu_index)
    return not architectures or any(
        (int(major), int(minor)) <= capability and (code_type == "compute" or int(major) == capability[0])
        for code_type, major, minor in architectures
    )
