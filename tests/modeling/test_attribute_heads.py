import pytest
import torch

from grounding.language.graph import COLOURS
from grounding.modeling.attribute_heads import compute_color_margin
from grounding.modeling.inputs import ColorConstraints


@pytest.mark.parametrize(
    ("stated_colors", "expected"),
    [(["white"], -2), (["white", "brown"], 0.85 * 1.4), (["white", "blue"], -2)],
)
def test_color_margin_compares_with_colors_that_phrase_does_not_state(stated_colors, expected):
    count = len(stated_colors)
    logits = torch.tensor([{"brown": 4.0, "white": 0.0}.get(color, -5) for color in COLOURS])
    accepted_colors = torch.tensor([[color == stated for color in COLOURS] for stated in stated_colors])
    constraints = ColorConstraints(torch.zeros(count).long(), accepted_colors, torch.zeros(count).bool())
    assert compute_color_margin(logits.expand(count, 1, -1), constraints)[0].item() == pytest.approx(expected)
