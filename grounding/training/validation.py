"""Validates each epoch, and writes the run's report.

`Validator` serves ordinary runs, and `FineTuneMonitor` those with `preserve_base_model`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import mean

from grounding.checkpoint import load_model, read_config, save_checkpoint
from grounding.datasets.class_labels import gather_class_labels
from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample, SampleBuilder
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler
from grounding.datasets.synthetic.templates import add_indefinite_article
from grounding.evaluation.detection import (
    choose_threshold,
    collect_detections,
    compute_instance_f1,
    sample_class_lists,
)
from grounding.evaluation.evaluator import compute_grounding_metrics
from grounding.evaluation.metrics import (
    Metrics,
    Proportion,
    compute_scores,
    is_merged_box_correct,
    make_proportion_metric,
)
from grounding.evaluation.records import (
    EvaluationRecord,
    create_predictor,
    make_false_color_samples,
    predict_absent,
    predict_false,
    predict_labeled,
)
from grounding.evaluation.report import REPORT_DIRECTORY, format_comparison, write_report
from grounding.language.class_names import normalize_text
from grounding.language.taught import TaughtWord
from grounding.modeling.model import GroundingModel
from grounding.postprocessing.calibration import Calibration
from grounding.preprocessing.image import load_image
from grounding.preprocessing.queries import QueryBuilder
from grounding.result import Box
from grounding.storage.resources import ASSETS
from grounding.training.calibration import fit_calibration
from grounding.training.config import HYPERPARAMETERS, TrainConfig
from grounding.training.initialization import InitialCheckpoint
from grounding.training.state import Progress

# The report's keys for the metrics of `FineTuneMonitor`.
RECALL = "found with a right box"
FALSE_POSITIVE_RATE = "false alarms"
INSTANCE_F1 = "instances, F1"


@dataclass(frozen=True)
class ValidationResult:
    """An epoch's metrics, as in `EpochMetrics`, and the calibration for its checkpoint."""

    accuracy: float
    calibration: Calibration
    records: list[EvaluationRecord] = field(default_factory=list)
    false_positive_rate: float | None = None
    selection_score: float | None = None


class Validator:
    """Computes the validation accuracy, and fits the calibration and the thresholds."""

    def __init__(
        self,
        sample_sets: Sequence[Sequence[ImageSample]],
        train_samples: Sequence[ImageSample],
        builder: SampleBuilder,
        config: TrainConfig,
    ) -> None:
        self._sample_sets, self._builder, self._trainable = sample_sets, builder, config.trainable
        self._samples = [sample for samples in sample_sets for sample in samples]
        self._absent_sampler = AbsentPhraseSampler(self._samples, builder.query_builder, train_samples)
        self.best_records: list[EvaluationRecord] | None = None
        """The best epoch's records, unless that epoch ended before a resumption."""

    def validate(self, model: GroundingModel, calibration: Calibration) -> ValidationResult:
        """The accuracy averages each set's merged-box accuracy, and instance F1 if the region head trains."""
        samples, builder, accuracies = self._samples, self._builder, []
        inventory_samples = [sample for sample in samples if sample.inventory]
        if model.region_head is not None and inventory_samples:
            detections, _ = collect_detections(
                model.region_head, inventory_samples, builder, builder.text_cache.embed_phrases
            )
            threshold = choose_threshold(detections, calibration.instance_threshold)
            calibration = calibration.model_copy(update={"instance_threshold": threshold})
            if self._trainable != "graphs":
                accuracies.append(compute_instance_f1(detections, threshold))
            if self._trainable == "region_head":
                return ValidationResult(mean(accuracies), calibration)
        predictor = create_predictor(model)
        record_sets = [predict_labeled(predictor, sample_set, builder) for sample_set in self._sample_sets]
        accuracies += [100 * mean(map(is_merged_box_correct, records)) for records in record_sets if records]
        negatives = []
        if model.presence_head is not None:
            negatives += predict_absent(predictor, samples, builder, self._absent_sampler)
            negatives += predict_false(predictor, samples, builder)
            if model.region_head is not None:
                negatives += predict_false(predictor, make_false_color_samples(samples, builder), builder)
        positives = [record for records in record_sets for record in records]
        calibration = fit_calibration(positives, negatives, calibration)
        return ValidationResult(mean(accuracies or [0]), calibration, positives)

    def write_report(self, output_directory: Path, progress: Progress) -> None:
        """Write the report of the checkpoint in `output_directory`."""
        config, records, builder = read_config(output_directory), self.best_records, self._builder
        if records is None and progress.config.trainable != "region_head":
            predictor = create_predictor(load_model(output_directory, config, builder.backbone))
            records = [
                record
                for samples in self._sample_sets
                for record in predict_labeled(predictor, samples, builder)
            ]
        if records:
            metrics = compute_grounding_metrics(records, config.calibration)
            write_report(output_directory / REPORT_DIRECTORY, metrics, records)


@dataclass(frozen=True)
class FineTuneEvaluation:
    metrics: Metrics
    records: list[EvaluationRecord]

    def get_metric(self, name: str) -> float | None:
        metric = self.metrics.get(name)
        return metric.value if isinstance(metric, Proportion) else metric

    @property
    def selection_score(self) -> float:
        """The mean of recall and instance F1, minus the false positive rate, in percent."""
        values = [value for value in map(self.get_metric, (RECALL, INSTANCE_F1)) if value is not None]
        return round(sum(values) / max(1, len(values)) - (self.get_metric(FALSE_POSITIVE_RATE) or 0), 6)


