"""The reader of ReferIt Game (Kazemzadeh et al. 2014), in the files and splits of Hu et al. 2016."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.formats.problems import BoxCoordinates, Problem, read_text, report_read_errors

_BOXES_FILE = "referit_bbox.json"


def list_referit_splits(directory: Path) -> tuple[str, ...]:
    """Return the split names, or nothing if `directory` has another format."""
    return ("train", "val", "test") if (directory / _BOXES_FILE).is_file() else ()


def read_referit(directory: Path, split: str) -> Iterator[Example | Problem]:
    """Yield one example for each image, whose caption has one phrase per line (G³raphGround §4.2)."""
    path = directory / f"referit_query_{'test' if split == 'test' else 'trainval'}.json"
    boxes = _read_json(directory / _BOXES_FILE, dict[str, BoxCoordinates])
    regions_by_image: dict[str, dict[str, list[str]]] = {}
    for region_id, phrases in _read_json(path, dict[str, list[str]]).items():
        image_id = region_id.partition("_")[0]
        if region_id not in boxes:
            yield Problem(f"{path}, region {region_id}", f"The region has no box in {_BOXES_FILE}.")
        elif split in ("test", _assign_trainval_split(image_id)):
            regions_by_image.setdefault(image_id, {})[region_id] = phrases
    for image_id, regions in regions_by_image.items():
        caption, labels = "", []
        for region_id, phrases in regions.items():
            x1, y1, x2, y2 = boxes[region_id]  # x2 and y2 are inclusive.
            for phrase in filter(None, (" ".join(phrase.split()) for phrase in phrases)):
                labels.append(Label(len(caption), len(caption) + len(phrase), ((x1, y1, x2 + 1, y2 + 1),)))
                caption += f"{phrase}\n"
        if labels:
            image = directory / "images" / f"{image_id}.jpg"
            yield Example(image, caption.rstrip(), tuple(labels), f"{path}, image {image_id}")


def _assign_trainval_split(image_id: str) -> str:
    """Hold out a fixed tenth of the published trainval images."""
    return "val" if zlib.crc32(image_id.encode()) % 10 == 0 else "train"


def _read_json[Content](path: Path, schema: type[Content]) -> Content:
    with report_read_errors(path):
        return TypeAdapter(schema).validate_json(read_text(path))
