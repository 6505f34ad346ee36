"""Renders segmentation masks as one translucent layer, in the phrases' colors."""

from PIL import Image, ImageColor

from grounding.postprocessing.masks import compute_mask_windows
from grounding.result import Result
from grounding.visualization.options import AnnotationStyle

_MASK_ALPHA = 128


def render_mask_layer(result: Result, style: AnnotationStyle, box_counts: dict[int, int]) -> Image.Image:
    """Return an image-sized RGBA layer with the first `box_counts[phrase]` masks of each phrase.

    Later entries of `box_counts` cover earlier ones.
    """
    layer = Image.new("RGBA", (result.width, result.height))
    if not box_counts:
        return layer
    mask_windows = compute_mask_windows(result, style.device)
    for phrase, box_count in box_counts.items():
        color = (*ImageColor.getrgb(style.colors[phrase]), _MASK_ALPHA)
        for window, mask in mask_windows[phrase][:box_count]:
            layer.paste(color, window, Image.fromarray(mask))
    return layer
