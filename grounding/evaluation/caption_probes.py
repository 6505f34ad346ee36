"""Probes of caption understanding: relations, negations, colors, counts and claims.

Each probe runs raw captions through the pipeline of `Grounder.ground`: no spans, and the default threshold.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, groupby, permutations
from operator import itemgetter
from pathlib import Path
from random import Random
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.formats.jsonl import CaptionPair
from grounding.datasets.samples import ImageSample, SampleBuilder
from grounding.datasets.synthetic.augment import make_false_color_pairs
from grounding.datasets.synthetic.expressions import (
    HELD_OUT_CLASSES,
    filter_prominent_instances,
    find_position_words,
    group_instances_by_noun,
    is_same_instance,
)
from grounding.datasets.synthetic.relation_pairs import RelationPair, find_relation_pairs
from grounding.datasets.synthetic.templates import NUMBER_WORDS, add_indefinite_article, pluralize
from grounding.evaluation.metrics import Metrics, is_phrase_correct, make_proportion_metric
from grounding.evaluation.records import find_overlapping_phrase
from grounding.language.graph import RelationType
from grounding.modeling.config import Switch
from grounding.modeling.model import GroundingModel
from grounding.pipeline import Pipeline
from grounding.postprocessing.calibration import Calibration
from grounding.preprocessing.image import LazyImage, load_image, read_image_size
from grounding.result import Box, Result


class MinimalPair(NamedTuple):
    """Two captions for two instances of a class that differ only in the relation. Both must be correct."""

    metric_name: str
    opposite_type: RelationType
    templates: tuple[str, str]
    held_out_templates: tuple[str, str]
    """No training example has these."""


RELATION_PAIRS: dict[RelationType, MinimalPair] = {
    "has": MinimalPair("with / without", "has", ("with", "without"), ("that comes with", "lacking")),
    "left": MinimalPair(
        "left / right of",
        "right",
        ("to the left of", "to the right of"),
        ("off to the left of", "off to the right of"),
    ),
    "nearest": MinimalPair(
        "closest / farthest",
        "farthest",
        ("closest to", "farthest from"),
        ("standing nearest", "most distant from"),
    ),
}
_MAX_PROBED_COUNT = 5


class _Probe(NamedTuple):
    image_path: Path
    caption: str
    target_boxes: tuple[Box, ...]
    """Any one of them is correct for the caption's first phrase."""


class CaptionRunner:
    """Runs the inference pipeline on cached features. It is also that pipeline's `Encoder`."""

    def __init__(
        self, model: GroundingModel, calibration: Calibration, builder: SampleBuilder, off: frozenset[Switch]
    ) -> None:
        self._builder, self._off = builder, off
        self._pipeline = Pipeline(builder.backbone, self, model, calibration)
        self._current_image_path = Path()

    def ground_captions(
        self, requests: Sequence[tuple[Path, str]], cut_edge: bool = False
    ) -> Iterator[Result]:
        """Yield a result for each image path and caption. `cut_edge` disconnects the first two phrases."""
        graphs = iter(self._builder.parse_captions([(caption, None) for _, caption in requests]))
        progress = tqdm(requests, "Grounding captions", delay=2, leave=False, disable=None)
        cut = [(0, 1)] if cut_edge else []
        for image_path, group in groupby(progress, itemgetter(0)):
            self._current_image_path = image_path
            image_graphs, image = [next(graphs) for _ in group], load_image(image_path)
            for batch in [[graph] for graph in image_graphs] if cut_edge else [image_graphs]:
                yield from self._pipeline.run([image] * len(batch), batch, "", cut=cut, off=self._off)

    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        return [self._builder.image_cache[self._current_image_path, False]] * len(images)

    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        return self._builder.text_cache.embed_phrases(texts)


def compute_probe_metrics(runner: CaptionRunner, samples: Sequence[ImageSample]) -> Metrics:
    return (
        compute_relation_metrics(runner, samples)
        | _compute_negation_metrics(runner, samples)
        | _compute_color_metrics(runner, samples)
        | _compute_count_metrics(runner, samples)
    )


def compute_relation_metrics(
    runner: CaptionRunner, samples: Sequence[ImageSample], variants: bool = True
) -> Metrics:
    """`variants` also scores each minimal pair with its edge cut, and with held-out templates and classes."""
    metrics: Metrics = {}
    for relation_type in RELATION_PAIRS:
        metrics |= _compute_minimal_pair_metrics(runner, samples, relation_type, variants)
    for name, probes in (
        ("holding, among people", _build_holding_probes(samples)),
        ("on the left / right", _build_side_probes(samples)),
    ):
        images = [probe.image_path for probe in probes]
        metrics |= make_proportion_metric(name, images, _run_probes(runner, probes))
    return metrics


