"""The paths of the shipped checkpoints, the example images and the user's cache."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from grounding.utils.files import report_write_errors

_PACKAGE = Path(__file__).parents[1]
# A wheel has both directories inside the package. A checkout and a Space have them next to it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

CHECKPOINTS = _ROOT / "checkpoints"
ASSETS = _ROOT / "assets"


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of `GROUNDING_CACHE`, or else of the user's cache."""
    directory = Path(os.environ.get("GROUNDING_CACHE") or user_cache_path("grounding")) / name
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    return directory
