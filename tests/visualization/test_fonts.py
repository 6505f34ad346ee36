"""Font fallback in raster and PDF exports."""

import io

import numpy as np
import pypdfium2
import pytest
from matplotlib.font_manager import findfont
from PIL import Image

from grounding.visualization.figure import Panel
from grounding.visualization.fonts import BOLD_FONT_PATH, REGULAR_FONT_PATH, select_fallback_fonts
from helpers.figures import MIDDLE_BOX, build_result, draw_on_axes, parse_svg

pytestmark = pytest.mark.filterwarnings("error:Glyph")


def test_every_script_is_drawn_in_a_packaged_font(caplog):
    texts = ["🐕", "寿司", "고양이", "बिल्ली", "แมว", "👩\u200d🚀", "кот", "قطة"]
    result = build_result(*((text, [MIDDLE_BOX]) for text in texts), ("🦒", []))
    figure = result.plot_heatmap(0, cells=True)
    assert figure.to_png() and result.annotate() and not caplog.records
    panel = result.plot().panels[1]
    artists = draw_on_axes(panel).texts
    assert set(texts) <= {artist.get_text() for artist in artists}
    assert set(texts) <= {element.text for element in parse_svg(panel).iterfind(".//{*}text")}
    for artist in artists:
        _, *fallback_families = artist.get_fontfamily()
        assert findfont(artist.get_fontproperties()) in (REGULAR_FONT_PATH, BOLD_FONT_PATH)
        assert fallback_families == [font.family for font in select_fallback_fonts(artist.get_text())]


@pytest.mark.parametrize("text", ["🐕", "寿司"])
def test_a_rendered_pdf_shows_the_same_glyphs_as_the_png(text):
    panel = Panel("", 60, lambda canvas: canvas.draw_text((0, 30), text, font_size=48))
    pdf = panel.to_pdf()
    pdf_image = pypdfium2.PdfDocument(pdf)[0].render(3).to_pil()
    png_image = Image.open(io.BytesIO(panel.to_png()))
    pdf_ink, png_ink = (np.asarray(image.convert("L")) < 128 for image in (pdf_image, png_image))
    assert (pdf_ink & png_ink).sum() / (pdf_ink | png_ink).sum() > 0.7
    assert b"NotoSansCJK" not in pdf, "Matplotlib would embed its CFF outlines as TrueType"


def test_emoji_stay_text_in_a_pdf():
    pdf = Panel("a 🐕", 10, lambda canvas: None).to_pdf()
    assert pypdfium2.PdfDocument(pdf)[0].get_textpage().get_text_range().split() == ["a", "🐕"]
