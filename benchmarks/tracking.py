"""Tracking accuracy and speed, on 30 fps H.264 clips that pan over labeled images.

python benchmarks/tracking.py coco/instances_val.json
python benchmarks/tracking.py coco/refcocog_val.jsonl --occlusion 0.6

Each clip has one target: a labeled expression, or "the <class>" for a class with one instance in the image.
Its accuracy is the fraction of frames on which the best single track has an IoU over 0.5 with the target.
Frames in which the target is occluded or mostly outside are not scored.
"""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from PIL import Image, ImageDraw

from grounding import Box, Grounder, Phrase, Spans
from grounding.datasets.loading import read_examples
from grounding.preprocessing.image import load_image, read_image_size
from grounding.utils.boxes import box_area, box_iou
from grounding.visualization.video_writer import open_video_writer

FRAME_RATE = 30
WINDOW_FRACTION = 0.75
"""The frame's sides, as a fraction of the image's."""
MIN_AREA_FRACTION = 0.02
MIN_VISIBLE_FRACTION = 0.5


class Target(NamedTuple):
    image_path: Path
    caption: str
    spans: Spans | None
    box: Box


def list_targets(data_path: Path) -> Iterator[Target]:
    """Yield at most one target for each image."""
    examples = {example.image: example for example in read_examples(data_path)}
    for example in examples.values():
        min_area = MIN_AREA_FRACTION * np.prod(read_image_size(example.image))
        for label in example.labels:
            if len(label.boxes) == 1 and box_area(torch.tensor(label.boxes[0])) >= min_area:
                if example.inventory:
                    yield Target(
                        example.image, f"the {example.caption[label.start : label.end]}", None, label.boxes[0]
                    )
                else:
                    yield Target(example.image, example.caption, [(label.start, label.end)], label.boxes[0])
                break


def write_pan(target: Target, path: Path, duration: float, occlusion: float) -> list[torch.Tensor | None]:
    """Pan along the image's diagonal. Return each frame's true box, or `None` if it is not scored."""
    image, box = load_image(target.image_path).decode(), torch.tensor(target.box)
    width, height = (round(WINDOW_FRACTION * side) for side in image.size)
    occluded_image = image.copy()
    ImageDraw.Draw(occluded_image).rectangle(target.box, fill="gray")
    true_boxes = []
    with open_video_writer(path, (width, height), FRAME_RATE) as write_frame:
        for index in range(round(duration * FRAME_RATE)):
            timestamp = index / FRAME_RATE
            left, top = (timestamp / duration * (1 - WINDOW_FRACTION) * side for side in image.size)
            is_occluded = abs(timestamp - duration / 2) < occlusion / 2
            window = left, top, left + width, top + height
            source = occluded_image if is_occluded else image
            write_frame(
                source.transform((width, height), Image.Transform.EXTENT, window, Image.Resampling.BILINEAR),
                timestamp,
            )
            true_box = (box - torch.tensor([left, top] * 2)).clamp(min=0)
            true_box = true_box.minimum(torch.tensor([width, height] * 2))
            is_scored = not is_occluded and box_area(true_box) >= MIN_VISIBLE_FRACTION * box_area(box)
            true_boxes.append(true_box if is_scored else None)
    return true_boxes


def find_matching_ids(phrase: Phrase, true_box: torch.Tensor) -> list[int]:
    rows = zip(phrase.track_ids or (), phrase.boxes, strict=True)
    return [track_id for track_id, box in rows if box_iou(torch.tensor(box), true_box) > 0.5]


def main(
    data_path: Path,
    model: str | None = None,
    clip_count: int = 50,
    duration: Annotated[float, typer.Option(help="Seconds per clip.")] = 2.4,
    occlusion: Annotated[float, typer.Option(help="Seconds for which the target is covered.")] = 0,
) -> None:
    targets = Random(0).sample(list(list_targets(data_path)), clip_count)
    grounder = Grounder.load(model, "cpu")
    grounder.ground(targets[0].image_path, targets[0].caption)  # The first request is slower.
    accuracies, cpu_seconds, wall_seconds = [], 0.0, 0.0
    with TemporaryDirectory() as directory:
        path = Path(directory, "clip.mp4")
        for target in targets:
            true_boxes = write_pan(target, path, duration, occlusion)
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            phrases = [result.phrases[0] for result in grounder.track(path, target.caption, target.spans)]
            cpu_seconds += time.process_time() - cpu_start
            wall_seconds += time.perf_counter() - wall_start
            rows = zip(phrases, true_boxes, strict=True)
            matches = [find_matching_ids(phrase, box) for phrase, box in rows if box is not None]
            if matches:
                match_counts = Counter(track_id for track_ids in matches for track_id in track_ids)
                accuracies.append(max(match_counts.values(), default=0) / len(matches))
                print(f"{accuracies[-1]:6.1%}  {target.image_path.name}  {target.caption}")
    video_seconds = clip_count * duration
    print(
        f"Accuracy of {len(accuracies)} clips: mean {mean(accuracies):.1%}, median {median(accuracies):.1%}"
    )
    print(
        f"Per second of video: {cpu_seconds / video_seconds:.2f} CPU s, {wall_seconds / video_seconds:.2f} s"
    )


if __name__ == "__main__":
    typer.run(main)