def compute_claim_metrics(runner: CaptionRunner, pairs: Sequence[CaptionPair]) -> Metrics:
    """Score `Result.support` and the verdicts on pairs of a true and a false caption. A tie is a miss."""
    supports, is_contradicted = [], []
    requests = [(pair.image, caption) for pair in pairs for caption in (pair.true, pair.false)]
    for result in runner.ground_captions(requests):
        supports.append(result.support)
        is_contradicted.append(any(claim.verdict == "contradicted" for claim in result.claims))
    images = [pair.image for pair in pairs]
    hits = [true > false for true, false in zip(supports[::2], supports[1::2], strict=True)]
    metrics = make_proportion_metric("true caption ranked first", images, hits)
    for kind in sorted({pair.kind for pair in pairs} - {""}):
        mask = [pair.kind == kind for pair in pairs]
        metrics |= _make_subset_metric(f"ranked first, {kind}", images, hits, mask)
    return (
        metrics
        | make_proportion_metric("false captions contradicted", images, is_contradicted[1::2])
        | make_proportion_metric("true captions contradicted", images, is_contradicted[::2])
    )


def _make_subset_metric(name: str, images: list[Path], hits: list[bool], mask: list[bool]) -> Metrics:
    return make_proportion_metric(name, list(compress(images, mask)), list(compress(hits, mask)))


def _run_probes(runner: CaptionRunner, probes: Sequence[_Probe], cut_edge: bool = False) -> list[bool]:
    """Return whether each probe's first phrase is correct."""
    results = runner.ground_captions([(probe.image_path, probe.caption) for probe in probes], cut_edge)
    return [
        is_phrase_correct(result.phrases[0], probe.target_boxes)
        for probe, result in zip(probes, results, strict=True)
    ]


def _get_prominent_instances(sample: ImageSample) -> dict[str, list[Box]]:
    if not sample.inventory:
        return {}
    return filter_prominent_instances(sample.instances, read_image_size(sample.view[0]))


def _iter_relation_pairs(
    samples: Sequence[ImageSample],
) -> Iterator[tuple[Path, dict[RelationType, RelationPair]]]:
    """For each ordered pair of classes in each image, yield the image path and their relations by type."""
    for sample in samples:
        instances = _get_prominent_instances(sample)
        for noun, landmark_noun in permutations(instances, 2):
            pairs = find_relation_pairs(instances, noun, landmark_noun)
            yield sample.view[0], {pair.link: pair for pair in pairs}


def _compute_minimal_pair_metrics(
    runner: CaptionRunner, samples: Sequence[ImageSample], relation_type: RelationType, variants: bool
) -> Metrics:
    name, opposite_type, templates, held_out_templates = RELATION_PAIRS[relation_type]
    images, pairs = [], []
    for image_path, pairs_by_type in _iter_relation_pairs(samples):
        pair, opposite = pairs_by_type.get(relation_type), pairs_by_type.get(opposite_type)
        if not (pair and opposite and len(pair.positives) == len(pair.negatives) == 1):
            continue
        if pair.noun == "person" if relation_type == "has" else opposite.positives == pair.negatives:
            images.append(image_path)
            pairs.append(pair)

    def run_pairs(pair_templates: tuple[str, str], cut_edge: bool = False) -> list[bool]:
        probes = []
        for image_path, pair in zip(images, pairs, strict=True):
            noun = pair.landmarks[0].noun
            landmark = add_indefinite_article(noun) if relation_type == "has" else f"the {noun}"
            for template, boxes in zip(pair_templates, (pair.positives, pair.negatives), strict=True):
                probes.append(_Probe(image_path, f"the {pair.noun} {template} {landmark}", boxes))
        is_correct = _run_probes(runner, probes, cut_edge)
        return [first and second for first, second in zip(is_correct[::2], is_correct[1::2], strict=True)]

    hits = run_pairs(templates)
    metrics = make_proportion_metric(name, images, hits)
    if not variants:
        return metrics
    is_held_out = [bool({pair.noun, pair.landmarks[0].noun} & HELD_OUT_CLASSES) for pair in pairs]
    return (
        metrics
        | make_proportion_metric(f"{name}, edge cut", images, run_pairs(templates, cut_edge=True))
        | make_proportion_metric(f"{name}, unseen wording", images, run_pairs(held_out_templates))
        | _make_subset_metric(f"{name}, unseen class", images, hits, is_held_out)
    )


