import sys

import numpy as np
import pytest

from grounding.errors import GroundingError
from grounding.preprocessing.video import load_video
from helpers.video import HEIGHT, WIDTH, draw_frame, write_video

FRAME = draw_frame(red=(20, 10))


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_follow_display_matrix(tmp_path, rotation, hflip):
    path = write_video(tmp_path / "clip.mov", [FRAME] * 2, rotation=rotation, hflip=hflip)
    expected = np.rot90(FRAME, rotation // 90)[:, :: -1 if hflip else 1]
    _, frame = load_video(path).frames
    assert np.abs(np.asarray(frame.image, int) - expected).mean() < 4


def test_anamorphic_frames_have_square_pixels(tmp_path):
    (frame,) = load_video(write_video(tmp_path / "clip.mp4", [FRAME], pixel_aspect=2)).frames
    assert frame.image.size == (2 * WIDTH, HEIGHT)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.ts", "12:30 é.mp4"])
def test_variable_timestamps_start_at_zero(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / name, [FRAME] * 5, [2000, 2020, 2100, 2900, 2933])
    frames = list(load_video(name).frames)
    assert [frame.index for frame in frames] == [0, 1, 2, 3, 4]
    assert [frame.timestamp for frame in frames] == pytest.approx([0, 0.02, 0.1, 0.9, 0.933])


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)])
def test_truncated_file_yields_intact_frames_then_raises(tmp_path, name, options):
    frames = [np.roll(FRAME, 3 * index, axis=0) for index in range(75)]
    path = write_video(tmp_path / name, frames, options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    decoded_frames = []
    with pytest.raises(GroundingError, match=r"damaged or truncated at \d\.\d s"):
        decoded_frames.extend(load_video(path).frames)
    assert 0 < len(decoded_frames) < len(frames)


@pytest.mark.parametrize("content", [b"", b"plain text", b"ffconcat version 1.0\nfile valid.mp4\n"])
def test_non_video_file_is_rejected_at_load(tmp_path, content):
    write_video(tmp_path / "valid.mp4", [FRAME])
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(GroundingError, match="unsupported format"):
        load_video(tmp_path / "clip.mp4")


def test_images_get_timestamps_from_frame_rate():
    frames = load_video(np.stack([FRAME] * 3), frame_rate=4).frames
    assert [frame.timestamp for frame in frames] == [0, 0.25, 0.5]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.mp4", "does not exist"),
        (FRAME, "not one ndarray"),
        (b"video", "not one bytes"),
        (0, "not one int"),
        ([FRAME, FRAME[:50]], "Frame 1 has the size"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(GroundingError, match=message):
        list(load_video(source).frames)


def test_missing_dependency_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(GroundingError, match=r"'av' is missing.*\[video\]"):
        load_video("clip.mp4")
