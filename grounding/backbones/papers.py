"""The backbones of the two papers: a timm CNN for the image, and static word vectors (GloVe) for the text.

Neither scores text against regions, so `ImageEmbedding.class_embeddings` is (N, 0).
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from grounding.backbones.base import Backbone, ImageEmbedding, Tokens, make_grid_boxes
from grounding.errors import GroundingError
from grounding.postprocessing.nms import batched_nms
from grounding.preprocessing.image import LazyImage
from grounding.utils.boxes import cxcywh_to_xyxy, get_center_and_size
from grounding.utils.hub import clamp_hub_timeout

# G³raphGround's region proposals.
_MAX_PROPOSALS = 100
_PROPOSAL_NMS_IOU = 0.7
_PROPOSAL_IMAGE_SIZE = 384
_ROI_SIZE = 7
_OBJECTNESS_QUERIES = (
    "a person",
    "an animal",
    "clothing",
    "a hat",
    "a hand",
    "a vehicle",
    "an object",
    "a building",
    "ground",
)

# LSPN's feature pyramid and anchors.
STRIDES = (8, 16, 32)
PYRAMID_WIDTH = 256
_ANCHOR_IMAGE_SIZE = 256
_YOLO_IMAGE_SIZE = 416
_YOLO_ANCHOR_SIZES = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
"""YOLOv3's three (width, height) anchors for each stride, in pixels at `_YOLO_IMAGE_SIZE`."""


class GloVe:
    """Word vectors from a text file with lines "word 0.1 -0.2 …". An unknown word has the zero vector."""

    def __init__(self, path: Path) -> None:
        self._token_ids: dict[str, int] = {}
        vectors: list[np.ndarray] = []
        digest = hashlib.sha256()
        line_number = 0
        try:
            with path.open(encoding="utf-8-sig") as lines:
                for line_number, line in enumerate(lines, 1):  # noqa: B007 (the error message uses it)
                    if not line.strip():
                        continue
                    fields = line.rstrip().split(" ")
                    digest.update(line.rstrip().encode())
                    dim = len(vectors[0]) if vectors else len(fields) - 1
                    if len(fields) <= max(dim, 1):
                        raise ValueError
                    # A few words of the Common Crawl files contain spaces.
                    self._token_ids.setdefault(" ".join(fields[:-dim]), len(vectors) + 1)
                    vectors.append(np.array(fields[-dim:], np.float32))
            self._vectors = torch.from_numpy(np.stack([np.zeros_like(vectors[0]), *vectors]))
        except OSError as error:
            raise GroundingError(f"The word vectors '{path}' cannot be read: {error.strerror}.") from error
        except (ValueError, IndexError) as error:
            raise GroundingError(f"{path}:{line_number} is not a word followed by its vector.") from error
        self.identity, self.text_dim = digest.hexdigest()[:16], self._vectors.shape[1]

    def tokenize(self, text: str) -> Tokens:
        matches = list(re.finditer(r"'s\b|\w+|\S", text))
        ids = [self._token_ids.get(match[0].lower(), 0) for match in matches]
        return Tokens(ids, [match.span() for match in matches])

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self._vectors[ids]


class _PaperBackbone:
    """The common part of both backbones: mean-pooled word vectors, and no attention maps."""

    def __init__(self, word_vectors: GloVe | Backbone) -> None:
        self._word_vectors, self.text_dim = word_vectors, word_vectors.text_dim

    def compute_attention(self, image: LazyImage, closer: bool = False) -> list[Tensor]:
        return []

    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        token_ids = [torch.tensor(self.tokenize(text).ids, dtype=torch.long) for text in texts]
        return functional.normalize(torch.stack([self.embed_tokens(ids).sum(0) for ids in token_ids]))

    def tokenize(self, text: str) -> Tokens:
        return self._word_vectors.tokenize(text)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self._word_vectors.embed_tokens(ids)


