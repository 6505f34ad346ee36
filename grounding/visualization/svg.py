"""SVG output for a web page: Matplotlib's shapes, with named groups, tooltips and one shared image."""

import base64
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import numpy as np
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.transforms import Affine2D
from PIL import Image

from grounding.preprocessing.image import LazyImage
from grounding.storage.memory_cache import MemoryCache
from grounding.visualization.canvas import (
    Canvas,
    Point,
    Rectangle,
    create_matplotlib_figure,
    downscale_to_box,
    get_preview,
)
from grounding.visualization.fonts import FONT_FAMILY
from grounding.visualization.style import FOREGROUND_COLOR
from grounding.visualization.text_layout import normalize_line

_preview_url_cache: MemoryCache[str, str] = MemoryCache(16)


def encode_data_url(pixels: np.ndarray) -> str:
    """Encode uint8 RGB `pixels` as a JPEG, or RGBA as a PNG."""
    image_format, buffer = "jpeg" if pixels.shape[2] == 3 else "png", io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def make_preview_url(image: LazyImage) -> str:
    """Return an upright preview as a cached data URL, without the file's metadata."""
    return _preview_url_cache.get_or_compute(image.content_hash, lambda: encode_data_url(get_preview(image)))


def serialize_element(element: Element) -> Markup:
    """Return safe markup: ElementTree escapes all text and attributes."""
    return Markup(tostring(element, "unicode"))


def render_svg(
    draw: Callable[[Canvas], None], width: float, height: float
) -> tuple[Element, list[LazyImage]]:
    """Return a `g` element in panel points, and the images that `build_image_definitions` must define."""
    document = io.BytesIO()
    with create_matplotlib_figure(width, height) as figure:
        canvas = SvgCanvas(figure, height)
        draw(canvas)
        FigureCanvasSVG(figure).print_svg(document)
    canvas.fill_placeholders(fromstring(document.getvalue()))
    return canvas.root, canvas.images


def build_image_definitions(images: Iterable[LazyImage]) -> Element:
    """Return a `defs` element with each distinct image once, as a unit square."""
    definitions = Element("defs")
    for image_id, image in {_get_image_id(image): image for image in images}.items():
        definitions.append(_create_image_element(make_preview_url(image), id=image_id, width="1", height="1"))
    return definitions


def _get_image_id(image: LazyImage) -> str:
    return f"image-{image.content_hash[:16]}"


def _create_image_element(url: str, **attributes: str) -> Element:
    return Element("image", attributes, href=url, preserveAspectRatio="none")


class _Placeholder(NamedTuple):
    """The element that receives one artist's shapes, and the text and attributes to set on them."""

    element: Element
    text: str | None
    attributes: dict[str, str]


class SvgCanvas(Canvas):
    """Builds an SVG tree. `open_group(class_="a", data_phrase=1)` gives `<g class="a" data-phrase="1">`.

    A tooltip becomes a `title` element. Raster images bypass Matplotlib, which would embed each as a PNG
    and repeat the input image in every panel. There is no `Axes`, as creating one takes longer than
    drawing most panels.
    """

    def __init__(self, figure: MatplotlibFigure, height: float) -> None:
        super().__init__(Affine2D().scale(1, -1).translate(0, height))
        self._figure = figure
        font_family = f"'{FONT_FAMILY}', Verdana, sans-serif"
        self.root = self._parent = Element("g", {"font-family": font_family, "stroke-linejoin": "round"})
        self.images: list[LazyImage] = []
        self._placeholders: dict[str, _Placeholder] = {}

    @contextmanager
    def open_group(self, offset: Point = (0, 0), tooltip: str = "", **attributes: object) -> Iterator[None]:
        previous_parent = self._parent
        self._parent = self._add_element("g", tooltip, attributes)
        with super().open_group(offset):
            yield
        self._parent = previous_parent

    def add_tooltip(self, box: Rectangle, text: str, **attributes: object) -> None:
        self._add_element("rect", text, {**self._format_geometry(box), "fill_opacity": 0, **attributes})

    def draw_pixels(self, pixels: np.ndarray, box: Rectangle, opacity: float = 1) -> None:
        url = encode_data_url(downscale_to_box(pixels, box))
        self._parent.append(_create_image_element(url, **self._format_geometry(box), opacity=f"{opacity:g}"))

    def draw_image(self, image: LazyImage, box: Rectangle) -> None:
        self.images.append(image)
        transform = "matrix({width} 0 0 {height} {x} {y})".format(**self._format_geometry(box))
        SubElement(self._parent, "use", href=f"#{_get_image_id(image)}", transform=transform)

    def fill_placeholders(self, document: Element) -> None:
        """Copy each artist's shapes from Matplotlib's SVG `document` to its placeholder under `root`."""
        for group in document.iterfind(".//*[@id]"):
            if group.attrib["id"] not in self._placeholders:
                continue
            element, text, attributes = self._placeholders[group.attrib["id"]]
            for shape in group:
                # The page's style sheet can override presentation attributes, but not inline styles.
                inline_style = shape.attrib.pop("style", "")
                declarations = (entry.split(": ", 1) for entry in inline_style.split("; ") if entry)
                style = {
                    name: value.replace(FOREGROUND_COLOR, "currentColor") for name, value in declarations
                }
                style.pop("font-family", None)
                SubElement(
                    element, shape.tag.partition("}")[2], shape.attrib | style | attributes
                ).text = text

    def _add_artist(self, artist: Artist, text: str | None = None, css_class: str = "") -> None:
        artist_id = f"artist-{len(self._placeholders)}"
        attributes = {"class": css_class} if css_class else {}
        self._placeholders[artist_id] = _Placeholder(SubElement(self._parent, "g"), text, attributes)
        artist.set_gid(artist_id)
        artist.set_transform(self._transform)
        self._figure.add_artist(artist)

    def _format_geometry(self, box: Rectangle) -> dict[str, str]:
        x1, y1, x2, y2 = self._translate_box(box)
        geometry = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
        return {name: f"{value:.6g}" for name, value in geometry.items()}

    def _add_element(self, tag: str, tooltip: str, attributes: dict[str, object]) -> Element:
        element = SubElement(self._parent, tag)
        for name, value in attributes.items():
            if value is not None:
                text = f"{value:.7g}" if isinstance(value, float) else str(value)
                element.set(name.rstrip("_").replace("_", "-"), text)
        if tooltip:
            SubElement(element, "title").text = normalize_line(tooltip)
        return element
