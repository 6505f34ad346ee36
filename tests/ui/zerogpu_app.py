"""Runs `app.py` under the real `spaces` package, with the CPU in place of ZeroGPU's GPU.

Startup is unchanged: `spaces` patches CUDA and offloads the weights. Only the worker is patched.
A JSON file at $TEST_OVERRIDES_PATH overrides constants of `grounding.ui.zerogpu`, and ends the cooldown.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import app  # Before `spaces` and PyTorch, as the order of its imports is under test.


def redirect_worker_to_cpu():
    import torch
    from spaces.zero import torch as zero
    from spaces.zero.torch import patching
    from spaces.zero.wrappers import _worker
    from torch.utils._pytree import tree_map

    cpu, weights, pack = torch.device("cpu"), [], zero.pack

    def convert_for_cpu(value):
        if isinstance(value, torch.device):
            return cpu
        return torch.float32 if value is torch.float16 else value  # Most CPUs are very slow at float16.

    class CPUMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.view:  # It reinterprets a file's bytes, so its dtype must stay.
                return function(*arguments, **(options or {}))
            return function(*tree_map(convert_for_cpu, arguments), **tree_map(convert_for_cpu, options or {}))

    def record_and_pack():
        weights.extend(patching.cuda_aliases.items())
        return pack()

    def check_cuda_unused(uuid):
        assert not torch.cuda._is_in_bad_fork(), "The server has touched CUDA, so no worker can start it."

    def restore_weights(callback):
        for placeholder, weight in weights:
            placeholder.data = weight.float() if weight.is_floating_point() else weight

    zero.pack, zero.init, zero.move = record_and_pack, check_cuda_unused, restore_weights
    _worker.ThreadPoolExecutor = partial(ThreadPoolExecutor, initializer=lambda: CPUMode().__enter__())


def enable_overrides():
    from grounding.ui import zerogpu

    prefetch_features = zerogpu.ZeroGPUEncoder.prefetch_features

    def override_and_prefetch(encoder, *arguments):
        if (path := Path(os.environ["TEST_OVERRIDES_PATH"])).exists():
            for name, value in json.loads(path.read_bytes()).items():
                assert hasattr(zerogpu, name)
                setattr(zerogpu, name, value)
            path.unlink()
            encoder._cooldown_end = 0.0
        return prefetch_features(encoder, *arguments)

    zerogpu.ZeroGPUEncoder.prefetch_features = override_and_prefetch


redirect_worker_to_cpu()
enable_overrides()
app.launch()
