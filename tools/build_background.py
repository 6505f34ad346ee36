"""Builds `grounding/few_shot/background.safetensors` from training images, without using their labels.

python tools/build_background.py coco/instances_train.json
"""

import hashlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from grounding.backbones.base import ImageEmbedding
from grounding.backbones.registry import BackboneConfig, load_backbone
from grounding.datasets.loading import read_examples
from grounding.datasets.samples import SampleBuilder
from grounding.few_shot.background import BACKGROUND_FILE, PLACEHOLDER_NOUNS
from grounding.language.class_names import build_noun_query
from grounding.language.lexicon import category, common_nouns
from grounding.preprocessing.image import read_image_size
from grounding.preprocessing.queries import QueryBuilder

IMAGE_COUNT = 500
REGIONS_PER_IMAGE = 24
BASIS_RANK = 192
MIN_IMAGE_SIZE = 300
"""In pixels, of the longer side."""


def select_images(data_path: Path) -> list[Path]:
    """Return a sample of the training images that depends only on their file names."""
    paths = {example.image for example in read_examples(data_path, "train")}
    large_paths = (path for path in paths if max(read_image_size(path)) >= MIN_IMAGE_SIZE)
    return sorted(large_paths, key=lambda path: hashlib.sha256(path.name.encode()).digest())[:IMAGE_COUNT]


def select_regions(image_embedding: ImageEmbedding, noun_embeddings: Tensor) -> Tensor:
    """Greedily select the indices of the regions that retain most of each noun's best score."""
    scores = (image_embedding.compute_logits(noun_embeddings) + 3).sigmoid()
    retained_scores, indices = torch.zeros(len(noun_embeddings), 1), []
    for _ in range(REGIONS_PER_IMAGE):
        indices.append(int((scores - retained_scores).relu().sum(0).argmax()))
        retained_scores = retained_scores.maximum(scores[:, indices[-1:]])
    return torch.tensor(indices)


def main(data_path: Path) -> None:
    builder = SampleBuilder(load_backbone(BackboneConfig(), torch.device("cpu")), QueryBuilder())
    image_paths = select_images(data_path)
    queries = [build_noun_query(noun) for noun in common_nouns()]
    builder.text_cache.add(queries)
    noun_embeddings = builder.text_cache.embed_phrases(queries).float()
    embedding_rows, bias_rows = [], []
    for path in image_paths:
        image_embedding = builder.image_cache[path, False]
        indices = select_regions(image_embedding, noun_embeddings)
        embedding_rows.append(image_embedding.class_embeddings[indices])
        bias_rows.append(image_embedding.logit_bias[indices])
    class_embeddings = torch.stack(embedding_rows).float()

    basis = torch.linalg.svd(class_embeddings.flatten(0, 1), full_matrices=False).Vh[:BASIS_RANK]
    projected_embeddings = class_embeddings @ basis.T
    scales = projected_embeddings.abs().amax((0, 1)) / 127
    category_indices = {name: index for index, name in enumerate(PLACEHOLDER_NOUNS)}
    noun_categories = [category_indices.get(category(noun) or "", 0) for noun in common_nouns()]
    tensors = {  # `load_background` reads these names.
        "basis": basis.half().contiguous(),
        "codes": (projected_embeddings / scales).round().to(torch.int8),
        "steps": scales,
        "bias": torch.stack(bias_rows).half(),
        "nouns": (noun_embeddings @ basis.T).half(),
        "kinds": torch.tensor(noun_categories, dtype=torch.uint8),
        "noun": noun_embeddings.mean(0),
    }
    image_names = json.dumps([path.name for path in image_paths])
    save_file(tensors, BACKGROUND_FILE, {"photographs": image_names, "backbone": builder.backbone.identity})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
