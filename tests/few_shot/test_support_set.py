import pytest

from grounding import GroundingError
from grounding.few_shot.support_set import build_support_set
from helpers.teaching import COFFEE, CUP


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "from 1 to"),
        ("a.jpg", "list of"),
        ((COFFEE, [CUP]), "Example 1 must be a pair"),
        ([(COFFEE, [CUP]), ("missing.jpg", [])], "Example 2: .*missing.jpg"),
        ([(COFFEE, None)], "must be a list"),
        ([(COFFEE, [[1, 2, 3]])], "must be a list"),
        ([(COFFEE, [[1, 2, 3, float("nan")]])], "must be a list"),
        ([(COFFEE, [[0.1, 0.1, 0.5, 0.5]])], "not fractions"),
        ([(COFFEE, [[300, 200, 50, 50]])], "no area"),
        ([(COFFEE, [[0, 0, 900, 300]])], "outside"),
    ],
)
def test_build_support_set_rejects_invalid_examples(examples, message):
    with pytest.raises(GroundingError, match=message):
        build_support_set(examples, encode_image=lambda image: None)
