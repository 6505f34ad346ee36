"""Generated frames and video files, and a stand-in for the model that finds saturated squares."""

from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np

from helpers.figures import build_result

WIDTH, HEIGHT, SQUARE_SIDE = 320, 160, 40
_TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 120, (40, 80), np.uint8), (WIDTH, HEIGHT))


def draw_frame(red=None, blue=None):
    """Return a gray texture with a textured square of each color at its (left, top), if that is given."""
    frame = np.repeat(_TEXTURE[..., None], 3, axis=2)
    for channel, position in ((2, blue), (0, red)):
        if position:
            square = frame[position[1] :, position[0] :][:SQUARE_SIDE, :SQUARE_SIDE]
            square[:] = _TEXTURE[: square.shape[0], : square.shape[1], None]
            square[..., channel] += 135
    return frame


def find_squares(image):
    """Return the boxes of the red and the blue square in a `LazyImage`, if they are visible."""
    pixels, boxes = np.asarray(image.decode()).astype(int), []
    for channel in (0, 2):
        rows, columns = np.nonzero(pixels[..., channel] - pixels[..., 1] > 70)
        if len(rows):
            boxes.append((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
    return boxes


def build_square_result(image, boxes, is_singular=False):
    """Return a result with one phrase. A singular one has the first of `boxes`, and all as candidates."""
    result = build_result(("square", boxes[:1] if is_singular else boxes))
    explanation = replace(
        result.explanation,
        plural_scores=np.array([0.0 if is_singular else 1.0]),
        candidate_boxes=np.array(boxes, float).reshape(1, -1, 4),
        instance_scores=np.linspace(0.9, 0.6, len(boxes))[None],
    )
    return replace(result, image=image, width=image.size[0], height=image.size[1], explanation=explanation)


def write_video(path, frames, milliseconds=None, rotation=0, hflip=False, pixel_aspect=1, options=None):
    """Encode RGB arrays as H.264 at the given timestamps, by default at 25 fps."""
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "crf": "15"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.time_base, stream.cctx.sample_aspect_ratio = Fraction(1, 1000), Fraction(pixel_aspect)
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = milliseconds[index] if milliseconds else 40 * index
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
