"""The support set of a word: validates labeled images, and splits their regions by the labeled boxes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.formats.example import clip_box
from grounding.errors import GroundingError
from grounding.few_shot.config import DEFAULT_FEW_SHOT_CONFIG, FewShotConfig
from grounding.preprocessing.image import ImageSource, LazyImage, load_image
from grounding.result import Box
from grounding.utils.boxes import box_area, box_intersection, pairwise_box_iou

MAX_EXAMPLES = 1000
MAX_BOXES = 1000
"""For one image."""

type LabeledImage = tuple[ImageSource, Sequence[Sequence[float]]]
"""An image with the (x1, y1, x2, y2) box of each instance, in pixels. Without boxes it is a negative."""


@dataclass(frozen=True)
class RegionEmbeddings:
    class_embeddings: Tensor
    """(..., text_dim)"""
    logit_bias: Tensor
    """(...)"""

    def __getitem__(self, index: Tensor) -> "RegionEmbeddings":
        return RegionEmbeddings(self.class_embeddings[index], self.logit_bias[index])

    def compute_logits(self, embedding: Tensor) -> Tensor:
        """Return the (...) logits for a (text_dim,) query embedding."""
        return self.class_embeddings.float() @ embedding + self.logit_bias

    def select_top(self, embedding: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
        """Return the (K,) logits and (K, text_dim) class embeddings of the top-scoring regions."""
        logits, indices = self.compute_logits(embedding).topk(min(max_count, len(self.logit_bias)))
        return logits, self.class_embeddings[indices].float()


@dataclass(frozen=True)
class SupportSample:
    """The regions of one image, which has G instances with up to J matched regions each."""

    positives: RegionEmbeddings
    """(G, J) Padding has a logit bias of -inf."""
    positive_ious: Tensor
    """(G, J) each region's IoU with its instance."""
    negatives: RegionEmbeddings
    """The regions outside every labeled box."""
    mislocalized: RegionEmbeddings
    """The regions that overlap an instance, with too low an IoU."""
    has_confirmed_negatives: bool
    """Whether it is known that none of `negatives` is an unlabeled instance."""
    has_boxes: bool
    """Whether the image has labeled boxes, even if no region matches them."""


def build_support_sample(
    image_embedding: ImageEmbedding,
    boxes: Sequence[Box],
    lacks: bool = False,
    config: FewShotConfig = DEFAULT_FEW_SHOT_CONFIG,
) -> SupportSample:
    """Match the image's regions to `boxes`, in pixels. `lacks` says that the image has no instance."""
    regions, region_boxes = _get_regions(image_embedding), image_embedding.boxes.cpu()
    target_boxes = _normalize_boxes(boxes, image_embedding)
    # Intersection over the smaller area, so that neither a part of an instance nor its group is a negative.
    smaller_areas = box_area(target_boxes)[:, None].minimum(box_area(region_boxes))
    intersections = box_intersection(target_boxes[:, None], region_boxes)
    is_negative = (intersections <= config.max_negative_overlap * smaller_areas).all(0)
    ious = pairwise_box_iou(target_boxes, region_boxes)
    is_mislocalized = ~is_negative & (ious < config.positive_iou).all(0)

    ious = ious[ious.amax(1) >= config.min_instance_iou]
    match_counts = (ious >= config.positive_iou).sum(1).tolist()
    ious, indices = ious.topk(max([1, *match_counts]))
    # An instance's best region is a positive even below `positive_iou`.
    is_negative[indices[:, 0]] = is_mislocalized[indices[:, 0]] = False
    is_padding = ious < ious[:, :1].clamp(max=config.positive_iou)
    positives = regions[indices]
    return SupportSample(
        positives=replace(positives, logit_bias=positives.logit_bias.masked_fill(is_padding, -torch.inf)),
        positive_ious=ious,
        negatives=regions[is_negative],
        mislocalized=regions[is_mislocalized],
        has_confirmed_negatives=lacks,
        has_boxes=bool(boxes),
    )


