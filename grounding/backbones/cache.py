"""The in-memory cache of a backbone's image embeddings, attention maps and phrase embeddings."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from grounding.backbones.base import Backbone, ImageEmbedding, PrecomputedEmbedding
from grounding.preprocessing.image import LazyImage
from grounding.storage.memory_cache import MemoryCache

MAX_IMAGE_BYTES = 64 * 2**20
MAX_ATTENTION_BYTES = 16 * 2**20
MAX_PHRASE_COUNT = 8192

type _ImageKey = tuple[str, bool]
"""The image's content hash, and `closer`."""


class EmbeddingCache:
    """A thread-safe LRU cache in front of a backbone. Images are keyed by content, not by path."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._images = MemoryCache[_ImageKey, ImageEmbedding](MAX_IMAGE_BYTES, _count_embedding_bytes)
        self._attention = MemoryCache[_ImageKey, list[Tensor]](MAX_ATTENTION_BYTES, _count_attention_bytes)
        self._phrases = MemoryCache[str, Tensor](MAX_PHRASE_COUNT)

    def encode_images(self, images: Sequence[LazyImage], closer: bool = False) -> list[ImageEmbedding]:
        keys = [(image.content_hash, closer) for image in images]
        images_by_key = dict(zip(keys, images, strict=True))

        def encode_missing(missing_keys: list[_ImageKey]) -> list[ImageEmbedding]:
            return self._backbone.encode_images([images_by_key[key] for key in missing_keys], closer)

        return self._images.get_or_compute_many(keys, encode_missing)

    def find_uncached(self, images: Sequence[LazyImage], closer: bool) -> list[LazyImage]:
        """Return each distinct image that has no cached embedding. The others are marked as recently used."""
        images_by_key = {(image.content_hash, closer): image for image in images}
        return [image for key, image in images_by_key.items() if self._images.get(key) is None]

    def store_features(
        self, images: Sequence[LazyImage], closer: bool, embeddings: Sequence[ImageEmbedding]
    ) -> None:
        """Cache `embeddings` that the same backbone computed on another device, one for each image."""
        for image, embedding in zip(images, embeddings, strict=True):
            self._images.put((image.content_hash, closer), embedding)

    def compute_attention(self, image: LazyImage, closer: bool = False) -> list[Tensor]:
        return self._attention.get_or_compute(
            (image.content_hash, closer), lambda: self._backbone.compute_attention(image, closer)
        )

    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        def embed_missing(missing_texts: list[str]) -> list[Tensor]:
            # A row that is a view would keep its whole batch in memory.
            return [row.clone() for row in self._backbone.embed_phrases(missing_texts)]

        return torch.stack(self._phrases.get_or_compute_many(texts, embed_missing))

    def clear(self) -> None:
        self._images.clear()
        self._attention.clear()
        self._phrases.clear()


@cache
def get_embedding_cache(backbone: Backbone) -> EmbeddingCache:
    """Return the one cache of `backbone`, so that models that share it encode an image only once."""
    return EmbeddingCache(backbone)


def _count_embedding_bytes(embedding: ImageEmbedding) -> int:
    tensors = [value for value in vars(embedding).values() if isinstance(value, Tensor)]
    attention = embedding.attention if isinstance(embedding, PrecomputedEmbedding) else []
    return sum(tensor.nbytes for tensor in tensors) + sum(array.nbytes for array in attention)


def _count_attention_bytes(attention_maps: list[Tensor]) -> int:
    return sum(attention.nbytes for attention in attention_maps)
