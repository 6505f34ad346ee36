"""Builds the region head's targets: instances of classes and nouns, and their colors and modifiers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.samples import ImageSample, SampleBuilder, parse_class_names
from grounding.datasets.synthetic.absent_phrases import AbsentPhraseSampler
from grounding.datasets.synthetic.expressions import is_same_instance
from grounding.language.class_names import build_noun_query
from grounding.language.graph import Node
from grounding.language.lexicon import get_verb_lemmas, is_plural
from grounding.language.modifiers import find_modifiers
from grounding.modeling.attribute_heads import compute_modifier_features
from grounding.preprocessing.collate import build_color_constraints
from grounding.result import Box
from grounding.training.config import HYPERPARAMETERS
from grounding.training.targets import (
    ColorTargets,
    InstanceTargets,
    LoadedSample,
    ModifierTargets,
    RegionTargets,
)
from grounding.utils.boxes import pairwise_box_iou

_REGION_FIELDS = ("patch_features", "boxes", "patch_boxes", "class_embeddings", "logit_bias")


class _ModifierMention(NamedTuple):
    """A verb or adjective of a phrase that has boxes."""

    word: str
    node: Node
    boxes: tuple[Box, ...]
    context: tuple[str, bool]
    """The phrase's category, and whether the word precedes its noun."""


