"""Drawing primitives on Matplotlib artists. Coordinates are panel points, from the top left corner."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Transform
from PIL import Image

from grounding.preprocessing.image import LazyImage
from grounding.storage.memory_cache import MemoryCache
from grounding.visualization.fonts import FONT_FAMILY, select_fallback_fonts
from grounding.visualization.style import FOREGROUND_COLOR
from grounding.visualization.text_layout import FONT_SIZE, normalize_line, replace_missing_glyphs

Point = tuple[float, float]
Rectangle = Sequence[float] | np.ndarray
"""(x1, y1, x2, y2)"""

PIXELS_PER_POINT = 3
POINTS_PER_INCH = 72
_PREVIEW_SIZE = 1024
_RC_PARAMS: Any = {
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "pdf.use14corefonts": False,
    "savefig.bbox": None,
    "svg.fonttype": "none",
    "text.hinting": "no_hinting",
}
_rc_params_lock = threading.RLock()
_preview_cache: MemoryCache[str, np.ndarray] = MemoryCache(8)


@contextmanager
def create_matplotlib_figure(width: float, height: float) -> Iterator[MatplotlibFigure]:
    """Yield an empty figure of that size in points, while holding a lock on the global `rcParams`."""
    size_in_inches = width / POINTS_PER_INCH, height / POINTS_PER_INCH
    with _rc_params_lock, rc_context(_RC_PARAMS):
        figure = MatplotlibFigure(size_in_inches, POINTS_PER_INCH, facecolor="none", edgecolor="none")
        figure.set_layout_engine("none")
        yield figure


def rasterize_figure(figure: MatplotlibFigure) -> Image.Image:
    """Return the RGBA pixels. Their buffer is freed as soon as the caller releases the image."""
    width, height = (int(round(side, 3)) for side in figure.bbox.size)
    renderer = RendererAgg(width, height, figure.dpi)
    figure.draw(renderer)
    pixels = Image.frombuffer("RGBA", (width, height), renderer.buffer_rgba())
    # Artists reference the renderer in cycles, which only a rare full garbage collection frees.
    vars(renderer).clear()
    return pixels


def get_preview(image: LazyImage) -> np.ndarray:
    """Return the upright image as cached (H, W, 3) uint8 RGB, large enough for any panel."""
    return _preview_cache.get_or_compute(
        image.content_hash, lambda: np.asarray(image.make_preview(_PREVIEW_SIZE))
    )


def downscale_to_box(pixels: np.ndarray, box: Rectangle) -> np.ndarray:
    """Downscale each axis of `pixels` to at most `PIXELS_PER_POINT` times the size of `box`."""
    x1, y1, x2, y2 = box
    height, width = pixels.shape[:2]
    new_width = max(1, min(width, round(PIXELS_PER_POINT * (x2 - x1))))
    new_height = max(1, min(height, round(PIXELS_PER_POINT * (y2 - y1))))
    return cv2.resize(pixels, (new_width, new_height), interpolation=cv2.INTER_AREA)


class Canvas(ABC):
    """A drawing surface. Later shapes cover earlier ones, and `**style` goes to the Matplotlib artist."""

    def __init__(self, transform: Transform) -> None:
        self._transform, self._origin, self._size_scaler = transform, np.zeros(2), _SizeScaler(transform)

    @contextmanager
    def open_group(self, offset: Point = (0, 0), tooltip: str = "", **attributes: object) -> Iterator[None]:
        """Translate the origin by `offset` in the block. Only `SvgCanvas` uses the other arguments."""
        previous_origin, self._origin = self._origin, self._origin + offset
        yield
        self._origin = previous_origin

    def add_tooltip(self, box: Rectangle, text: str, **attributes: object) -> None:  # noqa: B027
        """Show `text` when the pointer hovers over `box`, in formats that support it."""

    def draw_text(
        self,
        position: Point,
        text: str,
        align: str = "left",
        color: str = FOREGROUND_COLOR,
        font_size: float = FONT_SIZE,
        **style: Any,
    ) -> None:
        """Draw one line, vertically centered on `position`. `text` is never parsed as markup."""
        (x, y), line = self._origin + position, normalize_line(text)
        drawn_line = replace_missing_glyphs(line)
        families = [FONT_FAMILY, *(font.family for font in select_fallback_fonts(drawn_line))]
        style |= {"family": families, "size": font_size, "color": color, "ha": align, "va": "baseline"}
        artist = Text(x, y + 0.35 * font_size, drawn_line, parse_math=False, usetex=False, **style)
        self._size_scaler.register_size(artist.set_fontsize, font_size)
        self._add_artist(artist, line)

    def draw_rectangle(
        self, box: Rectangle, fill: str = "none", radius: float = 0, line_width: float = 0, **style: Any
    ) -> None:
        x1, y1, x2, y2 = self._translate_box(box)
        box_style = f"round,pad=0,rounding_size={radius}" if radius else "square,pad=0"
        artist = FancyBboxPatch(
            (x1, y1), x2 - x1, y2 - y1, box_style, facecolor=fill, linewidth=line_width, **style
        )
        self._size_scaler.register_size(artist.set_linewidth, line_width)
        self._add_artist(artist)

    def draw_polygons(
        self, polygons: Sequence[np.ndarray], color: str, line_width: float, css_class: str = "", **style: Any
    ) -> None:
        """Outline polygons of (n, 2) vertices each."""
        vertices = [self._origin + polygon for polygon in polygons]
        artist = PolyCollection(vertices, facecolors="none", edgecolors=color, linewidths=line_width, **style)
        self._size_scaler.register_size(artist.set_linewidth, line_width)
        self._add_artist(artist, css_class=css_class)

    def draw_line(
        self, points: Sequence[Point], color: str, line_width: float, has_arrowhead: bool = False
    ) -> None:
        path = self._origin + np.array(points)
        if has_arrowhead:
            tip, direction = path[-1].copy(), path[-1] - path[-2]
            head_axis = 7 * direction / np.linalg.norm(direction)
            base, normal = tip - head_axis, 0.6 * head_axis[::-1] * (1, -1)
            self._add_artist(Polygon([tip, base + normal, base - normal], facecolor=color, linewidth=0))
            path[-1] = base
        artist = Line2D(*path.T, color=color, linewidth=line_width, linestyle="-", marker="")
        self._size_scaler.register_size(artist.set_linewidth, line_width)
        self._add_artist(artist)

    def draw_circles(self, centers: np.ndarray, radii: np.ndarray, color: str, css_class: str = "") -> None:
        """Draw filled circles with a black edge, from (n, 2) `centers` and (n,) `radii`."""
        path = Path.make_compound_path(*map(Path.circle, self._origin + centers, radii))
        artist = PathPatch(path, facecolor=color, edgecolor="black", linewidth=0.5)
        self._size_scaler.register_size(artist.set_linewidth, 0.5)
        self._add_artist(artist, css_class=css_class)

    @abstractmethod
    def draw_pixels(self, pixels: np.ndarray, box: Rectangle, opacity: float = 1) -> None:
        """Stretch uint8 RGB or RGBA `pixels` over `box`."""

    def draw_image(self, image: LazyImage, box: Rectangle) -> None:
        self.draw_pixels(get_preview(image), box)

    def _translate_box(self, box: Rectangle) -> np.ndarray:
        return np.tile(self._origin, 2) + box

    @abstractmethod
    def _add_artist(self, artist: Artist, text: str | None = None, css_class: str = "") -> None:
        """Add `artist` on top. For a `Text`, `text` is its string before `replace_missing_glyphs`."""


class AxesCanvas(Canvas):
    """Draws into a Matplotlib `Axes`. Font sizes and line widths scale with it."""

    def __init__(self, axes: Axes, extent: Rectangle, data_scale: float = 1) -> None:
        """Make `axes` show `extent`, with `data_scale` data units for each panel point."""
        x1, y1, x2, y2 = (data_scale * coordinate for coordinate in extent)
        axes.set(xlim=(x1, x2), ylim=(y2, y1), aspect="equal")
        axes.set_axis_off()
        super().__init__(Affine2D().scale(data_scale) + axes.transData)
        self._axes = axes
        axes.add_artist(self._size_scaler)

    def draw_pixels(self, pixels: np.ndarray, box: Rectangle, opacity: float = 1) -> None:
        x1, y1, x2, y2 = self._translate_box(box)
        artist = AxesImage(self._axes, extent=(x1, x2, y2, y1), origin="upper", interpolation="none")
        artist.set(data=downscale_to_box(pixels, (x1, y1, x2, y2)), alpha=opacity)
        self._add_artist(artist)

    def _add_artist(self, artist: Artist, text: str | None = None, css_class: str = "") -> None:
        artist.set_transform(self._transform)
        artist.set_zorder(0)  # Below whatever the user plots afterward.
        artist.set_clip_on(False)
        artist.set_in_layout(False)
        self._axes.add_artist(artist)


class _SizeScaler(Artist):
    """An invisible artist, drawn first, that rescales font sizes and line widths to the size of the `Axes`.

    Matplotlib keeps them in physical points, independent of the data transform.
    """

    zorder = -1

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.set_transform(transform)
        self.set_in_layout(False)
        self._base_sizes: list[tuple[Callable[[float], object], float]] = []
        self._zoom = 1.0

    def register_size(self, set_size: Callable[[float], object], base_size: float) -> None:
        self._base_sizes.append((set_size, base_size))

    def draw(self, renderer: Any) -> None:
        start, end = self.get_transform().transform([(0, 0), (1, 0)])[:, 0]
        zoom = round(abs(end - start) / renderer.points_to_pixels(1), 4)
        if zoom != self._zoom:
            self._zoom = zoom
            for set_size, base_size in self._base_sizes:
                set_size(base_size * zoom)
