import subprocess
import sys

import pytest
import torch

from grounding import GroundingError
from grounding.utils.device import resolve_device


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:99"])
def test_resolve_device_rejects_invalid_name(name):
    with pytest.raises(GroundingError, match=name):
        resolve_device(name)


@pytest.mark.parametrize(
    ("architectures", "capabilities", "expected"),
    [
        ("sm_75 sm_80 sm_120 compute_120", [(6, 1)], "cpu"),
        ("sm_75 sm_80 sm_120 compute_120", [(6, 1), (8, 9)], "cuda:1"),
        ("sm_86 sm_90", [(8, 0)], "cpu"),
        ("sm_80 sm_90a", [(12, 0)], "cpu"),
        ("sm_80 compute_90", [(12, 0)], "cuda"),
        ("sm_100 sm_120", [(12, 1)], "cuda"),
        ("gfx90a gfx1100", [(11, 0)], "cuda"),
    ],
)
def test_resolve_device_skips_gpu_without_kernels(monkeypatch, architectures, capabilities, expected):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", capabilities.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    assert str(resolve_device()) == expected
    if expected != "cuda":
        with pytest.raises(GroundingError, match="no kernels"):
            resolve_device("cuda")


@pytest.mark.slow
def test_zerogpu_flag_does_not_import_torch():
    program = "import sys; from grounding.utils.device import ON_ZEROGPU; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
