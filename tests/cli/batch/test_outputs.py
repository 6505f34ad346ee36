"""The datasets that `grounding batch` writes for an image directory."""

import csv
import json
import shutil
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import supervision
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from grounding import Grounder
from grounding.cli.batch.export import BatchExporter
from grounding.cli.batch.inputs import BatchInput
from grounding.cli.batch.outputs import BatchOutputs
from grounding.cli.batch.progress import ProgressLog, Task, TaskResult, TaskTable
from grounding.cli.prompt import Prompt
from grounding.datasets.loading import read_examples
from grounding.storage.resources import ASSETS

CLASS_NAMES = ["space_rocket", "cup", "cat"]
COMMAND = ("batch", "input", "--classes", ",".join(CLASS_NAMES), "--device", "cpu")
DATASET_OPTIONS = ("--coco", "out/coco.json", "--yolo", "out/yolo")
YOLO_NAMES = {"a.heic": "a.jpg", "a.jpg": "a-2.jpg", "blank": "blank.png", "sub/exif.jpg": "sub_exif.jpg"}
"""The file name of each input image in the YOLO dataset."""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("input/sub").mkdir(parents=True)
    shutil.copyfile(ASSETS / "coffee.jpg", "input/a.jpg")
    Image.open(ASSETS / "chelsea.jpg").reduce(2).save("input/a.heic")
    Image.new("RGB", (64, 48), "gray").save("input/blank", "PNG")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(ASSETS / "chelsea.jpg").rotate(90, expand=True).save("input/sub/exif.jpg", exif=exif)
    for name in ("notes.txt", "._a.jpg", "sub/Thumbs.db"):
        Path("input", name).write_text("not an image")


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def load_supervision_yolo():
    return supervision.DetectionDataset.from_yolo("out/yolo/images", "out/yolo/labels", "out/yolo/data.yaml")


def assert_detections_close(actual, expected):
    """Compare rows of (class index, x1, y1, x2, y2)."""
    assert np.reshape(actual, (-1, 5)) == pytest.approx(np.reshape(expected, (-1, 5)), abs=0.01)


@pytest.mark.slow
def test_every_format_has_library_boxes_in_every_reader(run_cli):
    initial_tree = read_tree("input")
    process = run_cli(*COMMAND, *DATASET_OPTIONS, "--out", "out/a.jsonl", "--csv", "out/boxes.csv")
    assert (process.status, process.out) == (0, "")
    assert "Wrote 4 of 4 images" in process.err and "not images: 2" in process.err
    assert read_tree("input") == initial_tree

    coco = COCO("out/coco.json")
    assert [image["file_name"] for image in coco.imgs.values()] == list(YOLO_NAMES)
    assert [category["name"] for category in coco.cats.values()] == CLASS_NAMES
    datasets = supervision.DetectionDataset.from_coco("input", "out/coco.json"), load_supervision_yolo()
    assert [dataset.classes for dataset in datasets] == [CLASS_NAMES] * 2
    with Path("out/boxes.csv").open(encoding="utf-8-sig") as file:
        csv_rows = list(csv.DictReader(file))
    examples = [
        example
        for path, split in (("a.jsonl", None), ("coco.json", None), ("yolo", "train"), ("yolo", "val"))
        for example in read_examples(Path("out", path), split)
    ]
    assert len(examples) == 12 and all(example.inventory for example in examples)

    grounder, box_counts = Grounder.load(device="cpu"), []
    for image_id, (name, yolo_name) in enumerate(YOLO_NAMES.items(), 1):
        paths = Path("input", name).resolve(), Path("out/yolo/images", yolo_name).resolve()
        result = grounder.detect(paths[0], CLASS_NAMES)
        expected = [(index, *box) for index, phrase in enumerate(result.phrases) for box in phrase.boxes]
        expected_scores = [score for phrase in result.phrases for score in phrase.box_scores]
        box_counts.append(len(expected))
        assert [annotation["score"] for annotation in coco.imgToAnns[image_id]] == expected_scores
        assert Image.open(paths[1]).size == (result.width, result.height)
        for dataset, path in zip(datasets, paths, strict=True):
            [detections] = (value for key, value in dataset.annotations.items() if path.samefile(key))
            assert_detections_close(np.column_stack([detections.class_id, detections.xyxy]), expected)

        image_rows = [row for row in csv_rows if row["image"] == name]
        assert len(image_rows) == max(1, len(expected))
        csv_detections = [
            (CLASS_NAMES.index(row["name"]), *(float(row[column]) for column in ("x1", "y1", "x2", "y2")))
            for row in image_rows
            if row["name"]
        ]
        assert_detections_close(csv_detections, expected)

        image_examples = [
            example
            for example in examples
            if example.image.resolve() in (*paths, Path("out/coco.json.images", name).resolve())
        ]
        assert len(image_examples) == 3
        for example in image_examples:
            labeled_boxes = [
                (example.caption.count("\n", 0, label.start), *box)
                for label in example.labels
                for box in label.boxes
            ]
            assert_detections_close(labeled_boxes, expected)
    assert [count > 0 for count in box_counts] == [True, True, False, True]


