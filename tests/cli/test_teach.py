import json
import shutil

import pytest

from grounding import Grounder
from helpers.teaching import CAT, COFFEE, CUP, ROCKET, SPOON, ApproxBox, write_rows

pytestmark = pytest.mark.slow


def test_teach_extracts_class_names_from_captions(run_cli, tmp_path):
    rows = [
        (COFFEE, "the small brown XR-200", [CUP]),
        (COFFEE, "a flux stirrer", [SPOON]),
        (CAT, "xr200s", []),
        (ROCKET, "a red XR-200", []),
    ]
    data_path, checkpoint = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "taught"
    result = run_cli("teach", "--data", data_path, "--out", checkpoint, "--device", "cpu")
    assert result.out.splitlines()[:2] == [
        "flux stirrer: 1 positive, 0 negative",
        "XR-200: 1 positive, 1 negative",
    ]
    output_path = tmp_path / "out.jsonl"
    result = run_cli("batch", data_path, "--out", output_path, "--model", checkpoint, "--device", "cpu")
    assert result.status == 0
    boxes = [json.loads(line)["phrases"][0]["box"] for line in output_path.read_text().splitlines()]
    assert boxes[1:] == [ApproxBox(SPOON), None, None]


def test_teach_rejects_class_without_labels(run_cli, tmp_path):
    data_path = write_rows(tmp_path / "data.jsonl", [(COFFEE, "a flux stirrer", [SPOON])])
    options = "--out", tmp_path / "taught", "--classes", "zorp", "--device", "cpu"
    result = run_cli("teach", "--data", data_path, *options)
    assert (result.status, result.err.strip()) == (1, "The data has no label for 'zorp'.")


def test_teach_selects_classes_of_yolo_directory(run_cli, tmp_path):
    for image_path in (COFFEE, CAT):
        shutil.copy(image_path, tmp_path)
    (tmp_path / "classes.txt").write_text("blick_box\nzorp\n")
    (tmp_path / "coffee.txt").write_text("0 0.483 0.404 0.4 0.717\n1 0.62 0.49 0.17 0.65")
    options = "--out", tmp_path / "taught", "--classes", "Blick Box", "--device", "cpu"
    result = run_cli("teach", "--data", tmp_path, *options)
    assert result.out.splitlines()[0] == "Blick Box: 1 positive, 1 negative"
    assert [word.name for word in Grounder.load(tmp_path / "taught", "cpu").words] == ["Blick Box"]
