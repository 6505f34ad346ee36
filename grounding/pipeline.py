"""The inference pipeline: encode, collate, forward, decode, and build a `Result`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from grounding.backbones.base import Backbone, ImageEmbedding, PrecomputedEmbedding
from grounding.backbones.cache import get_embedding_cache
from grounding.backbones.registry import BackboneConfig, load_backbone
from grounding.explanation import Explanation
from grounding.language.graph import CaptionGraph
from grounding.modeling.config import Switch
from grounding.modeling.model import GroundingModel
from grounding.modeling.region_head import RegionFeatures
from grounding.postprocessing.calibration import Calibration
from grounding.postprocessing.claims import build_claims
from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG, PostprocessConfig
from grounding.postprocessing.decoding import decode_boxes
from grounding.postprocessing.detection import detect_classes
from grounding.postprocessing.explain import add_modifier_logits, build_class_explanation, build_explanations
from grounding.preprocessing.collate import collate_inputs
from grounding.preprocessing.image import LazyImage
from grounding.preprocessing.queries import QueryBuilder
from grounding.result import Box, Phrase, Result, compute_enclosing_box
from grounding.storage.memory_cache import MemoryCache
from grounding.utils.threads import limit_to_one_thread

NOT_ENGLISH_NOTE = "The models read English, and this caption does not look like English."
_CACHED_IMAGE_COUNT = 2
_MAX_SINGLE_THREAD_PHRASES = 12
"""Up to this many phrases, waking more threads costs more time than they save."""


class Encoder(Protocol):
    """A backbone with a cache."""

    def encode_images(self, images: Sequence[LazyImage], closer: bool = False, /) -> list[ImageEmbedding]: ...

    def embed_phrases(self, texts: Sequence[str], /) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class FrameEncoder:
    """An `Encoder` that caches only texts. A video's frames do not recur, and would evict cached images."""

    backbone: Backbone

    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        return self.backbone.encode_images(images, closer)

    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        return get_embedding_cache(self.backbone).embed_phrases(texts)


@dataclass(frozen=True, eq=False)
class StoredAttention:
    """A `Result.attention_provider` that returns `views` and needs no backbone."""

    views: list[np.ndarray]

    def __call__(self) -> list[np.ndarray]:
        return self.views


