import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from grounding import Grounder
from grounding.storage.resources import ASSETS

CAT = ASSETS / "chelsea.jpg"


@pytest.fixture(scope="module")
def default_grounder():
    return Grounder.load(device="cpu")


@pytest.mark.slow
def test_predict_json_equals_library_result(run_cli, tmp_path):
    caption, output_path = 'a “cat” with <b>green</b> eyes 🐈 "$x"', tmp_path / "new/cat.png"
    options = "--model", "lspn", "--device", "cpu", "--threshold", 0
    result = run_cli("predict", CAT, caption, "--json", "--out", output_path, *options)
    assert result.status == 0
    assert json.loads(result.out) == Grounder.load("lspn", "cpu").ground(CAT, caption, threshold=0).to_dict()
    with Image.open(output_path) as image:
        assert image.format == "PNG" and image.width > image.height


@pytest.mark.slow
def test_predict_prints_line_per_phrase_relation_and_claim(run_cli, default_grounder):
    lines = run_cli("predict", CAT, "a cat on a sofa", "--threshold", 1, "--device", "cpu").out.splitlines()
    assert [line[:6].strip() for line in lines[:2]] == ["a cat", "a sofa"]
    assert lines[0].endswith("not found") and lines[2:4] == ["a cat --on--> a sofa", ""]
    expected = default_grounder.ground(CAT, "a cat on a sofa", threshold=1)
    for line, claim in zip(lines[4:-1], expected.claims, strict=True):
        assert line.split() == f"{claim.verdict} {claim.kind} {claim.text} {claim.reason}".split()
    assert lines[-1].endswith(f"{expected.support:.2f}")


@pytest.mark.slow
def test_predict_classes_equals_library_detection(run_cli, default_grounder):
    result = run_cli("predict", CAT, "--classes", "cat, teddy_bear,", "--json", "--device", "cpu")
    assert json.loads(result.out) == default_grounder.detect(CAT, ["cat", "teddy_bear"]).to_dict()


@pytest.mark.slow
def test_predict_forwards_closer(run_cli, default_grounder):
    result = run_cli("predict", CAT, "an eye", "--closer", "--json", "--device", "cpu")
    assert json.loads(result.out) == default_grounder.ground(CAT, "an eye", closer=True).to_dict()


@pytest.mark.slow
def test_predict_explain_does_not_overwrite_input(run_cli, tmp_path):
    assert run_cli("predict", CAT, "a cat", "--explain", tmp_path).status == 0
    conflicting_input = shutil.copyfile(CAT, next(tmp_path.glob("*.png")))
    result = run_cli("predict", conflicting_input, "a cat", "--explain", tmp_path)
    assert result.status == 1 and "overwrite the input" in result.err
    assert conflicting_input.read_bytes() == CAT.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dog.jpg", "a dog"], "does not exist"),
        (["https://example.org/cat.jpg", "a cat"], "not downloaded"),
        (["cat.jpg", "a cat", "--classes", "cat"], "not both"),
        (["cat.jpg", "--classes", " , "], "from 1 to"),
        (["cat.jpg", "--classes", "teddy_bear,Teddy bear"], "twice"),
        (["cat.jpg", "--classes", "names.txt"], "cannot be read"),
        (["partial.jpg", "a cat"], "cut short"),
        (["cat.jpg", " "], "caption is empty"),
        (["cat.jpg", "a cat " * 999], "the limit is"),
        (["cat.jpg", "a cat", "--out", "./cat.jpg"], "overwrite the input"),
        (["cat.jpg", "a cat", "--out", "cat.json"], "ends in .jpg"),
        (["cat.jpg", "a cat", "--explain", "partial.jpg"], "is a file"),
    ],
)
def test_predict_rejects_bad_input_before_model_load(
    run_cli, forbid_model_load, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(CAT, "cat.jpg")
    Path("partial.jpg").write_bytes(CAT.read_bytes()[:9000])
    result = run_cli("predict", *arguments)
    assert (result.status, result.out) == (1, "") and message in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--device", "tpu", "Unknown device"),
        pytest.param("--out", CAT / "a.png", CAT.name, marks=pytest.mark.slow),
    ],
)
def test_predict_reports_runtime_error_in_one_line(run_cli, option, value, message):
    result = run_cli("predict", CAT, "a cat", option, value)
    assert (result.status, result.out) == (1, "") and message in result.err and result.err.count("\n") == 1
