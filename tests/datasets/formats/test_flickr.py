import pytest

from grounding.datasets.formats.example import Label
from grounding.datasets.loading import list_splits, read_examples
from helpers.datasets import get_read_error, write_image, write_lines


@pytest.fixture
def flickr_directory(tmp_path):
    for name in ("Sentences", "Annotations"):
        (tmp_path / name).mkdir()
    write_image(tmp_path / "flickr30k-images/7.jpg")
    format_box = "<bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>100</xmax><ymax>80</ymax></bndbox>".format
    write_lines(
        tmp_path / "Annotations/7.xml",
        f"<annotation><object><name>1</name>{format_box(1)}</object>",
        f"<object><name>1</name><name>2</name>{format_box(51)}</object>",
        "<object><name>3</name><scene>1</scene></object></annotation>",
    )
    write_lines(
        tmp_path / "Sentences/7.txt",
        "What a day .",
        "[/EN#1/people Two men] , [/EN#2/people/other one] in [/EN#3/scene a park] .",
    )
    write_lines(tmp_path / "UNRELATED_CAPTIONS", "# format: <imageID> <sentence number>", "7 1")
    (tmp_path / "train.txt").write_bytes(b"\xef\xbb\xbf7\r\n\r\n")
    write_lines(tmp_path / "val.txt", "7", "8")
    return tmp_path


def test_read_flickr_joins_mentions_with_boxes(flickr_directory):
    [example] = read_examples(flickr_directory)
    assert example.caption == "Two men , one in a park ." and example.source.endswith("7.txt:2")
    assert example.labels == (
        Label(0, 7, ((0, 0, 100, 80), (50, 0, 100, 80)), ("people",)),
        Label(10, 13, ((50, 0, 100, 80),), ("people", "other")),
        Label(17, 23, (), ("scene",)),
    )
    assert list_splits(flickr_directory) == ("train", "val")


def test_read_flickr_reports_missing_and_corrupt_files(flickr_directory):
    assert "no split 'test': use train, val" in get_read_error(flickr_directory, "test")
    assert get_read_error(flickr_directory, "val").startswith(f"{flickr_directory / 'val.txt'}:2: ")
    write_lines(flickr_directory / "Annotations/7.xml", "<annotation>")
    assert "7.xml' is damaged" in get_read_error(flickr_directory)
