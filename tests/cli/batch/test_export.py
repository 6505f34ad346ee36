"""`grounding batch` with a fake model: modified images, shared outputs, full disks, and exported images."""

import errno
import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image

from grounding.cli.batch import export
from grounding.cli.batch.outputs import BatchOutputs
from grounding.cli.batch.progress import TaskTable
from grounding.datasets.loading import list_splits, read_examples
from grounding.utils.files import write_atomically

COMMAND = ("batch", "input", "--classes", "square", "--device", "cpu")
ALL_OUTPUTS = (
    "--out",
    "a.jsonl",
    "--coco",
    "coco.json",
    "--yolo",
    "yolo",
    "--csv",
    "a.csv",
    "--pictures",
    "drawn",
)
XMP_ORIENTATION_6 = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
DISK_FULL_ERROR = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def make_image(left):
    image = Image.new("RGB", (64, 48))
    image.paste("white", (left, 8, left + 16, 24))
    return image


def find_white_box(pixels):
    return list(Image.fromarray(np.asarray(pixels)[..., 0] > 127).getbbox() or ())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_yolo_examples():
    return [example for split in list_splits(Path("yolo")) for example in read_examples(Path("yolo"), split)]


def assert_boxes_match_pixels(examples, expected_count):
    assert len(examples) == expected_count
    for example in examples:
        [box] = example.labels[0].boxes
        with Image.open(example.image) as image:
            assert find_white_box(image) == pytest.approx(box, abs=0.01)
        assert find_white_box(cv2.imread(example.image)) == pytest.approx(box, abs=0.01)


def fail_with_full_disk(*args, **kwargs):
    raise DISK_FULL_ERROR


class FakeGrounder:
    """Detects the white rectangle. `callbacks` maps a call's 1-based number to a function to run in it."""

    device = SimpleNamespace(type="cpu")

    def __init__(self):
        self.call_count, self.callbacks = 0, {}

    def detect(self, image, class_names, threshold, closer):
        self.call_count += 1
        self.callbacks.get(self.call_count, lambda: None)()
        boxes = list(filter(None, [find_white_box(image.decode())]))
        phrase = {"text": "square", "start": 0, "end": 6, "boxes": boxes, "box_scores": [0.9] * len(boxes)}
        record = {"caption": "square", "width": image.size[0], "height": image.size[1], "phrases": [phrase]}
        return SimpleNamespace(image=image, to_dict=lambda: record)


@pytest.fixture(autouse=True)
def fake_grounder(tmp_path, monkeypatch):
    def save_annotated(result, path):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(result.image.content)

    monkeypatch.chdir(tmp_path)
    Path("input").mkdir()
    for index, name in enumerate("abc"):
        make_image(8 * index).save(f"input/{name}.png")
    grounder = FakeGrounder()
    monkeypatch.setattr("grounding.grounder.Grounder.load", lambda *_: grounder)
    monkeypatch.setattr("grounding.visualization.box_annotations.save_annotated", save_annotated)
    return grounder


def test_image_modified_during_run_is_labeled_again(run_cli, fake_grounder):
    fake_grounder.callbacks[3] = lambda: make_image(40).save("input/a.png")
    assert run_cli(*COMMAND, *ALL_OUTPUTS).status == 0 and fake_grounder.call_count == 4
    assert_boxes_match_pixels(read_yolo_examples(), 3)
    assert_boxes_match_pixels(read_examples(Path("coco.json")), 3)


@pytest.mark.parametrize("is_during_export", [False, True])
def test_deleted_image_fails_only_its_task(run_cli, fake_grounder, monkeypatch, is_during_export):
    if is_during_export:
        write_yolo = export.write_yolo
        monkeypatch.setattr(
            export, "write_yolo", lambda *args: (Path("input/a.png").unlink(), write_yolo(*args))
        )
    else:
        fake_grounder.callbacks[3] = Path("input/a.png").unlink
    result = run_cli(*COMMAND, *ALL_OUTPUTS)
    assert result.status == 1 and "Wrote 2 of 3" in result.err
    [error] = read_json_lines("a.errors.jsonl")
    assert error["image"] == "a.png" and "does not exist" in error["error"]
    assert len(read_json_lines("a.jsonl")) == len(list(Path("drawn").iterdir())) == 2
    assert_boxes_match_pixels(read_yolo_examples(), 2)
    assert_boxes_match_pixels(read_examples(Path("coco.json")), 2)


