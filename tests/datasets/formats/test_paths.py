import pytest

from grounding.datasets.loading import read_examples
from helpers.datasets import HAT_ROW, make_coco, write_dataset


@pytest.mark.parametrize("image_name", ["x\\a.jpg", "x/a.jpg"])
@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.jsonl", HAT_ROW | {"image": "x\\a.jpg"}),
        ("a.json", make_coco("x\\a.jpg")),
        ("a.csv", "image,name,x1,y1,x2,y2\nx\\a.jpg,cat,1,2,3,4"),
    ],
    ids=["JSON Lines", "COCO", "CSV"],
)
def test_backslash_is_separator_unless_file_name_has_it(file_name, content, image_name):
    directory = write_dataset({file_name: content, image_name: 1})
    [example] = read_examples(directory / file_name)
    assert example.image == directory / image_name