class ProposalBackbone(_PaperBackbone):
    """G³raphGround §3.1: a detector's proposals with VGG-16's fc6 features, or another CNN's mean-pooled."""

    def __init__(self, detector: Backbone, word_vectors: GloVe | Backbone, cnn_name: str) -> None:
        super().__init__(word_vectors)
        self.device, self._detector = detector.device, detector
        self.identity = f"regions of {detector.identity}, {cnn_name}, {word_vectors.identity}"
        self._objectness_queries = detector.embed_phrases(_OBJECTNESS_QUERIES)
        self._cnn = create_cnn(cnn_name, pretrained=True).to(self.device).eval()
        self._fc6 = self._cnn.pre_logits.fc1 if cnn_name.startswith("vgg") else None
        self.patch_dim = self._cnn.num_features if self._fc6 is None else self._fc6.out_channels

    @torch.no_grad()
    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        _reject_closer(closer)
        return list(map(self._encode_image, images, self._detector.encode_images(images)))

    def _encode_image(self, image: LazyImage, detections: ImageEmbedding) -> ImageEmbedding:
        from torchvision.ops import roi_align  # Importing torchvision takes seconds.

        objectness = detections.compute_logits(self._objectness_queries).amax(0)
        indices, valid_mask = batched_nms(
            detections.boxes[None], objectness[None], _PROPOSAL_NMS_IOU, _MAX_PROPOSALS
        )
        boxes = detections.boxes[indices[valid_mask]]
        pixels = _convert_to_tensor(image.resize((_PROPOSAL_IMAGE_SIZE, _PROPOSAL_IMAGE_SIZE)))
        feature_map = self._cnn.forward_features(normalize_pixels(pixels[None].to(self.device)))
        rois = torch.cat([boxes.new_tensor([[0, 0, 1, 1]]), boxes])  # The first gives the global feature.
        pooled = roi_align(feature_map, [rois * feature_map.shape[-1]], _ROI_SIZE, aligned=True)
        if self._fc6 is None:
            features = pooled.mean((2, 3))
        else:
            features = functional.linear(
                pooled.flatten(1), self._fc6.weight.flatten(1), self._fc6.bias
            ).relu()
        features = functional.rms_norm(features, features.shape[1:])
        return ImageEmbedding(
            patch_features=features[1:].half(),
            boxes=boxes,
            patch_boxes=boxes.clone(),
            global_feature=features[0],
            class_embeddings=boxes.new_empty(len(boxes), 0),
            logit_bias=boxes.new_zeros(len(boxes)),
            image_size=image.size,
        )


class AnchorBackbone(_PaperBackbone):
    """LSPN §3.1: the image padded to 256 × 256, and one region for each anchor at each of three strides.

    The features come from `FeaturePyramid`, which is part of the model because it is trained.
    """

    patch_dim = PYRAMID_WIDTH

    def __init__(self, word_vectors: GloVe | Backbone, device: torch.device) -> None:
        super().__init__(word_vectors)
        self.device = device
        self.identity = f"anchors at {_ANCHOR_IMAGE_SIZE} px, {word_vectors.identity}"
        patch_boxes, anchor_sizes = [], []
        for stride, sizes in zip(STRIDES, _YOLO_ANCHOR_SIZES, strict=True):
            grid_boxes = make_grid_boxes(_ANCHOR_IMAGE_SIZE // stride, _ANCHOR_IMAGE_SIZE // stride)
            patch_boxes.append(grid_boxes.repeat_interleave(len(sizes), 0))
            anchor_sizes.append(torch.tensor(sizes).repeat(len(grid_boxes), 1) / _YOLO_IMAGE_SIZE)
        self._patch_boxes = torch.cat(patch_boxes)
        centers, _ = get_center_and_size(self._patch_boxes)
        self._anchors = cxcywh_to_xyxy(torch.cat([centers, torch.cat(anchor_sizes)], 1))

    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        _reject_closer(closer)
        return list(map(self._encode_image, images))

    def _encode_image(self, image: LazyImage) -> ImageEmbedding:
        width, height = (max(1, round(side * _ANCHOR_IMAGE_SIZE / max(image.size))) for side in image.size)
        padded = image.resize((width, height)).crop((0, 0, _ANCHOR_IMAGE_SIZE, _ANCHOR_IMAGE_SIZE))
        padded_to_image = _ANCHOR_IMAGE_SIZE / torch.tensor([width, height] * 2)
        anchor_count = len(self._anchors)
        return ImageEmbedding(
            patch_features=torch.empty(anchor_count, 0),
            boxes=self._anchors * padded_to_image,
            patch_boxes=self._patch_boxes * padded_to_image,
            global_feature=torch.empty(0),
            class_embeddings=torch.empty(anchor_count, 0),
            logit_bias=torch.zeros(anchor_count),
            image_size=image.size,
            pixels=_convert_to_tensor(padded),
        )


def create_cnn(name: str, pretrained: bool, **options: Any) -> Any:
    """Call `timm.create_model`, and raise `GroundingError` if it fails."""
    try:
        import timm
    except ImportError as error:
        raise GroundingError("The papers' recipes need timm: install it with `pip install timm`.") from error
    if not timm.is_model(name):
        raise GroundingError(f"timm has no model '{name}'.")
    clamp_hub_timeout()
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The type of a network error depends on the Hub client's HTTP library.
        raise GroundingError(f"timm's '{name}' could not be loaded ({type(error).__name__}).") from error


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Normalize (I, 3, H, W) uint8 pixels with ImageNet's mean and standard deviation."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=pixels.device)
    return (pixels / 255 - mean[:, None, None]) / std[:, None, None]


def _reject_closer(closer: bool) -> None:
    if closer:
        raise GroundingError("The option 'closer' needs a model with the OWL-ViT backbone.")


def _convert_to_tensor(image: Image.Image) -> Tensor:
    """Return (3, H, W) uint8."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
