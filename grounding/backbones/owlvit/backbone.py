"""OWL-ViT as a `Backbone`: each patch gives a feature, a box and a class embedding.

The towers run in ONNX Runtime at int8 (`int8.py`), or in PyTorch at float16 or float32 (`towers.py`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from grounding.backbones.base import ImageEmbedding, Tokens, make_grid_boxes
from grounding.backbones.color_samples import is_blank, is_grayscale, sample_colors
from grounding.backbones.owlvit import FILES, GRID, PATCH_SIZE, PUBLISHED_GRID, REPOSITORY, REVISION
from grounding.backbones.owlvit.tokenizer import (
    END_TOKEN_ID,
    START_TOKEN_ID,
    PackedSequence,
    load_tokenizer,
    pack_sequences,
)
from grounding.backbones.quantization.runtime import Tower, create_session, get_or_convert_model
from grounding.errors import GroundingError
from grounding.preprocessing.image import LazyImage
from grounding.preprocessing.tiling import (
    FULL_WINDOW,
    Window,
    compute_keep_mask,
    compute_windows,
    crop_windows,
    is_elongated,
)
from grounding.utils.boxes import cxcywh_to_xyxy
from grounding.utils.hub import download_files

INT8_CACHE_NAME = f"owlvit-{REVISION[:8]}-int8-2"
"""Increment the final number with any change to the conversion or to the calibration statistics."""

_MAX_PHRASE_TOKENS = 16
_GPU_BATCH_SIZE = 32


class _GridLayout(NamedTuple):
    position_embeddings: Tensor
    """(1 + N, patch_dim)"""
    box_bias: Tensor
    """(N, 4) the logits of each patch's prior (cx, cy, w, h)."""
    patch_boxes: Tensor
    """(N, 4)"""


