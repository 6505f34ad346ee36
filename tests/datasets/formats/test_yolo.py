import pytest

from grounding.datasets.loading import list_splits, read_examples
from helpers.datasets import (
    assert_export_is_read,
    assert_is_bear_inventory,
    get_boxes_by_name,
    get_read_error,
    make_labelme,
    make_voc,
    write_dataset,
)

BEAR_LABEL = "1 0.35 0.35 0.5 0.5\n"
YAML_NAMES = "names: [cat, teddy_bear]\n"

UNSPLIT_EXPORTS = {
    "Label Studio's YOLO": {
        "classes.txt": "cat\nteddy_bear\n",
        "images/a.jpg": 6,
        "labels/a.txt": BEAR_LABEL,
    },
    "labelImg": {"classes.txt": "\ufeffcat\r\nteddy bear\r\n\r\n", "train.jpg": 1, "train.txt": BEAR_LABEL},
    "val is train": {
        "data.yaml": f"train: images\nval: images\n{YAML_NAMES}",
        "images/a.png": 1,
        "labels/a.txt": BEAR_LABEL,
    },
}
SPLIT_EXPORTS = {
    "Roboflow's YOLO": {
        "data.yaml": f"val: ../valid/images\ntest: ../test/images\n{YAML_NAMES}",
        "valid/images/a.rf.1.jpg": 1,
        "valid/labels/a.rf.1.txt": BEAR_LABEL,
    },
    "Ultralytics, moved": {
        "toys.yml": "path: /content/toys\nval: [images/val]\ntest:\nnames:\n  1: teddy_bear\n  0: cat\n",
        "images/val/x/a.JPG": 1,
        "labels/val/x/a.txt": BEAR_LABEL,
    },
    "CVAT's Ultralytics": {
        "data.yaml": f"path: .\nValidation: Validation.txt\n{YAML_NAMES}",
        "Validation.txt": "data/images/Validation/a.jpg\n",
        "images/Validation/a.jpg": 1,
        "labels/Validation/a.txt": BEAR_LABEL,
    },
    "CVAT's Darknet": {
        "obj.names": "cat\nteddy_bear",
        "valid.txt": "data/obj_valid_data/a.jpg\n",
        "obj_valid_data/a.jpg": 1,
        "obj_valid_data/a.txt": BEAR_LABEL,
    },
    "directories only": {
        "classes.txt": "cat\nteddy_bear",
        "images/val/a.jpg": 1,
        "labels/val/a.txt": BEAR_LABEL,
    },
}


def make_yolo_files(label, config=YAML_NAMES):
    return {"data.yaml": f"train: images\n{config}", "images/a.jpg": 1, "labels/a.txt": label}


@pytest.mark.parametrize("tool", UNSPLIT_EXPORTS)
def test_read_yolo_accepts_export_without_splits(tool):
    assert_export_is_read(UNSPLIT_EXPORTS[tool], ())


@pytest.mark.parametrize("tool", SPLIT_EXPORTS)
def test_read_yolo_accepts_export_with_splits(tool):
    assert_export_is_read(SPLIT_EXPORTS[tool], ("val",))


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        (make_yolo_files("\n2 0.5 0.5 0.1 0.1"), "a.txt:2: 'data.yaml' has no class 2"),
        (make_yolo_files("1 40 30 200 150"), "fractions"),
        (make_yolo_files("1 nan 0.5 0.1 0.1"), "fractions"),
        (make_yolo_files("1 0.5 0.5 -0.1 0.1"), "cannot be negative"),
        (make_yolo_files("1 0,5 0,5 0,1 0,1"), "decimal points"),
        (make_yolo_files("1 0.5 0.5 0.1"), "x, y, width and height"),
        (make_yolo_files(BEAR_LABEL, "names: [cat"), "is damaged"),
        (make_yolo_files(BEAR_LABEL, "nc: 2"), "names: Field required"),
        ({"data.yaml": f"train: elsewhere\n{YAML_NAMES}"}, "None of the directories"),
    ],
)
def test_read_yolo_reports_invalid_file(files, expected_message):
    message = get_read_error(write_dataset(files))
    assert expected_message in message and "\n" not in message


@pytest.mark.parametrize(
    "files",
    [
        make_yolo_files("\ufeff\r\n1.0\t0.35  0.35 5e-1 .5 \r\n"),
        make_yolo_files("1 0.35 0.35 0.5 0.5 0.93"),
        make_yolo_files("1 0.1 0.1 0.6 0.3 0.2 0.6"),
        make_yolo_files("1 0.1 0.1 0.6 0.3 0.2 0.6 0.93"),
        make_yolo_files("1 0.35 0.35 0.5 0.5 0.9 0.9 2"),
        make_yolo_files("1 0.35 0.35 0.5 0.5 0.9 0.9 0 0", f"kpt_shape: [2, 2]\n{YAML_NAMES}"),
    ],
    ids=[
        "irregular whitespace",
        "confidence",
        "polygon",
        "polygon with confidence",
        "undeclared keypoints",
        "keypoints",
    ],
)
def test_read_yolo_parses_label_variants(files):
    extra_files = {
        "images/b.jpg": 1,
        "images/c.jpg": 1,
        "labels/c.txt": "",
        "images/._a.jpg": "",
        "images/x.db": "?",
    }
    bear, unlabeled, empty = read_examples(write_dataset(files | extra_files))
    assert_is_bear_inventory(bear)
    assert unlabeled.labels == empty.labels == () and unlabeled.inventory


