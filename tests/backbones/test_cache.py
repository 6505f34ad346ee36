"""The memory cache and the disk cache of image embeddings, in front of a mock backbone."""

import pytest
import torch

from grounding.backbones.base import ImageEmbedding
from grounding.backbones.cache import EmbeddingCache
from grounding.datasets.feature_cache import ImageFeatureCache
from grounding.preprocessing.image import load_image
from grounding.storage.resources import ASSETS

COFFEE = ASSETS / "coffee.jpg"


class CountingBackbone:
    """Returns the same embedding, of about 1 MB as OWL-ViT's is, for every image."""

    def __init__(self):
        self.identity, self.encode_count = "counting", 0
        self.embedding = ImageEmbedding(
            patch_features=torch.randn(400, 768).half(),
            boxes=torch.rand(400, 4),
            patch_boxes=torch.rand(400, 4),
            global_feature=torch.randn(768),
            class_embeddings=torch.randn(400, 512).half(),
            logit_bias=torch.randn(400),
            image_size=(600, 400),
        )

    def encode_images(self, images, closer=False):
        self.encode_count += len(images)
        return [self.embedding] * len(images)


@pytest.fixture
def backbone(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path))
    return CountingBackbone()


def test_embedding_cache_keys_by_content_and_evicts_by_size(backbone, monkeypatch):
    monkeypatch.setattr("grounding.backbones.cache.MAX_IMAGE_BYTES", 2_500_000)
    cache = EmbeddingCache(backbone)
    cache.encode_images([load_image(COFFEE), load_image(COFFEE.read_bytes())])
    cache.encode_images([load_image(COFFEE)])
    assert backbone.encode_count == 1
    for name in ("rocket", "camera", "coffee"):
        cache.encode_images([load_image(ASSETS / f"{name}.jpg")])
    assert backbone.encode_count == 4


def test_embedding_cache_keys_by_closer(backbone):
    cache, images = EmbeddingCache(backbone), [load_image(COFFEE)]
    cache.store_features(images, True, [backbone.embedding])
    assert cache.find_uncached(images, True) == []
    assert cache.find_uncached(images, False) == images


def test_feature_cache_is_invalidated_by_content_and_backbone_identity(backbone, tmp_path):
    path = tmp_path / "a.jpg"
    for asset_name, identity, expected_count in [
        ("coffee", "a", 1),
        ("coffee", "a", 1),
        ("rocket", "a", 2),
        ("rocket", "b", 3),
    ]:
        path.write_bytes((ASSETS / f"{asset_name}.jpg").read_bytes())
        backbone.identity = identity
        embedding = ImageFeatureCache(backbone)[path, False]
        assert torch.equal(embedding.patch_features, backbone.embedding.patch_features)
        assert backbone.encode_count == expected_count


@pytest.mark.parametrize("truncated_size", [0, 5, 100, 500_000, None])
def test_feature_cache_recomputes_truncated_or_deleted_file(backbone, tmp_path, truncated_size):
    cache = ImageFeatureCache(backbone)
    cache[COFFEE, False]
    (path,) = tmp_path.rglob("*.safetensors")
    content = path.read_bytes()
    if truncated_size is None:
        path.unlink()
    else:
        path.write_bytes(content[:truncated_size])
    assert torch.equal(cache[COFFEE, False].patch_features, backbone.embedding.patch_features)
    assert (backbone.encode_count, path.read_bytes()) == (2, content)