class OwlViT:
    patch_dim = 768
    text_dim = 512

    def __init__(
        self,
        device: torch.device,
        use_published_grid: bool = False,
        precision: Literal["int8", "float16", "float32"] | None = None,
    ) -> None:
        """`use_published_grid` runs at the paper's 768 px, without tiling.

        The default `precision` is int8 on a CPU, and float16 on other devices.
        """
        self.device, self._use_published_grid = device, use_published_grid
        directory = download_checkpoint()
        try:
            with safe_open(directory / "model.safetensors", "pt") as weights:
                text, vision = "owlvit.text_model.embeddings", "owlvit.vision_model.embeddings"
                self._token_embeddings = weights.get_tensor(f"{text}.token_embedding.weight")
                self._text_position_embeddings = weights.get_tensor(f"{text}.position_embedding.weight")
                self._patch_position_embeddings = weights.get_tensor(f"{vision}.position_embedding.weight")
        except SafetensorError as error:
            raise GroundingError(
                f"The backbone in '{directory}' is damaged: delete that directory."
            ) from error
        self._tokenizer = load_tokenizer(directory)
        self._get_grid_layout = cache(self._compute_grid_layout)
        precision = precision or ("int8" if device.type == "cpu" else "float16")
        self.vision_tower, self.text_tower = _load_towers(directory, device, precision)
        columns, rows = PUBLISHED_GRID if use_published_grid else GRID
        # Checkpoints store this string, so its wording is fixed.
        self.identity = f"{REPOSITORY}@{REVISION} {columns * rows} cells {precision}"

    @torch.no_grad()
    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        windows_per_image = [self._compute_windows(image, closer) for image in images]
        crops = [
            crop
            for image, windows in zip(images, windows_per_image, strict=True)
            for crop in crop_windows(image, windows)
        ]
        embeddings = (embedding for embedding, _ in self._encode_crops(crops, output_attention=False))
        return [
            _merge_embeddings([next(embeddings) for _ in windows], windows) for windows in windows_per_image
        ]

    @torch.no_grad()
    def compute_attention(self, image: LazyImage, closer: bool = False) -> list[Tensor]:
        """Return each window's attention weights, averaged over all heads of `ATTENTION_MAP_LAYERS`."""
        windows = self._compute_windows(image, closer)
        outputs = self._encode_crops(crop_windows(image, windows), output_attention=True)
        attention_maps = []
        for (embedding, attention), window in zip(outputs, windows, strict=True):
            keep_mask = compute_keep_mask(embedding.boxes, window)
            attention_maps.append(attention[keep_mask][:, keep_mask].cpu())
        return attention_maps

    @torch.no_grad()
    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        """Embed the first 14 tokens of each text. The models' own text encoders read all tokens."""
        sequences = [
            (START_TOKEN_ID, *self.tokenize(text).ids[: _MAX_PHRASE_TOKENS - 2], END_TOKEN_ID)
            for text in texts
        ]
        row_by_sequence = {sequence: row for row, sequence in enumerate(sorted(set(sequences)))}
        embeddings = torch.cat(
            [self._embed_packed(packed) for packed in pack_sequences(list(row_by_sequence))]
        )
        return embeddings[[row_by_sequence[sequence] for sequence in sequences]]

    def tokenize(self, text: str) -> Tokens:
        encoding = self._tokenizer.encode(text)
        return Tokens(encoding.ids, encoding.offsets)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self._token_embeddings[ids]

    def _embed_packed(self, packed: PackedSequence) -> Tensor:
        tokens = (
            self._token_embeddings[packed.token_ids] + self._text_position_embeddings[packed.position_ids]
        )
        attention_mask = torch.from_numpy(packed.attention_mask)
        return self.text_tower(tokens[None], attention_mask[None, None], torch.tensor(packed.end_indices))[0]

    def _compute_windows(self, image: LazyImage, closer: bool) -> list[Window]:
        return [FULL_WINDOW] if self._use_published_grid else compute_windows(image.size, closer)

    def _encode_crops(
        self, crops: list[LazyImage], output_attention: bool
    ) -> Iterator[tuple[ImageEmbedding, Tensor]]:
        """Yield each crop's embedding and (N, N) attention, which is (0, N) without `output_attention`."""
        # At int8, the images of a batch would share their activation scales.
        for batch in batched(crops, 1 if self.device.type == "cpu" else _GPU_BATCH_SIZE):
            yield from zip(*self._encode_batch(batch, output_attention), strict=True)

    def _encode_batch(
        self, images: Sequence[LazyImage], output_attention: bool
    ) -> tuple[list[ImageEmbedding], Tensor]:
        grids = [self._choose_grid(image.size) for image in images]
        layouts = [self._get_grid_layout(*grid) for grid in grids]
        pixel_arrays = [
            np.array(image.resize((columns * PATCH_SIZE, rows * PATCH_SIZE)))
            for image, (columns, rows) in zip(images, grids, strict=True)
        ]
        patches = torch.stack([_split_into_patches(pixels) for pixels in pixel_arrays])
        position_embeddings = torch.stack([layout.position_embeddings for layout in layouts])
        attention_row_count = torch.tensor([patches.shape[1] if output_attention else 0])
        patch_features, global_features, box_logits, class_embeddings, logit_bias, attention = (
            self.vision_tower(patches, position_embeddings, attention_row_count)
        )
        embeddings = []
        for index, (image, pixels, layout) in enumerate(zip(images, pixel_arrays, layouts, strict=True)):
            boxes = cxcywh_to_xyxy((box_logits[index] + layout.box_bias).sigmoid()).clamp(0, 1)
            color_samples = sample_colors(pixels, boxes)
            embeddings.append(
                ImageEmbedding(
                    patch_features=patch_features[index].half(),
                    boxes=boxes,
                    patch_boxes=layout.patch_boxes,
                    global_feature=global_features[index],
                    class_embeddings=class_embeddings[index].half(),
                    logit_bias=logit_bias[index],
                    image_size=image.size,
                    color_samples=color_samples,
                    is_grayscale=is_grayscale(color_samples),
                    is_blank=is_blank(pixels),
                )
            )
        return embeddings, attention

    def _choose_grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return (columns, rows). Ordinary aspect ratios are stretched to a square, as in pretraining."""
        if self._use_published_grid:
            return PUBLISHED_GRID
        if not is_elongated(image_size):
            return GRID
        width, height = image_size
        return (25, 16) if width > height else (16, 25)

    def _compute_grid_layout(self, columns: int, rows: int) -> _GridLayout:
        class_position, patch_positions = self._patch_position_embeddings.tensor_split([1])
        published_map = patch_positions.T.reshape(1, -1, *PUBLISHED_GRID)
        interpolated = nn.functional.interpolate(published_map, (rows, columns), mode="bicubic")
        position_embeddings = torch.cat([class_position, interpolated[0].flatten(1).T])
        patch_boxes = make_grid_boxes(columns, rows)
        # OWL-ViT centers its prior box on the patch's lower right corner.
        prior = torch.cat([patch_boxes[:, 2:], patch_boxes[:, 2:] - patch_boxes[:, :2]], 1)
        box_bias = torch.log(prior + 1e-4) - torch.log1p(1e-4 - prior)
        return _GridLayout(
            *(tensor.to(self.device) for tensor in (position_embeddings, box_bias, patch_boxes))
        )


def download_checkpoint() -> Path:
    """Return the directory of the published checkpoint, which is downloaded if it is not cached."""
    return download_files(REPOSITORY, FILES, REVISION)


def _load_towers(directory: Path, device: torch.device, precision: str) -> tuple[Tower, Tower]:
    """Return the vision and the text tower. At int8, the vision tower's batch size is 1."""
    if precision == "int8":
        return _load_int8_tower(directory, "vision"), _load_int8_tower(directory, "text")
    from grounding.backbones.owlvit.towers import load_torch_towers, wrap_module  # Imports transformers.

    vision, text = load_torch_towers(directory)
    dtype = getattr(torch, precision)
    return wrap_module(vision, device, dtype), wrap_module(text, device, dtype)


