"""`grounding batch` on a file of rows."""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from grounding import Grounder
from grounding.backbones.cache import get_embedding_cache
from grounding.cli.batch import worker
from grounding.cli.batch.progress import ProgressLog
from grounding.datasets.loading import read_examples
from grounding.storage.resources import ASSETS

IMAGE_NAMES = ("rocket.jpg", "coffee.jpg", "chelsea.jpg")
ROWS = [
    {"id": index, "image": name, "caption": caption}
    for index, (caption, name) in enumerate(product(("a cat", "a cup on a table"), IMAGE_NAMES))
]
INPUT_PATH, OUTPUT_PATH = Path("in/rows.jsonl"), Path("out/results.jsonl")
COMMAND = ("batch", INPUT_PATH, "--out", OUTPUT_PATH, "--device", "cpu", "--threshold", "0")


def write_input(rows):
    INPUT_PATH.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))


def read_records(path=OUTPUT_PATH):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_output_matches_library(model=None):
    grounder, records = Grounder.load(model, "cpu"), read_records()
    assert [record["id"] for record in records] == [row["id"] for row in ROWS]
    for row, record in zip(ROWS, records, strict=True):
        expected = grounder.ground(INPUT_PATH.parent / row["image"], row["caption"], threshold=0)
        assert record["image"] == f"../in/{row['image']}"
        for phrase, expected_phrase in zip(record["phrases"], expected.phrases, strict=True):
            assert phrase["text"] == expected_phrase.text
            assert phrase["box"] == pytest.approx(expected_phrase.box, abs=0.5)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    INPUT_PATH.parent.mkdir()
    for name in IMAGE_NAMES:
        shutil.copyfile(ASSETS / name, INPUT_PATH.parent / name)
    write_input(ROWS)


@pytest.fixture
def pass_sizes(monkeypatch):
    """The row count of each forward pass, which is limited to one image."""
    sizes, ground_many = [], Grounder.ground_many

    def record_size(grounder, requests, *args, **kwargs):
        sizes.append(len(requests))
        return ground_many(grounder, requests, *args, **kwargs)

    monkeypatch.setattr(worker, "MAX_IMAGES_PER_CPU_PASS", 1)
    monkeypatch.setattr(Grounder, "ground_many", record_size)
    return sizes


@pytest.fixture
def interrupted_batch(run_cli, pass_sizes, monkeypatch):
    """A batch that stopped after its first image, chelsea.jpg, with a truncated line in its log."""
    append_results = ProgressLog.append_results

    def append_and_interrupt(progress_log, results):
        append_results(progress_log, results)
        with next(progress_log.directory.glob("*.jsonl")).open("a") as file:
            file.write('[2, "trunc')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressLog, "append_results", append_and_interrupt)
        assert run_cli(*COMMAND).status != 0 and not OUTPUT_PATH.exists()
    pass_sizes.clear()


@pytest.mark.slow
def test_batch_writes_ordered_records_that_load_as_dataset(run_cli):
    result = run_cli(*COMMAND, "--model", "lspn", "--coco", "coco.json", "--pictures", "out/annotated")
    assert (result.status, result.out) == (0, "") and "Wrote 6 of 6 rows" in result.err
    assert_output_matches_library("lspn")
    for example, coco_example in zip(
        read_examples(OUTPUT_PATH), read_examples(Path("coco.json")), strict=True
    ):
        assert example.image.samefile(coco_example.image) and len(example.labels) == len(coco_example.labels)
        assert example.labels[0].boxes[0] == pytest.approx(coco_example.labels[0].boxes[0])
    assert sorted(path.name for path in OUTPUT_PATH.parent.iterdir()) == ["annotated", "results.jsonl"]
    assert len(list(Path("out/annotated").iterdir())) == 6
    with Image.open("out/annotated/line-000002.jpg") as image:
        assert image.width / image.height == pytest.approx(1.5, abs=0.01)


@pytest.mark.slow
def test_batch_draws_progress_bar_only_in_terminal(run_cli, monkeypatch):
    write_input(ROWS[:2])
    assert run_cli(*COMMAND).err == f"Wrote 2 of 2 rows to '{OUTPUT_PATH}'.\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "2/2" in run_cli(*COMMAND, "--overwrite").err