class RegionTargetBuilder:
    def __init__(
        self, samples: Sequence[ImageSample], builder: SampleBuilder, absent_sampler: AbsentPhraseSampler
    ) -> None:
        """Collect the class frequencies, co-occurrences and modifiers of the training `samples`."""
        self._builder, self._absent_sampler = builder, absent_sampler
        self._device, self._embed_phrases = builder.backbone.device, builder.text_cache.embed_phrases
        self._get_class_embeddings = cache(self._embed_classes)
        image_counts = Counter(name for sample in samples for name in sample.instances)
        median_count = median(image_counts.values() or [1])
        self._class_weights = {
            build_noun_query(name): min(3, (count / median_count) ** -0.3)
            for name, count in image_counts.items()
        }
        self._cooccurrence_rates: dict[str, Counter[str]] = defaultdict(Counter)
        self._modifiers_by_context: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for sample in samples:
            names = list(sample.instances)
            for name in names:
                self._cooccurrence_rates[name].update(dict.fromkeys(names, 1 / image_counts[name]))
            for mention in _iter_modifier_mentions(sample):
                self._modifiers_by_context[mention.context].append(mention.word)

    def build_targets(self, batch: Sequence[LoadedSample]) -> RegionTargets | None:
        instances = self._build_instance_targets(batch)
        if instances is None:
            return None
        return RegionTargets(instances, self._build_color_targets(batch), self._build_modifier_targets(batch))

    def _build_instance_targets(self, batch: Sequence[LoadedSample]) -> InstanceTargets | None:
        images, rows, is_exhaustive = [], [], []
        region_count = min(HYPERPARAMETERS.regions_per_image, *(len(item.embedding.boxes) for item in batch))
        for loaded in batch:
            has_inventory = loaded.sample.inventory is not None
            if has_inventory:
                boxes_by_query, weights = self._sample_class_queries(loaded)
            else:
                boxes_by_query = self._sample_noun_queries(loaded)
                weights = [HYPERPARAMETERS.caption_noun_weight] * len(boxes_by_query)
            if not boxes_by_query:
                continue
            queries, box_sets = list(boxes_by_query), list(boxes_by_query.values())
            embeddings = self._embed_phrases(queries).float()
            class_indices = self._builder.query_builder.build_class_queries(
                [loaded.embedding], [queries], embeddings
            ).class_indices
            is_dropped = [
                not has_inventory or loaded.rng.random() < HYPERPARAMETERS.class_embedding_dropout
                for _ in queries
            ]
            class_indices = class_indices.masked_fill(torch.tensor(is_dropped), -1)
            # One padding box is appended, so that G is at least 1.
            boxes = loaded.normalize_boxes([box for box_set in box_sets for box in box_set])
            boxes = torch.cat([boxes, torch.zeros(1, 4)])
            query_indices = [index for index, box_set in enumerate(box_sets) for _ in box_set] + [-1]
            images.append(_select_top_regions(loaded.embedding, embeddings, region_count).to(self._device))
            rows.append(
                (embeddings, class_indices, torch.tensor(weights), boxes, torch.tensor(query_indices))
            )
            is_exhaustive.append(has_inventory)
        if not images:
            return None

        def pad_column(index: int, padding_value: int) -> Tensor:
            column = [row[index] for row in rows]
            return pad_sequence(column, batch_first=True, padding_value=padding_value).to(self._device)

        return InstanceTargets(
            images=images,
            query_embeddings=pad_column(0, 0),
            class_indices=pad_column(1, -1),
            weights=pad_column(2, 0),
            boxes=pad_column(3, 0),
            query_indices=pad_column(4, -1),
            is_exhaustive=torch.tensor(is_exhaustive, device=self._device),
        )

    def _sample_class_queries(self, loaded: LoadedSample) -> tuple[dict[str, list[Box]], list[float]]:
        """Return the boxes and the loss weights of an inventory's classes, and of sampled absent classes."""
        hard_negatives, cooccurring_negatives = self._sample_absent_classes(loaded)
        boxes_by_query: dict[str, list[Box]] = {query: [] for query in hard_negatives + cooccurring_negatives}
        boxes_by_query |= {build_noun_query(name): boxes for name, boxes in loaded.sample.instances.items()}
        weights = [
            self._class_weights.get(query, 1) * (2 if query in cooccurring_negatives else 1)
            for query in boxes_by_query
        ]
        return boxes_by_query, weights

    def _sample_absent_classes(self, loaded: LoadedSample) -> tuple[list[str], list[str]]:
        """Sample absent classes with Gumbel top-k: by backbone logit, and by co-occurrence.

        The second kind keeps the region head from predicting a class from its context alone.
        """
        sample, names = loaded.sample, loaded.sample.absent_names
        if sample.inventory is None or not names:
            return [], []
        embeddings = self._get_class_embeddings(sample.inventory.caption)
        logits = loaded.embedding.compute_logits(torch.stack([embeddings[name] for name in names]).float())
        generator = torch.Generator().manual_seed(loaded.rng.getrandbits(48))
        gumbel_noise = -(-torch.rand(len(names), generator=generator).log()).log()
        rates_by_class = [self._cooccurrence_rates[name] for name in sample.instances]
        cooccurrence = torch.tensor([sum(rates[name] for rates in rates_by_class) + 1e-6 for name in names])

        def sample_top(scores: Tensor, count: int) -> list[str]:
            indices = (scores + gumbel_noise).topk(min(count, len(names))).indices
            return [build_noun_query(names[index]) for index in indices.tolist()]

        return (
            sample_top(logits.amax(1), HYPERPARAMETERS.hard_negative_classes),
            sample_top(4 * cooccurrence.log(), HYPERPARAMETERS.cooccurring_negative_classes),
        )

    def _embed_classes(self, inventory_caption: str) -> dict[str, Tensor]:
        names = parse_class_names(inventory_caption)
        return dict(zip(names, self._embed_phrases(list(map(build_noun_query, names))), strict=True))

    def _sample_noun_queries(self, loaded: LoadedSample) -> dict[str, list[Box]]:
        """Return the boxes of the nouns whose captions label single instances, and sampled absent nouns."""
        sample, sampler = loaded.sample, self._absent_sampler
        absent_phrases = sampler.sample_phrases(sample, HYPERPARAMETERS.negative_nouns, loaded.rng)
        absent_phrases += sampler.sample_hard_negatives(sample, 2, loaded.rng)
        absent_nouns = [noun for _, _, noun in absent_phrases]
        boxes_by_noun: dict[str, list[Box]] = {}
        for parsed in sample.examples:
            nouns = [noun for _, _, noun in self._builder.query_builder.build_queries(parsed.graph)]
            for index, node, label in parsed.iter_boxed_labels():
                if _is_simple_phrase(node) and is_plural(node.head) == (len(label.boxes) > 1):
                    boxes = boxes_by_noun.setdefault(nouns[index], [])
                    boxes += [
                        box for box in label.boxes if not any(is_same_instance(box, other) for other in boxes)
                    ]
            absent_nouns += [
                nouns[index]
                for index, label in enumerate(parsed.example.labels)
                if label.absent and not parsed.graph.nodes[index].colours
            ]
        return {noun: [] for noun in absent_nouns} | boxes_by_noun

    def _build_color_targets(self, batch: Sequence[LoadedSample]) -> ColorTargets | None:
        patch_features, color_samples, region_nodes = [], [], []
        for loaded in batch:
            embedding = loaded.embedding
            if embedding.is_grayscale or embedding.color_samples is None:
                continue
            nodes_by_box = _collect_colored_nodes(loaded.sample)
            if not nodes_by_box:
                continue
            nodes = list(nodes_by_box.values())
            box_indices, region_indices = self._match_regions(loaded, list(nodes_by_box), nodes)
            patch_features.append(embedding.patch_features[region_indices])
            color_samples.append(embedding.color_samples[region_indices])
            region_nodes += [nodes[index] for index in box_indices]
        if not region_nodes:
            return None
        return ColorTargets(
            torch.cat(patch_features).to(self._device),
            torch.cat(color_samples).to(self._device),
            build_color_constraints(region_nodes, self._device),
        )

    def _build_modifier_targets(self, batch: Sequence[LoadedSample]) -> ModifierTargets | None:
        rows = []
        for loaded in batch:
            pairs = self._sample_modifier_pairs(loaded)
            if not pairs:
                continue
            words, indices, signed_weights = zip(*pairs, strict=True)
            word_embeddings, region_indices = self._embed_phrases(words).float(), torch.tensor(indices)
            patch_features = loaded.embedding.patch_features[region_indices]
            modifier_features = compute_modifier_features(loaded.embedding, word_embeddings, region_indices)
            rows.append((word_embeddings, patch_features, modifier_features, torch.tensor(signed_weights)))
        if not rows:
            return None
        return ModifierTargets(*(torch.cat(column).to(self._device) for column in zip(*rows, strict=True)))

    def _sample_modifier_pairs(self, loaded: LoadedSample) -> list[tuple[str, int, float]]:
        """Return (word, region index, signed weight) triples.

        A false word is one that other captions use in the same context, and that this image's do not use.
        """
        mentions, rng = list(_iter_modifier_mentions(loaded.sample)), loaded.rng
        if not mentions:
            return []
        true_lemmas = {lemma for mention in mentions for lemma in get_verb_lemmas(mention.word)}
        boxes = [rng.choice(mention.boxes) for mention in mentions]
        box_indices, region_indices = self._match_regions(
            loaded, boxes, [mention.node for mention in mentions]
        )
        count, pairs = HYPERPARAMETERS.negative_modifiers, []
        for box_index, region_index in zip(box_indices, region_indices.tolist(), strict=True):
            mention = mentions[box_index]
            words = rng.choices(self._modifiers_by_context[mention.context], k=2 * count)
            false_words = [word for word in words if true_lemmas.isdisjoint(get_verb_lemmas(word))][:count]
            pairs.append((mention.word, region_index, 0.5))
            pairs += [(word, region_index, -0.5 / len(false_words)) for word in false_words]
        return pairs

    def _match_regions(
        self, loaded: LoadedSample, boxes: Sequence[Box], nodes: Sequence[Node]
    ) -> tuple[list[int], Tensor]:
        """Pick up to two regions for each box, by IoU and noun logit. Return box and region indices."""
        ious = pairwise_box_iou(loaded.normalize_boxes(boxes), loaded.embedding.boxes)
        noun_embeddings = self._embed_phrases([build_noun_query(node.head) for node in nodes])
        scores = loaded.embedding.compute_logits(noun_embeddings.float()) + 4 * ious
        top = scores.masked_fill(ious < HYPERPARAMETERS.positive_iou, -torch.inf).topk(2)
        box_indices, ranks = top.values.isfinite().nonzero().unbind(1)
        return box_indices.tolist(), top.indices[box_indices, ranks]