def test_read_yolo_keeps_names_as_text_and_clips_boxes():
    [example] = read_examples(write_dataset(make_yolo_files("0 0.9 0.5 0.4 1", "names: [no, 007, null]")))
    assert example.caption == "no\n007\nnull" and example.labels[0].boxes == (
        pytest.approx((280, 0, 400, 300)),
    )


@pytest.mark.parametrize(
    ("image_name", "label_name", "content"),
    [
        ("Images/a.jpg", "Labels/a.TXT", BEAR_LABEL),
        ("JPEGImages/a.jpg", "labels/a.txt", BEAR_LABEL),
        ("images/a.jpg", "labels/a.jpg.txt", BEAR_LABEL),
        ("images/caf\u00e9.jpg", "labels/cafe\u0301.txt", BEAR_LABEL),
        ("day1/a.jpg", "day1/labels/a.txt", BEAR_LABEL),
        ("a.jpg", "a.xml", make_voc()),
        ("images/a.jpg", "Annotations/a.xml", make_voc()),
        ("a.jpg", "a.json", make_labelme([{"points": [[40, 30], [240, 180]]}])),
    ],
    ids=["case", "JPEGImages", "double suffix", "decomposed", "child", "VOC", "VOC directory", "labelme"],
)
def test_read_yolo_finds_label_file(image_name, label_name, content):
    [example] = read_examples(
        write_dataset({"classes.txt": "cat\nteddy_bear", image_name: 1, label_name: content})
    )
    assert_is_bear_inventory(example)


@pytest.mark.parametrize(
    ("extra_files", "expected_message"),
    [
        ({"yolo/b.txt": BEAR_LABEL}, "yolo/b.txt' seems to be this image's label file"),
        ({"labels/B.txt": BEAR_LABEL}, "B.txt' seems to be this image's label file"),
        ({"images/b.xml": make_voc(name="dog")}, "'data.yaml' has no class 'dog'"),
    ],
)
def test_read_yolo_rejects_unusable_label_file(extra_files, expected_message):
    files = make_yolo_files(BEAR_LABEL) | {"images/b.jpg": 1} | extra_files
    assert expected_message in get_read_error(write_dataset(files))


def test_read_yolo_reports_images_without_label_files(caplog):
    files = {"data.yaml": f"train: images\n{YAML_NAMES}", "images/a.jpg": 1, "images/a.json": {"author": "x"}}
    assert "No image of this split has a label file" in get_read_error(write_dataset(files))
    other_split = {"test/images/a.jpg": 1, "test/labels/a.txt": BEAR_LABEL}
    negative, _ = read_examples(write_dataset({"images/b.jpg": 1, "labels/b.txt": BEAR_LABEL} | other_split))
    assert negative.labels == () and "1 of 2 images have no label file" in caplog.text


def test_read_yolo_reports_missing_split(caplog):
    directory = write_dataset(make_yolo_files(BEAR_LABEL, f"val: validation/images\n{YAML_NAMES}"))
    expected_message = "lists 'validation/images' for the split 'val', which does not exist"
    assert list_splits(directory) == ("train", "val") and expected_message in get_read_error(directory, "val")
    assert len(read_examples(directory)) == 1 and expected_message in caplog.text


def test_read_yolo_combines_split_lists_and_directories():
    files = {"obj.names": "cat", "train.txt": "images/a.jpg", "images/a.jpg": 1, "images/val/b.jpg": 1}
    assert list_splits(write_dataset(files)) == ("train", "val")


def test_read_yolo_accepts_images_listed_in_yaml():
    files = make_yolo_files(BEAR_LABEL) | {"data.yaml": f"train:\n  - images/a.jpg\n{YAML_NAMES}"}
    [example] = read_examples(write_dataset(files | {"images/b.jpg": 1}))
    assert_is_bear_inventory(example)


def test_read_yolo_uses_label_studio_ids_and_drops_duplicate_polygons():
    notes = {"categories": [{"id": 5, "name": "teddy_bear"}, {"id": 0, "name": "cat"}]}
    label = "5 0.35 0.35 0.5 0.5\n5 0.1 0.1 0.6 0.3 0.2 0.55\n"
    files = {"classes.txt": "teddy_bear\ncat", "notes.json": notes, "images/a.jpg": 1, "labels/a.txt": label}
    [example] = read_examples(write_dataset(files))
    assert_is_bear_inventory(example)


@pytest.mark.parametrize(
    ("label", "expected_box"),
    [
        ("1 0.52 0.5 1.03 0.4", (2, 90, 400, 210)),
        ("1 0.7 0.2 1.2 0.4 0.9 0.7 0.6 0.5", (240, 60, 400, 210)),
    ],
)
def test_read_yolo_crops_shape_outside_image(label, expected_box):
    [example] = read_examples(write_dataset(make_yolo_files(label)))
    assert get_boxes_by_name(example) == {"teddy bear": [expected_box]}
