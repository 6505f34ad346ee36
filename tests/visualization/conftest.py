import pytest

from grounding import Grounder
from helpers.figures import CAPTION, IMAGE_PATH, LEFT_BOX, MIDDLE_BOX, build_result


@pytest.fixture(scope="module")
def result(grounder):
    """`CAPTION` grounded by each shipped model, with every phrase found."""
    return grounder.ground(IMAGE_PATH, CAPTION, threshold=0.0)


@pytest.fixture(scope="session")
def g3raphground():
    return Grounder.load("g3raphground", device="cpu")


@pytest.fixture(scope="session")
def lspn():
    """For tests that need a real model, but whose unit does not depend on which."""
    return Grounder.load("lspn", device="cpu")


@pytest.fixture(scope="module")
def synthetic_result():
    return build_result(("a cup", [MIDDLE_BOX]), ("a spoon", [LEFT_BOX]))
