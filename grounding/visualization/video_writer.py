"""Draws tracks on frames, and encodes the frames with their original timestamps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import cast

from PIL import Image, ImageDraw, ImageFont

from grounding.result import Result
from grounding.utils.extras import require_extra
from grounding.visualization.style import get_phrase_color, get_text_color
from grounding.visualization.text_layout import REGULAR_FONT_PATH, transliterate, truncate_text

with require_extra("video"):
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

_TIME_BASE = Fraction(1, 90_000)
_MAX_LABEL_WIDTH_EM = 15
_H264 = "libx264", {"preset": "ultrafast", "crf": "23"}
_VP9 = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"}
# A file is flushed in fragments of a second, so it plays even if the process is killed.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}
_MATROSKA_OPTIONS = {"cluster_time_limit": "1000", "flush_packets": "1"}


def annotate_frame(result: Result) -> Image.Image:
    """Return the frame with each box and its id. Unlike `Result.annotate`, it takes milliseconds."""
    image = result.image.decode()
    font_size = max(12, min(image.size) // 30)
    draw, font = ImageDraw.Draw(image), _load_font(font_size)
    for index, phrase in enumerate(result.phrases):
        if not phrase.found:
            continue
        color = get_phrase_color(index)
        text = truncate_text(" ".join(phrase.text.split()), _MAX_LABEL_WIDTH_EM * font_size, font_size)
        for box, track_id in zip(phrase.boxes, phrase.track_ids or (), strict=True):
            label = f" #{track_id} {transliterate(text)} "
            label_width, label_height = font.getlength(label), 1.3 * font_size
            left, top = max(0, min(box[0], image.width - label_width)), max(0, box[1] - label_height)
            draw.rectangle(box, outline=color, width=font_size // 6)
            draw.rectangle((left, top, left + label_width, top + label_height), fill=color)
            draw.text((left, top + label_height / 2), label, get_text_color(color), font, anchor="lm")
    return image


@contextmanager
def open_video_writer(
    path: Path, size: tuple[int, int], frame_rate: float
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield a function that appends an RGB image of `size` at a timestamp in seconds.

    `path` ends in .mp4, .mov, .mkv or .webm. The file is finalized even if the block raises.
    """
    suffix = path.suffix.lower()
    codec, codec_options = _VP9 if suffix == ".webm" else _H264
    container_options = _MATROSKA_OPTIONS if suffix in (".mkv", ".webm") else _MP4_OPTIONS
    width, height = size
    reformatter, previous_pts = VideoReformatter(), -1
    with av.open(str(path.absolute()), "w", container_options=container_options) as container:
        rate = Fraction(frame_rate).limit_denominator(1001)
        stream = cast(av.VideoStream, container.add_stream(codec, rate, codec_options))
        context = stream.cctx
        # 4:2:0 chroma subsampling, which all players support, needs even sides.
        context.width, context.height, context.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        context.time_base = stream.time_base = _TIME_BASE
        context.colorspace, context.thread_type = Colorspace.ITU709, "AUTO"

        def write_frame(image: Image.Image, timestamp: float) -> None:
            nonlocal previous_pts
            if width % 2 or height % 2:
                image = image.crop((0, 0, context.width, context.height))  # Pads with black.
            frame = reformatter.reformat(
                av.VideoFrame.from_image(image),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range="MPEG",
            )
            frame.pts = previous_pts = max(round(timestamp / _TIME_BASE), previous_pts + 1)
            frame.time_base = _TIME_BASE
            container.mux(stream.encode(frame))

        try:
            yield write_frame
        finally:
            container.mux(stream.encode())


@cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(REGULAR_FONT_PATH, font_size)
