import pytest

from grounding.datasets.loading import read_examples
from helpers.datasets import BEAR_BOX, get_boxes_by_name, get_read_error, write_dataset

HEADER = '\ufeff"image","width","height","name","score","x1","y1","x2","y2"\r\n'
BEAR_ROW = '"a.jpg",400,300,"teddy_bear",0.9,40,30,240,180\r\n'


@pytest.mark.parametrize(
    ("csv_name", "image_directory"),
    [("a.csv", ""), ("a.csv", "photos/"), ("a.csv", "data/photos/"), ("out/a.csv", "photos/")],
)
def test_read_box_csv_finds_images_and_yields_inventories(csv_name, image_directory):
    rows = '"b.jpg",400,300,"","","","",""\r\n"a.jpg",400,300,"\'007",0.5,1,2,3,4\r\n'
    images = {f"{image_directory}{name}": 1 for name in ("a.jpg", "b.jpg")}
    bear, negative = read_examples(write_dataset({csv_name: HEADER + BEAR_ROW + rows} | images) / csv_name)
    assert get_boxes_by_name(bear) == {"007": [(1, 2, 3, 4)], "teddy bear": [BEAR_BOX]}
    assert negative.inventory and negative.labels == ()


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,400,300,teddy_bear,40,30,240,180",
        "Image;Name;X1;Y1;X2;Y2\na.jpg;teddy bear;40,0;30,00; 240;180\n;;;;;",
    ],
    ids=["Roboflow", "decimal commas"],
)
def test_read_box_csv_accepts_dialects(text):
    [example] = read_examples(write_dataset({"a.csv": text, "a.jpg": 1}) / "a.csv")
    assert get_boxes_by_name(example) == {"teddy bear": [BEAR_BOX]}


def test_read_box_csv_merges_names_that_differ_in_case():
    text = HEADER + BEAR_ROW + BEAR_ROW.replace("teddy_bear", "Teddy Bear")
    [example] = read_examples(write_dataset({"a.csv": text, "a.jpg": 1}) / "a.csv")
    assert get_boxes_by_name(example) == {"Teddy Bear": [BEAR_BOX, BEAR_BOX]}


def test_read_box_csv_locates_phrases_in_caption(caplog):
    caption = "a man's hat, a man, a dog and a dog"
    rows = [f'a.jpg,"{caption}",{name},1,2,3,4' for name in ("a man", "a man's hat", "a dog")]
    text = "\n".join(["image,caption,name,x1,y1,x2,y2", *rows, "a.jpg,a cat,,,,,"])
    [example] = read_examples(write_dataset({"a.csv": text, "a.jpg": 1}) / "a.csv")
    assert not example.inventory and example.spans == [(0, 11), (13, 18)]
    assert "Skipped 'a dog'" in caplog.text


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a.csv": "image,caption\na.jpg,a cat"}, "lacks the columns name, x1"),
        ({"a.csv": HEADER + BEAR_ROW.replace("240", ""), "a.jpg": 1}, "a.csv:2: A row needs a name and"),
        ({"a.csv": HEADER + BEAR_ROW.replace("240", '"1,240"'), "a.jpg": 1}, "a.csv:2: The row is malformed"),
        ({"a.csv": HEADER + BEAR_ROW.replace("240", "20"), "a.jpg": 1}, "has no area"),
        ({"a.csv": HEADER + BEAR_ROW}, "No directory near"),
        ({"a.csv": HEADER + BEAR_ROW, "day1/a.jpg": 1, "day2/a.jpg": 6}, "day1' or in"),
    ],
)
def test_read_box_csv_reports_invalid_file(files, expected_message):
    assert expected_message in get_read_error(write_dataset(files) / "a.csv")
