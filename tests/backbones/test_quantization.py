import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from grounding.backbones.quantization.graph import GraphBuilder
from grounding.backbones.quantization.runtime import get_or_convert_model
from grounding.backbones.quantization.smoothquant import Affine

CORRUPTIONS = {
    "bit flip": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xfe"),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "deleted": lambda path: path.unlink(),
    "no checksum": lambda path: path.with_suffix(".crc32").unlink(),
}


def test_smoothing_preserves_composition_of_layers():
    rng = np.random.default_rng(0)
    first, second = (Affine(rng.normal(size=(6, 6)), rng.normal(size=6)) for _ in range(2))
    x, mean, factors = rng.normal(size=6), rng.normal(size=6), rng.uniform(0.1, 10, 6)

    def apply_layers(first, second):
        return second.weight @ (first.weight @ x + first.bias) + second.bias

    smoothed = first.smooth_output(mean, factors), second.smooth_input(mean, factors)
    assert apply_layers(*smoothed) == pytest.approx(apply_layers(first, second))


@pytest.mark.parametrize("corruption", [None, *CORRUPTIONS])
def test_get_or_convert_model_reconverts_only_corrupt_file(tmp_path, monkeypatch, corruption):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path))
    content = bytes(range(256)) * 4000
    convert_model = Mock(return_value=content)
    path = get_or_convert_model("model", "text", convert_model)
    if corruption:
        CORRUPTIONS[corruption](path)
    assert get_or_convert_model("model", "text", convert_model).read_bytes() == content
    assert convert_model.call_count == (2 if corruption else 1)


@pytest.mark.slow
def test_create_session_writes_no_telemetry_device_id(tmp_path):
    graph, model_path = GraphBuilder(), tmp_path / "model.onnx"
    model_path.write_bytes(graph.serialize([graph.add_node("Abs", graph.add_input("x", np.float32, 1))]))
    program = """
import os, pathlib, sys
from grounding.backbones.quantization.runtime import create_session
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
create_session(pathlib.Path(sys.argv[1]))
"""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("ORT_DISABLE_TELEMETRY", "CI")
    }
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program, model_path], env=environment, check=True)
    assert not [path for path in tmp_path.rglob("*") if "onnxruntime" in str(path).lower()]
