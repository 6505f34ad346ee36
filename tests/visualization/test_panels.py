import numpy as np
import pytest

from grounding.visualization.panels import build_map_panel
from helpers.figures import approximate_inferno, draw_on_axes, read_map_color, read_text


@pytest.mark.parametrize("shape", [(20, 20), (400, 600), (2000, 3000)])
def test_build_map_panel_stretches_any_array_over_the_image(synthetic_result, shape):
    values = np.zeros(shape)
    values[: shape[0] // 2, shape[1] // 2 :] = 7
    panel = build_map_panel("A map", synthetic_result, values)
    assert read_map_color(panel, synthetic_result, 450, 100) == approximate_inferno(1)
    assert read_map_color(panel, synthetic_result, 150, 100) == approximate_inferno(0)
    assert read_map_color(panel, synthetic_result, 450, 300) == approximate_inferno(0)
    assert "0.000 7.000" in read_text(panel)
    (contour,) = draw_on_axes(panel).collections[0].get_paths()
    assert contour.get_extents().extents * panel.data_scale == pytest.approx([300, 0, 600, 200], abs=4)
