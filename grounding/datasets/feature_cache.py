"""On-disk caches of image embeddings, caption graphs and phrase embeddings.

Each is keyed by the input's content and by the backbone or the parser, so an entry is never stale.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from grounding.backbones.base import Backbone, ImageEmbedding
from grounding.language.graph import CaptionGraph
from grounding.language.parser import Parser
from grounding.language.vocabulary import ParseRequest
from grounding.preprocessing.image import LazyImage, load_image
from grounding.preprocessing.queries import QueryBuilder
from grounding.storage.disk_cache import DiskCache
from grounding.storage.resources import get_cache_directory
from grounding.utils.files import write_atomically

ImageView = tuple[Path, bool]
"""An image file, and whether it is mirrored (flipped horizontally)."""

_GRAPH_ADAPTER = TypeAdapter(CaptionGraph)


class ImageFeatureCache:
    """One safetensors file for each image, with a tensor for each field of `ImageEmbedding`.

    A file is read on demand, and recomputed if it is corrupt or has other tensor names.
    """

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        digest = hashlib.sha256(backbone.identity.encode()).hexdigest()[:16]
        self._directory = get_cache_directory(f"features-{digest}")
        self._cache_paths: dict[ImageView, Path] = {}

    def add(self, views: Sequence[ImageView], overwrite: bool = False) -> None:
        """Encode the uncached `views` in one batch, or all of them if `overwrite` is true."""
        missing_images: dict[Path, LazyImage] = {}
        for image_path, is_mirrored in views:
            image = load_image(image_path)
            stem = f"{image.content_hash}-m" if is_mirrored else image.content_hash
            cache_path = self._cache_paths[image_path, is_mirrored] = self._directory / f"{stem}.safetensors"
            if overwrite or not _has_valid_header(cache_path):
                missing_images[cache_path] = (
                    LazyImage(ImageOps.mirror(image.decode())) if is_mirrored else image
                )
        embeddings = self._backbone.encode_images(list(missing_images.values()))
        for cache_path, embedding in zip(missing_images, embeddings, strict=True):
            _save_embedding(embedding, cache_path)

    def __getitem__(self, view: ImageView) -> ImageEmbedding:
        if view not in self._cache_paths:
            self.add([view])
        try:
            return _load_embedding(self._cache_paths[view])
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            self.add([view], overwrite=True)
            return _load_embedding(self._cache_paths[view])


def _has_valid_header(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return {"patch_features", "image_size"} <= set(file.keys())
    except (OSError, SafetensorError):
        return False


def _save_embedding(embedding: ImageEmbedding, path: Path) -> None:
    fields = {name: value for name, value in vars(embedding).items() if value is not None}
    tensors = {name: torch.as_tensor(value).contiguous() for name, value in fields.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors))


def _load_embedding(path: Path) -> ImageEmbedding:
    tensors = load(path.read_bytes())
    width, height = tensors.pop("image_size").tolist()
    is_grayscale, is_blank = bool(tensors.pop("is_grayscale")), bool(tensors.pop("is_blank"))
    return ImageEmbedding(**tensors, image_size=(width, height), is_grayscale=is_grayscale, is_blank=is_blank)


class TextFeatureCache:
    """Caches the parser's graphs and the backbone's float16 phrase embeddings."""

    def __init__(self, backbone: Backbone, parser: Parser, query_builder: QueryBuilder) -> None:
        def compute_graphs(keys: list[str]) -> Iterable[bytes]:
            return map(_GRAPH_ADAPTER.dump_json, parser.parse_many(map(json.loads, keys)))

        def compute_embeddings(texts: list[str]) -> Iterable[bytes]:
            return (row.tobytes() for row in backbone.embed_phrases(texts).half().cpu().numpy())

        self._graphs = DiskCache(f"graphs {parser.fingerprint}", compute_graphs, "Parsing")
        self._embeddings = DiskCache(backbone.identity, compute_embeddings, "Embedding phrases")
        self._query_builder = query_builder
        self.embed_phrases = query_builder.wrap_embedder(self._load_embeddings)
        """Embeds uncached texts one at a time, so pass many texts to `add` first."""

    def parse(self, requests: Sequence[ParseRequest]) -> list[CaptionGraph]:
        return self._query_builder.vocabulary.parse(requests, self._load_graphs)

    def add(self, texts: Iterable[str]) -> None:
        """Embed the uncached `texts` in batches."""
        self._embeddings.compute_missing(self._query_builder.list_backbone_texts(texts))

    def _load_graphs(self, requests: Sequence[ParseRequest]) -> list[CaptionGraph]:
        keys = [json.dumps(request) for request in requests]
        self._graphs.compute_missing(keys)
        return [_GRAPH_ADAPTER.validate_json(self._graphs[key]) for key in keys]

    def _load_embeddings(self, texts: Sequence[str]) -> Tensor:
        rows = [np.frombuffer(self._embeddings[text], np.float16) for text in texts]
        return torch.from_numpy(np.stack(rows))
