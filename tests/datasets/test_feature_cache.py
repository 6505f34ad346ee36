from dataclasses import fields

import pytest
import torch
from PIL import Image
from safetensors.torch import load, save

from grounding.backbones.base import ImageEmbedding
from grounding.datasets.feature_cache import ImageFeatureCache
from grounding.preprocessing.image import load_image

EMBEDDING = ImageEmbedding(
    patch_features=torch.arange(6.0).view(2, 3),
    boxes=torch.zeros(2, 4),
    patch_boxes=torch.ones(2, 4),
    global_feature=torch.ones(3),
    class_embeddings=torch.ones(2, 5),
    logit_bias=torch.zeros(2),
    image_size=(40, 30),
    color_samples=torch.zeros(2, 1, 3, dtype=torch.uint8),
    is_grayscale=True,
)
LEGACY_TENSOR_NAMES = {
    "patch_features": "cells",
    "patch_boxes": "places",
    "global_feature": "summary",
    "class_embeddings": "keys",
    "logit_bias": "bias",
    "image_size": "size",
    "color_samples": "swatches",
    "is_grayscale": "grey",
    "is_blank": "blank",
}


class FakeBackbone:
    identity = "fake"
    encoded_count = 0

    def encode_images(self, images):
        self.encoded_count += len(images)
        return [EMBEDDING] * len(images)


@pytest.fixture
def view(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path))
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    return tmp_path / "a.png", False


def test_image_cache_stores_embedding_fields_under_content_hash(view, tmp_path):
    backbone = FakeBackbone()
    ImageFeatureCache(backbone).add([view])
    embedding = ImageFeatureCache(backbone)[view]
    assert backbone.encoded_count == 1
    assert torch.equal(embedding.patch_features, EMBEDDING.patch_features)
    assert (embedding.image_size, embedding.is_grayscale, embedding.is_blank) == ((40, 30), True, False)
    (path,) = tmp_path.glob("features-*/*")
    assert path.name == f"{load_image(view[0]).content_hash}.safetensors"
    assert set(load(path.read_bytes())) == {field.name for field in fields(ImageEmbedding)} - {"pixels"}


@pytest.mark.parametrize("method", ["add", "getitem"])
def test_image_cache_recomputes_file_with_legacy_tensor_names(view, tmp_path, method):
    backbone = FakeBackbone()
    cache = ImageFeatureCache(backbone)
    cache.add([view])
    (path,) = tmp_path.glob("features-*/*")
    expected = path.read_bytes()
    path.write_bytes(
        save({LEGACY_TENSOR_NAMES.get(name, name): value for name, value in load(expected).items()})
    )
    if method == "add":
        cache.add([view])
    else:
        assert cache[view].image_size == (40, 30)
    assert (backbone.encoded_count, path.read_bytes()) == (2, expected)
