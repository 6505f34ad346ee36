"""Recipes and the arguments of `grounding train`."""

from dataclasses import replace

import pytest

from grounding import GroundingError
from grounding.training.config import RECIPES, merge_recipes, read_recipe
from grounding.training.run import train
from helpers.training import make_small_job


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "yolo"}, "Unknown model"),
        ({"model": None}, "Say what to train"),
        ({"init": "g3raphground"}, "is for g3raphground"),
        ({"recipe": "quick"}, "no recipe 'quick'"),
        ({"settings": ["epoch=3"]}, "epoch: Extra inputs"),
        ({"settings": ["model.off=wings"]}, "model.off"),
        ({"settings": ["seed"]}, "not a setting"),
        ({"settings": ["l2_sp_weight=2"]}, "l2_sp_weight"),
        ({"epochs": 0}, "epochs"),
    ],
)
def test_train_names_invalid_argument(data, tmp_path, arguments, message):
    with pytest.raises(GroundingError, match=message):
        train(replace(make_small_job(data, tmp_path), **arguments))


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_read_recipe_accepts_bom_and_crlf(path, tmp_path):
    windows_path = tmp_path / "Mine.TOML"
    windows_path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    defaults = {"model": {"name": "lspn"}}
    expected = merge_recipes(defaults, read_recipe(path.stem))
    assert merge_recipes(defaults, read_recipe(str(windows_path))) == expected
