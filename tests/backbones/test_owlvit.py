"""The OWL-ViT backbone, compared with transformers' implementation and across precisions."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.nn.functional import cosine_similarity

from grounding.backbones.cache import EmbeddingCache
from grounding.backbones.owlvit import REPOSITORY, REVISION
from grounding.backbones.owlvit.backbone import INT8_CACHE_NAME, OwlViT
from grounding.backbones.registry import BackboneConfig, load_backbone
from grounding.preprocessing.image import load_image
from grounding.storage.resources import ASSETS, get_cache_directory
from grounding.utils.boxes import box_iou, cxcywh_to_xyxy

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
PHRASES = ["a cup", "the woman's café spoon", "x", "2 saucers"]
COFFEE = ASSETS / "coffee.jpg"


@pytest.fixture(scope="module")
def backbone():
    return load_backbone(BackboneConfig(), CPU)


def predict_logits_and_boxes(backbone):
    (embedding,) = backbone.encode_images([load_image(COFFEE)])
    return embedding.compute_logits(backbone.embed_phrases(PHRASES)), embedding.boxes


def test_identity_matches_stored_checkpoints(backbone):
    assert backbone.identity == f"{REPOSITORY}@cbc355fb364588351c5d51c7f74465e8e7ec6f72 400 cells int8"


def test_published_grid_matches_transformers():
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    processor = OwlViTProcessor.from_pretrained(REPOSITORY, revision=REVISION)
    inputs = processor(text=[PHRASES], images=Image.open(COFFEE), return_tensors="pt")
    model = OwlViTForObjectDetection.from_pretrained(
        REPOSITORY, revision=REVISION, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = model(**inputs)
        layer_attention = model.owlvit.vision_model(inputs.pixel_values, output_attentions=True).attentions
    expected_attention = torch.cat(layer_attention[3:8]).mean((0, 1))[1:, 1:]

    backbone = OwlViT(CPU, use_published_grid=True, precision="float32")
    logits, boxes = predict_logits_and_boxes(backbone)
    (attention,) = backbone.compute_attention(load_image(COFFEE))
    assert (attention - expected_attention).abs().sum(1).mean() < 0.02
    assert (logits - expected.logits[0].T).abs().mean() < 0.05
    assert (boxes - cxcywh_to_xyxy(expected.pred_boxes[0]).clamp(0, 1)).abs().mean() < 0.002


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_int8_is_close_to_float(backbone, precision, capsys):
    reference, image = OwlViT(CPU, precision=precision), load_image(COFFEE)
    assert capsys.readouterr().err == "", "Loading must not write a progress bar to a pipe."
    logits, boxes = predict_logits_and_boxes(backbone)
    expected_logits, expected_boxes = predict_logits_and_boxes(reference)
    assert cosine_similarity(backbone.embed_phrases(PHRASES), reference.embed_phrases(PHRASES)).min() > 0.995
    assert (logits - expected_logits).abs().mean() < 0.5
    assert box_iou(boxes[logits[0].argmax()], expected_boxes[expected_logits[0].argmax()]) > 0.9
    if precision == "float32":
        attention_error = backbone.compute_attention(image)[0] - reference.compute_attention(image)[0]
        assert attention_error.abs().sum(1).mean() < 0.06


def test_compute_attention_returns_one_block_per_window_and_is_cached(backbone):
    image, cache = load_image(COFFEE), EmbeddingCache(backbone)
    attention = torch.block_diag(*cache.compute_attention(image, closer=True))
    patch_boxes = backbone.encode_images([image], closer=True)[0].patch_boxes
    assert attention.shape == (len(patch_boxes), len(patch_boxes))
    assert torch.equal(attention[:400, :400], cache.compute_attention(image)[0])
    # In the tiles too, a patch attends to its neighbors far more than to the rest of its window.
    tile_attention = attention[400:]
    is_neighbor, is_same_window = torch.cdist(patch_boxes, patch_boxes)[400:] < 0.06, tile_attention > 0
    neighbor_mean = tile_attention[is_neighbor & is_same_window].mean()
    assert neighbor_mean > 4 * tile_attention[~is_neighbor & is_same_window].mean()
    assert cache.compute_attention(image) is cache.compute_attention(load_image(COFFEE.read_bytes()))


def test_embed_phrases_is_independent_of_batch(backbone):
    phrases = [*PHRASES, "word " * 40, "a", "a cup of tea", "", "a cup"]
    other_phrases = [f"{phrase} {number}" for number in range(20) for phrase in PHRASES]
    expected = torch.cat([backbone.embed_phrases([phrase]) for phrase in phrases])
    batched = backbone.embed_phrases(phrases + other_phrases)[: len(phrases)]
    assert cosine_similarity(batched, expected).min() > 0.9999


def test_tokenize_returns_character_offsets_without_truncation(backbone):
    text = "İ ﬁne 🐕 Dog’s " + "hat " * 30
    tokens = backbone.tokenize(text)
    assert [text[slice(*span)] for span in tokens.offsets[-32:]] == ["Dog", "’s", *["hat"] * 30]
    assert tokens.ids[-32:-30] == backbone.tokenize("dog's").ids


@pytest.mark.usefixtures("backbone")
@pytest.mark.parametrize("tower_name", ["vision", "text"])
def test_adjacent_int8_products_fit_in_int16(tower_name):
    """A CPU with AVX2 and no VNNI sums them in int16."""
    model = onnx.load(get_cache_directory(INT8_CACHE_NAME) / f"{tower_name}.onnx")
    initializers = map(onnx.numpy_helper.to_array, model.graph.initializer)
    weights = [array.astype(np.int16) for array in initializers if array.dtype == np.int8 and array.ndim]
    assert len(weights) >= 48
    assert 255 * max(int(np.abs(weight[1:] + weight[:-1]).max()) for weight in weights) < 2**15