@pytest.mark.slow
def test_batch_encodes_each_image_once_for_scattered_rows(run_cli, pass_sizes, monkeypatch):
    backbone = Grounder.load(device="cpu").backbone
    encoded_images, encode_images, ground_many = [], backbone.encode_images, Grounder.ground_many

    def record_images(images, *args):
        encoded_images.extend(images)
        return encode_images(images, *args)

    def ground_with_single_image_cache(grounder, requests, *args, **kwargs):
        if not encoded_images or encoded_images[-1].content_hash != requests[0].image.content_hash:
            get_embedding_cache(backbone).clear()
        return ground_many(grounder, requests, *args, **kwargs)

    monkeypatch.setattr(backbone, "encode_images", record_images)
    monkeypatch.setattr(Grounder, "ground_many", ground_with_single_image_cache)
    monkeypatch.setattr(worker, "MAX_ROWS_PER_PASS", 3)
    write_input(ROWS * 2)
    assert run_cli(*COMMAND).status == 0
    assert len(encoded_images) == 3 and pass_sizes == [3, 1] * 3


@pytest.mark.slow
def test_batch_uses_row_phrases_as_spans(run_cli):
    write_input([{**ROWS[4], "phrases": [{"start": 11, "end": 16}, {"start": 0, "end": 16}]}])
    run_cli(*COMMAND)
    assert [phrase["text"] for phrase in read_records()[0]["phrases"]] == ["table", "a cup on a table"]


@pytest.mark.slow
def test_batch_prefixes_conflicting_row_keys(run_cli):
    fields = {
        "model": "EOS",
        "width": 7,
        "line": "A",
        "notes": "blurred",
        "input_notes": 1,
        "inventory": True,
    }
    write_input([{**ROWS[4], **fields}])
    assert "'model' is written as 'input_model'" in run_cli(*COMMAND).err
    [record] = read_records()
    keys = "input_model", "input_width", "input_line", "input_input_notes", "input_notes", "inventory"
    assert [record[key] for key in keys] == list(fields.values())
    assert (record["width"], record["line"]) == (600, 1) and not read_examples(OUTPUT_PATH)[0].inventory


@pytest.mark.slow
def test_batch_sorts_csv_rows_by_support(run_cli):
    lines = "".join(f"{row['id']};{row['image']};{row['caption']}\r\n" for row in ROWS)
    Path("in/rows.csv").write_bytes(f"\ufeffid;Image;Caption\r\n{lines}9;coffee.jpg;a cup; white".encode())
    result = run_cli("batch", "in/rows.csv", "--out", OUTPUT_PATH, "--sort", "support", "--device", "cpu")
    assert result.status == 1 and "rows.csv:8: The row has more cells" in result.err
    records = read_records()
    supports = [record["support"] for record in records]
    assert supports == sorted(supports) and len(set(supports)) > 1
    assert sorted((record["line"], record["id"], record["caption"]) for record in records) == [
        (line_number, str(row["id"]), row["caption"]) for line_number, row in enumerate(ROWS, 2)
    ]


@pytest.mark.slow
def test_batch_reports_bad_rows_and_processes_others(run_cli):
    Path("in/partial.jpg").write_bytes(Path("in/coffee.jpg").read_bytes()[:9000])
    bad_rows_by_message = {
        "Invalid JSON": "{",
        "does not exist": {**ROWS[0], "image": "missing.jpg"},
        "cut short": {**ROWS[0], "image": "partial.jpg"},
        "caption is empty": {**ROWS[0], "caption": ""},
        "outside the caption": {**ROWS[0], "phrases": [{"start": 0, "end": 99}]},
    }
    write_input([*ROWS[:2], "", *bad_rows_by_message.values(), *ROWS[2:]])
    result = run_cli(*COMMAND)
    assert result.status == 1 and "Wrote 6 of 11 rows" in result.err
    assert [record["line"] for record in read_records()] == [1, 2, 9, 10, 11, 12]
    errors = read_records("out/results.errors.jsonl")
    for line_number, (message, error) in enumerate(zip(bad_rows_by_message, errors, strict=True), 4):
        assert error["line"] == line_number and message in error["error"]
        assert f"{INPUT_PATH}:{line_number}: {error['error']}" in result.err

    write_input(ROWS)
    assert run_cli(*COMMAND, "--overwrite").status == 0 and list(OUTPUT_PATH.parent.iterdir()) == [
        OUTPUT_PATH
    ]


@pytest.mark.slow
def test_resume_runs_only_pending_rows(run_cli, interrupted_batch, pass_sizes):
    assert run_cli(*COMMAND).status == 0 and pass_sizes == [2, 2]
    assert_output_matches_library()


@pytest.mark.slow
def test_resume_reruns_modified_image(run_cli, interrupted_batch):
    shutil.copyfile("in/rocket.jpg", "in/chelsea.jpg")
    assert run_cli(*COMMAND).status == 0
    assert_output_matches_library()


