"""Compares latency with transformers' OWL-ViT (the peer) on the same workloads. Run it on an idle machine.

    python benchmarks/speed.py FLICKR_DIRECTORY [--row image --row next ...] [--images 20] [--device cpu]

It uses the test images, on which nothing was tuned, with their captions. The batch rows add val images.
All times include reading the file. grounding's include parsing, while the peer is given the labeled phrases.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
import torch
import typer
from peer import COLD_START_SCRIPT, Peer
from PIL import Image

from grounding import Grounder
from grounding.backbones.cache import get_embedding_cache
from grounding.backbones.sam import load_sam
from grounding.datasets.formats.example import Example
from grounding.datasets.loading import read_examples
from grounding.language.lexicon import common_nouns
from grounding.preprocessing.image import load_image
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.utils.device import resolve_device


@dataclass(frozen=True)
class Sample:
    """An image with two of its captions."""

    image: Path
    first: Example
    second: Example


@dataclass(frozen=True)
class Workload:
    """The same request for both implementations."""

    run_peer: Callable[[Peer], Any]
    run_grounder: Callable[[Grounder], Any]
    setup: "Workload | None" = None
    """Runs first and is not timed. Each implementation may cache its outputs."""


class LatencyRow(NamedTuple):
    title: str
    build_workload: Callable[[Sample], Workload]
    image_fraction: float
    """The fraction of `--images` that the row uses."""


class ProcessUsage(NamedTuple):
    seconds: float
    peak_megabytes: float


def get_phrases(example: Example) -> list[str]:
    return [example.caption[label.start : label.end] for label in example.labels]


def build_new_image_workload(sample: Sample, image: Path | None = None) -> Workload:
    image = image or sample.image
    return Workload(
        lambda peer: peer.ground_phrases(image, get_phrases(sample.first)),
        lambda grounder: grounder.ground(image, sample.first.caption),
    )


def build_next_caption_workload(sample: Sample) -> Workload:
    return Workload(
        lambda peer: peer.ground_on_cached_image(get_phrases(sample.second)),
        lambda grounder: grounder.ground(sample.image, sample.second.caption),
        setup=build_new_image_workload(sample),
    )


def build_large_image_workload(sample: Sample, temporary_directory: Path) -> Workload:
    """Upscale to 12 megapixels, with noise that gives the JPEG a phone camera's size of about 3 MB."""
    pixels = np.array(Image.open(sample.image).convert("RGB").resize((4000, 3000)), np.int16)
    pixels += np.random.default_rng(0).integers(-5, 6, (3000, 4000, 1), np.int16)
    path = temporary_directory / "large.jpg"
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return build_new_image_workload(sample, path)


def build_detect_workload(sample: Sample, class_count: int) -> Workload:
    class_names = random.Random(sample.first.caption).sample(common_nouns(), class_count)
    return Workload(
        lambda peer: peer.detect_classes(sample.image, class_names),
        lambda grounder: grounder.detect(sample.image, class_names),
    )


def build_closer_workload(sample: Sample) -> Workload:
    return Workload(
        lambda peer: peer.ground_with_tiles(sample.image, get_phrases(sample.first)),
        lambda grounder: grounder.ground(sample.image, sample.first.caption, closer=True),
    )


def build_masks_workload(sample: Sample) -> Workload:
    def run_grounder(grounder: Grounder) -> list[list[np.ndarray]]:
        load_sam(grounder.device).clear()
        result = grounder.ground(sample.image, sample.first.caption)
        return [list(masks) for masks in result.masks(str(grounder.device))]

    return Workload(lambda peer: peer.predict_masks(sample.image, get_phrases(sample.first)), run_grounder)


def build_encoder_workload(sample: Sample) -> Workload:
    return Workload(
        build_new_image_workload(sample).run_peer,
        lambda grounder: grounder.backbone.encode_images([load_image(sample.image)]),
    )