class FineTuneMonitor:
    """Evaluates the same queries on the initial checkpoint, on it with `words`, and on each epoch.

    It keeps the initial calibration, which a small dataset cannot improve.
    """

    def __init__(
        self,
        init: InitialCheckpoint,
        words: tuple[TaughtWord, ...],
        examples: Sequence[Example],
        builder: SampleBuilder,
    ) -> None:
        self._init, self._words, self._builder = init, words, builder
        self._inventories = [example for example in examples if example.inventory]
        new_names = [word.name for word in words if word not in init.config.model.words]
        self._queries = _build_queries(examples, new_names, builder)

    @cached_property
    def _initial_stages(self) -> dict[str, FineTuneEvaluation]:
        """The evaluations of the initial weights without the new words and, if there are any, with them."""
        init, backbone = self._init, self._builder.backbone
        model = load_model(init.directory, init.config, backbone, init.weights)
        stages = {"before": self._evaluate(model, SampleBuilder(backbone, QueryBuilder(init.config.model)))}
        if self._words != init.config.model.words:
            stages["taught"] = self._evaluate(model, self._builder)
        return stages

    @property
    def baseline(self) -> FineTuneEvaluation:
        """The better initial stage, which an epoch must exceed. A tie favors the taught words."""
        return max(reversed(self._initial_stages.values()), key=lambda stage: stage.selection_score)

    def save_baseline(self, directory: Path, command: str, as_float16: bool) -> None:
        init = self._init
        config = init.config.model_copy(update={"command": command})
        if self.baseline is self._initial_stages.get("taught"):
            config = config.with_words(self._words)
        model = load_model(init.directory, config, self._builder.backbone, init.weights)
        save_checkpoint(directory, config, model.state_dict(), as_float16)

    def validate(self, model: GroundingModel, calibration: Calibration) -> ValidationResult:
        evaluation = self._evaluate(model, self._builder)
        return ValidationResult(
            accuracy=evaluation.get_metric(RECALL) or 0,
            calibration=calibration,
            false_positive_rate=evaluation.get_metric(FALSE_POSITIVE_RATE),
            selection_score=evaluation.selection_score,
        )

    def write_report(self, output_directory: Path, progress: Progress) -> None:
        """Write the report of the checkpoint in `output_directory`, and print its main metrics by stage."""
        if progress.best is None:
            final = self.baseline
        else:
            model = load_model(output_directory, read_config(output_directory), self._builder.backbone)
            final = self._evaluate(model, self._builder)
        stages = {name: stage.metrics for name, stage in self._initial_stages.items()}
        write_report(output_directory / REPORT_DIRECTORY, final.metrics, final.records, stages)
        print(
            format_comparison({**stages, "after": final.metrics}, (RECALL, FALSE_POSITIVE_RATE, INSTANCE_F1))
        )

    def _evaluate(self, model: GroundingModel, builder: SampleBuilder) -> FineTuneEvaluation:
        calibration, predictor = self._init.config.calibration, create_predictor(model)
        samples = builder.build_samples(self._queries)
        positives = predict_labeled(predictor, samples, builder)
        negatives = predict_false(predictor, samples, builder)
        metrics: Metrics = {}
        for name, records in ((RECALL, positives), (FALSE_POSITIVE_RATE, negatives)):
            if not records:
                continue
            is_counted = compute_scores(records, calibration) >= calibration.threshold
            if name == RECALL:
                is_counted &= [is_merged_box_correct(record) for record in records]
            metrics |= make_proportion_metric(name, [record.sample.view[0] for record in records], is_counted)
        if model.region_head is not None and self._inventories:
            detections, _ = collect_detections(
                model.region_head,
                builder.build_samples(self._inventories),
                builder,
                builder.text_cache.embed_phrases,
            )
            metrics[INSTANCE_F1] = compute_instance_f1(detections, calibration.instance_threshold)
        if positives:
            metrics |= compute_grounding_metrics(positives, calibration)
        return FineTuneEvaluation(metrics, positives)


def _build_queries(
    examples: Sequence[Example], new_names: Sequence[str], builder: SampleBuilder
) -> list[Example]:
    """Return the captions, each inventory's present and absent classes, and negatives for `new_names`.

    A new name is a negative in each image that has no label for it.
    """
    queries = [example for example in examples if not example.inventory]
    images = list(dict.fromkeys(example.image for example in queries))
    samples = builder.group_by_image(example for example in examples if example.inventory)
    for sample, names in zip(samples, sample_class_lists(samples), strict=True):
        queries += [_make_class_query(sample.view[0], name, sample.instances.get(name, ())) for name in names]

    classes = gather_class_labels(new_names, examples, builder)
    if classes and not any(labels.absent or set(images) - set(labels.boxes) for labels in classes):
        # Every image is a positive, so the package's example images serve as negatives.
        hashes = {load_image(example.image).content_hash for example in examples}
        images = [
            path for path in sorted(ASSETS.glob("*.jpg")) if load_image(path).content_hash not in hashes
        ]
    count = HYPERPARAMETERS.negative_words_per_image
    for index, image in enumerate(images):
        names = [
            labels.name for labels in classes if image not in labels.boxes and image not in labels.absent
        ]
        offset = index * count % max(1, len(names))
        queries += [_make_class_query(image, name, ()) for name in (names[offset:] + names[:offset])[:count]]
    return queries


def _make_class_query(image: Path, name: str, boxes: Sequence[Box]) -> Example:
    text = add_indefinite_article(normalize_text(name))
    return Example(image, text, (Label(0, len(text), tuple(boxes), absent=not boxes, accepts_any_box=True),))
