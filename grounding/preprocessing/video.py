"""The video loader: converts a file or an iterable of images to upright RGB frames with timestamps."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from grounding.errors import GroundingError
from grounding.preprocessing.image import ImageSource, load_image
from grounding.utils.extras import require_extra

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

DEFAULT_FRAME_RATE = 30.0
_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv"),
)
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,gif"
"""FFmpeg's other demuxers include playlists, which open further files and URLs."""
_DURATION_TOLERANCE_SECONDS = 0.5
_TRANSPOSE_BY_MATRIX: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""By the linear part of the stream's display matrix, in row-major order."""

type VideoSource = str | os.PathLike[str] | Iterable[ImageSource]


@dataclass(frozen=True)
class Frame:
    index: int
    timestamp: float
    """In seconds since the first frame."""
    image: Image.Image
    """Upright RGB with square pixels. All frames of a video have one size."""


@dataclass(frozen=True)
class Video:
    frames: Iterator[Frame]
    """Decoded on demand. It raises `GroundingError` when it reaches a damaged frame."""
    frame_rate: float
    """The mean number of frames per second."""
    duration: float | None = None
    """In seconds, if the file states it."""


def is_video_file(path: Path) -> bool:
    """Check only the suffix, so that a damaged video is reported as one."""
    return path.suffix.lower() in _VIDEO_SUFFIXES and not path.is_dir()


def is_image_iterable(source: object) -> bool:
    """Whether `source` is iterable, other than as one image's path, bytes, file or pixel rows."""
    is_pixel_array = getattr(source, "ndim", None) in (2, 3)
    is_file = isinstance(source, str | bytes | bytearray) or hasattr(source, "read")
    return isinstance(source, Iterable) and not is_pixel_array and not is_file


def load_video(source: VideoSource, frame_rate: float = DEFAULT_FRAME_RATE) -> Video:
    """Load a path, or an iterable of images at `frame_rate`. A file's header is validated at once."""
    if isinstance(source, str | os.PathLike):
        with _open_container(Path(source)) as container:
            frame_rate = _get_frame_rate(container)
            return Video(_decode_file(Path(source), frame_rate), frame_rate, _get_duration(container))
    if not is_image_iterable(source):
        raise GroundingError(
            f"The video must be a path or an iterable of images, not one {type(source).__name__}."
        )
    return Video(_decode_images(source, frame_rate), frame_rate)


def _decode_images(sources: Iterable[ImageSource], frame_rate: float) -> Iterator[Frame]:
    first_size = None
    for index, source in enumerate(sources):
        image = load_image(source).decode()
        first_size = first_size or image.size
        if image.size != first_size:
            raise GroundingError(f"Frame {index} has the size {image.size}, and frame 0 has {first_size}.")
        yield Frame(index, index / frame_rate, image)


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    """Yield a container that has a video stream."""
    with require_extra("video"):
        import av

    name, path = f"The video '{path}'", path.expanduser()
    if not path.is_file():
        raise GroundingError(f"{name} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        # FFmpeg would read the start of a relative path such as "12:30.mp4" as a protocol.
        container = av.open(str(path.absolute()), "r", container_options={"format_whitelist": _DEMUXERS})
    except PermissionError as error:
        raise GroundingError(f"{name} cannot be read: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise GroundingError(f"{name} is damaged, truncated or in an unsupported format.") from error
    with container:
        if not container.streams.video:
            raise GroundingError(f"{name} has no video stream.")
        yield container


def _get_frame_rate(container: InputContainer) -> float:
    stream = container.streams.video[0]
    return float(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)


def _get_duration(container: InputContainer) -> float | None:
    import av

    return container.duration / av.time_base if container.duration else None


def _decode_file(path: Path, frame_rate: float) -> Iterator[Frame]:
    import av
    from av.video.reformatter import VideoReformatter

    reformatter, timestamp, start_time, previous_index = VideoReformatter(), 0.0, 0.0, None
    with _open_container(path) as container:
        try:
            for index, frame in enumerate(_decode_stream(container, frame_rate)):
                if index == 0:
                    width = round(frame.width * float(container.streams.video[0].sample_aspect_ratio or 1))
                    height, transpose, start_time = frame.height, _read_transpose(frame), frame.time or 0.0
                elif frame.time is not None and frame.time - start_time > timestamp:
                    timestamp = frame.time - start_time
                else:  # The timestamp is missing, or restarts as in concatenated recordings.
                    timestamp += 1 / frame_rate
                    start_time = start_time if frame.time is None else frame.time - timestamp
                pixels = reformatter.reformat(frame, width, height, "rgb24").to_ndarray()
                image = Image.fromarray(pixels)
                yield Frame(index, timestamp, image if transpose is None else image.transpose(transpose))
                previous_index = index
        except (av.FFmpegError, EOFError) as error:
            position = "its start" if previous_index is None else f"{timestamp:.1f} s"
            raise GroundingError(f"The video '{path}' is damaged or truncated at {position}.") from error
    if previous_index is None:
        raise GroundingError(f"The video '{path}' has no frames.")


def _decode_stream(container: InputContainer, frame_rate: float) -> Iterator[av.VideoFrame]:
    """Yield the first video stream's frames. Raise `EOFError` for damage that FFmpeg would conceal."""
    stream, end_time = container.streams.video[0], 0.0
    for packet in container.demux():  # All streams, as the container's duration is that of the longest.
        if packet.pts is not None:
            end_time = max(end_time, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream is not stream:
            continue
        if packet.is_corrupt:
            raise EOFError("A packet is incomplete.")
        for frame in stream.decode(packet):
            if frame.decode_error_flags:
                raise EOFError("A frame is incomplete.")
            frame.pts = frame.best_effort_timestamp
            yield frame
    if end_time + 1 / frame_rate + _DURATION_TOLERANCE_SECONDS < (_get_duration(container) or 0):
        raise EOFError("The streams end before the container's duration.")


def _read_transpose(frame: av.VideoFrame) -> Image.Transpose | None:
    """Return the operation that makes `frame` upright. Phones store a rotation and leave the pixels."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return None
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    return _TRANSPOSE_BY_MATRIX.get(tuple(np.sign(matrix[:2, :2]).ravel().tolist()))