class Pipeline:
    def __init__(
        self,
        backbone: Backbone,
        encoder: Encoder,
        model: GroundingModel,
        calibration: Calibration,
        backbone_config: BackboneConfig | None = None,
        config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG,
    ) -> None:
        """Results use `backbone_config` to compute attention on demand. Without it, they have none."""
        self._backbone, self._encoder, self._model = backbone, encoder, model
        self._calibration, self._backbone_config, self._config = calibration, backbone_config, config
        self._query_builder = QueryBuilder(model.config)
        self._embed = self._query_builder.wrap_embedder(encoder.embed_phrases)
        self._region_features = MemoryCache[ImageEmbedding, RegionFeatures](_CACHED_IMAGE_COUNT)
        self._projected_patches = MemoryCache[ImageEmbedding, Tensor](_CACHED_IMAGE_COUNT)

    @torch.inference_mode()
    def run(
        self,
        images: Sequence[LazyImage],
        graphs: Sequence[CaptionGraph],
        model_name: str,
        threshold: float | None = None,
        closer: bool = False,
        cut: Sequence[tuple[int, int]] = (),
        off: frozenset[Switch] = frozenset(),
        as_class_names: bool = False,
    ) -> list[Result]:
        """Ground each graph in its image.

        A graph skips the graph network with `as_class_names`, or if it only lists class names and the
        model has a region head.
        """
        encoded = self._encoder.encode_images(images, closer)
        on_device = {embedding: embedding.to(self._backbone.device) for embedding in encoded}
        items = [(on_device[embedding], graph) for embedding, graph in zip(encoded, graphs, strict=True)]
        can_detect = self._model.region_head is not None
        is_class_list = [
            as_class_names or (can_detect and graph.listed and graph.english) for graph in graphs
        ]
        captions = [item for item, is_list in zip(items, is_class_list, strict=True) if not is_list]
        explanations = iter(self._ground_captions(captions, cut, off) if captions else ())
        results = []
        for image, (embedding, graph), is_list in zip(images, items, is_class_list, strict=True):
            explanation = self._detect_classes(embedding, graph) if is_list else next(explanations)
            default_threshold = (
                self._calibration.instance_threshold if is_list else self._calibration.threshold
            )
            results.append(
                Result(
                    caption=graph.caption,
                    model=model_name,
                    threshold=default_threshold if threshold is None else threshold,
                    width=image.size[0],
                    height=image.size[1],
                    raw_phrases=tuple(_build_phrase(explanation, index) for index in range(graph.asked)),
                    relations=graph.asked_relations,
                    claims=build_claims(explanation, self._config),
                    notes=() if graph.english else (NOT_ENGLISH_NOTE,),
                    closer=closer,
                    image=image,
                    explanation=explanation,
                    attention_provider=self._create_attention_provider(image, embedding, closer),
                )
            )
        return results

    def _ground_captions(
        self,
        items: Sequence[tuple[ImageEmbedding, CaptionGraph]],
        cut: Sequence[tuple[int, int]],
        off: frozenset[Switch],
    ) -> list[Explanation]:
        """Run one forward pass over all `items`."""
        model = self._model
        samples = [
            (image, [graph for _, graph in group]) for image, group in groupby(items, lambda item: item[0])
        ]
        # The text tower is memory-bound, so all texts go into the cache in one call.
        self._embed([text for _, graph in items for text in self._query_builder.list_texts(graph)])
        region_features = self._get_region_features([image for image, _ in samples])
        patches = (
            self._get_projected_patches(samples[0][0]) if len(samples) == 1 and not model.pyramid else None
        )
        node_counts = [len(graph.nodes) for _, graph in items]
        is_small = patches is not None and sum(node_counts) <= _MAX_SINGLE_THREAD_PHRASES
        with limit_to_one_thread() if is_small else nullcontext():
            inputs = collate_inputs(samples, self._backbone, self._embed, self._query_builder, cut)
            output = model(inputs, off, region_features, patches)
            prediction = decode_boxes(inputs, output, model.config, self._config)
            explanations = build_explanations(
                items, inputs, output, prediction, self._calibration, off | model.config.off, self._config
            )
            if model.region_head is None:
                return list(explanations)
            rows = zip(items, explanations, prediction.candidate_weights.split(node_counts), strict=True)
            return [
                add_modifier_logits(explanation, model.region_head.modifier_head, image, weights, self._embed)
                for (image, _), explanation, weights in rows
            ]

    def _detect_classes(self, image: ImageEmbedding, graph: CaptionGraph) -> Explanation:
        names = [graph.caption[slice(*node.core)] for node in graph.nodes]
        features = self._get_region_features([image]).get(image)
        detections = detect_classes(
            self._model.region_head, image, names, self._query_builder, self._embed, features, self._config
        )
        return build_class_explanation(image, graph, detections, self._config)

    def _get_region_features(self, images: Sequence[ImageEmbedding]) -> dict[ImageEmbedding, RegionFeatures]:
        if (head := self._model.region_head) is None:
            return {}
        features = self._region_features.get_or_compute_many(
            images, partial(map, head.compute_region_features)
        )
        return dict(zip(images, features, strict=True))

    def _get_projected_patches(self, image: ImageEmbedding) -> Tensor:
        return self._projected_patches.get_or_compute(
            image,
            lambda: self._model.graph.project_patches(
                image.patch_features[None].float(), image.patch_boxes[None]
            ),
        )

    def _create_attention_provider(
        self, image: LazyImage, embedding: ImageEmbedding, closer: bool
    ) -> Callable[[], list[np.ndarray]]:
        """The provider holds the backbone's config and not the backbone, so that a result can be pickled."""
        if isinstance(embedding, PrecomputedEmbedding):
            return StoredAttention(embedding.attention)
        if self._backbone_config is None:
            return StoredAttention([])
        return partial(_compute_attention, self._backbone_config, self._backbone.device, image, closer)


def _compute_attention(
    config: BackboneConfig, device: torch.device, image: LazyImage, closer: bool
) -> list[np.ndarray]:
    return [
        view.numpy()
        for view in get_embedding_cache(load_backbone(config, device)).compute_attention(image, closer)
    ]


def _build_phrase(explanation: Explanation, index: int) -> Phrase:
    node = explanation.graph.nodes[index]
    boxes: list[Box] = [tuple(box) for box in explanation.predicted_boxes[index].tolist()]
    return Phrase(
        text=node.text,
        start=node.start,
        end=node.end,
        category=node.category,
        score=float(explanation.presence[index] * explanation.certainty[index]),
        found=True,
        boxes=boxes,
        box=compute_enclosing_box(boxes),
        box_scores=explanation.box_scores[index].tolist(),
        denied=node.denial is not None,
    )
