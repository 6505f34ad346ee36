import json

import pytest

from grounding.datasets.loading import read_examples
from helpers.datasets import BEAR_BOX, get_boxes_by_name, get_read_error, make_labelme, write_dataset

TRIANGLE = [[40, 30], [240, 90], [100, 180]]


@pytest.mark.parametrize(
    ("shapes", "expected_boxes"),
    [
        ([{"shape_type": "rectangle", "points": [[240, 30], [40, 180]]}], [BEAR_BOX]),
        ([{"points": TRIANGLE}], [BEAR_BOX]),
        ([{"shape_type": "circle", "points": [[50, 100], [110, 180]]}], [(0, 0, 150, 200)]),
        ([{"points": TRIANGLE}, {"points": TRIANGLE, "shape_type": "linestrip"}], [BEAR_BOX]),
        ([{"points": TRIANGLE}, {"points": TRIANGLE, "label": "__ignore__"}], [BEAR_BOX]),
        (
            [
                {"points": [[40, 30], [50, 40]], "group_id": 0},
                {"points": [[1, 2], [3, 4]]},
                {"points": [[200, 100], [240, 180]], "group_id": 0},
            ],
            [BEAR_BOX, (1, 2, 3, 4)],
        ),
    ],
    ids=["rectangle", "polygon", "circle", "line", "reserved label", "group"],
)
def test_read_labelme_converts_shapes(shapes, expected_boxes):
    directory = write_dataset({"json/a.json": make_labelme(shapes, "..\\raw\\a.jpg"), "raw/a.jpg": 6})
    for path in (directory, directory / "json/a.json"):
        [example] = read_examples(path)
        assert get_boxes_by_name(example) == {"teddy bear": expected_boxes}


def test_read_labelme_keeps_file_without_shapes_as_negative():
    files = {"a.json": make_labelme([{"points": TRIANGLE}]), "b.json": make_labelme([], "b.jpg")}
    _, negative = read_examples(write_dataset(files | {"a.jpg": 1, "b.jpg": 1}))
    assert negative.inventory and negative.caption == "teddy bear" and negative.labels == ()


def test_read_labelme_reports_truncated_file():
    content = json.dumps(make_labelme([{"points": TRIANGLE}]))
    files = {"a.json": content, "b.json": content[:40], "a.jpg": 1, "b.jpg": 1}
    assert "b.json' is not in the expected format" in get_read_error(write_dataset(files))
