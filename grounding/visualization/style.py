"""The thresholds, overlay options and colors that all figures share."""

from dataclasses import dataclass
from numbers import Real

import cv2
import numpy as np
from PIL import ImageColor

from grounding.errors import GroundingError
from grounding.result import DEFAULT_OPACITY

PALETTE = (
    *("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#0072B2", "#D55E00", "#CC79A7"),  # Okabe and Ito's.
    *("#882255", "#99DDFF", "#999933"),  # From Paul Tol's.
)
"""Colorblind-safe phrase colors. After ten phrases they repeat, and only the labels differ."""
NEUTRAL_COLOR = "#9AA3AF"
FOREGROUND_COLOR = "#1f2937"
"""SVG output replaces it with `currentColor`, so that it follows the page's text color."""


@dataclass(frozen=True)
class VisualizationConfig:
    contour_level: float = 0.5
    """The fraction of a heat map's peak at which figures draw a contour."""
    patch_edge_softness: float = 0.22
    """The width of the blur at a patch's edge in a heat map, as a fraction of the patch's side."""
    min_color_range: float = 0.001
    """Values with a smaller range are drawn on a scale from 0 to 1, as the colorbar has three decimals."""
    min_instance_coverage: float = 0.2
    """A candidate that covers more than this fraction of two or more instances is a group box."""
    min_cluster_weight: float = 0.05
    """The weight that a cluster of candidates must reach at some stage to get a letter."""
    small_box_area_ratio: float = 3
    """A label never overlaps a box whose area is less than this multiple of the label's."""


DEFAULT_VISUALIZATION_CONFIG = VisualizationConfig()


@dataclass(frozen=True)
class Overlay:
    """How a figure's maps are drawn over the image."""

    is_raw: bool = False
    """Whether each value stays on its patch, without attention rollout or smoothing."""
    opacity: float = DEFAULT_OPACITY

    def __post_init__(self) -> None:
        if not (isinstance(self.opacity, Real) and 0 <= self.opacity <= 1):
            raise GroundingError(f"The opacity must be a number from 0 to 1, not {self.opacity!r}.")


def get_phrase_color(phrase: int) -> str:
    return PALETTE[phrase % len(PALETTE)]


def get_text_color(background: str) -> str:
    """Return black or white, whichever is more legible on `background`."""
    return "#000000" if ImageColor.getcolor(background, "L") > 100 else "#FFFFFF"  # type: ignore[operator]


@dataclass(frozen=True)
class ColorScale:
    """Maps values in [`low`, `high`] to the inferno colormap."""

    low: float
    high: float

    @classmethod
    def from_values(
        cls, values: np.ndarray, config: VisualizationConfig = DEFAULT_VISUALIZATION_CONFIG
    ) -> "ColorScale":
        """Span the range of `values`, ignoring NaN. A nearly constant array gives `UNIT_SCALE`."""
        valid_values = values[~np.isnan(values)]
        if valid_values.size and np.ptp(valid_values) >= config.min_color_range:
            return cls(float(valid_values.min()), float(valid_values.max()))
        return UNIT_SCALE

    @classmethod
    def from_values_and_zero(cls, values: np.ndarray) -> "ColorScale":
        return cls.from_values(np.append(values, np.zeros(1)))

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Rescale and clip `values` to [0, 1]. NaN becomes 0."""
        return np.nan_to_num((values - self.low) / (self.high - self.low)).clip(0, 1)

    def apply_colormap(self, values: np.ndarray) -> np.ndarray:
        """Map (H, W) values to (H, W, 3) uint8 RGB."""
        levels = (255 * self.normalize(values)).round().astype(np.uint8)
        return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)


UNIT_SCALE = ColorScale(0.0, 1.0)
