"""An ONNX graph builder, and the quantized layers of a transformer as subgraphs.

A `str` names a value of the graph. Each `add_*` function appends nodes, and returns their output's name.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from grounding.backbones.quantization.smoothquant import (
    ActivationStats,
    Affine,
    SmoothedLayer,
    compute_weight_scales,
)

OMITTED = ""
"""An optional input that is not given."""

_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MultiHeadAttention", "QuickGelu"}


class GraphBuilder:
    """A node input that is not a `str` becomes an initializer."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []

    def add_input(self, name: str, dtype: type, *shape: int | str) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_multi_output_node(1, operator, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, output_count: int, operator: str, /, *inputs: Any, **attributes: Any
    ) -> list[str]:
        name = f"{operator}-{len(self._nodes)}"
        domain = _CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else ""
        input_names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        output_names = [f"{name}-{index}" for index in range(output_count)]
        self._nodes.append(
            helper.make_node(operator, input_names, output_names, name, domain=domain, **attributes)
        )
        return output_names

    def serialize(self, output_names: Sequence[str]) -> bytes:
        """Return the content of an ONNX file with these float32 outputs."""
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
        graph = helper.make_graph(self._nodes, "tower", self._inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB_DOMAIN, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()

    def _add_initializer(self, value: Any) -> str:
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        name = f"constant-{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(array, name))
        return name


def add_layer_norm(graph: GraphBuilder, x: str, norm: Affine) -> str:
    return graph.add_node("LayerNormalization", x, norm.weight, norm.bias)


def add_float_linear(graph: GraphBuilder, x: str, linear: Affine) -> str:
    return graph.add_node("Add", graph.add_node("MatMul", x, linear.weight.T), linear.bias)


def add_per_tensor_linear(
    graph: GraphBuilder, x: str, linear: Affine, input_mean: np.ndarray | None = None
) -> str:
    """Add an int8 linear layer whose input uses dynamic per-tensor uint8 quantization."""
    weight, weight_scales, bias = linear.quantize_weights(input_mean)
    return graph.add_node("DynamicQuantizeMatMul", x, weight, weight_scales, OMITTED, bias)


def add_per_tensor_linears(graph: GraphBuilder, x: str, linears: Sequence[Affine]) -> list[str]:
    """Add the equivalent of `add_per_tensor_linear` for each of `linears`, with `x` quantized only once."""
    quantized, scale, zero_point = graph.add_multi_output_node(3, "DynamicQuantizeLinear", x)
    return [
        graph.add_node(
            "MatMulIntegerToFloat", quantized, weight, scale, weight_scales, zero_point, OMITTED, bias
        )
        for weight, weight_scales, bias in map(Affine.quantize_weights, linears)
    ]


def add_per_token_linear(
    graph: GraphBuilder,
    x: str,
    peaks: str,
    zero_point: int,
    linear: Affine,
    input_mean: np.ndarray | None = None,
) -> str:
    """Add an int8 linear layer whose input is quantized per token: 0 to `zero_point`, its peak to 255."""
    weight, weight_scales, bias = linear.quantize_weights(input_mean)
    scale, uint8_zero_point = 1 / (255 - zero_point), np.uint8(zero_point)
    quantized = graph.add_node("QuantizeLinear", graph.add_node("Div", x, peaks), scale, uint8_zero_point)
    product = graph.add_node(
        "MatMulIntegerToFloat", quantized, weight, scale, weight_scales, uint8_zero_point
    )
    return graph.add_node("Add", graph.add_node("Mul", product, peaks), bias)


def add_symmetric_per_token_linear(graph: GraphBuilder, x: str, linear: Affine) -> str:
    """Add `add_per_token_linear` for a centered input, whose peak is each token's maximum magnitude."""
    peaks = graph.add_node("ReduceMax", graph.add_node("Abs", x), [-1])
    return add_per_token_linear(graph, x, peaks, 128, linear)


def add_patch_embedding(
    graph: GraphBuilder,
    patches: str,
    kernel: np.ndarray,
    pixel_mean: Sequence[float],
    pixel_std: Sequence[float],
) -> str:
    """Add the (D, 3, S, S) convolution `kernel` as an int8 linear layer on (1, N, S·S·3) raw uint8 `patches`.

    Each weight's rounding error is diffused to the weight of the next pixel, whose value is usually similar.
    """
    dim = len(kernel)
    kernel = kernel.transpose(0, 2, 3, 1).reshape(dim, -1, 3) / pixel_std / 255
    scales = compute_weight_scales(kernel.reshape(dim, -1), 126)
    quantized = np.diff(np.round(kernel.cumsum(1) / scales[:, None, None]), axis=1, prepend=0)
    weight = quantized.reshape(dim, -1).astype(np.int8).T
    bias = kernel.sum(1) @ (128 - 255 * np.array(pixel_mean))
    return graph.add_node("MatMulIntegerToFloat", patches, weight, 1.0, scales, np.uint8(128), OMITTED, bias)


def add_attention(
    graph: GraphBuilder,
    x: str,
    layer: SmoothedLayer,
    query_stats: ActivationStats,
    key_stats: ActivationStats,
    token_count: int,
    head_dim: int,
) -> tuple[str, str]:
    """Add unmasked self-attention on (1, T, D) `x`, with int8 projections and an int8 query-key product.

    Return the output of `out_proj`, and the (1, heads, T, T) attention weights.
    """

    def split_heads(values: str, *permutation: int) -> str:
        heads = graph.add_node("Reshape", values, [1, token_count, -1, head_dim])
        return graph.add_node("Transpose", heads, perm=permutation)

    # Equalize the ranges of each channel's query and key, and of all heads. The keys' mean is subtracted,
    # as softmax is invariant to it.
    query_peak = np.abs(query_stats.mean) + query_stats.peak
    query_key_ratio = np.sqrt(query_peak / key_stats.peak)
    head_factors = np.sqrt(query_peak * key_stats.peak).reshape(-1, head_dim).max(1)
    factors = head_factors.repeat(head_dim)
    q_proj = layer.q_proj.smooth_output(0, factors * query_key_ratio)
    k_proj = layer.k_proj.smooth_output(key_stats.mean, factors / query_key_ratio)
    query, key, value = add_per_tensor_linears(graph, x, [q_proj, k_proj, layer.v_proj])

    query, query_scale, query_zero_point = graph.add_multi_output_node(3, "DynamicQuantizeLinear", query)
    key_peak = graph.add_node("ReduceMax", graph.add_node("Abs", key), keepdims=0)
    key_scale = graph.add_node("Div", key_peak, 64.0)  # For the reason in `compute_weight_scales`.
    key = graph.add_node("QuantizeLinear", key, key_scale, np.int8(0))
    logit_scales = np.tile(head_factors[:, None, None] ** 2 / head_dim**0.5, (1, 1, 1, token_count))
    key_scales = graph.add_node("Mul", key_scale, logit_scales)
    query, key = split_heads(query, 0, 2, 1, 3), split_heads(key, 0, 2, 3, 1)
    logits = graph.add_node("MatMulIntegerToFloat", query, key, query_scale, key_scales, query_zero_point)
    attention = graph.add_node("Softmax", logits)

    # This product is float32, as most attention weights are too small for 8 bits.
    attended = graph.add_node("MatMul", attention, split_heads(value, 0, 2, 1, 3))
    attended = graph.add_node("Transpose", attended, perm=(0, 2, 1, 3))
    attended = graph.add_node("Reshape", attended, [1, token_count, -1])
    return add_per_tensor_linear(graph, attended, layer.out_proj), attention
