"""`grounding evaluate`: computes the metrics of a model or the backbone baseline on a labeled data set."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch

from grounding.backbones.registry import BackboneConfig, load_backbone
from grounding.checkpoint import load_model, read_config, resolve_checkpoint
from grounding.datasets.formats.example import Example
from grounding.datasets.formats.jsonl import CaptionPair
from grounding.datasets.samples import ImageSample, SampleBuilder
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler
from grounding.errors import GroundingError
from grounding.evaluation.box_metrics import count_targets, find_best_f1
from grounding.evaluation.caption_probes import CaptionRunner, compute_claim_metrics, compute_probe_metrics
from grounding.evaluation.detection import collect_detections, compute_sampled_class_metrics
from grounding.evaluation.matching import (
    PHRASE_CLASS,
    CrowdBoxes,
    DetectionRecord,
    PhraseRecord,
    make_box_array,
)
from grounding.evaluation.metrics import ACCURACY as ACCURACY
from grounding.evaluation.metrics import (
    Metrics,
    compute_accuracy,
    compute_box_scores,
    compute_calibration_error,
    compute_phrase_metrics,
    compute_scores,
    has_distractor,
    has_rare_noun,
    is_merged_box_correct,
)
from grounding.evaluation.records import (
    EvaluationRecord,
    Predictor,
    create_predictor,
    predict_absent,
    predict_false,
    predict_labeled,
    predict_with_backbone,
)
from grounding.evaluation.scoring import Scores, score_records
from grounding.evaluation.summary import format_metrics as format_metrics
from grounding.language.lexicon import singular
from grounding.modeling.model import GroundingModel
from grounding.postprocessing.calibration import Calibration, ScoreFeatures
from grounding.preprocessing.image import read_image_size
from grounding.preprocessing.queries import QueryBuilder, TextEmbedder, embed_prompt_ensemble
from grounding.storage.catalog import BASELINE_BACKBONES
from grounding.utils.device import resolve_device
from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    records: list[EvaluationRecord]

    @property
    def metrics(self) -> Metrics:
        return self.scores.metrics


@dataclass(frozen=True)
class _LoadedModel:
    """A trained model or, with the defaults, the backbone baseline."""

    builder: SampleBuilder
    predictor: Predictor = predict_with_backbone
    model: GroundingModel | None = None
    calibration: Calibration | None = None
    runner: CaptionRunner | None = None


def evaluate(
    model: str | None,
    examples: Sequence[Example],
    device: str = "auto",
    probes: bool = False,
    seen: Sequence[Example] = (),
    off: Sequence[str] = (),
    closer: bool = False,
    best_threshold: bool = False,
    threshold: float | None = None,
    crowd_boxes: CrowdBoxes | None = None,
) -> Evaluation:
    """Evaluate `model`, which may also name one of `BASELINE_BACKBONES`.

    `probes` adds raw captions and sampled absent phrases. `seen` is the training data, which gives the rare
    nouns, the synonyms and the co-occurring classes. `best_threshold` tunes a model's detection threshold
    on `examples`, as a baseline's is by default. `threshold` replaces the model's own in the metrics
    that do not name the default.
    """
    loaded = _load_model(model, device, off)
    builder, predictor, calibration = loaded.builder, loaded.predictor, loaded.calibration
    samples, training_samples = builder.build_samples(examples), builder.group_by_image(seen)
    has_detection_labels = any(sample.inventory for sample in samples)
    if closer and not has_detection_labels:
        raise GroundingError("--closer is measured on data that boxes every instance, such as COCO or YOLO.")
    records = predict_labeled(predictor, samples, builder)
    absent_records = predict_false(predictor, samples, builder)
    phrases = _convert_records(records + absent_records, calibration)
    phrase_threshold = detection_threshold = threshold
    if threshold is None and calibration is not None:
        phrase_threshold = calibration.threshold
        detection_threshold = None if best_threshold else calibration.instance_threshold

    metrics = _compute_model_metrics(records, calibration) if records else {}
    detections: list[DetectionRecord] = []
    if has_detection_labels:
        sampled_records, detections = _collect_all_detections(loaded, samples, training_samples, closer)
        metrics |= compute_sampled_class_metrics(sampled_records, detection_threshold)
        detections = _add_crowd_boxes(detections, crowd_boxes or {})
    scores = score_records(
        phrases,
        detections,
        _resolve_threshold(phrase_threshold, [record.detections for record in phrases]),
        _resolve_threshold(detection_threshold, detections),
    )
    if training_samples and records:
        noun_counts = _count_head_nouns(training_samples)
        rare_records = [record for record in records if has_rare_noun(record, noun_counts)]
        metrics |= compute_accuracy("rare head noun", rare_records)
    if probes and records:
        raw_records = predict_labeled(predictor, samples, builder, use_parser=True)
        metrics |= compute_accuracy("from the raw caption", raw_records)
        sampler = AbsentPhraseSampler(samples, builder.query_builder, training_samples)
        absent_records += predict_absent(predictor, samples, builder, sampler)
    if absent_records and records:
        metrics |= _compute_absence_metrics(records, absent_records, calibration)
    if probes and loaded.runner is not None:
        metrics |= compute_probe_metrics(loaded.runner, samples)
    return Evaluation(replace(scores, metrics=scores.metrics | metrics), records)


def evaluate_claims(
    model: str | None, pairs: Sequence[CaptionPair], device: str = "auto", off: Sequence[str] = ()
) -> Evaluation:
    """Evaluate `model` on pairs of a true and a false caption."""
    if model in BASELINE_BACKBONES:
        raise GroundingError(f"The baseline '{model}' makes no claims: name a trained model.")
    runner = _load_model(model, device, off).runner
    assert runner is not None
    return Evaluation(Scores(compute_claim_metrics(runner, pairs)), [])


def compute_grounding_metrics(
    records: Sequence[EvaluationRecord], calibration: Calibration | None
) -> Metrics:
    """Return the metrics that need no forward pass beyond `records`."""
    metrics = compute_phrase_metrics(records, list(map(_get_categories, records)))
    return metrics | _compute_model_metrics(records, calibration)


def _get_categories(record: EvaluationRecord) -> tuple[str, ...]:
    return record.label.categories or (record.node.category,)


def _compute_model_metrics(records: Sequence[EvaluationRecord], calibration: Calibration | None) -> Metrics:
    """Return the metrics that need the parser or the calibration, which a predictions file lacks."""
    metrics = compute_accuracy("with a like rival", [record for record in records if has_distractor(record)])
    if calibration is not None:
        scores, hits = compute_scores(records, calibration), list(map(is_merged_box_correct, records))
        metrics |= compute_accuracy(
            "found at the default threshold", records, scores >= calibration.threshold
        )
        metrics["calibration error"] = compute_calibration_error(scores, hits)
    return metrics


def _convert_records(
    records: Sequence[EvaluationRecord], calibration: Calibration | None
) -> list[PhraseRecord]:
    """Convert to pixels and to the scores of `Result`. Without `calibration`, a score is the backbone's."""
    get_image_size, phrases = cache(read_image_size), []
    for record in records:
        boxes = record.boxes.double() * torch.tensor(get_image_size(record.image_path) * 2)
        if calibration is None:
            box_scores = record.box_logits.sigmoid().numpy()
            score = box_scores[0]
        else:
            box_scores = compute_box_scores(record, calibration)
            (score,) = compute_scores([record], calibration)
        order = np.argsort(-box_scores, kind="stable")
        boxes = boxes[order]
        detections = DetectionRecord(
            image_path=record.image_path,
            class_name=PHRASE_CLASS,
            target_boxes=make_box_array(record.label.boxes),
            boxes=boxes.numpy(),
            scores=box_scores[order],
            presence=float(score),
            is_thresholded_per_box=False,
        )
        phrases.append(PhraseRecord(record.caption, record.label, _get_categories(record), detections, boxes))
    return phrases