@pytest.mark.slow
def test_resume_after_outputs_were_written_runs_nothing(run_cli, pass_sizes, monkeypatch):
    clear = ProgressLog.clear
    with monkeypatch.context() as patch:
        patch.setattr(ProgressLog, "clear", lambda log: sys.exit(9) if OUTPUT_PATH.exists() else clear(log))
        assert run_cli(*COMMAND).status == 9
    pass_sizes.clear()
    assert run_cli(*COMMAND).status == 0 and not pass_sizes and len(read_records()) == 6


@pytest.mark.slow
def test_resume_rejects_different_settings(run_cli, interrupted_batch, pass_sizes):
    assert "a different threshold" in run_cli(*COMMAND, "--threshold", "0.5").err
    assert "a different model" in run_cli(*COMMAND, "--model", "lspn").err
    write_input(ROWS[::-1])
    assert "a different input" in run_cli(*COMMAND).err and not OUTPUT_PATH.exists()
    assert run_cli(*COMMAND, "--overwrite").status == 0 and pass_sizes == [2, 2, 2]
    assert read_records()[0]["id"] == 5


@pytest.mark.slow
def test_batch_rejects_output_locked_by_another_batch(run_cli, interrupted_batch):
    with FileLock("out/results.jsonl.unfinished/batch.lock"):
        assert "Another batch" in run_cli(*COMMAND).err


@pytest.mark.slow
def test_batch_deletes_stale_annotated_images_only_with_overwrite(run_cli):
    stale_path, unrelated_path = Path("in/line-000099.jpg"), Path("in/line-up.jpg")
    stale_path.touch()
    unrelated_path.touch()
    assert "already exists" in run_cli(*COMMAND, "--pictures", "in").err and stale_path.exists()
    assert run_cli(*COMMAND, "--pictures", "in", "--overwrite").status == 0
    assert unrelated_path.exists() and not stale_path.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([INPUT_PATH, "--out", "existing"], "already exists"),
        ([INPUT_PATH, "--out", OUTPUT_PATH, "--coco", "existing"], "already exists"),
        ([INPUT_PATH, "--out", INPUT_PATH, "--overwrite"], "is an input"),
        ([INPUT_PATH, "--out", "in/coffee.jpg", "--overwrite"], "is an input"),
        ([INPUT_PATH, "--out", OUTPUT_PATH, "--coco", OUTPUT_PATH], "different paths"),
        ([INPUT_PATH, "--out", "."], "is a directory"),
        ([INPUT_PATH, "--out", OUTPUT_PATH, "--pictures", "existing"], "--pictures must be a directory"),
        (["missing.jsonl", "--out", OUTPUT_PATH], "cannot be read"),
        ([INPUT_PATH], "No output is given"),
        ([INPUT_PATH, "--yolo", "dataset"], "same classes"),
        ([INPUT_PATH, "--out", OUTPUT_PATH, "--csv", "existing/a.csv"], "not a writable directory"),
        (["in", "--out", OUTPUT_PATH], "needs --classes or --caption"),
        (["in/coffee.jpg", "--classes", "cup", "--out", OUTPUT_PATH], "is a single image"),
        (["in", "--classes", "cup", "--csv", "in/coffee.jpg", "--overwrite"], "is an input"),
        (["in", "--classes", "cup", "--yolo", "dataset", "--csv", "dataset/data.yaml"], "different paths"),
        (["in", "--classes", "cup", "--csv", "a.csv", "--masks"], "needs an output that stores polygons"),
        (["in", "--classes", "cup", "--out", OUTPUT_PATH, "--sort", "support"], "ranks captions"),
        (["existing", "--out", OUTPUT_PATH], "has no rows"),
    ],
)
def test_batch_rejects_bad_options_without_side_effects(run_cli, forbid_model_load, arguments, message):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("existing").write_text("\n")
    initial_tree = read_tree()
    result = run_cli("batch", *arguments)
    assert result.status == 1 and message in result.err and read_tree() == initial_tree


@pytest.mark.slow
def test_torchrun_resumes_single_process_batch(interrupted_batch):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*torchrun, "--nproc-per-node=2", "-m", "grounding", *COMMAND, "--verbose"]
    process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    assert all(f"Process {number} of 2 has 2 pending rows" in process.stderr for number in (1, 2))
    assert process.stderr.count("Wrote 6 of 6") == 1 and "%|" not in process.stderr
    assert_output_matches_library()
    assert list(OUTPUT_PATH.parent.iterdir()) == [OUTPUT_PATH]
