"""The baseline of `speed.py`: transformers' OWL-ViT as published, at 768 px.

On a CPU it runs in float32. On a GPU it runs in float16, as grounding does, and resizes images on the GPU.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import (
    OwlViTForObjectDetection,
    OwlViTProcessor,
    Sam2ImageProcessor,
    Sam2Processor,
    pipeline,
)

from grounding.backbones.owlvit import REPOSITORY
from grounding.backbones.sam import load_sam
from grounding.preprocessing.tiling import compute_windows
from grounding.utils.boxes import cxcywh_to_xyxy
from grounding.utils.hub import clamp_hub_timeout, load_pretrained

COLD_START_SCRIPT = f"""
import sys, torch
from PIL import Image
from transformers import OwlViTForObjectDetection, OwlViTProcessor
processor = OwlViTProcessor.from_pretrained("{REPOSITORY}", local_files_only=True)
model = OwlViTForObjectDetection.from_pretrained("{REPOSITORY}", local_files_only=True).to(sys.argv[2])
with torch.inference_mode():
    inputs = processor(text=[["a man"]], images=Image.open(sys.argv[1]), return_tensors="pt")
    print(model(**inputs.to(sys.argv[2])).logits.argmax())
"""
"""Makes one prediction in a new process. Its arguments are an image path and a device."""


class Peer:
    """Runs all phrases of a request in one forward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._dtype = device, torch.float32 if device.type == "cpu" else torch.float16
        clamp_hub_timeout()
        self._processor = OwlViTProcessor.from_pretrained(REPOSITORY)
        self._model = load_pretrained(OwlViTForObjectDetection, REPOSITORY).to(device, self._dtype)

    @torch.inference_mode()
    def ground_phrases(self, path: Path, phrases: list[str]) -> list[list[float]]:
        """Return each phrase's top box, as normalized (cx, cy, w, h)."""
        outputs = self._run_model(path, phrases)
        return outputs.pred_boxes[0, outputs.logits[0].argmax(0)].tolist()

    @torch.inference_mode()
    def ground_on_cached_image(self, phrases: list[str]) -> list[list[float]]:
        """Like `ground_phrases`, on the features of the last image."""
        tokens = self._processor(text=phrases, truncation=True, return_tensors="pt").to(self._device)
        queries = self._model.owlvit.text_projection(self._model.owlvit.text_model(**tokens).pooler_output)
        logits, _ = self._model.class_predictor(self._patch_features, queries[None])
        return self._boxes[logits[0].argmax(0)].tolist()

    @torch.inference_mode()
    def ground_with_tiles(self, path: Path, phrases: list[str]) -> list[list[float]]:
        """Encode the same windows as `closer`, and the phrases only once."""
        image = Image.open(path).convert("RGB")
        windows = torch.tensor(compute_windows(image.size, closer=True)) * torch.tensor(image.size * 2)
        crops = [image.crop(window) for window in windows.tolist()]
        feature_maps = self._model.image_embedder(self._preprocess_images(crops))[0]
        patch_features = feature_maps.flatten(1, 2)
        self._patch_features = patch_features.flatten(0, 1)[None]
        self._boxes = self._model.box_predictor(patch_features, feature_maps).flatten(0, 1)
        return self.ground_on_cached_image(phrases)

    @torch.inference_mode()
    def detect_classes(self, path: Path, class_names: list[str]) -> list[list[float]]:
        outputs = self._run_model(path, [f"a {name}" for name in class_names])
        return self._processor.post_process_grounded_object_detection(outputs)[0]["boxes"].tolist()

    @torch.inference_mode()
    def predict_masks(self, path: Path, phrases: list[str]) -> Tensor:
        """Run the same SAM as grounding, through transformers' processor."""
        image, processor = Image.open(path).convert("RGB"), Sam2Processor(Sam2ImageProcessor())
        boxes = cxcywh_to_xyxy(
            torch.tensor(self.ground_phrases(path, phrases)) * torch.tensor(image.size * 2)
        )
        inputs = processor(images=image, input_boxes=[boxes.tolist()], return_tensors="pt").to(self._device)
        logits = load_sam(self._device).model(**inputs, multimask_output=False).pred_masks
        return processor.post_process_masks(logits.cpu(), inputs["original_sizes"])[0]

    @cached_property
    def pipeline(self) -> Any:
        """transformers' pipeline, which encodes the image again for each phrase."""
        return pipeline(
            "zero-shot-object-detection",
            self._model,
            device=self._device,
            tokenizer=self._processor.tokenizer,
            image_processor=self._processor.image_processor,
        )

    def _run_model(self, path: Path, phrases: list[str]) -> Any:
        image = Image.open(path).convert("RGB")
        tokens = self._processor(text=[phrases], truncation=True, return_tensors="pt").to(self._device)
        outputs = self._model(**tokens, pixel_values=self._preprocess_images([image]))
        self._patch_features, self._boxes = outputs.image_embeds.flatten(1, 2), outputs.pred_boxes[0]
        return outputs

    def _preprocess_images(self, images: list[Image.Image]) -> Tensor:
        inputs = self._processor.image_processor(images, device=self._device, return_tensors="pt")
        return inputs.pixel_values.to(self._dtype)
