import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from grounding.utils.threads import limit_to_one_thread

# Mocks a host with 8 cores, and a cgroup quota of 1.5 cores.
PROGRAM = """
import builtins, io, os, threadpoolctl, torch
from concurrent.futures import ThreadPoolExecutor
from grounding.utils.threads import limit_threads_to_quota

QUOTA_PATH, real_exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open
os.cpu_count, os.sched_getaffinity = lambda: 8, lambda _: range(8)
os.path.exists = lambda path: path == QUOTA_PATH or real_exists(path)
builtins.open = lambda path, *args, **kwargs: (
    io.StringIO("150000 100000") if path == QUOTA_PATH else real_open(path, *args, **kwargs)
)

blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
for omp_num_threads, initial_count in [("", 8), ("3500m", 8), ("8", 8), ("", 1)]:
    os.environ["OMP_NUM_THREADS"] = omp_num_threads
    torch.set_num_threads(initial_count)
    blas.limit(limits=initial_count)
    limit_threads_to_quota()
    new_thread_count = ThreadPoolExecutor().submit(torch.get_num_threads).result()
    print(*{torch.get_num_threads(), new_thread_count, *(pool["num_threads"] for pool in blas.info())})
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="cgroups need Linux.")
def test_limit_threads_to_quota_lowers_counts_unless_omp_num_threads_is_set():
    environment = {name: value for name, value in os.environ.items() if name != "LOKY_MAX_CPU_COUNT"}
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert process.stdout.splitlines() == ["2", "2", "8", "1"], process.stderr


def test_limit_to_one_thread_affects_only_calling_thread_inside_block():
    initial_count = torch.get_num_threads()
    torch.set_num_threads(3)
    with limit_to_one_thread():
        count_inside = torch.get_num_threads()
        count_in_other_thread = ThreadPoolExecutor().submit(torch.get_num_threads).result()
    count_after = torch.get_num_threads()
    torch.set_num_threads(initial_count)
    assert (count_inside, count_in_other_thread, count_after) == (1, 3, 3)