def _load_int8_tower(directory: Path, tower_name: str) -> Tower:
    def convert_model() -> bytes:
        from grounding.backbones.owlvit.int8 import convert_tower  # Only a cache miss imports onnx.

        return convert_tower(directory, tower_name)

    return create_session(get_or_convert_model(INT8_CACHE_NAME, tower_name, convert_model))


def _split_into_patches(pixels: np.ndarray) -> Tensor:
    """Map (H, W, 3) to (N, PATCH_SIZE² · 3), in row-major order."""
    rows, columns = (side // PATCH_SIZE for side in pixels.shape[:2])
    patches = torch.from_numpy(pixels).view(rows, PATCH_SIZE, columns, -1).transpose(1, 2)
    return patches.reshape(rows * columns, -1)


def _merge_embeddings(embeddings: Sequence[ImageEmbedding], windows: Sequence[Window]) -> ImageEmbedding:
    """Concatenate the kept patches of all windows, in the coordinates of the first: the whole image."""
    if len(embeddings) == 1:
        return embeddings[0]
    window_fields = []
    for embedding, window in zip(embeddings, windows, strict=True):
        corners = embedding.boxes.new_tensor(window)
        origin, extent = corners[:2].repeat(2), (corners[2:] - corners[:2]).repeat(2)
        assert embedding.color_samples is not None
        fields = {
            "patch_features": embedding.patch_features,
            "boxes": (origin + embedding.boxes * extent).clamp(max=1),
            "patch_boxes": origin + embedding.patch_boxes * extent,
            "class_embeddings": embedding.class_embeddings,
            "logit_bias": embedding.logit_bias,
            "color_samples": embedding.color_samples,
        }
        keep_mask = compute_keep_mask(embedding.boxes, window)
        window_fields.append({name: values[keep_mask] for name, values in fields.items()})
    merged: dict[str, Any] = {
        name: torch.cat([fields[name] for fields in window_fields]) for name in window_fields[0]
    }
    return replace(
        embeddings[0],
        **merged,
        is_grayscale=all(embedding.is_grayscale for embedding in embeddings),
        is_blank=all(embedding.is_blank for embedding in embeddings),
    )