def test_modified_image_with_same_fingerprint_is_not_copied(run_cli, fake_grounder):
    def save_bitmap(left):
        make_image(left).save("input/a.bmp")
        os.utime("input/a.bmp", (1000, 1000))

    save_bitmap(24)
    fake_grounder.callbacks[4] = lambda: save_bitmap(40)
    result = run_cli(*COMMAND, "--yolo", "yolo")
    assert result.status == 1 and "a.bmp' changed after it was labeled" in result.err
    assert_boxes_match_pixels(read_yolo_examples(), 3)


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ("--coco", "coco_path"),
        ("--csv", "csv_path"),
        ("--yolo", "yolo_directory"),
        ("--pictures", "annotated_directory"),
    ],
)
def test_batch_rejects_secondary_output_of_running_batch(run_cli, fake_grounder, option, field):
    command = *COMMAND, "--out", "second.jsonl", option, "shared"
    with BatchOutputs(Path("first.jsonl"), **{field: Path("shared")}).lock_paths():
        assert "Another batch is writing 'shared'" in run_cli(*command, "--overwrite").err
        assert fake_grounder.call_count == 0
        assert run_cli(*COMMAND, "--out", "third.jsonl").status == 0
    assert run_cli(*command).status == 0 and not list(Path().rglob("*.lock"))


