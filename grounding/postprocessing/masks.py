"""Segmentation masks, crops and cut-outs for a result's boxes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
import torch
from PIL import Image

from grounding.result import Box, Result
from grounding.utils.device import resolve_device

Window = tuple[int, int, int, int]
"""The pixels that a box touches, as half-open (left, top, right, bottom)."""


@dataclass(frozen=True, eq=False, repr=False)
class LazyBoxSequence[Item](Sequence[Item]):
    """Computes a box's item at each access, as a hundred masks of a large image fill gigabytes."""

    compute_item: Callable[[Box], Item]
    boxes: Sequence[Box]

    def __len__(self) -> int:
        return len(self.boxes)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | Sequence[Item]:
        if isinstance(index, slice):
            return LazyBoxSequence(self.compute_item, self.boxes[index])
        return self.compute_item(self.boxes[index])

    def __repr__(self) -> str:
        return f"<one for each of {len(self)} boxes>"


def compute_masks(result: Result, device: str | torch.device = "cpu") -> list[Sequence[np.ndarray]]:
    """Return, for each phrase, a (height, width) bool array for each box. A mask stays inside its box."""
    segment_box = _create_segmenter(result, device)

    def compute_mask(box: Box) -> np.ndarray:
        (left, top, right, bottom), window_mask = segment_box(box)
        mask = np.zeros((result.height, result.width), bool)
        mask[top:bottom, left:right] = window_mask
        return mask

    return _map_boxes(result, compute_mask)


def compute_mask_windows(
    result: Result, device: str | torch.device = "cpu"
) -> list[Sequence[tuple[Window, np.ndarray]]]:
    """Like `compute_masks`, with each mask cropped to its box's window."""
    return _map_boxes(result, _create_segmenter(result, device))


def compute_crops(
    result: Result, cut_out: bool = False, device: str | torch.device = "cpu"
) -> list[Sequence[Image.Image]]:
    """Return, for each phrase, an RGB crop of each box. With `cut_out`, its alpha channel is the mask."""
    segment_box = _create_segmenter(result, device) if cut_out else None
    image = result.image.decode()

    def crop_box(box: Box) -> Image.Image:
        crop = image.crop(_get_window(box, image.size))
        if segment_box:
            crop.putalpha(Image.fromarray(segment_box(box)[1]))
        return crop

    return _map_boxes(result, crop_box)


def _map_boxes[Item](result: Result, compute_item: Callable[[Box], Item]) -> list[Sequence[Item]]:
    return [LazyBoxSequence(compute_item, phrase.boxes) if phrase.boxes else [] for phrase in result.phrases]


def _create_segmenter(
    result: Result, device: str | torch.device
) -> Callable[[Box], tuple[Window, np.ndarray]]:
    """Run SAM on all boxes now. The returned function only upsamples one box's logits."""
    from grounding.backbones.sam import MASK_THRESHOLD, load_sam

    boxes = [box for phrase in result.phrases for box in phrase.boxes]
    logit_maps = load_sam(resolve_device(device)).predict_logit_maps(result.image, boxes) if boxes else {}
    width, height = result.width, result.height

    def segment_box(box: Box) -> tuple[Window, np.ndarray]:
        window = left, top, right, bottom = _get_window(box, (width, height))
        columns, rows = logit_maps[box].size
        source = left * columns / width, top * rows / height, right * columns / width, bottom * rows / height
        logits = logit_maps[box].resize((right - left, bottom - top), Image.Resampling.BILINEAR, source)
        return window, np.asarray(logits) >= MASK_THRESHOLD

    return segment_box


def _get_window(box: Box, size: tuple[int, int]) -> Window:
    left, top = (min(max(math.floor(edge), 0), side - 1) for edge, side in zip(box[:2], size, strict=True))
    right, bottom = min(math.ceil(box[2]), size[0]), min(math.ceil(box[3]), size[1])
    return left, top, max(right, left + 1), max(bottom, top + 1)