def build_pipeline_workload(sample: Sample) -> Workload:
    phrases = get_phrases(sample.first)
    return Workload(
        lambda peer: peer.pipeline(str(sample.image), candidate_labels=phrases),
        build_new_image_workload(sample).run_grounder,
    )


def build_latency_rows(temporary_directory: Path) -> dict[str, LatencyRow]:
    build_large = partial(build_large_image_workload, temporary_directory=temporary_directory)
    return {
        "image": LatencyRow("New image", build_new_image_workload, 1),
        "next": LatencyRow("Next caption, on the same image", build_next_caption_workload, 1),
        "large": LatencyRow("New 12-megapixel JPEG", build_large, 0.25),
        "detect-5": LatencyRow("`detect`, 5 names", partial(build_detect_workload, class_count=5), 0.5),
        "detect-80": LatencyRow("`detect`, 80 names", partial(build_detect_workload, class_count=80), 0.5),
        "detect-1500": LatencyRow(
            "`detect`, 1,500 names", partial(build_detect_workload, class_count=1500), 0.15
        ),
        "closer": LatencyRow("New image, `closer`", build_closer_workload, 0.2),
        "masks": LatencyRow("New image, with masks", build_masks_workload, 0.2),
        "encoder": LatencyRow(
            "Image encoder only, against the peer's full pass", build_encoder_workload, 0.25
        ),
        "pipeline": LatencyRow(
            "New image, against the `zero-shot-object-detection` pipeline", build_pipeline_workload, 0.15
        ),
    }


def measure_milliseconds(function: Callable[[], Any]) -> float:
    time.sleep(0.05)  # Lets the previous call's threads stop spinning, as they do between requests.
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def measure_workload(workload: Workload, peer: Peer, grounders: list[Grounder]) -> list[float]:
    """Return the milliseconds of the peer and of each of `grounders`, whose caches start empty."""
    if workload.setup:
        workload.setup.run_peer(peer)
    latencies = [measure_milliseconds(partial(workload.run_peer, peer))]
    for grounder in grounders:
        get_embedding_cache(grounder.backbone).clear()
        if workload.setup:
            workload.setup.run_grounder(grounder)
        latencies.append(measure_milliseconds(partial(workload.run_grounder, grounder)))
    return latencies


def measure_process(*arguments: str | Path, **environment: str) -> ProcessUsage:
    """Run Python with `arguments`. The peak memory is the total RSS of the process and its descendants."""
    start, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    process_tree, poll_count = [process], 0
    while process.poll() is None:
        poll_count += 1
        try:
            if poll_count % 100 == 0:
                process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        except psutil.NoSuchProcess:
            process_tree = [process]
        time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"Exit status {process.returncode} from: python {' '.join(map(str, arguments))}")
    return ProcessUsage(time.perf_counter() - start, peak_bytes / 1e6)


