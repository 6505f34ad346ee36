"""SmoothQuant (Xiao et al. 2023) and per-channel int8 weight quantization, in NumPy.

Each activation is centered and its channels are divided by smoothing factors. The layers on both sides
absorb the difference, so the network computes the same function with ranges that 8 bits can resolve.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class QuantizedLinear(NamedTuple):
    weight: np.ndarray
    """(in, out) int8"""
    scales: np.ndarray
    """(out,)"""
    bias: np.ndarray
    """(out,)"""


@dataclass(frozen=True)
class Affine:
    """The parameters of y = weight @ x + bias. `weight` is (out, in), or (out,) for a layer norm."""

    weight: np.ndarray
    bias: np.ndarray

    def smooth_output(self, mean: np.ndarray | float, factors: np.ndarray | float) -> "Affine":
        """Return the layer that outputs (y - mean) / factors instead of y."""
        return Affine((self.weight.T / factors).T, (self.bias - mean) / factors)

    def smooth_input(self, mean: np.ndarray, factors: np.ndarray) -> "Affine":
        """Return the layer that takes (x - mean) / factors instead of x."""
        return Affine(self.weight * factors, self.bias + self.weight @ mean)

    def quantize_weights(self, input_mean: np.ndarray | None = None) -> QuantizedLinear:
        """Quantize per output channel. The bias corrects the rounding error at `input_mean`, if given."""
        scales = compute_weight_scales(self.weight, 127)
        quantized = np.round(self.weight / scales[:, None])
        bias = self.bias
        if input_mean is not None:
            bias = bias + self.weight @ input_mean - scales * (quantized @ input_mean)
        return QuantizedLinear(quantized.astype(np.int8).T, scales, bias)


class ActivationStats(NamedTuple):
    """The calibration statistics of each channel of an activation."""

    mean: np.ndarray
    peak: np.ndarray
    """The typical maximum absolute deviation from `mean` within one input."""

    def compute_smoothing_factors(self, *consumers: Affine) -> np.ndarray:
        """Return per-channel divisors that balance the activation's range with the `consumers`' weights."""
        weight = np.concatenate([consumer.weight for consumer in consumers])
        if len(consumers) > 1:
            weight = weight / np.abs(weight).max(1, keepdims=True)
        mean_square = np.square(weight).mean(0)
        weight_rms = np.sqrt(mean_square) + 1e-6
        min_peak = np.median(self.peak) / 2
        peak = np.maximum(self.peak, min_peak)
        ratios = peak / weight_rms
        factors = np.sqrt(ratios)
        return factors / np.median(factors)


@dataclass(frozen=True)
class SmoothedLayer:
    """A pre-norm transformer layer in which the input of every linear layer but `fc2` is smoothed."""

    attention_norm: Affine
    q_proj: Affine
    k_proj: Affine
    v_proj: Affine
    out_proj: Affine
    mlp_norm: Affine
    fc1: Affine
    fc2: Affine
    hidden_stats: ActivationStats
    """The statistics of `fc2`'s input."""
    value_mean: np.ndarray
    value_factors: np.ndarray
    """`v_proj` outputs (value - value_mean) / value_factors, and `out_proj` reverses that."""


@dataclass(frozen=True)
class TowerWeights:
    """The float weights of a checkpoint, with the calibration statistics of one of its towers."""

    checkpoint: Any
    """A safetensors file that is open for NumPy."""
    calibration_stats: Mapping[str, np.ndarray]
    tower_name: str
    """The prefix of the tower's keys in `calibration_stats`."""

    def get_tensor(self, name: str) -> np.ndarray:
        return self.checkpoint.get_tensor(name)

    def get_affine(self, name: str) -> Affine:
        return Affine(self.get_tensor(f"{name}.weight"), self.get_tensor(f"{name}.bias"))

    def get_calibration_tensor(self, name: str) -> np.ndarray:
        return self.calibration_stats[f"{self.tower_name}.{name}"].astype(np.float32)

    def get_stats(self, name: str) -> ActivationStats:
        return ActivationStats(
            self.get_calibration_tensor(f"{name}.mean"), self.get_calibration_tensor(f"{name}.peak")
        )


def smooth_layer(weights: TowerWeights, prefix: str, index: int) -> SmoothedLayer:
    """Smooth layer `index` of the encoder under `prefix`, with the weight names of transformers' CLIP."""
    name = f"{prefix}.encoder.layers.{index}"
    q_proj, k_proj, v_proj, out_proj = (
        weights.get_affine(f"{name}.self_attn.{part}") for part in ("q_proj", "k_proj", "v_proj", "out_proj")
    )
    fc1, fc2 = weights.get_affine(f"{name}.mlp.fc1"), weights.get_affine(f"{name}.mlp.fc2")
    qkv_stats, attended_stats, mlp_stats, hidden_stats = (
        weights.get_stats(f"{index}.{part}.in") for part in ("q_proj", "out_proj", "fc1", "fc2")
    )
    # Attention weights sum to 1, so an affine map of the values is the same map of the attention output.
    value_factors = attended_stats.compute_smoothing_factors(out_proj)
    v_proj = v_proj.smooth_output(attended_stats.mean, value_factors)
    qkv_smoothing = qkv_stats.mean, qkv_stats.compute_smoothing_factors(q_proj, k_proj, v_proj)
    mlp_smoothing = mlp_stats.mean, mlp_stats.compute_smoothing_factors(fc1)
    return SmoothedLayer(
        attention_norm=weights.get_affine(f"{name}.layer_norm1").smooth_output(*qkv_smoothing),
        q_proj=q_proj.smooth_input(*qkv_smoothing),
        k_proj=k_proj.smooth_input(*qkv_smoothing),
        v_proj=v_proj.smooth_input(*qkv_smoothing),
        out_proj=out_proj.smooth_input(attended_stats.mean, value_factors),
        mlp_norm=weights.get_affine(f"{name}.layer_norm2").smooth_output(*mlp_smoothing),
        fc1=fc1.smooth_input(*mlp_smoothing),
        fc2=fc2,
        hidden_stats=hidden_stats,
        value_mean=attended_stats.mean,
        value_factors=value_factors,
    )


def compute_weight_scales(weight: np.ndarray, max_quantized: int) -> np.ndarray:
    """Return each row's scale, at which no weight and no sum of two adjacent ones exceeds `max_quantized`.

    A CPU without VNNI sums adjacent products in int16. 255 × 128 fits, so all CPUs give the same result.
    """
    pair_sums = weight[:, 1:] + weight[:, :-1]
    max_weights, max_pair_sums = np.abs(weight).max(1), np.abs(pair_sums).max(1)
    max_magnitudes = np.maximum(max_weights, max_pair_sums)
    return max_magnitudes / max_quantized + 1e-12
