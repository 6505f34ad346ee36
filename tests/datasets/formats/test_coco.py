import pytest

from grounding.datasets.formats.example import Label
from grounding.datasets.loading import read_examples, read_labeled_examples
from helpers.datasets import (
    BEAR_BOX,
    assert_export_is_read,
    get_boxes_by_name,
    get_read_error,
    make_coco,
    write_dataset,
    write_lines,
)

LABEL_STUDIO_INFO = {"contributor": "Label Studio"}
ROBOFLOW_CATEGORIES = [
    {"id": 0, "name": "toys-x7", "supercategory": "none"},
    {"id": 1, "name": "cat", "supercategory": "toys-x7"},
    {"id": 2, "name": "teddy_bear", "supercategory": "toys-x7"},
]

UNSPLIT_EXPORTS = {
    "CVAT": {"annotations/instances_default.json": make_coco(), "images/default/a.jpg": 1},
    "older CVAT": {"annotations/instances_default.json": make_coco("x/a.jpg"), "images/x/a.jpg": 1},
    "Label Studio": {
        "result.json": make_coco("images\\a.jpg", first_id=0, info=LABEL_STUDIO_INFO),
        "images/a.jpg": 1,
    },
    "Label Studio server path": {
        "result.json": make_coco("../../media/upload/3/a.jpg", info=LABEL_STUDIO_INFO),
        "images/a.jpg": 1,
    },
    "Label Studio unrotated size": {
        "result.json": make_coco(size=(300, 400), info=LABEL_STUDIO_INFO),
        "images/a.jpg": 6,
    },
    "no size": {"result.json": make_coco(size=(None, None), info=None), "a.jpg": 1},
    "a larger original": {
        "result.json": make_coco(size=(4000, 3000), bbox=(400, 300, 2000, 1500)),
        "a.jpg": 1,
    },
    "a smaller copy": {"result.json": make_coco(size=(80, 60), bbox=(8, 6, 40, 30)), "a.jpg": 6},
}
SPLIT_EXPORTS = {
    "COCO": {"annotations/instances_val2017.json": make_coco(), "val2017/a.jpg": 1},
    "CVAT": {"annotations/instances_Validation.json": make_coco(), "images/Validation/a.jpg": 1},
    "Roboflow": {"valid/_annotations.coco.json": make_coco(categories=ROBOFLOW_CATEGORIES), "valid/a.jpg": 1},
}


@pytest.mark.parametrize("tool", UNSPLIT_EXPORTS)
def test_read_coco_accepts_export_without_splits(tool):
    assert_export_is_read(UNSPLIT_EXPORTS[tool], ())


@pytest.mark.parametrize("tool", SPLIT_EXPORTS)
def test_read_coco_accepts_export_with_splits(tool):
    assert_export_is_read(SPLIT_EXPORTS[tool], ("val",))


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"result.json": make_coco(size=(300, 400)), "a.jpg": 6}, "rotated by 90°"),
        (
            {"result.json": make_coco(size=(640, 640)), "a.jpg": 1},
            "for 640 × 640 pixels, but the upright image has 400",
        ),
        ({"result.json": make_coco(categories=[]), "a.jpg": 1}, "No category has the id 2"),
        ({"result.json": make_coco("x/a.jpg"), "images/a.jpg": 1}, "does not exist"),
    ],
)
def test_read_coco_reports_invalid_file(files, expected_message):
    message = get_read_error(write_dataset(files))
    assert expected_message in message and "\n" not in message


