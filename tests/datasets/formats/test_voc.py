from pathlib import Path

import pytest

from grounding.datasets.loading import list_splits, read_examples
from helpers.datasets import BEAR_BOX, get_boxes_by_name, get_read_error, make_voc, write_dataset

BEAR_XML = make_voc()
CAT_XML = make_voc("b.jpg", name="cat")


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": BEAR_XML, "a.jpg": 6},
        {"Annotations/a.xml": BEAR_XML, "images/a.jpg": 1},
        {"annotations/x/a.XML": BEAR_XML, "JPEGImages/x/a.jpg": 1},
        {"a.jpg.xml": BEAR_XML, "a.jpg": 1},
        {"a.xml": make_voc("b.jpg"), "a.jpg": 1, "b.jpg": 1},
        {"renamed.xml": make_voc("C:\\data\\a.jpg"), "a.jpg": 1},
        {"a.xml": BEAR_XML, "a.bmp": 1, "a.jpg": 1},
        {"a.xml": make_voc(size=(0, 0)), "a.jpg": 1},
        {"a.xml": make_voc(size=(800, 600), box=(480.0, 360, 80, 60)), "a.jpg": 1},
        {"a.xml": BEAR_XML, "a.jpg": 1, "project.xml": "<project/>", "meta.json": {}},
    ],
    ids=[
        "labelImg",
        "Label Studio",
        "nested",
        "double suffix",
        "stale file name",
        "renamed annotation",
        "two images with one stem",
        "no size",
        "resized, with swapped corners",
        "other files",
    ],
)
def test_read_voc_pairs_annotation_with_image(files):
    directory = write_dataset(files)
    for path in (directory, directory / next(iter(files))):
        [example] = read_examples(path)
        assert example.inventory and example.image.name == "a.jpg"
        assert get_boxes_by_name(example) == {"teddy bear": [BEAR_BOX]}


@pytest.mark.parametrize("root", ["", "VOCdevkit/VOC2007/"])
def test_read_voc_uses_image_sets_and_shares_classes(root):
    files = {
        "ImageSets/Main/trainval.txt": "a\r\nb\r\n",
        "ImageSets/Main/val.txt": "b.jpg\n",
        "ImageSets/Main/cat_val.txt": "a -1\nb  1\n",
        "Annotations/a.xml": BEAR_XML,
        "Annotations/b.xml": CAT_XML,
        "JPEGImages/a.jpg": 1,
        "JPEGImages/b.jpg": 1,
        "classes.txt": "cat\nteddy_bear",
    }
    directory = write_dataset({root + name: content for name, content in files.items()})
    assert sorted(list_splits(directory)) == ["train", "trainval", "val"]
    [bear], [cat] = read_examples(directory), read_examples(directory, "val")
    assert bear.caption == cat.caption == "cat\nteddy bear"
    assert (bear.image.name, get_boxes_by_name(cat)) == ("a.jpg", {"cat": [BEAR_BOX]})


def test_read_voc_uses_split_directories_and_skips_unannotated_image(caplog):
    files = {"train/a.xml": BEAR_XML, "valid/b.xml": CAT_XML}
    directory = write_dataset(files | {"train/a.jpg": 1, "valid/b.jpg": 1, "valid/c.jpg": 1})
    assert list_splits(directory) == ("train", "val")
    assert [example.image.name for example in read_examples(directory, "val")] == ["b.jpg"]
    assert "Skipped 1 image" in caplog.text and "c.jpg" in caplog.text


def test_read_voc_applies_cvat_rotation_and_ignores_parts():
    extra_xml = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
        "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"
    )
    [example] = read_examples(write_dataset({"a.xml": make_voc(extra_xml=extra_xml), "a.jpg": 1}))
    assert get_boxes_by_name(example) == {"teddy bear": [(65, 5, 215, 205)]}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (BEAR_XML[:-5], "is damaged"),
        (make_voc(box=("4,5", 1, 9, 9)), "<bndbox/xmin> must be a number, not '4,5'"),
        (make_voc(name=""), "has no <name>"),
        (make_voc("c.jpg"), "c.jpg' does not exist"),
        (make_voc("a.jpg"), "annotates the same image"),
    ],
)
def test_read_voc_reports_invalid_file(content, expected_message):
    message = get_read_error(write_dataset({"a.xml": BEAR_XML, "a.jpg": 1, "b.xml": content}))
    assert expected_message in message and "b.xml" in message and "\n" not in message


def test_read_examples_rejects_other_xml_with_one_message():
    write_dataset({"cvat.xml": "<annotations>\n<image/>\n</annotations>"})
    assert "is not Pascal VOC" in get_read_error(Path("dataset/cvat.xml"))
