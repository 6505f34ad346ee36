"""Reads what scoring needs of a COCO dataset beyond its examples: the ids and the crowd regions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, FiniteFloat

from grounding.datasets.formats.coco import find_coco_splits
from grounding.datasets.formats.example import DEFAULT_SPLIT, Example
from grounding.datasets.formats.problems import BoxCoordinates, FileName, read_text, report_read_errors
from grounding.datasets.samples import ImageSample
from grounding.evaluation.matching import CrowdBoxes, make_box_array
from grounding.language.class_names import normalize_text
from grounding.language.graph import Span
from grounding.preprocessing.image import read_image_size
from grounding.result import Box

_SAME_BOX_TOLERANCE_PIXELS = 2


def _format_id(value: object) -> object:
    """Exporters write the same id as 7, 7.0 or "7"."""
    return str(int(value)) if isinstance(value, int | float) and value.is_integer() else value


_Id = Annotated[str, BeforeValidator(_format_id)]


class CocoImage(BaseModel):
    id: _Id
    file_name: FileName
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    caption: str | None = None


class CocoAnnotation(BaseModel):
    """An annotation of a dataset, or an entry of a results file."""

    image_id: _Id
    category_id: _Id | None = None
    bbox: BoxCoordinates
    score: FiniteFloat = 1.0
    iscrowd: bool = False
    tokens_positive: list[Span] | None = None

    @property
    def box(self) -> Box:
        x, y, width, height = self.bbox
        return x, y, x + width, y + height


class _CocoCategory(BaseModel):
    id: _Id
    name: str


class CocoFile(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[_CocoCategory] = []
    info: Any = None

    @property
    def class_names(self) -> dict[str, str]:
        """By category id."""
        return {category.id: normalize_class_name(category.name) for category in self.categories}


@dataclass(frozen=True)
class CocoIndex:
    images: dict[str, tuple[Path, CocoImage]]
    """By image id."""
    class_names: dict[str, str]
    """By category id."""
    crowd_boxes: CrowdBoxes


def normalize_class_name(name: str) -> str:
    return normalize_text(name.replace("_", " "))


def compute_box_scale(image_path: Path, width: float | None, height: float | None) -> np.ndarray:
    """Return the (4,) factors from a `width` × `height` coordinate system, if stated, to the image's."""
    if not (width and height):
        return np.ones(4)
    return np.tile(np.divide(read_image_size(image_path), (width, height)), 2)


def read_coco_index(data_path: Path, split: str, examples: Sequence[Example]) -> CocoIndex | None:
    """Return `None` unless `examples` were read from a COCO detection file at `data_path`."""
    files = find_coco_splits(data_path)
    path = files.get(split) or files.get(DEFAULT_SPLIT) or data_path
    examples_by_source = {example.source: example for example in examples if example.inventory}
    if not any(source.startswith(f"{path}, image ") for source in examples_by_source):
        return None
    with report_read_errors(path):
        coco = CocoFile.model_validate_json(read_text(path))
    examples_by_id = {image.id: examples_by_source[f"{path}, image {image.id}"] for image in coco.images}
    images = {image.id: (examples_by_id[image.id].image, image) for image in coco.images}
    class_names = coco.class_names

    crowds = defaultdict(list)
    for annotation in (annotation for annotation in coco.annotations if annotation.iscrowd):
        (image_path, image), name = images[annotation.image_id], class_names[annotation.category_id or ""]
        box = annotation.box * compute_box_scale(image_path, image.width, image.height)
        sample = ImageSample((image_path, False), (), inventory=examples_by_id[annotation.image_id])
        # The reader takes some `iscrowd` masks, such as CVAT's, as ordinary instances.
        distances = np.abs(make_box_array(sample.instances.get(name, ())) - box).max(1)
        if not (distances <= _SAME_BOX_TOLERANCE_PIXELS).any():
            crowds[image_path, name].append(box)
    return CocoIndex(images, class_names, {key: make_box_array(boxes) for key, boxes in crowds.items()})
