"""Runs a model or the backbone baseline on labeled samples, and records its prediction for each phrase."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample, ParsedExample, SampleBuilder, normalize_target_boxes
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler
from grounding.datasets.synthetic.augment import make_false_color_pairs
from grounding.datasets.synthetic.templates import add_indefinite_article
from grounding.language.graph import CaptionGraph, Node
from grounding.modeling.inputs import ModelInputs
from grounding.modeling.model import GroundingModel
from grounding.postprocessing.calibration import ScoreFeatures
from grounding.postprocessing.decoding import Prediction, decode_boxes
from grounding.postprocessing.presence import get_groundable_mask
from grounding.preprocessing.collate import collate_inputs
from grounding.result import Phrase

Predictor = Callable[[ModelInputs], Prediction]

_IMAGES_PER_BATCH = 8
_ABSENT_PHRASES_PER_IMAGE = 6
_ABSENT_CLASSES_PER_IMAGE = 3
_SCORE_FEATURE_COUNT = len(ScoreFeatures._fields)


@dataclass(frozen=True, slots=True)
class EvaluationRecord:
    """One labeled phrase with its prediction. Boxes are (x1, y1, x2, y2), normalized to [0, 1]."""

    sample: ImageSample
    caption: str
    label: Label
    node: Node
    target_boxes: Tensor
    """(n, 4); empty if the phrase is absent."""
    boxes: Tensor
    """(m, 4) best first, before any threshold; empty if the parser missed the phrase."""
    score_features: Tensor
    """(5,) a row of `Prediction.score_features`."""
    is_groundable: bool
    box_logits: Tensor = field(default_factory=lambda: torch.empty(0))
    """(m,) a row of `Prediction.box_logits`."""

    @property
    def image_path(self) -> Path:
        return self.sample.view[0]


class _NodePrediction(NamedTuple):
    """The last four fields of an `EvaluationRecord`."""

    boxes: Tensor
    score_features: Tensor
    is_groundable: bool
    box_logits: Tensor


class _CaptionPrediction(NamedTuple):
    sample: ImageSample
    parsed: ParsedExample
    graph: CaptionGraph
    """The model's input, which differs from `parsed.graph` for a raw caption."""
    image_size: tuple[int, int]
    nodes: list[_NodePrediction]
    """One for each node of `graph`."""


def create_predictor(model: GroundingModel, off: Sequence[str] = ()) -> Predictor:
    switches = model.config.check_graphs(off)
    return lambda inputs: decode_boxes(inputs, model(inputs, switches), model.config)


def predict_with_backbone(inputs: ModelInputs) -> Prediction:
    """The zero-shot baseline: predict the region with the highest backbone logit for a phrase's full text."""
    phrase_image = inputs.text.phrase_image
    logits = inputs.backbone_logits[:, 1].masked_fill(~inputs.images.valid_mask[phrase_image], -torch.inf)
    top_logits, top_indices = logits.max(1)
    ones = torch.ones_like(top_logits)[:, None]
    return Prediction(
        boxes=inputs.images.boxes[phrase_image, top_indices][:, None],
        counts=ones[:, 0].long(),
        candidate_weights=ones,
        box_logits=top_logits[:, None],
        score_features=pad(top_logits[:, None], (0, _SCORE_FEATURE_COUNT - 1)),
    )


def predict_labeled(
    predictor: Predictor, samples: Sequence[ImageSample], builder: SampleBuilder, use_parser: bool = False
) -> list[EvaluationRecord]:
    """Return a record for each label that has boxes.

    With `use_parser` the model gets no spans, and a label takes the parsed phrase that overlaps it most.
    """
    graphs = _list_graphs(samples)
    if use_parser:
        graphs = builder.parse_captions([(graph.caption, None) for graph in graphs])
    missed = _NodePrediction(torch.empty(0, 4), torch.zeros(_SCORE_FEATURE_COUNT), False, torch.empty(0))
    records = []
    for sample, parsed, graph, image_size, nodes in _predict_captions(predictor, samples, graphs, builder):
        for label_index, node, label in parsed.iter_boxed_labels():
            index = find_overlapping_phrase(graph.nodes[: graph.asked], label) if use_parser else label_index
            target_boxes = normalize_target_boxes(label.boxes, image_size, sample.view[1])
            prediction = missed if index is None else nodes[index]
            records.append(
                EvaluationRecord(sample, parsed.example.caption, label, node, target_boxes, *prediction)
            )
    return records


