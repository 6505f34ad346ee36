"""Writes OWL-ViT's towers as int8 ONNX graphs, directly from the published weights.

The graphs have the same inputs and outputs as the modules in `towers.py`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

from grounding.backbones.owlvit import (
    ATTENTION_MAP_LAYERS,
    HEAD_DIM,
    LAYER_COUNT,
    PATCH_COUNT,
    PATCH_SIZE,
    PIXEL_MEAN,
    PIXEL_STD,
)
from grounding.backbones.quantization.graph import (
    OMITTED,
    GraphBuilder,
    add_attention,
    add_float_linear,
    add_layer_norm,
    add_patch_embedding,
    add_per_tensor_linear,
    add_per_tensor_linears,
    add_per_token_linear,
    add_symmetric_per_token_linear,
)
from grounding.backbones.quantization.smoothquant import (
    ActivationStats,
    Affine,
    SmoothedLayer,
    TowerWeights,
    smooth_layer,
)

CALIBRATION_STATS_PATH = Path(__file__).with_name("calibration_stats.safetensors")
"""The activation statistics that `tools/calibrate_quantization.py` writes."""
HEAD_INPUT_STATS_NAME = "cells"
"""The stored name of the patch features' statistics."""

_QUICK_GELU_ALPHA = 1.702
"""CLIP's activation is silu(alpha * x) / alpha."""
_VISION_TOKEN_COUNT = 1 + PATCH_COUNT
_SLICE_END = [2**31]


def convert_tower(directory: Path, tower_name: str) -> bytes:
    """Return the serialized "vision" or "text" tower of the checkpoint in `directory`."""
    build_tower = {"vision": _build_vision_tower, "text": _build_text_tower}[tower_name]
    with safe_open(directory / "model.safetensors", "numpy") as checkpoint:
        return build_tower(TowerWeights(checkpoint, load_file(CALIBRATION_STATS_PATH), tower_name))


def _build_vision_tower(weights: TowerWeights) -> bytes:
    """Activations use dynamic per-tensor quantization, so the batch size is 1."""
    prefix = "owlvit.vision_model"
    graph = GraphBuilder()
    class_token = weights.get_tensor(f"{prefix}.embeddings.class_embedding")
    patches = graph.add_input("patches", np.uint8, 1, PATCH_COUNT, PATCH_SIZE * PATCH_SIZE * 3)
    position_embeddings = graph.add_input("positions", np.float32, 1, _VISION_TOKEN_COUNT, len(class_token))
    attention_row_count = graph.add_input("watched", np.int64, 1)
    attention_row_end = graph.add_node("Add", attention_row_count, 1)

    kernel = weights.get_tensor(f"{prefix}.embeddings.patch_embedding.weight")
    tokens = add_patch_embedding(graph, patches, kernel, PIXEL_MEAN, PIXEL_STD)
    tokens = graph.add_node("Concat", class_token[None, None], tokens, axis=1)
    tokens = graph.add_node("Add", tokens, position_embeddings)
    tokens = add_layer_norm(graph, tokens, weights.get_affine(f"{prefix}.pre_layernorm"))
    attention_maps = []
    for index in range(LAYER_COUNT):
        layer = _load_layer(weights, prefix, index)
        query_stats, key_stats = (weights.get_stats(f"{index}.{name}.out") for name in ("q_proj", "k_proj"))
        normalized = add_layer_norm(graph, tokens, layer.attention_norm)
        attended, attention = add_attention(
            graph, normalized, layer, query_stats, key_stats, _VISION_TOKEN_COUNT, HEAD_DIM
        )
        tokens = graph.add_node("Add", tokens, attended)
        normalized = add_layer_norm(graph, tokens, layer.mlp_norm)
        tokens = graph.add_node("Add", tokens, _add_vision_mlp(graph, normalized, layer))
        if index in ATTENTION_MAP_LAYERS:
            rows = graph.add_node("Slice", attention, [1], attention_row_end, [2])
            attention_maps.append(graph.add_node("ReduceMean", rows, [1], keepdims=0))
    attention = graph.add_node("Mean", *attention_maps)
    attention = graph.add_node("Slice", attention, [1], [_VISION_TOKEN_COUNT], [2])
    tokens = add_layer_norm(graph, tokens, weights.get_affine(f"{prefix}.post_layernorm"))
    return graph.serialize([*_add_detection_heads(graph, tokens, weights), attention])


def _add_vision_mlp(graph: GraphBuilder, x: str, layer: SmoothedLayer) -> str:
    factors = layer.hidden_stats.compute_smoothing_factors(layer.fc2)
    hidden = graph.add_node("QuickGelu", add_per_tensor_linear(graph, x, layer.fc1), alpha=1.0)
    hidden = graph.add_node("Mul", hidden, 1 / factors)
    fc2 = Affine(layer.fc2.weight * factors, layer.fc2.bias)
    return add_per_tensor_linear(graph, hidden, fc2, layer.hidden_stats.mean / factors)


