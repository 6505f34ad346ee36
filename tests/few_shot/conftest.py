import pytest

from grounding import Grounder
from helpers.teaching import COFFEE, CUP


@pytest.fixture(scope="session")
def base_grounder():
    return Grounder.load(device="cpu")


@pytest.fixture(scope="session")
def taught_grounder(base_grounder):
    """The default model, with the cup in `COFFEE` taught as "XR-200"."""
    return base_grounder.teach("XR-200", [(COFFEE, [CUP])])
