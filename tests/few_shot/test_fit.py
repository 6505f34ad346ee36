"""`fit_word`, through `Grounder.teach`, on the example images."""

import pytest
import torch
from PIL import Image, ImageOps

from grounding import GroundingError
from grounding.backbones.cache import get_embedding_cache
from grounding.few_shot.background import load_background
from grounding.few_shot.config import DEFAULT_FEW_SHOT_CONFIG
from grounding.preprocessing.image import load_image
from helpers.teaching import CAT, COFFEE, CUP, ROCKET, WHOLE_CAT, ApproxBox, find_box

pytestmark = pytest.mark.slow

FLIPPED_CUP = [600 - CUP[2], CUP[1], 600 - CUP[0], CUP[3]]


def load_flipped_coffee():
    return ImageOps.mirror(Image.open(COFFEE))


def list_verdicts(grounder, image, caption):
    return [claim.verdict for claim in grounder.ground(image, caption).claims]


def test_teach_generalizes_from_one_image(grounder):
    taught_grounder, flipped_image = grounder.teach("XR-200", [(COFFEE, [CUP])]), load_flipped_coffee()
    assert find_box(taught_grounder, flipped_image, "the xr 200 on a saucer") == ApproxBox(FLIPPED_CUP)
    assert taught_grounder.detect(flipped_image, ["XR200s"]).phrases[0].boxes[0] == ApproxBox(FLIPPED_CUP)
    for image in (CAT, ROCKET):
        assert find_box(taught_grounder, image, "an XR-200") is None
        assert not taught_grounder.detect(image, ["XR-200"]).phrases[0].found
        assert list_verdicts(taught_grounder, image, "no XR-200") == ["supported"]
    assert list_verdicts(taught_grounder, COFFEE, "no XR-200") == ["contradicted"]
    assert find_box(taught_grounder, COFFEE, "a green XR-200") is None


def test_calibration_preserves_norm_and_region_ranking(base_grounder, taught_grounder):
    assert torch.from_numpy(taught_grounder.words[0].vector).norm() == pytest.approx(1, abs=0.15)
    [image_embedding] = base_grounder.backbone.encode_images([load_image(CAT)])
    bias_direction = load_background().compute_bias_direction(DEFAULT_FEW_SHOT_CONFIG.bias_direction_ridge)
    logit_shifts = image_embedding.compute_logits(bias_direction) - image_embedding.logit_bias
    assert logit_shifts.median() == pytest.approx(1, abs=0.15) and logit_shifts.std() < 0.2


def test_teach_changes_neither_other_captions_nor_base_model(base_grounder):
    def compute_results(grounder, names):
        return [
            grounder.ground(COFFEE, f"a {names[0]} on a gadget").to_dict(),
            grounder.detect(COFFEE, names).to_dict(),
        ]

    known_word_results = compute_results(base_grounder, ["cup", "spoon"])
    new_word_results = compute_results(base_grounder, ["blick"])
    taught_grounder = base_grounder.teach("blick", [(COFFEE, [CUP])])
    assert compute_results(taught_grounder, ["blick"]) != new_word_results
    assert compute_results(taught_grounder, ["cup", "spoon"]) == known_word_results
    assert compute_results(base_grounder, ["blick"]) == new_word_results
    assert not base_grounder.words
    embedding = torch.from_numpy(taught_grounder.words[0].vector)
    cached_embeddings = get_embedding_cache(base_grounder.backbone)._phrases._entries.values()
    assert not any(torch.equal(cached, embedding) for cached in cached_embeddings)


def test_teach_accumulates_words(taught_grounder):
    grounder = taught_grounder.teach("Rex", [(CAT, WHOLE_CAT)])
    placeholder_nouns = [(word.name, word.placeholder_noun) for word in grounder.words]
    assert placeholder_nouns == [("XR-200", "gadget"), ("Rex", "animal")]
    assert [phrase.found for phrase in grounder.detect(CAT, ["rex", "xr-200"]).phrases] == [True, False]


def test_teach_again_extends_corrects_or_replaces_word(taught_grounder):
    [extended_word] = taught_grounder.teach("xr 200", [(load_flipped_coffee(), [FLIPPED_CUP])]).words
    assert extended_word.image_count == 2
    assert find_box(taught_grounder.teach("XR-200", [(COFFEE, [])]), COFFEE, "an XR-200") is None
    grounder = taught_grounder.teach("XR-200", [(CAT, [WHOLE_CAT])])
    assert [grounder.detect(image, ["XR-200"]).phrases[0].found for image in (CAT, COFFEE)] == [True, False]


def test_teach_redefines_known_word_only_if_boxes_disagree(base_grounder):
    preserved = base_grounder.teach("cat", [(CAT, [WHOLE_CAT])])
    redefined = base_grounder.teach("cat", [(COFFEE, [CUP])])
    assert (preserved.words[0].redefined, redefined.words[0].redefined) == (False, True)
    assert find_box(preserved, CAT, "a striped cat") and not find_box(preserved, COFFEE, "a cat")
    assert find_box(redefined, COFFEE, "a cat") == ApproxBox(CUP)
    assert not find_box(redefined, CAT, "a cat")


@pytest.mark.parametrize(
    ("boxes", "message"), [([], "at least one image with a box"), ([[300, 200, 301, 201]], "detects nothing")]
)
def test_teach_rejects_support_set_without_positives(base_grounder, boxes, message):
    with pytest.raises(GroundingError, match=message):
        base_grounder.teach("blick", [(COFFEE, boxes)])
