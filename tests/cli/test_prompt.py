import io
import json

import pytest

from grounding.cli.prompt import parse_prompt
from grounding.datasets.formats.coco_writer import write_coco
from grounding.datasets.formats.image_writer import EncodedImage
from grounding.datasets.formats.yolo_writer import write_yolo


def test_parse_prompt_splits_inline_class_names():
    assert parse_prompt(None, "cat, teddy_bear,").class_names == ("cat", "teddy_bear")


@pytest.mark.parametrize(
    "content",
    ["\ufeffcat\r\n\r\n teddy_bear \r\n", "cat, teddy_bear\n", "cat;teddy_bear", "cat;\nteddy_bear;"],
)
def test_parse_prompt_reads_class_names_from_file(tmp_path, content):
    path = tmp_path / "names.txt"
    path.write_bytes(content.encode())
    prompt = parse_prompt(None, str(path))
    assert (prompt.class_names, prompt.class_names_path) == (("cat", "teddy_bear"), path)


@pytest.mark.parametrize(
    ("content", "yolo_index", "coco_id"),
    [
        ("__ignore__\n_background_\ncat\nteddy_bear", 3, 4),
        ("5: teddy_bear\n0: cat", 5, 6),
        ("id,name\n1,cat\n88,teddy_bear", 87, 88),
    ],
)
def test_exports_keep_class_numbers_and_placeholders_are_not_detected(tmp_path, content, yolo_index, coco_id):
    path = tmp_path / "names.txt"
    path.write_text(content)
    prompt = parse_prompt(None, str(path))
    assert prompt.class_names == ("cat", "teddy_bear")

    phrase = {"text": "teddy bear", "boxes": [[0, 0, 5, 5]], "box_scores": [0.9]}
    record = {"width": 10, "height": 10, "phrases": [phrase]}
    image = EncodedImage(content=b"", suffix=".jpg")
    (tmp_path / "yolo").mkdir()
    write_yolo(tmp_path / "yolo", [("a.jpg", image, record)], prompt.class_names_by_phrase, 0)
    assert (tmp_path / "yolo/labels/a.txt").read_text().split()[0] == str(yolo_index)
    file = io.StringIO()
    write_coco(file, lambda: [("a.jpg", record)], prompt.class_names_by_phrase, captioned=False)
    assert json.loads(file.getvalue())["annotations"][0]["category_id"] == coco_id
