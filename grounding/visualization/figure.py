"""`Figure` and `Panel`, and their export. Panels have one width: they reflow in HTML and tile in a file."""

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.patheffects import Normal
from matplotlib.text import Text

from grounding.errors import GroundingError
from grounding.utils.files import write_atomically
from grounding.visualization.canvas import (
    PIXELS_PER_POINT,
    POINTS_PER_INCH,
    AxesCanvas,
    Canvas,
    create_matplotlib_figure,
    rasterize_figure,
)
from grounding.visualization.fonts import needs_postscript_font
from grounding.visualization.style import FOREGROUND_COLOR
from grounding.visualization.svg import build_image_definitions, render_svg, serialize_element
from grounding.visualization.text_layout import truncate_text, wrap_text

PANEL_WIDTH = 330
"""In points. It fits a phone's screen."""
LINE_HEIGHT = 16
MAX_PNG_PIXELS = 8_000_000
_PANEL_GAP, _MARGIN, _TEXT_GAP = 24, 10, 4
_TITLE_FONT_SIZE = 18

templates = Environment(
    loader=PackageLoader("grounding.visualization"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
)


class _Layout(NamedTuple):
    """A draw function and its extent, from (0, `top`) to (`width`, `bottom`)."""

    width: float
    top: float
    bottom: float
    draw: Callable[[Canvas], None]
    data_scale: float = 1

    def add_margin(self) -> "_Layout":
        """Return the layout on a white background with a margin. Its `top` is 0."""
        width, height = (math.ceil(side + 2 * _MARGIN) for side in (self.width, self.bottom - self.top))

        def draw(canvas: Canvas) -> None:
            canvas.draw_rectangle((0, 0, width, height), "white")
            with canvas.open_group((_MARGIN, _MARGIN - self.top)):
                self.draw(canvas)

        return _Layout(width, 0, height, draw)


class Drawable(ABC):
    """The export methods of `Figure` and `Panel`. `title=False` omits the heading."""

    def draw(self, axes: Axes, title: bool = True) -> Axes:
        """Draw into a Matplotlib `Axes` of any size, and return it."""
        if not isinstance(axes, Axes):
            raise GroundingError(f"`axes` must be one Matplotlib Axes, not {type(axes).__name__}.")
        layout = self._compute_layout(title)
        layout.draw(AxesCanvas(axes, (0, layout.top, layout.width, layout.bottom), layout.data_scale))
        return axes

    def to_svg(self, title: bool = True) -> str:
        """Return a self-contained SVG document."""
        width, _, height, draw, _ = self._compute_layout(title).add_margin()
        body, images = render_svg(draw, width, height)
        size = {"viewBox": f"0 0 {width} {height}", "width": str(width), "height": str(height)}
        document = Element("svg", size, xmlns="http://www.w3.org/2000/svg", color=FOREGROUND_COLOR)
        document.extend([build_image_definitions(images), body])
        return f"{serialize_element(document)}"

    def to_png(self, title: bool = True) -> bytes:
        """Return a PNG at three pixels per point, or fewer to stay within `MAX_PNG_PIXELS`."""
        return self._render_file("png", title)

    def to_pdf(self, title: bool = True) -> bytes:
        return self._render_file("pdf", title)

    def save(self, path: str | os.PathLike[str], title: bool = True) -> Path:
        """Write a PNG, SVG or PDF file, according to the suffix of `path`."""
        path = Path(path).expanduser()
        file_format = path.suffix.lower()[1:]
        if file_format not in ("png", "svg", "pdf"):
            raise GroundingError(f"A figure's path must end in .png, .svg or .pdf, not '{path.name}'.")
        content = (
            self.to_svg(title).encode() if file_format == "svg" else self._render_file(file_format, title)
        )
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        return path

    def _render_file(self, file_format: str, has_title: bool) -> bytes:
        """Return the content of a PNG or PDF file."""
        width, _, height, draw, _ = self._compute_layout(has_title).add_margin()
        dpi = int(POINTS_PER_INCH * min(PIXELS_PER_POINT, math.sqrt(MAX_PNG_PIXELS / (width * height))))
        buffer = io.BytesIO()
        with create_matplotlib_figure(width, height) as figure:
            figure.set(dpi=dpi, facecolor="white")
            draw(AxesCanvas(figure.add_axes((0, 0, 1, 1)), (0, 0, width, height)))
            if file_format == "pdf":
                for text in figure.findobj(Text):
                    if needs_postscript_font(text.get_text()):
                        # Matplotlib would declare the font as TrueType, which makes the PDF invalid.
                        text.set_path_effects([Normal()])  # Draws the glyphs as paths.
                figure.savefig(buffer, format=file_format, dpi=dpi, facecolor="white")
                return buffer.getvalue()
            pixels = rasterize_figure(figure)
        pixels.convert("RGB").save(buffer, file_format, dpi=(dpi, dpi), compress_level=3)
        return buffer.getvalue()

    @abstractmethod
    def _compute_layout(self, has_title: bool) -> _Layout: ...


@dataclass(frozen=True)
class Panel(Drawable):
    title: str
    height: float
    draw_body: Callable[[Canvas], None] = field(repr=False)
    """Draws the content, which is `PANEL_WIDTH` by `height` points."""
    notes: Sequence[str] = ()
    """Sentences on what was not found and what is omitted. Every export shows them below the body."""
    data_scale: float = field(default=1, repr=False)
    """Image pixels per panel point, so that the data coordinates of an `Axes` are image pixels."""
    is_map: bool = field(default=False, repr=False)
    """Whether the web page may enlarge it."""

    @property
    def note(self) -> str:
        return " ".join(filter(None, self.notes))

    def _compute_layout(self, has_title: bool) -> _Layout:
        title_lines = wrap_text(self.title, PANEL_WIDTH, 4, is_bold=True) if has_title else []
        note_lines = wrap_text(self.note, PANEL_WIDTH, 16)
        top = -len(title_lines) * LINE_HEIGHT - _TEXT_GAP if has_title else 0
        note_top = self.height + _TEXT_GAP

        def draw(canvas: Canvas) -> None:
            _draw_lines(canvas, top, title_lines, "bold")
            self.draw_body(canvas)
            _draw_lines(canvas, note_top, note_lines)

        return _Layout(PANEL_WIDTH, top, note_top + len(note_lines) * LINE_HEIGHT, draw, self.data_scale)

    def _repr_html_(self) -> str:
        return Figure("", "", [self])._repr_html_()


@dataclass(frozen=True)
class Figure(Drawable):
    """A titled list of panels. A notebook shows it inline, and `save` writes it to a file."""

    title: str
    description: str
    """How to read the figure."""
    panels: Sequence[Panel]
    subtitle: str = ""
    """Names the model and the phrase, unless the panels' titles do."""

    def to_html(self) -> Markup:
        """Return an HTML fragment, which needs the style sheet `templates/figure.css`."""
        rendered = [render_svg(panel.draw_body, PANEL_WIDTH, panel.height) for panel in self.panels]
        definitions = build_image_definitions(image for _, images in rendered for image in images)
        return Markup(
            templates.get_template("figure.html").render(
                figure=self,
                width=PANEL_WIDTH,
                bodies=[serialize_element(body) for body, _ in rendered],
                definitions=serialize_element(definitions),
            )
        )

    def _repr_html_(self) -> str:
        return f"<style>{templates.get_template('figure.css').render()}</style>{self.to_html()}"

    def _compute_layout(self, has_title: bool) -> _Layout:
        layouts = [panel._compute_layout(has_title=True) for panel in self.panels]
        column_count = 2 if len(layouts) == 4 else min(3, len(layouts))
        width = column_count * (PANEL_WIDTH + _PANEL_GAP) - _PANEL_GAP
        description_lines = []
        if has_title:
            description_lines = wrap_text(self.subtitle, width, 3) + wrap_text(self.description, width, 10)
        y = 44.0 + len(description_lines) * LINE_HEIGHT if has_title else 0.0
        offsets = []
        for start in range(0, len(layouts), column_count):
            row = layouts[start : start + column_count]
            y -= min(layout.top for layout in row)
            offsets += [(column * (PANEL_WIDTH + _PANEL_GAP), y) for column in range(len(row))]
            y += max(layout.bottom for layout in row) + _PANEL_GAP

        def draw(canvas: Canvas) -> None:
            if has_title:
                title = truncate_text(self.title, width, _TITLE_FONT_SIZE)
                canvas.draw_text((0, 10), title, font_size=_TITLE_FONT_SIZE)
            _draw_lines(canvas, 28, description_lines)
            for layout, offset in zip(layouts, offsets, strict=True):
                with canvas.open_group(offset):
                    layout.draw(canvas)

        return _Layout(width, 0, y - _PANEL_GAP, draw)


def _draw_lines(canvas: Canvas, top: float, lines: Sequence[str], weight: str = "normal") -> None:
    for row, line in enumerate(lines):
        canvas.draw_text((0, top + (row + 0.5) * LINE_HEIGHT), line, weight=weight)
