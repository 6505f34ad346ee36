"""OWL-ViT's towers in PyTorch, on transformers' modules. `int8.py` writes the same towers as ONNX graphs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import OwlViTForObjectDetection

from grounding.backbones.owlvit import ATTENTION_MAP_LAYERS, HEAD_DIM, PIXEL_MEAN, PIXEL_STD
from grounding.backbones.quantization.runtime import Tower
from grounding.utils.hub import load_pretrained


class VisionTower(nn.Module):
    """Takes flattened patches, so that grids of any aspect ratio have the same input shape."""

    def __init__(self, detector: OwlViTForObjectDetection) -> None:
        super().__init__()
        self.vit = detector.owlvit.vision_model
        self.norm = detector.layer_norm
        self.box_head, self.class_head = detector.box_head, detector.class_head
        # The patch convolution as a linear layer, with the pixel normalization folded into its weights.
        kernel = self.vit.embeddings.patch_embedding.weight.detach().permute(0, 2, 3, 1)
        mean, std = torch.tensor(PIXEL_MEAN), torch.tensor(PIXEL_STD)
        self.patch_embedding = nn.Linear(kernel[0].numel(), len(kernel))
        self.patch_embedding.weight = nn.Parameter((kernel / std).flatten(1))
        self.patch_embedding.bias = nn.Parameter((kernel * (0.5 - mean) / std).sum((1, 2, 3)))

    def forward(
        self, patches: Tensor, position_embeddings: Tensor, attention_row_count: Tensor
    ) -> tuple[Tensor, ...]:
        """Encode (B, N, 32·32·3) uint8 `patches` with (B, 1 + N, D) `position_embeddings`.

        Return the patch features, global features, box logits, class embeddings and logit biases (see
        `ImageEmbedding`), and the (B, R, N) attention of the first R patches, for `attention_row_count` [R].
        """
        tokens = self.patch_embedding(patches.to(position_embeddings.dtype) / 255 - 0.5)
        class_token = self.vit.embeddings.class_embedding.expand(len(tokens), 1, -1)
        tokens = self.vit.pre_layernorm(torch.cat([class_token, tokens], 1) + position_embeddings)
        row_count, attention_maps = int(attention_row_count), []
        layer: Any
        for index, layer in enumerate(self.vit.encoder.layers):
            normalized = layer.layer_norm1(tokens)
            if index in ATTENTION_MAP_LAYERS and row_count:
                queries = layer.self_attn.q_proj(normalized[:, 1 : 1 + row_count])
                attention_maps.append(_compute_mean_attention(queries, layer.self_attn.k_proj(normalized)))
            tokens = tokens + layer.self_attn(normalized)[0]
            tokens = tokens + layer.mlp(layer.layer_norm2(tokens))
        if attention_maps:
            attention = torch.stack(attention_maps).mean(0)
        else:
            attention = tokens.new_empty(len(tokens), 0, tokens.shape[1])
        tokens = self.vit.post_layernorm(tokens)
        features = self.norm(tokens[:, 1:] * tokens[:, :1])
        logit_scale = nn.functional.elu(self.class_head.logit_scale(features)) + 1
        class_embeddings = nn.functional.normalize(self.class_head.dense0(features), dim=-1) * logit_scale
        logit_bias = (self.class_head.logit_shift(features) * logit_scale).squeeze(-1)
        return (
            features,
            tokens[:, 0],
            self.box_head(features),
            class_embeddings,
            logit_bias,
            attention[..., 1:],
        )


class TextTower(nn.Module):
    """Takes token embeddings, so that the embedding table is in memory only once."""

    def __init__(self, detector: OwlViTForObjectDetection) -> None:
        super().__init__()
        text_model = detector.owlvit.text_model
        self.encoder, self.norm = text_model.encoder, text_model.final_layer_norm
        self.projection = detector.owlvit.text_projection

    def forward(self, tokens: Tensor, attention_mask: Tensor, end_indices: Tensor) -> tuple[Tensor]:
        """Return the (P, D) L2-normalized embeddings of the P texts of a `PackedSequence`.

        `tokens` is (1, T, D), token plus position embeddings. `attention_mask` is (1, 1, T, T).
        """
        states = self.encoder(inputs_embeds=tokens, attention_mask=attention_mask)[0][0, end_indices]
        return (nn.functional.normalize(self.projection(self.norm(states)), dim=-1),)


def load_torch_towers(directory: Path) -> tuple[VisionTower, TextTower]:
    detector = load_pretrained(OwlViTForObjectDetection, directory, attn_implementation="sdpa")
    vision, text = VisionTower(detector), TextTower(detector)
    return vision.eval().requires_grad_(False), text.eval().requires_grad_(False)


def wrap_module(module: nn.Module, device: torch.device, dtype: torch.dtype) -> Tower:
    """Move `module` to `device` and `dtype`. The wrapper takes tensors on any device and returns float32."""
    module.to(device, dtype)

    def run_module(*inputs: Tensor) -> list[Tensor]:
        inputs = tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs)
        return [output.float() for output in module(*inputs)]

    return run_module


def _compute_mean_attention(queries: Tensor, keys: Tensor) -> Tensor:
    """Map (B, R, D) `queries` and (B, T, D) `keys` to (B, R, T) attention weights, averaged over heads."""
    queries, keys = (x.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2).float() for x in (queries, keys))
    return (queries @ keys.mT / HEAD_DIM**0.5).softmax(-1).mean(1)
