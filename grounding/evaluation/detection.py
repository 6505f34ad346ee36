"""Runs `Grounder.detect` on exhaustively labeled images, and scores it on sampled lists of classes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from random import Random

import numpy as np
from tqdm import tqdm

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.samples import ImageSample, SampleBuilder, parse_class_names
from grounding.evaluation.box_metrics import count_targets
from grounding.evaluation.matching import DetectionRecord
from grounding.evaluation.metrics import Metrics, make_proportion_metric
from grounding.modeling.region_head import RegionHead
from grounding.postprocessing.detection import detect_classes
from grounding.preprocessing.image import load_image
from grounding.preprocessing.queries import TextEmbedder

_MAX_SMALL_AREA = 32**2
"""COCO's bound for a small object, in square pixels."""


@dataclass(frozen=True)
class DetectionEvalConfig:
    hard_negative_count: int = 2
    """The absent classes to query in an image that most often co-occur with its present classes."""
    random_negative_count: int = 2
    """The further absent classes to query, drawn at random."""
    min_class_recall: float = 0.86
    """The fraction of the present classes that a fitted threshold must keep."""
    min_instance_count: int = 200
    """Fewer labeled instances are too few to fit a threshold."""


DEFAULT_DETECTION_EVAL_CONFIG = DetectionEvalConfig()


def sample_class_lists(
    samples: Sequence[ImageSample],
    training_samples: Sequence[ImageSample] = (),
    config: DetectionEvalConfig = DEFAULT_DETECTION_EVAL_CONFIG,
) -> list[list[str]]:
    """Return the class names to query in each sample: its present classes, then some absent ones.

    Co-occurrence is counted in `training_samples`, or in `samples` if there are none.
    """
    classes_per_image = [list(sample.instances) for sample in training_samples or samples]
    image_counts = Counter(name for names in classes_per_image for name in names)
    pair_counts = Counter(pair for names in classes_per_image for pair in permutations(names, 2))
    class_lists, rng = [], Random(0)
    for sample in samples:
        present = list(sample.instances)
        cooccurrence = {
            name: sum(pair_counts[other, name] / max(1, image_counts[other]) for other in present)
            for name in sample.absent_names
        }
        absent = sorted(cooccurrence, key=cooccurrence.__getitem__, reverse=True)
        hard_negatives, others = absent[: config.hard_negative_count], absent[config.hard_negative_count :]
        random_negatives = rng.sample(others, min(config.random_negative_count, len(others)))
        class_lists.append(present + hard_negatives + random_negatives)
    return class_lists


def collect_detections(
    region_head: RegionHead | None,
    samples: Sequence[ImageSample],
    builder: SampleBuilder,
    embed: TextEmbedder,
    training_samples: Sequence[ImageSample] = (),
    all_classes: bool = False,
    closer: bool = False,
) -> tuple[list[DetectionRecord], list[DetectionRecord]]:
    """Return the records for `sample_class_lists` and, with `all_classes`, those for every class."""

    def iter_records(
        sample: ImageSample, image: ImageEmbedding, names: Sequence[str]
    ) -> Iterator[DetectionRecord]:
        detections = detect_classes(region_head, image, names, builder.query_builder, embed)
        scale, instances = np.array(image.image_size * 2, np.float64), sample.instances
        for row, (name, kept) in enumerate(zip(names, detections.kept_indices, strict=True)):
            yield DetectionRecord(
                image_path=sample.view[0],
                class_name=name,
                target_boxes=np.array(instances.get(name, ()), np.float64).reshape(-1, 4),
                boxes=detections.boxes[row, kept] * scale,
                scores=detections.scores[row, kept],
                presence=detections.presence[row],
            )

    sampled_records: list[DetectionRecord] = []
    all_class_records: list[DetectionRecord] = []
    progress = tqdm(samples, "Scoring", delay=2, leave=False, disable=None)
    for sample, names in zip(progress, sample_class_lists(samples, training_samples), strict=True):
        assert sample.inventory is not None
        if closer:
            (image,) = builder.backbone.encode_images([load_image(sample.view[0])], closer)
        else:
            image = builder.image_cache[sample.view].to(builder.backbone.device)
        if names:
            sampled_records += iter_records(sample, image, names)
        if all_classes:
            all_class_records += iter_records(sample, image, parse_class_names(sample.inventory.caption))
    return sampled_records, all_class_records


def compute_instance_f1(records: Sequence[DetectionRecord], threshold: float) -> float:
    """Return F1 over all instances, in percent."""
    matches = np.concatenate([record.get_matches(threshold) for record in records])
    return 200 * float((matches >= 0).sum()) / max(1, len(matches) + count_targets(records))


def choose_threshold(
    records: Sequence[DetectionRecord],
    default_threshold: float,
    config: DetectionEvalConfig = DEFAULT_DETECTION_EVAL_CONFIG,
) -> float:
    """Return the highest threshold with the best F1, among those that reach `min_class_recall`."""
    if count_targets(records) < config.min_instance_count:
        return default_threshold
    present_scores = [record.presence for record in records if len(record.target_boxes)]
    max_threshold = np.quantile(present_scores, 1 - config.min_class_recall)
    return round(_maximize_f1(records, np.arange(0.05, max(0.051, max_threshold), 0.005)[::-1]), 3)


def compute_sampled_class_metrics(
    sampled_records: Sequence[DetectionRecord], threshold: float | None
) -> Metrics:
    """The records are from `collect_detections`. Without a `threshold`, use the one with the best F1."""
    if threshold is None:
        threshold = _maximize_f1(sampled_records, np.arange(0.02, 0.6, 0.01))
    metrics: Metrics = {"sampled classes, F1": compute_instance_f1(sampled_records, threshold)}
    for name, is_present in (("present classes found", True), ("absent classes boxed", False)):
        records = [record for record in sampled_records if bool(len(record.target_boxes)) is is_present]
        is_found = [record.presence >= threshold for record in records]
        metrics |= make_proportion_metric(
            name, [record.image_path for record in records], is_found, "classes"
        )
    small_targets = [
        (record, index)
        for record in sampled_records
        for index, (x1, y1, x2, y2) in enumerate(record.target_boxes)
        if (x2 - x1) * (y2 - y1) < _MAX_SMALL_AREA
    ]
    return metrics | make_proportion_metric(
        "small instances found",
        [record.image_path for record, _ in small_targets],
        [index in record.get_matches(threshold) for record, index in small_targets],
        "labeled boxes",
    )


def _maximize_f1(records: Sequence[DetectionRecord], thresholds: np.ndarray) -> float:
    """Return the first of the `thresholds` with the highest F1."""
    return float(max(thresholds, key=lambda threshold: compute_instance_f1(records, threshold)))
