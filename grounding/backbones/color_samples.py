"""Pixel statistics that a backbone's features lack: color samples, and grayscale and blank detection.

The results are stored in cached embeddings, so the thresholds are constants and not settings.
"""

import cv2
import numpy as np
import torch
from torch import Tensor

COLOR_GRID_SIZE = 10
_MAX_CHROMA_RESIDUAL = 5.0
"""In CIELAB units: how far a grayscale or toned image's chroma deviates from a cubic in lightness."""
_MAX_TONE_CHROMA = 32
"""In CIELAB units. A drawing in one saturated color also has no residual, but exceeds this."""
_MAX_BLANK_CONTRAST = 4
"""Out of 255: how far a pixel of a blank image deviates from its local mean."""


def sample_colors(pixels: np.ndarray, boxes: Tensor) -> Tensor:
    """Sample (H, W, 3) uint8 RGB in (N, 4) normalized boxes. Return (N, COLOR_GRID_SIZE², 3) uint8 CIELAB."""
    height, width = pixels.shape[:2]
    x1, y1, x2, y2 = boxes.cpu().numpy().T[..., None]
    fractions = (np.arange(COLOR_GRID_SIZE) + 0.5) / COLOR_GRID_SIZE
    columns = ((x1 + (x2 - x1) * fractions) * (width - 1)).astype(int)
    rows = ((y1 + (y2 - y1) * fractions) * (height - 1)).astype(int)
    pixel_indices = rows[:, :, None] * width + columns[:, None]
    samples = pixels.reshape(-1, 3).take(pixel_indices.reshape(len(boxes), -1), 0)
    return torch.from_numpy(cv2.cvtColor(samples, cv2.COLOR_RGB2Lab)).to(boxes.device)


def is_grayscale(samples: Tensor) -> bool:
    """Return whether chroma is a function of lightness, as in a black-and-white or sepia image."""
    lab = samples.cpu().numpy().reshape(-1, 3)[::7].astype(np.float32)
    lightness_powers, chroma = np.vander(lab[:, 0] / 255, 4), lab[:, 1:] - 128
    residuals = chroma - lightness_powers @ np.linalg.lstsq(lightness_powers, chroma, rcond=None)[0]
    return bool(
        np.quantile(np.abs(residuals), 0.999) < _MAX_CHROMA_RESIDUAL
        and np.abs(chroma).max() < _MAX_TONE_CHROMA
    )


def is_blank(pixels: np.ndarray) -> bool:
    """Return whether an image has no edges: a flat color or a gradient, with at most slight noise."""
    downsampled = cv2.resize(pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    return bool(cv2.absdiff(downsampled, cv2.blur(downsampled, (5, 5))).max() <= _MAX_BLANK_CONTRAST)