def build_negative_sample(
    image_embedding: ImageEmbedding, boxes: Sequence[Box], config: FewShotConfig = DEFAULT_FEW_SHOT_CONFIG
) -> SupportSample:
    """Return a sample whose only regions are confirmed negatives on `boxes`, which show other classes."""
    ious = pairwise_box_iou(_normalize_boxes(boxes, image_embedding), image_embedding.boxes.cpu())
    negatives = _get_regions(image_embedding)[(ious >= config.positive_iou).any(0)]
    return replace(build_support_sample(image_embedding, [], True, config), negatives=negatives)


def build_support_set(
    examples: Iterable[LabeledImage],
    encode_image: Callable[[LazyImage], ImageEmbedding],
    config: FewShotConfig = DEFAULT_FEW_SHOT_CONFIG,
) -> list[SupportSample]:
    """Return a sample for each distinct image, holding one image at a time. Duplicates' boxes are merged."""
    images_by_hash: dict[str, tuple[ImageEmbedding, list[Box]]] = {}
    for image, boxes in _iter_validated_examples(examples):
        _, merged_boxes = images_by_hash.setdefault(image.content_hash, (encode_image(image), []))
        merged_boxes.extend(boxes)
    return [
        build_support_sample(image_embedding, boxes, not boxes, config)
        for image_embedding, boxes in images_by_hash.values()
    ]


def check_examples(examples: Iterable[LabeledImage]) -> list[tuple[LazyImage, list[Box]]]:
    """Return the loaded images with their clipped boxes, or raise `GroundingError`. No model runs."""
    return list(_iter_validated_examples(examples))


def _get_regions(image_embedding: ImageEmbedding) -> RegionEmbeddings:
    return RegionEmbeddings(image_embedding.class_embeddings.cpu(), image_embedding.logit_bias.cpu())


def _normalize_boxes(boxes: Sequence[Box], image_embedding: ImageEmbedding) -> Tensor:
    """Return the distinct `boxes` as a (G, 4) tensor, normalized to [0, 1]."""
    distinct_boxes = torch.tensor(list(dict.fromkeys(boxes))).view(-1, 4)
    return distinct_boxes / torch.tensor(image_embedding.image_size * 2)


def _iter_validated_examples(examples: Iterable[LabeledImage]) -> Iterator[tuple[LazyImage, list[Box]]]:
    if not isinstance(examples, Iterable) or isinstance(examples, str | bytes):
        raise GroundingError(
            f"`examples` must be a list of (image, boxes) pairs, not {type(examples).__name__}."
        )
    examples = list(islice(examples, MAX_EXAMPLES + 1))
    if not 0 < len(examples) <= MAX_EXAMPLES:
        raise GroundingError(f"Give from 1 to {MAX_EXAMPLES:,} examples.")
    for number, example in enumerate(examples, 1):
        if not (isinstance(example, tuple | list) and len(example) == 2):
            raise GroundingError(f"Example {number} must be a pair: (image, boxes).")
        try:
            image = load_image(example[0])
            yield image, [clip_box(box, image.size) for box in _parse_boxes(example[1])]
        except GroundingError as error:
            raise GroundingError(f"Example {number}: {error}") from error


def _parse_boxes(value: object) -> list[Box]:
    """Convert a list of boxes, or a single box, to a list of tuples."""
    try:
        boxes = np.asarray(value, np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        boxes = np.array(np.nan)
    if boxes.size and not (boxes.ndim in (1, 2) and boxes.shape[-1] == 4 and np.isfinite(boxes).all()):
        raise GroundingError("The boxes must be a list of [x1, y1, x2, y2] in pixels, or [] for none.")
    if boxes.size > 4 * MAX_BOXES:
        raise GroundingError(f"An image may have at most {MAX_BOXES:,} boxes, not {boxes.size // 4:,}.")
    return [(x1, y1, x2, y2) for x1, y1, x2, y2 in boxes.reshape(-1, 4).tolist()]
