"""Export of figures and panels to files and to a Matplotlib `Axes`."""

import gc
import io
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure as MatplotlibFigure
from PIL import Image

from helpers.figures import MIDDLE_BOX


def decode_png(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)


@pytest.mark.slow
def test_figure_and_panel_save_in_each_format(synthetic_result, tmp_path):
    figure = synthetic_result.plot_place(300, 200)
    for drawable in (figure, figure.panels[0]):
        pixels = decode_png(drawable.save(tmp_path / "a.PNG").read_bytes())
        assert (pixels[..., 0] > pixels[..., 2] + 50).mean() > 0.15, "the red saucer and the wood"
        svg = drawable.save(tmp_path / "a.svg").read_text("utf-8")
        assert svg == drawable.to_svg() and svg.count("data:image/jpeg") == 1
        assert drawable.title in svg and drawable.title not in drawable.to_svg(title=False)
        assert drawable.title in drawable._repr_html_()
        pdf = drawable.save(tmp_path / "a.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Image" in pdf
        assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf


def test_html_has_the_description(synthetic_result):
    figure = synthetic_result.plot_graph()
    assert figure.description in figure.to_html()


def test_draw_uses_image_pixels_as_data_coordinates(synthetic_result):
    matplotlib_figure, buffer = MatplotlibFigure((6, 4), dpi=300), io.BytesIO()
    axes = synthetic_result.plot().panels[0].draw(matplotlib_figure.subplots(), title=False)
    matplotlib_figure.savefig(buffer)
    x, y = axes.transData.transform((MIDDLE_BOX[0], 200))
    assert decode_png(buffer.getvalue())[1200 - int(y), int(x)] == pytest.approx([0xE6, 0x9F, 0], abs=8)


@pytest.mark.slow
def test_draw_scales_fonts_with_the_axes(synthetic_result):
    matplotlib_figure, font_sizes = MatplotlibFigure((3, 3)), []
    axes = synthetic_result.plot_scores().draw(matplotlib_figure.subplots())
    for inches in (6, 12):
        matplotlib_figure.set_size_inches(inches, inches)
        matplotlib_figure.draw_without_rendering()
        font_sizes.append(axes.texts[0].get_fontsize())
    assert font_sizes[1] == pytest.approx(2 * font_sizes[0], rel=0.01)


def test_to_png_ignores_and_preserves_user_rc_params(synthetic_result):
    panel = synthetic_result.plot().panels[1]
    expected = panel.to_png()
    user_params = {
        "text.usetex": True,
        "savefig.bbox": "tight",
        "font.size": 30,
        "text.color": "red",
        "pdf.fonttype": 3,
    }
    with matplotlib.rc_context(user_params):
        assert panel.to_png() == expected
        assert {name: matplotlib.rcParams[name] for name in user_params} == user_params


@pytest.mark.slow
def test_concurrent_exports_match_sequential_ones(synthetic_result):
    panels = synthetic_result.plot().panels
    jobs = [synthetic_result.annotate, *(panel.to_svg for panel in panels)]
    jobs += [panel.to_png for panel in panels]
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda job: job(), jobs * 2)) == [job() for job in jobs] * 2


@pytest.mark.slow
def test_rasterizing_frees_pixel_buffers_without_garbage_collection(synthetic_result):
    """Otherwise a batch of large images would accumulate them between full collections."""

    def find_live_renderers():
        return {id(value) for value in gc.get_objects() if type(value) is RendererAgg and vars(value)}

    gc.disable()
    try:
        expected = find_live_renderers()
        assert synthetic_result.annotate() and synthetic_result.plot().to_png()
        assert find_live_renderers() == expected
    finally:
        gc.enable()