def _add_crowd_boxes(records: Sequence[DetectionRecord], crowd_boxes: CrowdBoxes) -> list[DetectionRecord]:
    return [
        replace(record, crowd_boxes=crowd_boxes.get((record.image_path, record.class_name), make_box_array()))
        for record in records
    ]


def _resolve_threshold(threshold: float | None, records: Sequence[DetectionRecord]) -> float:
    """Without a `threshold`, return the one with the best F1 on `records`."""
    if threshold is not None:
        return threshold
    return find_best_f1(records)[1] if count_targets(records) else 0.0


def _load_model(name: str | None, device: str, off: Sequence[str]) -> _LoadedModel:
    if name in BASELINE_BACKBONES:
        if off:
            raise GroundingError(f"The baseline '{name}' has no graph to switch off.")
        backbone_config = BackboneConfig.model_validate({"name": BASELINE_BACKBONES[name]})
        backbone = load_backbone(backbone_config, resolve_device(device))
        return _LoadedModel(SampleBuilder(backbone, QueryBuilder()))
    directory = resolve_checkpoint(name)
    with log_duration(logger, "Loaded checkpoint '%s'", directory):
        config = read_config(directory)
        backbone = load_backbone(config.backbone, resolve_device(device))
        builder = SampleBuilder(backbone, QueryBuilder(config.model))
        model = load_model(directory, config, backbone)
    runner = CaptionRunner(model, config.calibration, builder, config.model.check_graphs(off))
    return _LoadedModel(builder, create_predictor(model, off), model, config.calibration, runner)


