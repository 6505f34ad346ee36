"""Builders of dataset files and parsed samples."""

import json
from functools import cache
from pathlib import Path

import pytest
from PIL import Image

from grounding import GroundingError
from grounding.datasets.formats.example import Example, Label
from grounding.datasets.loading import list_splits, read_examples
from grounding.datasets.samples import ImageSample, ParsedExample
from grounding.language.parser import Parser

HAT_PHRASE = {"start": 0, "end": 9, "boxes": [[10, 20, 90, 70]]}
HAT_ROW = {"image": "images/a.jpg", "caption": "a red hat", "phrases": [HAT_PHRASE]}
BEAR_BOX = (40, 30, 240, 180)

IMAGE = Path("a.jpg")
LEFT_PERSON, RIGHT_PERSON = (0, 20, 30, 100), (70, 20, 100, 100)
UMBRELLA, DOG = (0, 0, 40, 40), (42, 70, 56, 100)


def write_image(path):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (100, 80)).save(path)


def write_lines(path, *rows):
    path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return path


def make_hat_row(**phrase_fields):
    return {**HAT_ROW, "phrases": [{**HAT_PHRASE, **phrase_fields}]}


def get_read_error(path, split=None):
    with pytest.raises(GroundingError) as caught:
        read_examples(path, split)
    return str(caught.value)


def write_dataset(files):
    """Write `files` under the relative directory `dataset`, and return it.

    A value is text, JSON, or the EXIF orientation of an image that is 400 × 300 when upright.
    """
    for name, content in files.items():
        path = Path("dataset", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            exif = Image.Exif()
            exif[0x0112] = content
            Image.new("RGB", (300, 400) if content > 4 else (400, 300)).save(path, exif=exif)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return Path("dataset")


def make_coco(file_name="a.jpg", size=(400, 300), bbox=(40, 30, 200, 150), first_id=1, **sections):
    return {
        "images": [{"id": first_id, "file_name": file_name, "width": size[0], "height": size[1]}],
        "categories": [{"id": first_id, "name": "cat"}, {"id": first_id + 1, "name": "teddy_bear"}],
        "annotations": [
            {"image_id": first_id, "category_id": first_id + 1, "bbox": bbox, "segmentation": []}
        ],
    } | sections


def make_voc(file_name="a.jpg", size=(400, 300), name="teddy_bear", box=BEAR_BOX, extra_xml=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return (
        f"<annotation><filename>{file_name}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object>{extra_xml}<name>{name}</name><bndbox>{corners}</bndbox></object></annotation>"
    )


def make_labelme(shapes, image_path="a.jpg"):
    shapes = [{"label": "teddy_bear"} | shape for shape in shapes]
    return {"shapes": shapes, "imagePath": image_path, "imageWidth": 400, "imageHeight": 300}


def get_boxes_by_name(example):
    """Return each label's boxes, rounded to pixels."""
    return {
        example.caption[label.start : label.end]: [tuple(map(round, box)) for box in label.boxes]
        for label in example.labels
    }


def assert_is_bear_inventory(example):
    [label] = example.labels
    assert example.inventory and example.caption == "cat\nteddy bear" and (label.start, label.end) == (4, 14)
    assert label.boxes == (pytest.approx(BEAR_BOX),)


def assert_export_is_read(files, expected_splits):
    """Read an export from its directory, and from each of its JSON and YAML files."""
    directory = write_dataset(files)
    assert list_splits(directory) == expected_splits
    for path in [directory, *directory.rglob("*.json"), *directory.glob("*.y*ml")]:
        [example] = read_examples(path, "val")
        assert_is_bear_inventory(example)


@cache
def load_parser():
    return Parser.load()


def make_sentence_sample(caption, spans, boxes):
    """Return a sample with `has_sentences`, in which each span has one box."""
    labels = tuple(Label(*span, (box,)) for span, box in zip(spans, boxes, strict=True))
    parsed = ParsedExample(Example(IMAGE, caption, labels), load_parser().parse(caption, spans))
    return ImageSample((IMAGE, False), (parsed,) * 3)


def make_phrase_sample(caption, *phrases):
    """Return a sentence sample in which phrase `index` has the box (index, 0, 9, 9)."""
    spans = [(caption.index(phrase), caption.index(phrase) + len(phrase)) for phrase in phrases]
    return make_sentence_sample(caption, spans, [(index, 0, 9, 9) for index in range(len(spans))])
