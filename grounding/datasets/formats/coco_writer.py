"""The COCO JSON writer, including MDETR's and GLIP's extension for grounded captions."""

import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, TextIO

from grounding.datasets.formats.coco import IMAGE_DIRECTORY_KEY
from grounding.datasets.formats.example import (
    RecordSource,
    iter_instances,
)
from grounding.datasets.formats.polygons import compute_polygon_area
from grounding.datasets.formats.shapes import Shape, enclose_boxes, enclose_points, find_duplicate_polygons
from grounding.language.graph import CATEGORIES
from grounding.result import Box, Result


def to_coco(result: Result, file_name: str, captioned: bool = True) -> dict[str, Any]:
    """Return what `write_coco` writes for one result. For a class list, the names are the categories."""
    is_class_list = result.explanation.is_class_name.all()
    class_names = {phrase.text: phrase.text for phrase in result.phrases} if is_class_list else None
    records = [(file_name, result.to_dict())]
    sections = _build_sections(lambda: records, class_names, captioned)
    return {"info": {}} | {key: list(entries) for key, entries in sections.items()}


def write_coco(
    file: TextIO,
    records: RecordSource,
    class_names: Mapping[str, str] | None = None,
    captioned: bool = True,
    image_directory: str | None = None,
) -> None:
    """Stream one annotation for each box, with 1-based ids.

    `class_names` maps each phrase's text to its category. Without it the categories are the parser's.
    """
    info = {IMAGE_DIRECTORY_KEY: image_directory} if image_directory else {}
    file.write(f'{{"info": {json.dumps(info)}')
    for key, entries in _build_sections(records, class_names, captioned).items():
        file.write(f',\n"{key}": [')
        file.writelines(f"{',' if index else ''}\n{json.dumps(entry)}" for index, entry in enumerate(entries))
        file.write("]")
    file.write("}\n")


def _build_sections(
    records: RecordSource, class_names: Mapping[str, str] | None, captioned: bool
) -> dict[str, Iterator[dict[str, Any]]]:
    names = dict.fromkeys(CATEGORIES if class_names is None else class_names.values())
    category_ids = {name: category_id for category_id, name in enumerate(names, 1)}

    def iter_images() -> Iterator[dict[str, Any]]:
        keys = ("width", "height", "caption") if captioned else ("width", "height")
        for image_id, (file_name, record) in enumerate(records(), 1):
            yield {"id": image_id, "file_name": file_name} | {key: record[key] for key in keys}

    def iter_annotations() -> Iterator[dict[str, Any]]:
        annotation_ids = count(1)
        for image_id, (_, record) in enumerate(records(), 1):
            for phrase, (x1, y1, x2, y2), score, polygons in iter_instances(record):
                if polygons:
                    x1, y1, x2, y2 = _fit_box_to_polygons((x1, y1, x2, y2), polygons)
                category = phrase["category"] if class_names is None else class_names[phrase["text"]]
                annotation = {
                    "id": next(annotation_ids),
                    "image_id": image_id,
                    "category_id": category_ids[category],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": sum(map(compute_polygon_area, polygons)) if polygons else (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                }
                annotation |= {"corrected": True} if phrase.get("corrected") else {"score": score}
                if captioned:
                    annotation["tokens_positive"] = [[phrase["start"], phrase["end"]]]
                # Labeling tools write an empty segmentation for a rectangle.
                yield annotation | {"segmentation": polygons or []}

    def iter_categories() -> Iterator[dict[str, Any]]:
        return ({"id": category_id, "name": name} for name, category_id in category_ids.items())

    return {"images": iter_images(), "annotations": iter_annotations(), "categories": iter_categories()}


def _fit_box_to_polygons(box: Box, polygons: list[list[float]]) -> Box:
    """Return `box`, or the bounds of `polygons` if the readers would take one for another object.

    Label Studio imports the box and each polygon as unlinked shapes, which only their geometry pairs again.
    """
    bounds = [enclose_points(zip(polygon[::2], polygon[1::2], strict=True)) for polygon in polygons]
    shapes = [Shape(None, box, is_polygon=False), *(Shape(None, bound, is_polygon=True) for bound in bounds)]
    return box if len(find_duplicate_polygons(shapes)) == len(polygons) else enclose_boxes(bounds)