def _collect_all_detections(
    loaded: _LoadedModel,
    samples: Sequence[ImageSample],
    training_samples: Sequence[ImageSample],
    closer: bool,
) -> tuple[list[DetectionRecord], list[DetectionRecord]]:
    """Run `collect_detections`. A baseline gets its most favorable setting, a prompt ensemble."""
    embed: TextEmbedder = loaded.builder.text_cache.embed_phrases
    if loaded.model is None:
        embed = partial(embed_prompt_ensemble, embed=embed)
    return collect_detections(
        loaded.model.region_head if loaded.model else None,
        [sample for sample in samples if sample.inventory],
        loaded.builder,
        embed,
        [sample for sample in training_samples if sample.inventory],
        all_classes=True,
        closer=closer,
    )


def _count_head_nouns(samples: Sequence[ImageSample]) -> Counter[str]:
    return Counter(
        singular(node.head)
        for sample in samples
        for parsed in sample.examples
        for _, node, _ in parsed.iter_boxed_labels()
    )


def _compute_absence_metrics(
    present: list[EvaluationRecord], absent: list[EvaluationRecord], calibration: Calibration | None
) -> Metrics:
    """Return the false positive rates of absent phrases. Without `calibration`, a score is a raw logit."""
    metrics: Metrics = {}
    if calibration is None:
        present_scores, absent_scores = (
            np.array([float(ScoreFeatures(*record.score_features).presence_logit) for record in records])
            for records in (present, absent)
        )
    else:
        present_scores, absent_scores = (
            compute_scores(present, calibration),
            compute_scores(absent, calibration),
        )
        is_found = absent_scores >= calibration.threshold
        metrics |= compute_accuracy("absent boxed, default threshold", absent, is_found)
        scores = np.concatenate([present_scores, absent_scores])
        hits = list(map(is_merged_box_correct, present)) + [False] * len(absent)
        metrics["calibration error, with absent"] = compute_calibration_error(scores, hits)
    is_found = absent_scores >= np.quantile(present_scores, 0.05)
    return metrics | compute_accuracy("absent boxed, keeping 95% of present", absent, is_found)