@pytest.mark.slow
def test_polygons_match_library_mask(run_cli):
    Path("single").mkdir()
    shutil.copyfile("input/sub/exif.jpg", "single/cat.jpg")
    result = run_cli("batch", "single", "--caption", "a cat", "--masks", "--device", "cpu", *DATASET_OPTIONS)
    assert result.status == 0
    [[expected_mask]] = Grounder.load(device="cpu").ground("single/cat.jpg", "a cat").masks()
    coco, yolo = COCO("out/coco.json"), load_supervision_yolo()
    [detections] = yolo.annotations.values()
    for mask in (coco.annToMask(coco.anns[1]).astype(bool), detections.mask[0]):
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.95
    assert yolo.classes == [coco.cats[1]["name"]] == ["a cat"]
    assert read_examples(Path("out/coco.json"))[0].caption == "a cat"


@pytest.mark.slow
def test_resumed_output_has_current_directory_contents(run_cli, monkeypatch):
    append_results, detect, detected_names = ProgressLog.append_results, Grounder.detect, []

    def append_and_exit(progress_log, results):
        append_results(progress_log, results)
        sys.exit(9)

    def record_name(grounder, image, *args, **kwargs):
        detected_names.append(image.name)
        return detect(grounder, image, *args, **kwargs)

    command = *COMMAND, "--coco", "input/coco.json"
    with monkeypatch.context() as patch:
        patch.setattr(ProgressLog, "append_results", append_and_exit)
        assert run_cli(*command).status == 9
    assert "a different --classes" in run_cli(*command, "--classes", "dog").err
    Path("input/blank").rename("input/0")
    Path("input/partial.jpg").write_bytes(Path("input/a.jpg").read_bytes()[:9000])
    monkeypatch.setattr(Grounder, "detect", record_name)
    result = run_cli(*command)
    assert result.status == 1 and "Wrote 4 of 5 images" in result.err and "not images: 2" in result.err
    assert len(detected_names) == 4 and not any("a.heic" in name for name in detected_names)
    assert json.loads(Path("input/coco.errors.jsonl").read_text())["image"] == "partial.jpg"
    assert [example.image.name for example in read_examples(Path("input/coco.json"))][:2] == ["0", "a.heic"]


@pytest.mark.slow
def test_outputs_inside_input_directory_are_skipped_and_keep_user_files(run_cli):
    command = *COMMAND, "--yolo", "input/yolo", "--pictures", "input/annotated"
    assert run_cli(*command).status == 0 and Path("input/annotated/sub/exif.jpg.boxes.jpg").exists()
    assert "already exists" in run_cli(*command).err
    Path("input/yolo/labels/custom.txt").write_text("user data")
    Path("input/blank").rename("input/custom")
    assert "Wrote 4 of 4" in run_cli(*command, "--overwrite").err
    assert Path("input/yolo/labels/custom.txt").read_text() == "user data"
    yolo_names = sorted(path.name for path in Path("input/yolo/images").iterdir())
    assert yolo_names == ["a-2.jpg", "a.jpg", "custom-2.png", "sub_exif.jpg"]
    assert "is an input" in run_cli("batch", "input/yolo/images", *command[2:], "--overwrite").err


def test_overwrite_rejects_yolo_dataset_without_manifest(run_cli, forbid_model_load):
    Path("dataset/labels").mkdir(parents=True)
    assert "no batch wrote" in run_cli(*COMMAND, "--yolo", "dataset", "--overwrite").err


@pytest.mark.slow
def test_write_outputs_streams_records():
    phrase = {"text": "cat", "start": 0, "end": 3, "category": "animals"}
    phrase |= {"boxes": [[1.5, 2.5, 30.5, 40.5]] * 10, "box_scores": [0.5] * 10}
    record_json = json.dumps({"caption": "cat", "width": 64, "height": 48, "support": 1, "phrases": [phrase]})
    outputs = BatchOutputs(Path("a.jsonl"), Path("a.json"), Path("a.csv"), is_sorted_by_support=True)
    with closing(TaskTable()) as table:
        table.add_tasks(Task(key, image_path=str(Path(f"{key}.jpg").resolve())) for key in range(1000))
        table.store_results(TaskResult(key, "", record_json) for key in range(1000))
        tracemalloc.start()
        BatchExporter(
            table, ProgressLog(Path("log")), BatchInput(Path("rows.jsonl")), Prompt(), outputs
        ).write_outputs()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len(COCO("a.json").anns) == 10_000 and peak_bytes < Path("a.json").stat().st_size / 2
