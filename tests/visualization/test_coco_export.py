import io
import json

import pytest

from grounding.datasets.formats.coco_writer import write_coco
from helpers.figures import CAPTION, IMAGE_PATH

pytestmark = pytest.mark.slow


def export_coco(predictions):
    file = io.StringIO()
    write_coco(file, lambda: predictions)
    return json.loads(file.getvalue())


def get_category_names(coco):
    return {category["id"]: category["name"] for category in coco["categories"]}


def test_coco_export_has_an_image_for_each_caption_and_an_annotation_for_each_box(lspn):
    result = lspn.ground(IMAGE_PATH, CAPTION, threshold=0.0)
    predictions = [("a.jpg", result.with_threshold(1.0).to_dict()), ("a.jpg", result.to_dict())]
    assert result.to_coco("a.jpg") == export_coco(predictions[1:])
    coco = export_coco(predictions)
    expected_image = {"id": 2, "file_name": "a.jpg", "width": 600, "height": 400, "caption": CAPTION}
    assert coco["images"][1] == expected_image
    expected = [
        (phrase, box, score)
        for phrase in result.phrases
        for box, score in zip(phrase.boxes, phrase.box_scores, strict=True)
    ]
    pairs = zip(coco["annotations"], expected, strict=True)
    for annotation_id, (annotation, (phrase, box, score)) in enumerate(pairs, 1):
        x, y, width, height = annotation["bbox"]
        assert (x, y, x + width, y + height) == pytest.approx(box)
        assert (annotation["id"], annotation["image_id"], annotation["score"]) == (annotation_id, 2, score)
        assert CAPTION[slice(*annotation["tokens_positive"][0])] == phrase.text
        assert get_category_names(coco)[annotation["category_id"]] == phrase.category


def test_to_coco_uses_class_names_as_categories(lspn):
    result = lspn.detect(IMAGE_PATH, ["spoon", "giraffe", "cup"], threshold=0.0)
    coco = result.to_coco()
    names = get_category_names(coco)
    assert names == {1: "spoon", 2: "giraffe", 3: "cup"}
    expected = [phrase.text for phrase in result.phrases for _ in phrase.boxes]
    assert [names[annotation["category_id"]] for annotation in coco["annotations"]] == expected
