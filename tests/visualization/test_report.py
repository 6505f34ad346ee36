import re
import subprocess
import sys

import pytest

from grounding.storage.resources import ASSETS
from grounding.visualization.report import write_explanations
from helpers.figures import IMAGE_PATH

pytestmark = pytest.mark.slow


def test_write_explanations_uses_safe_file_names(grounder, tmp_path):
    caption = '<b>a</b> "><i x=" $\\oops{$ $x^2$ {{a}} &amp; ]]> --> \x07 ../../🐈 <script>'
    paths = write_explanations(grounder.ground(IMAGE_PATH, caption, [(0, len(caption))]), tmp_path / "why")
    assert sorted(paths) == sorted((tmp_path / "why").iterdir()) and len(paths) == 6
    assert all(re.fullmatch(r"[a-z0-9-]+\.png", path.name) for path in paths)


def test_visualization_imports_neither_pyplot_nor_gradio():
    script = """
import importlib, pkgutil, sys
import grounding.visualization as package
for module in pkgutil.iter_modules(package.__path__, "grounding.visualization."):
    importlib.import_module(module.name)
print({"matplotlib.pyplot", "gradio"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ASSETS.parent)
    assert output.strip() == "set()"
