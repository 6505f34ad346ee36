"""The training `DataLoader`: its dataset, batch sampler and collate function.

A batch depends only on the seed and the step number, so a run resumes exactly from any step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Sampler

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.formats.example import Example, Label
from grounding.datasets.samples import ImageSample, ParsedExample, SampleBuilder
from grounding.datasets.synthetic import add_synthetic_examples
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler, get_blank_images
from grounding.datasets.synthetic.expressions import flip_example
from grounding.language.class_names import build_noun_query
from grounding.language.graph import NOT_VISUAL, RELATION_TYPES, Node
from grounding.modeling.inputs import ModelInputs, PresenceFeatures
from grounding.preprocessing.collate import build_presence_features, collate_inputs
from grounding.preprocessing.queries import PhraseQueries
from grounding.training.config import HYPERPARAMETERS, TrainConfig
from grounding.training.region_targets import RegionTargetBuilder
from grounding.training.targets import LoadedSample, RegionTargets, RelationTargets, Targets
from grounding.utils.boxes import enclose_boxes

_UNSUPERVISED_RELATIONS = frozenset({"between", "of"})
_SYNTHETIC_ONLY_RELATIONS = frozenset({"has", "other"})
"""Captions state these so often, and always truly, that the model would learn that they always hold."""


class SampleKey(NamedTuple):
    epoch: int
    sample_index: int


@dataclass(frozen=True)
class TrainingBatch:
    graph_batch: tuple[ModelInputs, Targets] | None
    region_targets: RegionTargets | None

    @property
    def phrase_count(self) -> int:
        """The loss normalizer: the phrases with boxes, or else the region head's queries."""
        if self.graph_batch is not None:
            return max(1, len(self.graph_batch[1].phrase_indices))
        return 1 if self.region_targets is None else int((self.region_targets.instances.weights > 0).sum())


def build_training_samples(
    examples: Sequence[Example], builder: SampleBuilder, config: TrainConfig
) -> list[ImageSample]:
    """Return one sample for each image, with its synthetic examples, followed by the flipped samples."""
    samples = builder.build_samples(examples)
    if config.trainable == "region_head":
        return samples
    if config.synthetic_per_image:
        samples = add_synthetic_examples(samples, builder, config.model.use_region_head)
    if config.horizontal_flip:
        flipped_examples = [
            flip_example(parsed.example)
            for sample in samples
            if not sample.has_sentences
            for parsed in sample.examples
        ]
        samples += builder.build_samples(flipped_examples, mirrored=True)
    return samples


def count_epoch_steps(sample_count: int, batch_size: int) -> int:
    """The remainder is spread over the batches, so every sample is in each epoch."""
    return max(1, sample_count // batch_size)


class TrainingDataset(Dataset[LoadedSample]):
    """Reads a sample's cached image features. Its random number generator is seeded anew for each epoch."""

    def __init__(self, samples: Sequence[ImageSample], builder: SampleBuilder, seed: int) -> None:
        self.samples, self.builder, self._seed = samples, builder, seed

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: SampleKey) -> LoadedSample:
        sample, rng = self.samples[key.sample_index], Random(f"{self._seed} {key.epoch} {key.sample_index}")
        return LoadedSample(sample, self.builder.image_cache[sample.view], rng)


@dataclass(frozen=True)
class ResumableBatchSampler(Sampler[list[SampleKey]]):
    """Yields one process's shard of the batch of each step in `steps`, which count across epochs."""

    sample_count: int
    batch_size: int
    seed: int
    steps: range
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[list[SampleKey]]:
        epoch_steps = count_epoch_steps(self.sample_count, self.batch_size)
        for epoch, steps in groupby(self.steps, key=lambda step: step // epoch_steps):
            generator = torch.Generator().manual_seed(self.seed * 10007 + epoch)
            permutation = torch.randperm(self.sample_count, generator=generator).tolist()
            for step in steps:
                indices = permutation[step % epoch_steps :: epoch_steps]
                yield [SampleKey(epoch, index) for index in indices[self.rank :: self.world_size]]


def create_dataloader(
    dataset: TrainingDataset, config: TrainConfig, steps: range, rank: int, world_size: int
) -> DataLoader[LoadedSample]:
    """Return a loader of `TrainingBatch`. It has no workers, as cache misses run the backbone."""
    sampler = ResumableBatchSampler(len(dataset), config.batch_size, config.seed, steps, rank, world_size)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=BatchCollator(dataset, config))