def test_resumed_export_replaces_only_its_own_outputs(run_cli, fake_grounder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_csv", fail_with_full_disk)
        assert "no room for 'a.csv'" in run_cli(*COMMAND, *ALL_OUTPUTS).err
    assert run_cli(*COMMAND, "--out", "other.jsonl", "--csv", "a.csv").status == 0
    assert "'a.csv' already exists" in run_cli(*COMMAND, *ALL_OUTPUTS).err
    Path("a.csv").unlink()
    assert run_cli(*COMMAND, *ALL_OUTPUTS).status == 0 and fake_grounder.call_count == 6


@pytest.mark.parametrize(
    ("file_pattern", "reported_path"),
    [("batch-*.jsonl", "a.jsonl.unfinished"), ("yolo/images/b.png", "yolo"), ("drawn/.*.jpg", "drawn")],
)
def test_full_disk_names_output_and_batch_resumes(run_cli, monkeypatch, file_pattern, reported_path):
    open_path = Path.open

    def open_or_fail(path, *args, **kwargs):
        return (fail_with_full_disk if path.match(file_pattern) else open_path)(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_or_fail)
        result = run_cli(*COMMAND, *ALL_OUTPUTS)
    assert result.status == 1 and result.err.startswith(f"The disk has no room for '{reported_path}")
    result = run_cli(*COMMAND, *ALL_OUTPUTS)
    assert result.status == 0 and "Resuming" in result.err
    assert_boxes_match_pixels(read_yolo_examples(), 3)


def test_full_temporary_directory_is_reported(run_cli, monkeypatch):
    def fill_database(table, tasks):
        table._database.execute("PRAGMA max_page_count = 1")
        table._database.execute("INSERT INTO task (key) VALUES (?)", [sqlite3.Binary(bytes(10**5))])

    monkeypatch.setattr(TaskTable, "add_tasks", fill_database)
    assert "temporary directory is full" in run_cli(*COMMAND, *ALL_OUTPUTS).err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows rejects these file names.")
def test_long_and_unportable_names_round_trip(run_cli):
    names = [
        "x" * 250 + "1.png",
        "x" * 250 + "2.png",
        "é" * 125 + ".png",
        "back\\slash.png",
        "line\nbreak.png",
    ]
    for index, name in enumerate(names):
        make_image(24 + index).save(Path("input", name))
    jsonl_name = "o" * 249 + ".jsonl"
    assert run_cli(*COMMAND, *ALL_OUTPUTS, "--out", jsonl_name).status == 0
    assert len(list(Path("drawn").glob("*.boxes.jpg"))) == 8 and Path("yolo/images/back_slash.png").exists()
    assert_boxes_match_pixels(read_yolo_examples(), 8)
    for name in (jsonl_name, "coco.json", "a.csv"):
        assert_boxes_match_pixels(read_examples(Path(name)), 8)


def test_yolo_split_is_disjoint_and_keeps_identical_files_together(run_cli):
    for left in range(25, 32):
        make_image(left).save(f"input/{left}.png")
    shutil.copytree("input", "copies")
    Path("copies").rename("input/copies")
    assert run_cli(*COMMAND, "--yolo", "yolo").status == 0
    train, val = (
        [e.image.read_bytes() for e in read_examples(Path("yolo"), split)] for split in ("train", "val")
    )
    assert (len(train), len(val)) == (16, 4) and not set(train) & set(val)

    Path("yolo/labels.cache").touch()
    assert run_cli(*COMMAND, "--yolo", "yolo", "--overwrite", "--val-fraction", "0").status == 0
    assert sorted(path.name for path in Path("yolo").glob("[a-z]*")) == ["data.yaml", "images", "labels"]
    assert len(read_examples(Path("yolo"))) == 20

    Path("yolo/val.txt").write_text("user data")
    assert "No batch wrote 'yolo/val.txt'" in run_cli(*COMMAND, "--yolo", "yolo", "--overwrite").err
    assert "below 1, not 1." in run_cli(*COMMAND, "--yolo", "other", "--val-fraction", "1").err


def test_yolo_splits_both_have_boxes_among_many_negatives(run_cli):
    for height in range(20, 30):
        Image.new("RGB", (64, height)).save(f"input/{height}.png")
    assert run_cli(*COMMAND, "--yolo", "yolo").status == 0
    examples = read_examples(Path("yolo"), "val")
    assert sorted(any(label.boxes for label in example.labels) for example in examples) == [
        False,
        False,
        True,
    ]


def test_yolo_config_quotes_every_class_name(run_cli):
    names = ["square", "1e3", "None", "0o7", "café", "a: b"]
    assert run_cli(*COMMAND, "--classes", ",".join(names), "--yolo", "yolo").status == 0
    nodes = {key.value: value for key, value in yaml.compose(Path("yolo/data.yaml").read_bytes()).value}
    assert [(node.value, node.style) for node in nodes["names"].value] == [(name, '"') for name in names]


def save_tagged_images():
    Path("input/sub").mkdir()
    exif = Image.Exif()
    for orientation in range(2, 9):
        exif[ExifTags.Base.Orientation] = orientation
        make_image(8).save(f"input/sub/{orientation}.jpg", exif=exif)
    for suffix in ("png", "webp", "tiff"):
        make_image(8).save(f"input/exif.{suffix}", exif=exif)
    make_image(8).save("input/xmp.jpg", xmp=XMP_ORIENTATION_6)
    content = Path("input/exif.png").read_bytes()
    start = content.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(content[start : start + 4])
    Path("input/late.png").write_bytes(
        content[:start] + content[end:-12] + content[start:end] + content[-12:]
    )


def test_exported_images_match_boxes_in_pillow_and_opencv(run_cli):
    save_tagged_images()
    originals = {path: path.read_bytes() for path in Path("input").rglob("*.*")}
    command = *COMMAND, "--coco", "input/coco.json", "--yolo", "yolo", "--overwrite"
    for _ in range(2):
        result = run_cli(*command)
        assert "Wrote 15 of 15" in result.err and "orientation tag: 12." in result.err
    coco = json.loads(Path("input/coco.json").read_text())
    assert coco["info"] == {"image_folder": "coco.json.images"}
    assert {Path("input", image["file_name"]) for image in coco["images"]} == set(originals)
    assert_boxes_match_pixels(read_examples(Path("input/coco.json")), 15)
    assert_boxes_match_pixels(read_yolo_examples(), 15)
    assert all(path.read_bytes() == content for path, content in originals.items())

    for path in originals:
        if path.stem not in ("a", "b"):
            path.unlink()
    assert run_cli(*command).status == 0 and not Path("input/coco.json.images").exists()


def test_coco_of_rows_refers_to_copies_of_tagged_images_only(run_cli):
    save_tagged_images()
    Path("rows.csv").write_text("image\ninput/a.png\ninput/xmp.jpg\ninput/sub/6.jpg\ninput/xmp.jpg\n")
    assert run_cli("batch", "rows.csv", *COMMAND[2:], "--coco", "out/coco.json").status == 0
    examples = read_examples(Path("out/coco.json"))
    assert_boxes_match_pixels(examples, 3)
    assert [example.image.parent.name for example in examples] == ["input", *["coco.json.images"] * 2]
