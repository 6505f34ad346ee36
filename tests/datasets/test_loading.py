import json

import pytest

from grounding.datasets import loading
from grounding.datasets.formats.example import Label
from grounding.datasets.loading import read_examples, read_labeled_examples
from helpers.datasets import HAT_ROW, get_read_error, make_coco, make_hat_row, write_dataset, write_lines


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("{oops", "Invalid JSON"),
        ("[]", "should be an object"),
        ({"image": "images/a.jpg"}, "caption: Field required"),
        ({**HAT_ROW, "caption": " "}, "caption is empty"),
        ({**HAT_ROW, "phrases": []}, 'no "phrases"'),
        ({**HAT_ROW, "image": "b.jpg"}, "b.jpg' does not exist"),
        ({**HAT_ROW, "image": "a\0"}, "not a file name"),
        ({**HAT_ROW, "image": "data.jsonl"}, "not a readable"),
        (make_hat_row(end=10), "outside the caption"),
        (make_hat_row(end=0), "is empty"),
        (make_hat_row(absent=True), 'is "absent", yet it has "boxes"'),
        (make_hat_row(text="red hat"), "spans 'a red hat'"),
        (make_hat_row(boxes=[10, 20, 90, 70]), "phrases.0.boxes.0"),
        (make_hat_row(boxes=[[10, 20, float("nan"), 70]]), "finite"),
        (make_hat_row(boxes=[[50, 20, 30, 40]]), "no area"),
        (make_hat_row(boxes=[[0.1, 0.2, 0.9, 0.7]]), "not fractions"),
        (make_hat_row(boxes=[[10, 20, 90, 95]]), "outside its 100 × 80 image"),
        (make_hat_row(boxes=[[100, 20, 101, 70]]), "outside its 100 × 80 image"),
    ],
)
def test_read_examples_reports_file_and_line(jsonl_path, row, expected_message):
    message = get_read_error(write_lines(jsonl_path, HAT_ROW, "", row))
    assert message.startswith(f"{jsonl_path}:3: ") and expected_message in message and "\n" not in message


def test_validation_lists_many_problems_and_each_image_once(jsonl_path):
    missing_image_row = {**HAT_ROW, "image": "b.jpg"}
    lines = get_read_error(
        write_lines(jsonl_path, missing_image_row, missing_image_row, *["{"] * 30)
    ).splitlines()
    assert lines[0] == "The data has 31 problems; the first 20 are:"
    assert len(lines) == 21 and f"{jsonl_path}:1:" in lines[1] and f"{jsonl_path}:3:" in lines[2]


def test_validation_clips_box_within_tolerance(jsonl_path):
    [example] = read_examples(write_lines(jsonl_path, make_hat_row(boxes=[[-1, 0, 108, 81]])))
    assert example.labels[0].boxes == ((0, 0, 100, 80),)


def test_validation_opens_each_image_once(jsonl_path, monkeypatch):
    opened_paths = []
    monkeypatch.setattr(loading, "read_image_size", lambda path: opened_paths.append(path) or (100, 80))
    read_examples(write_lines(jsonl_path, *[HAT_ROW, {**HAT_ROW, "image": "b.jpg"}] * 3))
    assert len(opened_paths) == 2


def test_validation_rejects_percent_coordinates():
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [x, 10, 40, 80]} for x in (0, 30, 60)]
    assert "in percent" in get_read_error(
        write_dataset({"result.json": make_coco(annotations=annotations), "a.jpg": 1})
    )
    annotations[0]["bbox"][0] = 200
    [example] = read_examples(write_dataset({"result.json": make_coco(annotations=annotations)}))
    assert len(example.labels[0].boxes) == 3


def test_read_examples_rejects_non_dataset_paths(jsonl_path):
    assert "No such file" in get_read_error(jsonl_path)
    assert "neither Flickr30k" in get_read_error(jsonl_path.parent)
    assert 'no phrase with "boxes"' in get_read_error(write_lines(jsonl_path, make_hat_row(boxes=[])))
    assert "images: Field required" in get_read_error(write_lines(jsonl_path.with_suffix(".json"), HAT_ROW))
    for text in ("<html>\n<body>\n</html>", json.dumps(HAT_ROW, indent=2)):
        message = get_read_error(write_lines(jsonl_path, text))
        assert "is not JSON Lines: line 1" in message and "\n" not in message
    jsonl_path.write_text(json.dumps(HAT_ROW), encoding="utf-16")
    assert "save it as UTF-8" in get_read_error(jsonl_path)


def test_read_labeled_examples_keeps_absent_only_caption(jsonl_path):
    write_lines(jsonl_path, make_hat_row(boxes=[], absent=True), make_hat_row(boxes=[]))
    [example] = read_labeled_examples(jsonl_path, None, "train")
    assert example.labels == (Label(0, 9, (), absent=True),)
