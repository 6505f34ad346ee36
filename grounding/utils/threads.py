"""CPU thread limits. PyTorch and NumPy size their pools by the host's cores, and ignore a cgroup's quota."""

import os
from contextlib import AbstractContextManager
from functools import cache

import torch
from joblib import cpu_count
from threadpoolctl import ThreadpoolController


def limit_threads_to_quota() -> None:
    """Lower PyTorch's and BLAS's thread counts to the CPU quota, unless `OMP_NUM_THREADS` sets them.

    ONNX Runtime sessions copy PyTorch's count, so call this before loading a backbone.
    """
    if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        return
    max_threads = cpu_count()
    if torch.get_num_threads() > max_threads:
        torch.set_num_threads(max_threads)
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        if pool.num_threads > max_threads:
            pool.set_num_threads(max_threads)


def limit_to_one_thread() -> AbstractContextManager[object]:
    """Return a context for many small operations, where waking more threads costs more than it saves.

    OpenMP's thread count is thread-local, so other threads are not limited.
    """
    torch.get_num_threads()  # The first call in a thread initializes its count, which would undo the limit.
    return _get_openmp_controller().limit(limits=1)


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
