"""A random backbone, hand-built caption graphs and small models, for tests that need no trained weights."""

import re
import zlib
from dataclasses import replace

import pytest
import torch

from grounding.backbones.base import ImageEmbedding, Tokens, make_grid_boxes
from grounding.language.graph import CaptionGraph, ColorAttribute, Node, Relation
from grounding.modeling.config import ModelConfig
from grounding.modeling.model import GroundingModel
from grounding.preprocessing.collate import collate_inputs
from grounding.preprocessing.queries import QueryBuilder

WIDTH = 24
_VOCABULARY_SIZE = 997

for_each_model = pytest.mark.parametrize("model_name", ["g3raphground", "lspn"])


class RandomBackbone:
    device = torch.device("cpu")
    token_embeddings = torch.randn(_VOCABULARY_SIZE, WIDTH, generator=torch.Generator().manual_seed(0))

    def tokenize(self, text):
        matches = list(re.finditer(r"\w+", text.lower()))
        ids = [zlib.crc32(match[0].encode()) % _VOCABULARY_SIZE for match in matches]
        return Tokens(ids, [match.span() for match in matches])

    def embed_tokens(self, ids):
        return self.token_embeddings[ids]

    def compute_attention(self, image, closer=False):
        return None

    def embed_phrases(self, texts):
        sums = [self.token_embeddings[self.tokenize(text).ids].sum(0) for text in texts]
        return torch.nn.functional.normalize(torch.stack(sums))


def make_random_embedding(seed, side=5):
    """Return an image embedding with a grid of `side` by `side` patches."""
    torch.manual_seed(seed)
    patch_count = side * side
    top_left = torch.rand(patch_count, 2) * 0.6
    boxes = torch.cat([top_left, top_left + 0.1 + torch.rand(patch_count, 2) * 0.3], 1)
    patch_features, class_embeddings = torch.randn(2, patch_count, WIDTH)
    return ImageEmbedding(
        patch_features=patch_features,
        boxes=boxes,
        patch_boxes=make_grid_boxes(side, side),
        global_feature=torch.randn(WIDTH),
        class_embeddings=class_embeddings,
        logit_bias=-4 * torch.ones(patch_count),
        image_size=(200, 100),
        color_samples=torch.randint(256, (patch_count, 100, 3), dtype=torch.uint8),
    )


def make_chain_graph(marked_caption):
    """Build the graph of a caption such as "[a man] in [a hat]". Each phrase is the subject of the next."""
    caption = marked_caption.replace("[", "").replace("]", "")
    nodes = []
    for index, match in enumerate(re.finditer(r"\[(.*?)\]", marked_caption)):
        text, start = match[1], match.start() - 2 * index
        span = start, start + len(text)
        category = "people" if index % 2 == 0 else "other"
        colors = (ColorAttribute(span, ("red",)),) if "red" in text else ()
        nodes.append(Node(*span, text, category, span, text.split()[-1], colors))
    relations = [
        Relation(index, index + 1, caption[nodes[index].end : nodes[index + 1].start].strip())
        for index in range(len(nodes) - 1)
    ]
    return CaptionGraph(caption, tuple(nodes), tuple(relations), len(nodes))


def make_inputs(*samples, cut=()):
    """Collate `samples`, each of which is an image embedding followed by captions for `make_chain_graph`."""
    backbone = RandomBackbone()
    items = [(image, list(map(make_chain_graph, captions))) for image, *captions in samples]
    return collate_inputs(items, backbone, backbone.embed_phrases, QueryBuilder(), cut)


def make_caption_inputs(marked_caption, cut=()):
    """Collate one caption with a fixed random image."""
    return make_inputs((make_random_embedding(0), marked_caption), cut=cut)


def make_two_image_inputs():
    """Collate three captions in two images. The last has phrases 3 to 5."""
    return make_inputs(
        (make_random_embedding(0), "[sky]"),
        (make_random_embedding(1), "[a cup] on [it]", "[a man] in [a red hat] by [dogs]"),
    )


def replace_relation_edges(inputs, **changes):
    """Return `inputs` with `changes` to the fields of its `RelationEdges`."""
    edges = replace(inputs.graph.relation_edges, **changes)
    return replace(inputs, graph=replace(inputs.graph, relation_edges=edges))


def perturb_weights(module):
    """Add noise to every parameter, so that zero-initialized branches have an effect, and set eval mode."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module.eval()


def create_small_model(name, **overrides):
    torch.manual_seed(0)
    defaults = {"name": name, "width": 16, "candidates": 12, "dropout": 0, "negative_count": 5}
    return GroundingModel(ModelConfig(**defaults | overrides), WIDTH, WIDTH)
