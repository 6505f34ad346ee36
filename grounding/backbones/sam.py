"""SAM 2.1 (Ravi et al. 2024), which predicts a segmentation mask for a box prompt."""

import json
import logging
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Sam2Config, Sam2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from grounding.preprocessing.image import LazyImage
from grounding.storage.memory_cache import MemoryCache
from grounding.utils.hub import download_files, load_pretrained
from grounding.utils.timing import log_duration

REPOSITORY = "facebook/sam2.1-hiera-tiny"
REVISION = "de431c4043854a71d8101e17995dfe596bf101a5"
FILES = ("config.json", "model.safetensors")
MASK_THRESHOLD = 128
"""The zero point of a uint8 logit map. A pixel with at least this value is inside the mask."""

_LOGIT_SCALE = 4
"""The uint8 increment for one logit."""
_DECODER_BATCH_SIZE = 4
"""Small, because the mask decoder copies the image embedding for each box."""
_MAX_CACHED_LOGIT_MAPS = 512

type _Box = tuple[float, float, float, float]

_logger = logging.getLogger(__name__)


class Sam:
    """Thread-safe. Caches the last image's embedding and the logit maps of recent boxes."""

    def __init__(self, device: torch.device) -> None:
        directory = download_files(REPOSITORY, FILES, REVISION)
        # The checkpoint is the video model's, which contains the image model.
        video_config = json.loads((directory / "config.json").read_bytes())
        config = Sam2Config(**{key: video_config[key] for key in Sam2Config.sub_configs})
        self.model = load_pretrained(Sam2Model, directory, config=config).to(device).eval()
        self._image_size: int = video_config["image_size"]
        self._device = device
        self._embeddings = MemoryCache[str, list[Tensor]](1)
        self._logit_maps = MemoryCache[tuple[str, _Box], Image.Image](_MAX_CACHED_LOGIT_MAPS)
        self._inference_lock = threading.Lock()  # Bounds memory, and prevents encoding an image twice.

    def predict_logit_maps(self, image: LazyImage, boxes: Sequence[_Box]) -> dict[_Box, Image.Image]:
        """Return a 256 × 256 uint8 logit map of the whole image for each of `boxes`, which are in pixels."""
        keys = [(image.content_hash, box) for box in boxes]
        with self._inference_lock, torch.inference_mode():
            logit_maps = self._logit_maps.get_or_compute_many(
                keys, lambda missing_keys: self._decode_masks(image, [box for _, box in missing_keys])
            )
        return dict(zip(boxes, logit_maps, strict=True))

    def clear(self) -> None:
        self._embeddings.clear()
        self._logit_maps.clear()

    def _decode_masks(self, image: LazyImage, boxes: list[_Box]) -> Iterator[Image.Image]:
        embeddings = self._embeddings.get_or_compute(image.content_hash, lambda: self._encode(image))
        for batch in batched(boxes, _DECODER_BATCH_SIZE):
            prompts = torch.tensor(batch) / torch.tensor(image.size * 2) * self._image_size
            logits = self.model(
                image_embeddings=embeddings,
                input_boxes=prompts[None].to(self._device),
                multimask_output=False,
            ).pred_masks[0, :, 0]
            quantized = (logits * _LOGIT_SCALE + MASK_THRESHOLD).clamp(0, 255).byte()
            yield from map(Image.fromarray, quantized.cpu().numpy())

    def _encode(self, image: LazyImage) -> list[Tensor]:
        pixels = torch.tensor(np.asarray(image.resize((self._image_size, self._image_size)))) / 255
        pixels = (pixels - torch.tensor(IMAGENET_DEFAULT_MEAN)) / torch.tensor(IMAGENET_DEFAULT_STD)
        return self.model.get_image_embeddings(pixels.permute(2, 0, 1)[None].to(self._device))


@cache
def load_sam(device: torch.device) -> Sam:
    """Return the one instance for `device`. The first call downloads the weights if they are not cached."""
    with log_duration(_logger, "Loaded SAM '%s' on %s", REPOSITORY, device):
        return Sam(device)
