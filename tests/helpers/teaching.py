"""The example images with labeled boxes, for tests that teach a word."""

import json

import torch

from grounding.storage.resources import ASSETS
from grounding.utils.boxes import box_iou

COFFEE, CAT, ROCKET = (ASSETS / f"{name}.jpg" for name in ("coffee", "chelsea", "rocket"))

CUP, SPOON, WHOLE_CAT = [170, 18, 410, 305], [322, 65, 425, 327], [0, 0, 410, 299]


def find_box(grounder, image, caption):
    """Return the box of the caption's first phrase, or None if it is not found."""
    return grounder.ground(image, caption).phrases[0].box


class ApproxBox:
    """Equal to any box whose IoU with `box` is above 0.5."""

    def __init__(self, box):
        self.box = torch.tensor(box)

    def __eq__(self, other):
        return other is not None and bool(box_iou(self.box, torch.tensor(other)) > 0.5)


def write_rows(path, rows):
    """Write a JSON Lines dataset from (image, caption, boxes) rows. Each caption is one phrase."""
    lines = []
    for image, caption, boxes in rows:
        phrase = {"start": 0, "end": len(caption), "boxes": boxes, "absent": not boxes}
        lines.append(json.dumps({"image": str(image), "caption": caption, "phrases": [phrase]}))
    path.write_text("\n".join(lines))
    return path