def predict_absent(
    predictor: Predictor, samples: Sequence[ImageSample], builder: SampleBuilder, sampler: AbsentPhraseSampler
) -> list[EvaluationRecord]:
    """Return records for sampled negatives, each run as a whole caption.

    They are phrases from other images' captions, and the classes that an exhaustive labeling leaves out.
    """
    rng = Random(0)
    negative_samples = []
    for sample in samples:
        phrases = sampler.sample_phrases(sample, _ABSENT_PHRASES_PER_IMAGE, rng, things_only=True)
        captions = [text for _, text, _ in phrases]
        absent_names = sample.absent_names
        class_names = rng.sample(absent_names, min(_ABSENT_CLASSES_PER_IMAGE, len(absent_names)))
        captions += map(add_indefinite_article, class_names)
        if captions:
            examples = [
                Example(sample.view[0], caption, (Label(0, len(caption), (), absent=True),))
                for caption in captions
            ]
            negative_samples.append(ImageSample(sample.view, tuple(builder.parse_examples(examples))))
    return predict_false(predictor, negative_samples, builder)


def predict_false(
    predictor: Predictor, samples: Sequence[ImageSample], builder: SampleBuilder
) -> list[EvaluationRecord]:
    """Return a record for each label that is marked absent, unless its caption negates it."""
    samples = [
        replace(sample, examples=tuple(filter(_has_absent_label, sample.examples))) for sample in samples
    ]
    predictions = _predict_captions(predictor, samples, _list_graphs(samples), builder)
    return [
        EvaluationRecord(sample, parsed.example.caption, label, node, torch.empty(0, 4), *prediction)
        for sample, parsed, graph, _, nodes in predictions
        for label, node, prediction in zip(parsed.example.labels, graph.nodes, nodes, strict=False)
        if label.absent and node.denial is None
    ]


def make_false_color_samples(samples: Sequence[ImageSample], builder: SampleBuilder) -> list[ImageSample]:
    """Take each sample's first caption that has a color, and replace that color by a false one."""
    rng = Random(0)
    false_examples: list[Example] = []
    for sample in samples:
        if sample.has_sentences:
            pairs = (
                pair for parsed in sample.examples for pair in make_false_color_pairs(parsed, sample, rng)
            )
            false_examples += (false_example for _, false_example in islice(pairs, 1))
    return builder.build_samples(false_examples)


def find_overlapping_phrase(phrases: Sequence[Node | Phrase], label: Label) -> int | None:
    """Return the index of the phrase that shares the most characters with `label`, if any shares one."""
    overlaps = [min(phrase.end, label.end) - max(phrase.start, label.start) for phrase in phrases]
    return overlaps.index(max(overlaps)) if max(overlaps) > 0 else None


def _has_absent_label(parsed: ParsedExample) -> bool:
    return any(label.absent for label in parsed.example.labels)


def _list_graphs(samples: Sequence[ImageSample]) -> list[CaptionGraph]:
    return [parsed.graph for sample in samples for parsed in sample.examples]


@torch.no_grad()
def _predict_captions(
    predictor: Predictor,
    samples: Sequence[ImageSample],
    graphs: Sequence[CaptionGraph],
    builder: SampleBuilder,
) -> Iterator[_CaptionPrediction]:
    """Run `predictor` in batches. `graphs` has one graph for each example of `samples`, in order."""
    graph_iterator, samples = iter(graphs), [sample for sample in samples if sample.examples]
    for start in tqdm(
        range(0, len(samples), _IMAGES_PER_BATCH), "Scoring", delay=2, leave=False, disable=None
    ):
        batch = samples[start : start + _IMAGES_PER_BATCH]
        items = [
            (builder.image_cache[sample.view], list(islice(graph_iterator, len(sample.examples))))
            for sample in batch
        ]
        prediction = predictor(
            collate_inputs(items, builder.backbone, builder.text_cache.embed_phrases, builder.query_builder)
        )
        rows = zip(
            prediction.boxes.cpu(),
            prediction.counts.tolist(),
            prediction.score_features.cpu(),
            prediction.box_logits.cpu(),
            strict=True,
        )
        for sample, (embedding, sample_graphs) in zip(batch, items, strict=True):
            for parsed, graph in zip(sample.examples, sample_graphs, strict=True):
                groundable_mask = get_groundable_mask(embedding, graph).tolist()
                nodes = [
                    _NodePrediction(
                        boxes[:count].clone(), score_features, is_groundable, logits[:count].clone()
                    )
                    for (boxes, count, score_features, logits), is_groundable in zip(
                        islice(rows, len(graph.nodes)), groundable_mask, strict=True
                    )
                ]
                yield _CaptionPrediction(sample, parsed, graph, embedding.image_size, nodes)
