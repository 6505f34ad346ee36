import io
import json

import pytest
from PIL import Image

from grounding.datasets.formats.coco_writer import write_coco
from grounding.datasets.loading import read_examples


def make_polygon(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def convert_like_label_studio(coco):
    """Label Studio returns each annotation as a rectangle, and a separate one for each polygon."""
    annotations = []
    for annotation in coco["annotations"]:
        annotations.append(annotation | {"segmentation": []})
        for polygon in annotation["segmentation"]:
            xs, ys = polygon[::2], polygon[1::2]
            bbox = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
            annotations.append(annotation | {"bbox": bbox, "segmentation": [polygon]})
    return coco | {"annotations": annotations, "info": {"contributor": "Label Studio"}}


@pytest.mark.parametrize(
    ("box", "component_bounds", "expected_box"),
    [
        ((10, 10, 110, 110), [(12, 12, 60, 108), (70, 12, 108, 108)], (10, 10, 110, 110)),
        ((10, 10, 110, 110), [(20, 20, 40, 40)], (20, 20, 40, 40)),
        ((10.5, 10.5, 15.5, 15.5), [(10, 10, 16, 16)], (10, 10, 16, 16)),
        ((10, 10, 110.2, 110), [(10, 10, 90, 110), (109, 10, 111, 110)], (10, 10, 111, 110)),
    ],
    ids=["two-components", "small-mask", "small-box", "component-at-edge"],
)
def test_masks_return_from_label_studio_as_one_object(tmp_path, box, component_bounds, expected_box):
    Image.new("RGB", (160, 120)).save(tmp_path / "a.png")
    polygons = [make_polygon(*bounds) for bounds in component_bounds]
    phrase = {"text": "cat", "boxes": [box], "box_scores": [0.9], "polygons": [polygons]}
    file = io.StringIO()
    records = [("a.png", {"width": 160, "height": 120, "phrases": [phrase]})]
    write_coco(file, lambda: records, {"cat": "cat"}, captioned=False)
    (tmp_path / "result.json").write_text(json.dumps(convert_like_label_studio(json.loads(file.getvalue()))))
    [example] = read_examples(tmp_path)
    assert example.labels[0].boxes == (expected_box,)
