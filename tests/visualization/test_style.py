import numpy as np
import pytest

from grounding.visualization.style import ColorScale


@pytest.mark.parametrize(("values", "limits"), [([0.2, 0.5], (0.2, 0.5)), ([0.9999, 1.0], (0, 1))])
def test_color_scale_does_not_magnify_rounding_errors(values, limits):
    assert ColorScale.from_values(np.array(values)) == ColorScale(*limits)