def _iter_modifier_mentions(sample: ImageSample) -> Iterator[_ModifierMention]:
    for parsed in sample.examples:
        boxes_by_node = {index: label.boxes for index, _, label in parsed.iter_boxed_labels()}
        for index, (start, end), word in find_modifiers(parsed.graph):
            if index in boxes_by_node:
                node = parsed.graph.nodes[index]
                is_prenominal = node.core[0] <= start < end < node.core[1]
                yield _ModifierMention(word, node, boxes_by_node[index], (node.category, is_prenominal))


def _collect_colored_nodes(sample: ImageSample) -> dict[Box, Node]:
    """Return a node for each single box, with all the colors that the image's captions assert of it."""
    nodes_by_box: dict[Box, Node] = {}
    for parsed in sample.examples:
        for _, node, label in parsed.iter_boxed_labels():
            colors = tuple(color for color in node.colours if not color.denied)
            if colors and len(label.boxes) == 1 and " of " not in node.text and not node.denial:
                (box,) = label.boxes
                earlier_colors = nodes_by_box[box].colours if box in nodes_by_box else ()
                nodes_by_box[box] = replace(node, colours=earlier_colors + colors)
    return nodes_by_box


def _is_simple_phrase(node: Node) -> bool:
    """Return whether the phrase's box is that of its head noun, unlike "a group of men"."""
    return node.core == (node.start, node.end) and " of " not in node.text and node.denial is None


def _select_top_regions(embedding: ImageEmbedding, query_embeddings: Tensor, count: int) -> ImageEmbedding:
    logits = embedding.compute_logits(query_embeddings)
    indices = (logits - logits.amax(1, keepdim=True) / 2).amax(0).topk(count).indices
    selected = {name: getattr(embedding, name)[indices] for name in _REGION_FIELDS}
    return replace(embedding, color_samples=None, **selected)
