import pytest

from grounding.language.parser import Parser


@pytest.fixture(scope="session")
def parser():
    return Parser.load()
