"""Tiling: overlapping windows for elongated images, and for `closer`.

In a panorama or a tall screenshot that is resized to one grid, objects are too small and too thin. So a
backbone encodes the whole image and each window, and concatenates their patches.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from grounding.preprocessing.image import LazyImage
from grounding.utils.boxes import box_area

logger = logging.getLogger(__name__)

type Window = tuple[float, float, float, float]
"""(x1, y1, x2, y2), normalized to [0, 1]."""

FULL_WINDOW: Window = (0, 0, 1, 1)


@dataclass(frozen=True)
class TilingConfig:
    max_aspect_ratio: float = 2.25
    """An image with a higher aspect ratio gets sliding windows."""
    min_short_side: int = 32
    """A strip that is thinner than this, one patch, has no objects to resolve and gets no sliding windows."""
    window_aspect_ratio: float = 1.6
    window_stride: float = 0.6
    """The maximum stride, as a fraction of a window's length."""
    preferred_max_window_count: int = 10
    """Where there would be more sliding windows, they are made longer, up to `max_window_aspect_ratio`."""
    max_window_aspect_ratio: float = 2.25
    """A longer window squeezes its objects until they are missed."""
    max_window_count: int = 40
    """Where there would still be more, they are made longer again, with a warning."""
    window_pixels: int = 640
    """Before cropping, the image's longer side is limited to this for each sliding window."""
    tile_spans: tuple[tuple[float, float], ...] = ((0, 0.56), (0.44, 1))
    """The tiles of `closer` along each axis, as fractions of a window."""
    border_margin: float = 0.02
    """A box within this fraction of a window's border counts as truncated by it."""
    max_tile_box_size: float = 0.25
    """A tile keeps only boxes whose square root of area is below this fraction of the tile."""


DEFAULT_TILING_CONFIG = TilingConfig()


def is_elongated(image_size: tuple[int, int], config: TilingConfig = DEFAULT_TILING_CONFIG) -> bool:
    return max(image_size) > config.max_aspect_ratio * min(image_size)


def compute_windows(
    image_size: tuple[int, int], closer: bool = False, config: TilingConfig = DEFAULT_TILING_CONFIG
) -> list[Window]:
    """Return `FULL_WINDOW`, then any sliding windows, then the tiles of `closer`.

    `closer` splits each sliding window into four tiles, or the whole image if there is none. To bound
    the cost, it splits at most `preferred_max_window_count` windows, which are then longer.
    """
    sliding_windows = _compute_sliding_windows(image_size, config)
    parent_config = replace(config, max_window_count=config.preferred_max_window_count)
    parent_windows = (_compute_sliding_windows(image_size, parent_config) or [FULL_WINDOW]) if closer else []
    tiles = [
        (x1 + left * (x2 - x1), y1 + top * (y2 - y1), x1 + right * (x2 - x1), y1 + bottom * (y2 - y1))
        for x1, y1, x2, y2 in parent_windows
        for top, bottom in config.tile_spans
        for left, right in config.tile_spans
    ]
    return [FULL_WINDOW, *sliding_windows, *tiles]


def crop_windows(
    image: LazyImage, windows: Sequence[Window], config: TilingConfig = DEFAULT_TILING_CONFIG
) -> list[LazyImage]:
    """Return one image for each of `windows`, whose first is `FULL_WINDOW`."""
    if len(windows) == 1:
        return [image]
    max_image_aspect_ratio = config.max_window_aspect_ratio / _compute_length(config.max_window_count, config)
    if max(image.size) > max_image_aspect_ratio * min(image.size):
        logger.warning(
            "%s is more than %d times as long as it is wide, so objects may be missed: split it.",
            image.name,
            max_image_aspect_ratio,
        )
    window_count = max(len(_compute_sliding_windows(image.size, config)), config.preferred_max_window_count)
    decoded = image.make_preview(config.window_pixels * window_count)
    width, height = decoded.size
    pixel_boxes = [
        (int(x1 * width), int(y1 * height), math.ceil(x2 * width), math.ceil(y2 * height))
        for x1, y1, x2, y2 in windows[1:]
    ]
    return [image, *(LazyImage(decoded.crop(box)) for box in pixel_boxes)]


def compute_keep_mask(boxes: Tensor, window: Window, config: TilingConfig = DEFAULT_TILING_CONFIG) -> Tensor:
    """Return an (N,) mask of the (N, 4) `boxes`, normalized to `window`, that the window does not truncate.

    A tile keeps only small boxes: a large one is an object part, or is better predicted in the whole image.
    """
    borders = boxes.new_tensor(FULL_WINDOW)
    is_interior_border = (boxes.new_tensor(window) - borders).abs() > 1e-6
    is_truncated = (((boxes - borders).abs() < config.border_margin) & is_interior_border).any(1)
    x1, y1, x2, y2 = window
    is_tile = max(x2 - x1, y2 - y1) < 1
    return ~is_truncated & (box_area(boxes) < config.max_tile_box_size**2) if is_tile else ~is_truncated


def _compute_length(window_count: int, config: TilingConfig) -> float:
    """Return the shortest window, as a fraction of the image, of which `window_count` cover the image."""
    return 1 / (1 + config.window_stride * (window_count - 1))


def _compute_sliding_windows(image_size: tuple[int, int], config: TilingConfig) -> list[Window]:
    if not is_elongated(image_size, config) or min(image_size) < config.min_short_side:
        return []
    short_side = min(image_size) / max(image_size)
    length = max(
        config.window_aspect_ratio * short_side, _compute_length(config.preferred_max_window_count, config)
    )
    length = min(length, config.max_window_aspect_ratio * short_side)
    length = max(length, _compute_length(config.max_window_count, config))
    stride_count = math.ceil((1 - length) / (length * config.window_stride) - 1e-6)
    starts = [(1 - length) * index / stride_count for index in range(stride_count + 1)]
    spans = [(start, min(1.0, start + length)) for start in starts]
    width, height = image_size
    return [(start, 0, end, 1) if width > height else (0, start, 1, end) for start, end in spans]