def print_row(*columns: str) -> None:
    print(f"| {' | '.join(columns)} |", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_process_row(title: str, runs: Sequence[ProcessUsage], peer_seconds: float | None = None) -> None:
    seconds, peak_megabytes = np.median(runs, 0)
    speedup = f"{peer_seconds / seconds:.1f}" if peer_seconds else ""
    print_row(title, f"{seconds:.2f}", f"{peak_megabytes:,.0f}", speedup)


def benchmark_latency(
    rows: Iterable[LatencyRow], samples: list[Sample], image_count: int, device: torch.device
) -> None:
    peer, grounders = Peer(device), [Grounder.load(name, device) for name in SHIPPED_MODELS]
    titles = SHIPPED_MODELS.values()
    print_header("Median ms (95th percentile)", "Peer", *titles, *(f"{title} speedup" for title in titles))
    for row in rows:
        sample_count = 1 + max(1, round(row.image_fraction * image_count))  # The first is a warm-up.
        latencies = [
            measure_workload(row.build_workload(sample), peer, grounders) for sample in samples[:sample_count]
        ]
        medians, p95s = np.percentile(latencies[1:], [50, 95], axis=0)
        print_row(
            row.title,
            *(f"{median:,.0f} ({p95:,.0f})" for median, p95 in zip(medians, p95s, strict=True)),
            *(f"{medians[0] / median:.1f}" for median in medians[1:]),
        )


def benchmark_cold_start(image: Path, device: str, temporary_directory: Path) -> None:
    predict_command = "-m", "grounding", "predict", image, "a man", "--device", device
    commands = [
        ("-c", COLD_START_SCRIPT, image, device),
        *((*predict_command, "--model", name) for name in SHIPPED_MODELS),
    ]
    rounds = [[measure_process(*command) for command in commands] for _ in range(5)]
    peer_runs, *runs_per_model = zip(*rounds, strict=True)
    print_process_row("Peer, one prediction", peer_runs)
    peer_seconds = float(np.median([run.seconds for run in peer_runs]))
    for title, runs in zip(SHIPPED_MODELS.values(), runs_per_model, strict=True):
        print_process_row(f"`grounding predict`, {title}", runs, peer_seconds)
    first_run = measure_process(*predict_command, GROUNDING_CACHE=str(temporary_directory / "cache"))
    print_process_row("First run after the download, with the int8 conversion", [first_run])
    print_process_row("`grounding --help`", [measure_process("-m", "grounding", "--help") for _ in range(3)])


def benchmark_batch(examples_per_image: list[list[Example]], device: str, temporary_directory: Path) -> None:
    for image_count in (len(examples_per_image) // 10, len(examples_per_image)):
        lines = [
            json.dumps({"image": str(example.image.resolve()), "caption": example.caption})
            for examples in examples_per_image[:image_count]
            for example in examples
        ]
        input_path = temporary_directory / f"{image_count}.jsonl"
        input_path.write_text("\n".join(lines), encoding="utf-8")
        options = "--out", input_path.with_suffix(".out.jsonl"), "--device", device
        usage = measure_process("-m", "grounding", "batch", input_path, *options)
        print_process_row(f"`grounding batch`, {image_count} images", [usage])


ROW_NAMES = (*build_latency_rows(Path()), "start", "batch")


def main(
    flickr: Path,
    row: Annotated[list[str] | None, typer.Option(help=f"{', '.join(ROW_NAMES)}. Default: all.")] = None,
    images: int = 20,
    batch_images: int = 500,
    device: str = "cpu",
) -> None:
    selected_names = set(row or ROW_NAMES)
    if unknown_names := selected_names - set(ROW_NAMES):
        raise typer.BadParameter(f"Unknown row '{min(unknown_names)}': use {', '.join(ROW_NAMES)}.")
    examples_by_image = defaultdict(list)
    for example in read_examples(flickr, "test") + read_examples(flickr, "val"):
        examples_by_image[example.image].append(example)
    samples = [
        Sample(image, *examples[:2]) for image, examples in examples_by_image.items() if len(examples) > 1
    ]
    torch_device, cpu_capability = resolve_device(device), torch.backends.cpu.get_cpu_capability()
    print(f"On {torch_device}, with {torch.get_num_threads()} threads of {cpu_capability}.")
    with TemporaryDirectory() as directory_name:
        temporary_directory = Path(directory_name)
        rows_by_name = build_latency_rows(temporary_directory)
        if latency_rows := [rows_by_name[name] for name in rows_by_name if name in selected_names]:
            benchmark_latency(latency_rows, samples, images, torch_device)
        if selected_names & {"start", "batch"}:
            print_header("Process", "Seconds", "Peak MB", "Speedup")
        if "start" in selected_names:
            benchmark_cold_start(samples[0].image, device, temporary_directory)
        if "batch" in selected_names:
            benchmark_batch(list(examples_by_image.values())[:batch_images], device, temporary_directory)


if __name__ == "__main__":
    typer.run(main)
