import json
import shutil
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageColor

from grounding.postprocessing.tracking import TrackingConfig, track_video
from grounding.preprocessing.video import load_video
from grounding.visualization.style import get_phrase_color
from grounding.visualization.video_writer import open_video_writer
from helpers.video import HEIGHT, WIDTH, build_square_result, draw_frame, find_squares, write_video

MILLISECONDS = [0, 20, 100, 133, 500, 520]


def track_squares(path, *_, **__):
    return track_video(
        load_video(path), lambda image: build_square_result(image, find_squares(image)), TrackingConfig(0.4)
    )


@pytest.fixture
def clip(tmp_path, monkeypatch):
    """A portrait clip with a variable frame rate, in the working directory."""
    monkeypatch.chdir(tmp_path)
    frames = [draw_frame(red=(100 + 2 * index, 60)) for index in range(len(MILLISECONDS))]
    return write_video(tmp_path / "clip.MOV", frames, MILLISECONDS, rotation=-90)


@pytest.fixture
def fake_grounder(monkeypatch):
    grounder = SimpleNamespace(track=track_squares)
    monkeypatch.setattr("grounding.grounder.Grounder.load", lambda *_: grounder)
    return grounder


@pytest.mark.parametrize("name", ["new/out.mp4", "out.mov", "out.mkv", "out.webm"])
def test_annotated_video_is_upright_with_original_timestamps(run_cli, clip, fake_grounder, name):
    result = run_cli("predict", clip, "square", "--out", name)
    assert (result.status, result.out) == (0, "#1  square  0.0 s to 0.5 s  6 frames\n")
    frames = list(load_video(name).frames)
    assert [1000 * frame.timestamp for frame in frames] == pytest.approx(MILLISECONDS, abs=1)
    assert frames[0].image.size == (HEIGHT, WIDTH)
    label_color = np.median(np.asarray(frames[0].image)[86:98, 62:100], axis=(0, 1))
    assert label_color == pytest.approx(ImageColor.getrgb(get_phrase_color(0)), abs=30)


def test_json_lines_and_mot_rows_equal_library_results(run_cli, clip, fake_grounder):
    result = run_cli("predict", clip, "square", "--json", "--out", "out.jsonl", "--out", "out.csv")
    expected = [result.to_dict() for result in track_squares(clip)]
    assert result.out == Path("out.jsonl").read_text()
    assert list(map(json.loads, result.out.splitlines())) == expected
    for row, frame in zip(np.loadtxt("out.csv", delimiter=","), expected, strict=True):
        x1, y1, x2, y2 = frame["phrases"][0]["box"]
        expected_row = [frame["frame_index"] + 1, 1, x1, y1, x2 - x1, y2 - y1, 0.9, -1, -1, -1]
        assert row == pytest.approx(expected_row, abs=0.01)


def test_interruption_leaves_complete_frames(run_cli, clip, fake_grounder):
    def interrupt_after_three_frames(*arguments, **_):
        yield from islice(track_squares(*arguments), 3)
        raise KeyboardInterrupt

    fake_grounder.track = interrupt_after_three_frames
    assert run_cli("predict", clip, "square", "--out", "out.mp4", "--out", "out.jsonl").status == 130
    assert len(list(load_video("out.mp4").frames)) == len(Path("out.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_unfinalized_video_with_odd_sides_is_decodable(tmp_path, suffix):
    path, image = tmp_path / f"out{suffix}", Image.new("RGB", (65, 49), (200, 30, 40))
    with open_video_writer(path, image.size, 30) as write_frame:
        for index in range(150):
            write_frame(image, index / 30)
        snapshot_path = shutil.copyfile(path, tmp_path / f"snapshot{suffix}")
    frames = list(load_video(snapshot_path).frames)
    assert len(frames) >= 60 and frames[-1].image.size == (66, 50)
    assert frames[-1].image.getpixel((30, 20)) == pytest.approx((200, 30, 40), abs=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "missing.mp4", "a cat"], "does not exist"),
        (["predict", "truncated.mp4", "a cat"], "damaged"),
        (["predict", "clip.MOV", "a cat", "--out", "./clip.MOV"], "overwrite the input"),
        (["predict", "clip.MOV", "a cat", "--out", "out.png"], "ends in .mp4"),
        (["predict", "clip.MOV", "a cat", "--explain", "figures"], "needs an image"),
        (["batch", "clip.MOV"], "use `grounding predict`"),
    ],
)
def test_bad_input_is_rejected_before_model_load(run_cli, forbid_model_load, clip, arguments, message):
    Path("truncated.mp4").write_bytes(clip.read_bytes()[:2000])
    result = run_cli(*arguments)
    assert (result.status, result.out) == (1, "") and message in result.err and result.err.count("\n") == 1