class _BatchPhrase(NamedTuple):
    node: Node
    label: Label | None
    """`None` for a phrase that the parser added as context."""
    source: LoadedSample


class BatchCollator:
    """Samples each image's captions and negatives, and builds the inputs and targets on the device."""

    def __init__(self, dataset: TrainingDataset, config: TrainConfig) -> None:
        builder = dataset.builder
        self._builder, self._config, self._device = builder, config, builder.backbone.device
        self._absent_sampler = AbsentPhraseSampler(dataset.samples, builder.query_builder)
        self._blank_views = [(path, False) for path in get_blank_images()]
        self._region_target_builder = None
        if config.model.use_region_head and config.trainable != "graphs":
            self._region_target_builder = RegionTargetBuilder(dataset.samples, builder, self._absent_sampler)

    def __call__(self, batch: Sequence[LoadedSample]) -> TrainingBatch:
        graph_batch = region_targets = None
        if self._config.trainable != "region_head":
            graph_batch = self._collate_graph_batch(batch)
        if self._region_target_builder is not None:
            region_targets = self._region_target_builder.build_targets(batch)
        return TrainingBatch(graph_batch, region_targets)

    def _collate_graph_batch(self, batch: Sequence[LoadedSample]) -> tuple[ModelInputs, Targets] | None:
        builder = self._builder
        device_embeddings = [loaded.embedding.to(self._device) for loaded in batch]
        graphs_by_image, phrases = [], []
        for loaded, embedding in zip(batch, device_embeddings, strict=True):
            examples = self._sample_examples(loaded)
            if examples:
                graphs_by_image.append((embedding, [parsed.graph for parsed in examples]))
            for parsed in examples:
                labels = parsed.example.labels
                phrases += [
                    _BatchPhrase(node, labels[index] if index < len(labels) else None, loaded)
                    for index, node in enumerate(parsed.graph.nodes)
                ]
        if not graphs_by_image:
            return None
        inputs = collate_inputs(
            graphs_by_image, builder.backbone, builder.text_cache.embed_phrases, builder.query_builder
        )
        absent_features = self._sample_absent_features(batch, device_embeddings)
        return inputs, _build_targets(inputs, phrases, absent_features)

    def _sample_examples(self, loaded: LoadedSample) -> list[ParsedExample]:
        config, sample, rng = self._config, loaded.sample, loaded.rng
        examples = list(sample.examples)
        if config.captions_per_image and sample.has_sentences:
            examples = rng.sample(examples, min(config.captions_per_image, len(examples)))
        synthetic_count = config.synthetic_per_image
        if sample.inventory is not None:
            synthetic_count += config.synthetic_per_image // 2
        synthetic_count = min(synthetic_count, len(sample.synthetic_examples))
        return examples + rng.sample(sample.synthetic_examples, synthetic_count)

    def _sample_absent_features(
        self, batch: Sequence[LoadedSample], device_embeddings: Sequence[ImageEmbedding]
    ) -> PresenceFeatures | None:
        builder, sampler, count = self._builder, self._absent_sampler, self._config.absent_per_image
        images: list[ImageEmbedding] = []
        phrases_by_image: list[list[PhraseQueries]] = []
        for (sample, _, rng), embedding in zip(batch, device_embeddings, strict=True):
            absent_names = sample.absent_names
            class_names = rng.sample(absent_names, min(count // 2, len(absent_names)))
            phrases = sampler.sample_phrases(sample, count, rng)
            phrases += sampler.sample_hard_negatives(sample, count // 3, rng)
            phrases += [(query, query, query) for query in map(build_noun_query, class_names)]
            if not phrases:
                continue
            images.append(embedding)
            phrases_by_image.append(phrases)
            if rng.random() < HYPERPARAMETERS.blank_image_rate:
                images.append(builder.image_cache[rng.choice(self._blank_views)].to(self._device))
                phrases_by_image.append(sampler.sample_any(count, rng) or phrases)
        if not images:
            return None
        *_, features = build_presence_features(
            images, phrases_by_image, builder.query_builder, builder.text_cache.embed_phrases
        )
        return features


def _build_targets(
    inputs: ModelInputs, phrases: Sequence[_BatchPhrase], absent_features: PresenceFeatures | None
) -> Targets:
    device = inputs.images.boxes.device
    boxed_indices, absent_indices, unboxed_indices, box_sets, accepts_any_box = [], [], [], [], []
    for index, (node, label, source) in enumerate(phrases):
        if label is None:
            continue
        if label.absent and not label.distractors:
            absent_indices.append(index)
        # If a color or a relation rules out every instance, the target is still one of the distractors.
        # Its constraints then show why the phrase is not found.
        if label.boxes or label.distractors:
            boxed_indices.append(index)
            box_sets.append(source.normalize_boxes(label.boxes or label.distractors))
            accepts_any_box.append(label.accepts_any_box or not label.boxes)
        elif not (label.absent or node.denial) and node.category != NOT_VISUAL:
            unboxed_indices.append(index)
    boxes = _pad_boxes(box_sets).to(device)
    return Targets(
        phrase_indices=torch.tensor(boxed_indices, dtype=torch.long, device=device),
        boxes=boxes,
        valid_mask=boxes[..., 2] > boxes[..., 0],
        enclosing_boxes=_pad_boxes([enclose_boxes(box_set)[None] for box_set in box_sets])[:, 0].to(device),
        accepts_any_box=torch.tensor(accepts_any_box, dtype=torch.bool, device=device),
        absent_indices=torch.tensor(absent_indices, dtype=torch.long, device=device),
        unboxed_indices=torch.tensor(unboxed_indices, dtype=torch.long, device=device),
        relations=_build_relation_targets(inputs, phrases),
        absent_features=absent_features,
    )


def _build_relation_targets(inputs: ModelInputs, phrases: Sequence[_BatchPhrase]) -> RelationTargets | None:
    relations, device = inputs.graph.relation_edges, inputs.images.boxes.device
    subjects, type_indices = relations.edges[:, 0].tolist(), relations.relation_types.tolist()
    indices, positive_boxes, negative_boxes = [], [], []
    for index, (subject, type_index) in enumerate(zip(subjects, type_indices, strict=True)):
        (_, label, source), relation_type = phrases[subject], RELATION_TYPES[type_index]
        if label is None or relation_type in _UNSUPERVISED_RELATIONS:
            continue
        is_synthetic = label.distractors or label.accepts_any_box
        if is_synthetic or (label.boxes and relation_type not in _SYNTHETIC_ONLY_RELATIONS):
            indices.append(index)
            positive_boxes.append(source.normalize_boxes(label.boxes))
            negative_boxes.append(source.normalize_boxes(label.distractors))
    if not indices:
        return None
    return RelationTargets(
        torch.tensor(indices, device=device),
        _pad_boxes(positive_boxes).to(device),
        _pad_boxes(negative_boxes).to(device),
    )


def _pad_boxes(box_sets: Sequence[Tensor]) -> Tensor:
    """Stack T tensors of (n, 4) into (T, G, 4), with G at least 1."""
    return pad_sequence([*box_sets, torch.zeros(1, 4)], batch_first=True)[:-1]
