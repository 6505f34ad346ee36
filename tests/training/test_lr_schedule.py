import pytest

from grounding.training.lr_schedule import compute_lr_scale


@pytest.mark.parametrize(
    ("warmup_ratio", "expected"),
    [(0, [1, 0.8, 0.6, 0.4, 0.2]), (0.4, [1 / 3, 2 / 3, 1, 2 / 3, 1 / 3])],
)
def test_compute_lr_scale_warms_up_then_decays_linearly(warmup_ratio, expected):
    assert [compute_lr_scale(step, 5, warmup_ratio) for step in range(5)] == pytest.approx(expected)