def test_read_coco_yields_inventory_for_each_image(jsonl_path):
    names = ["teddy_bear", "cat", *(f"class number {number}" for number in range(1498))]
    content = {
        "images": [{"id": number, "file_name": "a.jpg"} for number in (0, 1)],
        "categories": [{"id": 2000 - index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {"image_id": 0, "category_id": 1999, "bbox": [0, 0, 100, 80], "iscrowd": 1},
            {"image_id": 0, "category_id": 2000, "bbox": [0, 0, 100, 80], "iscrowd": 1},
            {"image_id": 0, "category_id": 2000, "bbox": [10, 20, 30, 40]},
        ],
    }
    full, empty = read_labeled_examples(write_lines(jsonl_path.with_suffix(".json"), content), None, "train")
    assert full.caption.splitlines() == ["teddy bear", *names[1:]] and full.caption is empty.caption
    assert full.labels == (Label(0, 10, ((10, 20, 40, 60),)), Label(11, 14, ()))
    assert full.inventory and empty.inventory and empty.labels == ()


def test_read_coco_parses_mdetr_tokens_positive(jsonl_path):
    def make_annotation(bbox, *spans, image_id=4, **fields):
        return {"image_id": image_id, "bbox": bbox, "tokens_positive": spans, **fields}

    image = {"id": 4, "file_name": "a.jpg", "caption": "red hats on his head"}
    annotations = [
        make_annotation([10, 20, 30, 40], [0, 3], [4, 8]),
        make_annotation([50, 20, 30, 40], [0, 8], [16, 20]),
        make_annotation([0, 0, 100, 80], [0, 8], iscrowd=1),
        make_annotation([5, 5, 0, 10], [0, 8]),
    ]
    path = write_lines(
        jsonl_path.with_suffix(".json"), {"images": [image, {**image, "id": 5}], "annotations": annotations}
    )
    [example] = read_examples(path)
    first, second = (10, 20, 40, 60), (50, 20, 80, 60)
    assert example.image == jsonl_path.parent / "images/a.jpg"
    assert example.labels == (Label(0, 8, (first, second)), Label(16, 20, (second,)))

    annotations += [make_annotation([1, 1, 9, 9], [0, 99]), make_annotation([1, 1, 9, 9], [0, 3], image_id=6)]
    message = get_read_error(write_lines(path, {"images": [image], "annotations": annotations}))
    assert "annotation 6: No image has the id 6" in message and "image 4: Span 2 lies outside" in message


def test_read_coco_labels_whole_refcoco_expression():
    content = make_coco()
    content["images"][0] |= {"caption": "left one of the red bears", "dataset_name": "refcoco+"}
    content["annotations"][0]["tokens_positive"] = [[0, 4], [16, 19]]
    [example] = read_examples(write_dataset({"result.json": content, "a.jpg": 1}))
    assert [(label.start, label.end, label.boxes) for label in example.labels] == [(0, 25, (BEAR_BOX,))]


def read_bear_boxes(annotations, orientation=1, **coco_fields):
    annotations = [{"image_id": 1, "category_id": 2} | annotation for annotation in annotations]
    files = {"result.json": make_coco(annotations=annotations, **coco_fields), "a.jpg": orientation}
    [example] = read_examples(write_dataset(files))
    return get_boxes_by_name(example)["teddy bear"]


def test_read_coco_distinguishes_cvat_masks_from_crowds():
    mask = {"bbox": [40, 30, 200, 150], "iscrowd": 1, "segmentation": {"counts": [1], "size": [300, 400]}}
    rectangle = {"bbox": [1, 2, 2, 2]}
    cvat_mask = mask | {"attributes": {"occluded": False, "rotation": 30}}
    assert read_bear_boxes([cvat_mask, rectangle]) == [BEAR_BOX, (1, 2, 3, 4)]
    assert read_bear_boxes([mask]) == [BEAR_BOX]
    assert read_bear_boxes([mask, rectangle]) == [(1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("bbox", "degrees", "expected_box"),
    [
        ([60, 105, 200, 30], 90, (145, 20, 175, 220)),
        ([60, 105, 200, 30], 315, (79, 39, 241, 201)),
        ([0, 0, 400, 20], 90, (190, 0, 210, 210)),
    ],
)
def test_read_coco_applies_cvat_rotation(bbox, degrees, expected_box):
    assert read_bear_boxes([{"bbox": bbox, "attributes": {"rotation": degrees}}]) == [expected_box]


@pytest.mark.parametrize("orientation", [1, 6])
def test_read_coco_merges_label_studio_rectangle_with_its_polygons(orientation):
    width, height = (400, 300) if orientation == 1 else (300, 400)
    polygon_boxes = [(40, 30, 80, 150), (160, 60, 80, 90), (280, 210, 40, 30)]
    scales = (width / 400, height / 300) * 2
    polygons = [
        {"bbox": [value * scale for value, scale in zip(box, scales, strict=True)], "segmentation": [[0]]}
        for box in polygon_boxes
    ]
    boxes = read_bear_boxes(
        [{"bbox": [40, 30, 200, 150]}, *polygons], orientation, size=(width, height), info=LABEL_STUDIO_INFO
    )
    assert boxes == [BEAR_BOX, (280, 210, 320, 240)]


def test_read_coco_keeps_small_polygon_inside_label_studio_rectangle():
    annotations = [{"bbox": [40, 30, 200, 150]}, {"bbox": [50, 50, 10, 10], "segmentation": [[0]]}]
    assert read_bear_boxes(annotations, info=LABEL_STUDIO_INFO) == [BEAR_BOX, (50, 50, 60, 60)]