def _build_holding_probes(samples: Sequence[ImageSample]) -> list[_Probe]:
    """Build "the person holding a guitar" where the captions say so of exactly one of several people."""
    probes = []
    for sample in samples:
        if len(group_instances_by_noun(sample).get("person", [])) < 2:
            continue
        for descriptions in _collect_holders(sample).values():
            boxes = tuple(descriptions)
            if boxes and all(is_same_instance(box, boxes[0]) for box in boxes):
                probes.append(_Probe(sample.view[0], f"the person {descriptions[boxes[0]]}", boxes))
    return probes


def _collect_holders(sample: ImageSample) -> dict[str, dict[Box, str]]:
    """Map each held object's noun to its holders' boxes, each with a description: "holding a guitar"."""
    holders: dict[str, dict[Box, str]] = {}
    for parsed in sample.examples:
        nodes, labels = parsed.graph.nodes, parsed.example.labels
        for relation in parsed.graph.asked_relations:
            subject, target = nodes[relation.subject], nodes[relation.object]
            is_holding = (
                relation.link in ("has", "touches") and relation.text.endswith("ing") and not relation.denied
            )
            is_person_with_object = subject.category == "people" and target.category != "people"
            if is_holding and is_person_with_object and len(labels[relation.object].boxes) == 1:
                descriptions = dict.fromkeys(labels[relation.subject].boxes, f"{relation.text} {target.text}")
                holders.setdefault(target.head, {}).update(descriptions)
    return holders


def _build_side_probes(samples: Sequence[ImageSample]) -> list[_Probe]:
    """Build "the dog on the left" and "the dog on the right" for each noun with two instances."""
    probes = []
    for sample in samples:
        get_instances = group_instances_by_noun if sample.has_sentences else _get_prominent_instances
        probes += [
            _Probe(sample.view[0], f"the {noun} on the {side}", (box,))
            for noun, boxes in get_instances(sample).items()
            if len(boxes) == 2
            for side, box in find_position_words(boxes)
            if side in ("left", "right")
        ]
    return probes


def _compute_negation_metrics(runner: CaptionRunner, samples: Sequence[ImageSample]) -> Metrics:
    """Measure the false positives of "a person without a tie" where every person has one."""
    requests = []
    for image_path, pairs_by_type in _iter_relation_pairs(samples):
        pair = pairs_by_type.get("has")
        if pair and pair.noun == "person" and not pair.negatives:
            requests.append(
                (image_path, f"a person without {add_indefinite_article(pair.landmarks[0].noun)}")
            )
    is_found = [result.phrases[0].found for result in runner.ground_captions(requests)]
    return make_proportion_metric("boxed without what all have", [path for path, _ in requests], is_found)


def _compute_color_metrics(runner: CaptionRunner, samples: Sequence[ImageSample]) -> Metrics:
    rng = Random(0)
    pairs = [
        pair
        for sample in samples
        if sample.has_sentences
        for parsed in sample.examples[:2]
        for pair in make_false_color_pairs(parsed, sample, rng)
    ]
    examples = [example for pair in pairs for example in pair]
    results = runner.ground_captions([(example.image, example.caption) for example in examples])
    is_found = []
    for example, result in zip(examples, results, strict=True):
        index = find_overlapping_phrase(result.phrases, example.labels[0])
        is_found.append(index is not None and result.phrases[index].found)
    images = [true_example.image for true_example, _ in pairs]
    metrics = make_proportion_metric("boxed under its true colour", images, is_found[::2])
    return metrics | make_proportion_metric("boxed under a false colour", images, is_found[1::2])


def _compute_count_metrics(runner: CaptionRunner, samples: Sequence[ImageSample]) -> Metrics:
    """Probe each class whose instances are all prominent, with its true count and with one more."""
    groups = [
        (sample.view[0], noun, len(boxes))
        for sample in samples
        for noun, boxes in _get_prominent_instances(sample).items()
        if 1 < len(boxes) == len(sample.instances[noun]) <= _MAX_PROBED_COUNT
    ]
    images = [image_path for image_path, _, _ in groups]
    metrics: Metrics = {}
    for name, offset in (("true count", 0), ("count one too high", 1)):
        requests = [
            (path, f"{NUMBER_WORDS[count + offset]} {pluralize(noun)}") for path, noun, count in groups
        ]
        is_contradicted, is_exact = [], []
        for (_, _, count), result in zip(groups, runner.ground_captions(requests), strict=True):
            verdicts = [claim.verdict for claim in result.claims if claim.kind == "count"]
            is_contradicted.append("contradicted" in verdicts)
            is_exact.append(len(result.phrases[0].boxes) == count)
        metrics |= make_proportion_metric(f"{name}, contradicted", images, is_contradicted)
        metrics |= make_proportion_metric(f"{name}, a box each", images, is_exact)
    return metrics
