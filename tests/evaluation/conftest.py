import json

import pytest
from PIL import Image


@pytest.fixture
def write_json(tmp_path):
    """A function that writes a value, or JSON Lines for a `.jsonl` name, beside four blank images."""
    (tmp_path / "images").mkdir()
    for index, name in enumerate("abcd"):
        Image.new("RGB", (400, 300), (index * 50, 0, 0)).save(tmp_path / "images" / f"{name}.png")

    def write_json(name, value):
        is_jsonl = name.endswith(".jsonl")
        (tmp_path / name).write_text("\n".join(map(json.dumps, value)) if is_jsonl else json.dumps(value))
        return tmp_path / name

    return write_json


@pytest.fixture
def evaluate_file(run_cli, monkeypatch):
    """A function that runs `evaluate --predictions --json`, and fails the test if a network is loaded."""
    for target in ("evaluation.evaluator.load_backbone", "language.parser.Parser.load"):
        monkeypatch.setattr(f"grounding.{target}", lambda *_: pytest.fail("A network was loaded."))

    def evaluate_file(predictions_path, data_path, *options):
        result = run_cli(
            "evaluate", "--predictions", predictions_path, "--data", data_path, "--json", *options
        )
        result.summary = json.loads(result.out) if result.status == 0 else None
        result.metrics = result.summary and result.summary["metrics"]
        return result

    return evaluate_file