def _add_detection_heads(graph: GraphBuilder, tokens: str, weights: TowerWeights) -> list[str]:
    """Return the patch features, global feature, box logits, class embeddings and logit biases."""
    class_token, features = graph.add_multi_output_node(2, "Split", tokens, [1, PATCH_COUNT], axis=1)
    features = graph.add_node("Mul", features, class_token)
    features = add_layer_norm(graph, features, weights.get_affine("layer_norm"))

    # The first layer of each head is quantized, and the later layers are float32.
    first_layers = [weights.get_affine(name) for name in ("box_head.dense0", "class_head.dense0")]
    stats = weights.get_stats(HEAD_INPUT_STATS_NAME)
    factors = stats.compute_smoothing_factors(first_layers[0])
    smoothed = graph.add_node("Mul", graph.add_node("Sub", features, stats.mean), 1 / factors)
    box_logits, class_embeddings = add_per_tensor_linears(
        graph, smoothed, [layer.smooth_input(stats.mean, factors) for layer in first_layers]
    )
    for name in ("box_head.dense1", "box_head.dense2"):
        box_logits = add_float_linear(graph, graph.add_node("Gelu", box_logits), weights.get_affine(name))

    logit_scale = add_float_linear(graph, features, weights.get_affine("class_head.logit_scale"))
    logit_scale = graph.add_node("Add", graph.add_node("Elu", logit_scale), 1.0)
    class_embeddings = graph.add_node("Mul", graph.add_node("LpNormalization", class_embeddings), logit_scale)
    logit_shift = add_float_linear(graph, features, weights.get_affine("class_head.logit_shift"))
    logit_bias = graph.add_node("Mul", logit_shift, logit_scale)
    global_feature = graph.add_node("Squeeze", class_token, [1])
    return [
        features,
        global_feature,
        box_logits,
        class_embeddings,
        graph.add_node("Squeeze", logit_bias, [2]),
    ]


def _build_text_tower(weights: TowerWeights) -> bytes:
    """Activations use per-token quantization, so a text's embedding does not depend on the other texts.

    The start token has outlier activations and never changes, so its keys and values are constants.
    """
    prefix = "owlvit.text_model"
    graph = GraphBuilder()
    projection = weights.get_tensor("owlvit.text_projection.weight").T
    tokens = graph.add_input("tokens", np.float32, 1, "tokens", len(projection))
    mask = graph.add_input("mask", np.float32, 1, 1, "tokens", "tokens")
    # Drop the start token from the queries.
    end_indices = graph.add_node("Sub", graph.add_input("ends", np.int64, "texts"), 1)
    tokens = graph.add_node("Slice", tokens, [1], _SLICE_END, [1])
    mask = graph.add_node("Slice", mask, [1], _SLICE_END, [2])
    for index in range(LAYER_COUNT):
        layer = _load_layer(weights, prefix, index)
        start_key, start_value = (
            weights.get_calibration_tensor(f"{index}.{name}.first")[None, None]
            for name in ("k_proj", "v_proj")
        )
        normalized = add_layer_norm(graph, tokens, layer.attention_norm)
        attended = _add_text_attention(graph, normalized, mask, layer, start_key, start_value)
        if index == LAYER_COUNT - 1:  # Only the end tokens are read from the last layer.
            tokens = graph.add_node("Gather", tokens, end_indices, axis=1)
            attended = graph.add_node("Gather", attended, end_indices, axis=1)
        tokens = graph.add_node(
            "Add", tokens, add_symmetric_per_token_linear(graph, attended, layer.out_proj)
        )
        normalized = add_layer_norm(graph, tokens, layer.mlp_norm)
        tokens = graph.add_node("Add", tokens, _add_text_mlp(graph, normalized, layer))
    states = add_layer_norm(graph, tokens, weights.get_affine(f"{prefix}.final_layer_norm"))
    embeddings = graph.add_node("MatMul", graph.add_node("Squeeze", states, [0]), projection)
    return graph.serialize([graph.add_node("LpNormalization", embeddings)])


def _add_text_attention(
    graph: GraphBuilder,
    x: str,
    mask: str,
    layer: SmoothedLayer,
    start_key: np.ndarray,
    start_value: np.ndarray,
) -> str:
    """Return the attention output before `out_proj`. The attention itself is float32."""
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    qkv_proj = Affine(
        np.concatenate([projection.weight for projection in projections]),
        np.concatenate([projection.bias for projection in projections]),
    )
    qkv = add_symmetric_per_token_linear(graph, x, qkv_proj)
    query, key, value = graph.add_multi_output_node(3, "Split", qkv, num_outputs=3, axis=2)
    key = graph.add_node("Concat", start_key, key, axis=1)
    value = graph.add_node("Concat", (start_value - layer.value_mean) / layer.value_factors, value, axis=1)
    head_count = start_key.shape[-1] // HEAD_DIM
    return graph.add_node(
        "MultiHeadAttention", query, key, value, OMITTED, OMITTED, mask, num_heads=head_count
    )


def _add_text_mlp(graph: GraphBuilder, x: str, layer: SmoothedLayer) -> str:
    hidden = graph.add_node("QuickGelu", add_symmetric_per_token_linear(graph, x, layer.fc1), alpha=1.0)
    # SiLU's minimum is -0.28, which a zero point of 32 covers for any peak of at least 2.
    peaks = graph.add_node("Max", graph.add_node("ReduceMax", hidden, [-1]), 2.0)
    return add_per_token_linear(graph, hidden, peaks, 32, layer.fc2, layer.hidden_stats.mean)


def _load_layer(weights: TowerWeights, prefix: str, index: int) -> SmoothedLayer:
    """Return a smoothed layer with QuickGELU's factor folded into the MLP, whose activation becomes SiLU."""
    layer = smooth_layer(weights, prefix, index)
    mean, peak = layer.hidden_stats
    return replace(
        layer,
        fc1=layer.fc1.smooth_output(0, 1 / _QUICK_GELU_ALPHA),
        fc2=Affine(layer.fc2.weight / _QUICK_GELU_ALPHA, layer.fc2.bias),
        hidden_stats=ActivationStats(mean * _QUICK_GELU_ALPHA, peak * _QUICK_GELU_ALPHA),
    )
