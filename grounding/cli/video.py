"""`grounding predict` on a video: tracks one prompt, and writes each frame's result as it is computed."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm
from typer import echo

from grounding.cli.predict import check_output_path
from grounding.datasets.formats.mot_writer import format_mot_rows
from grounding.preprocessing.video import load_video
from grounding.utils.files import report_write_errors

if TYPE_CHECKING:
    from grounding.cli.prompt import Prompt
    from grounding.result import Result

_VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm")
_OUTPUT_SUFFIXES = (*_VIDEO_SUFFIXES, ".jsonl", ".csv", ".txt")
_PROGRESS_FORMAT = "{l_bar}{bar}| {n:.1f} s of video [{elapsed}<{remaining}]"


@dataclass
class _TrackSummary:
    text: str
    start_time: float
    end_time: float
    frame_count: int = 0


def run_video_prediction(
    video_path: Path,
    prompt: Prompt,
    model: str | None,
    device: str,
    output_paths: Sequence[Path],
    as_json: bool,
) -> None:
    """Validate the video's header and the output paths before the model is loaded."""
    video = load_video(video_path)
    for path in output_paths:
        check_output_path(path, _OUTPUT_SUFFIXES, video_path)

    from grounding.grounder import Grounder

    results = Grounder.load(model, device).track(
        video_path, prompt.caption or prompt.class_names, threshold=prompt.threshold, closer=prompt.closer
    )
    summaries: dict[int, _TrackSummary] = {}
    writers: list[Callable[[Result], object]] = []
    with ExitStack() as stack:
        progress = stack.enter_context(tqdm(total=video.duration, bar_format=_PROGRESS_FORMAT, disable=None))
        for result in results:
            if result.frame_index == 0:  # Existing files are replaced only once there is a result.
                for path in dict.fromkeys(path.resolve() for path in output_paths):
                    writers.append(stack.enter_context(_open_writer(path, result, video.frame_rate)))
                for note in result.notes:
                    echo(note, err=True)
            for write_result in writers:
                write_result(result)
            if as_json:
                echo(_format_json_line(result), nl=False)
            else:
                _update_summaries(summaries, result)
            progress.update(min(result.timestamp or 0, video.duration or float("inf")) - progress.n)
        progress.update((video.duration or progress.n) - progress.n)
    if not as_json:
        echo(_format_summaries(summaries))


@contextmanager
def _open_writer(path: Path, first_result: Result, frame_rate: float) -> Iterator[Callable[[Result], object]]:
    """Yield a function that appends a result to `path`, in the format that its suffix names."""
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w", buffering=1, encoding="utf-8", newline="")
    with file:
        if path.suffix.lower() in _VIDEO_SUFFIXES:
            from grounding.visualization.video_writer import annotate_frame, open_video_writer

            with open_video_writer(
                path, (first_result.width, first_result.height), frame_rate
            ) as write_frame:
                yield lambda result: write_frame(annotate_frame(result), result.timestamp or 0)
        else:
            format_result = _format_json_line if path.suffix.lower() == ".jsonl" else format_mot_rows
            yield lambda result: file.write(format_result(result))


def _format_json_line(result: Result) -> str:
    return json.dumps(result.to_dict()) + "\n"


def _update_summaries(summaries: dict[int, _TrackSummary], result: Result) -> None:
    timestamp = result.timestamp or 0
    for phrase in result.phrases:
        for track_id in phrase.track_ids or ():
            text = " ".join(phrase.text.split())
            summary = summaries.setdefault(track_id, _TrackSummary(text, timestamp, timestamp))
            summary.end_time = timestamp
            summary.frame_count += 1


def _format_summaries(summaries: dict[int, _TrackSummary]) -> str:
    lines = [
        f"#{track_id}  {summary.text}  {summary.start_time:.1f} s to {summary.end_time:.1f} s"
        f"  {summary.frame_count} frames"
        for track_id, summary in summaries.items()
    ]
    return "\n".join(lines) or "No phrase was found in any frame."
