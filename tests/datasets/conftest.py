import pytest

from helpers.datasets import write_image


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """`write_dataset` uses relative paths, as users do on the command line."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def jsonl_path(tmp_path):
    """An unwritten JSON Lines file beside the 100 × 80 image `images/a.jpg`."""
    write_image(tmp_path / "images/a.jpg")
    return tmp_path / "data.jsonl"
