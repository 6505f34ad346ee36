"""The shipped weights' predictions on the example images, with a margin, at int8 and at float32."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from grounding import Grounder
from grounding.checkpoint import CONFIG_FILE
from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.storage.resources import ASSETS, CHECKPOINTS
from grounding.utils.boxes import box_iou

pytestmark = pytest.mark.slow

ASTRONAUT, COFFEE, CAMERA, CAT, ROCKET = (
    ASSETS / f"{name}.jpg" for name in ("astronaut", "coffee", "camera", "chelsea", "rocket")
)
WOMAN, FLAG, HELMET, SUIT = (20, 15, 365, 511), (0, 0, 105, 511), (278, 345, 505, 511), (20, 150, 365, 511)
CUP, SAUCER = (170, 18, 410, 305), (75, 70, 480, 390)
SPOON, HANDLE = (322, 65, 425, 327), (195, 228, 260, 308)
MAN, WHOLE_CAT, NOSE = (0, 62, 335, 511), (0, 0, 420, 299), (230, 220, 295, 268)
SCORE_MARGIN = 1.5
"""A score is this factor above or below the threshold, so that no runtime flips `found`."""

VARIANTS = [(name, backbone) for backbone in ("owlvit", "owlvit-float32") for name in SHIPPED_MODELS]


@pytest.fixture(scope="module")
def grounders(tmp_path_factory):
    by_variant = {}
    for name, backbone in VARIANTS:
        directory = shutil.copytree(CHECKPOINTS / name, tmp_path_factory.mktemp("weights") / name)
        config = json.loads((directory / CONFIG_FILE).read_text(encoding="utf-8"))
        (directory / CONFIG_FILE).write_text(json.dumps(config | {"backbone": {"name": backbone}}))
        by_variant[name, backbone] = Grounder.load(directory, "cpu")
    return by_variant


@pytest.fixture(params=VARIANTS, ids="-".join)
def grounder(request, grounders):
    return grounders[request.param]


def compute_iou(first, second):
    return box_iou(torch.tensor(first), torch.tensor(second))


def assert_phrases(result, expected_boxes):
    """`expected_boxes` has a box for each phrase, or None for one that must not be found."""
    for phrase, box in zip(result.phrases, expected_boxes, strict=True):
        if box is None:
            assert phrase.score < result.threshold / SCORE_MARGIN, phrase
        else:
            assert phrase.score > result.threshold * SCORE_MARGIN, phrase
            assert compute_iou(phrase.box, box) > 0.5, phrase


def concatenate_images(first, second=None):
    """Join two images, or one and its horizontal flip, with padding that keeps a usual aspect ratio."""
    left = Image.open(first).convert("RGB")
    right = ImageOps.mirror(left) if second is None else Image.open(second).convert("RGB")
    canvas = Image.new("RGB", (2 * left.width, round(1.4 * left.width)), "gray")
    canvas.paste(left, (0, 0))
    canvas.paste(right, (left.width, 0))
    return canvas


def shift_box(box, x, y=0):
    return np.add(box, (x, y, x, y)).tolist()


@pytest.mark.parametrize(
    ("image", "caption", "expected_boxes"),
    [
        (ASTRONAUT, "A woman next to a flag", [WOMAN, FLAG]),
        (ASTRONAUT, "A woman next to a helmet", [WOMAN, HELMET]),
        (COFFEE, "cup, saucer . table", [CUP, SAUCER, (0, 0, 600, 400)]),
        (CAMERA, "A MAN WITH A TRIPOD", [MAN, (240, 190, 410, 500)]),
        (CAT, "a cat", [WHOLE_CAT]),
        (ROCKET, "a rocket", [(303, 125, 340, 410)]),
        (ASTRONAUT, "A woman has fun and looks at the camera", [WOMAN, None, None]),
        (COFFEE, "a spoon", [SPOON]),
        (COFFEE, "spoon", [SPOON]),
        (COFFEE, "A spoon on a saucer", [SPOON, SAUCER]),
        (COFFEE, "a cup, a giraffe, a bicycle and a man", [CUP, None, None, None]),
        # Colors.
        (ASTRONAUT, "an orange suit", [SUIT]),
        (ASTRONAUT, "a green suit", [None]),
        (ASTRONAUT, "a red, white and blue flag", [FLAG]),
        (ASTRONAUT, "a green and yellow flag", [None]),
        (CAT, "the cat that is not blue", [WHOLE_CAT]),
        # Negations.
        (ASTRONAUT, "a woman without an umbrella", [WOMAN, None]),
        (CAMERA, "a man without an umbrella", [MAN, None]),
        (ASTRONAUT, "a woman not wearing an orange suit", [None, None]),
        # Two phrases and one instance.
        (CAMERA, "A man and a child", [MAN, None]),
        (ASTRONAUT, "A man and a woman next to a flag", [None, WOMAN, FLAG]),
        # Parts, questions and similar classes.
        (CAT, "the nose of the cat", [NOSE]),
        (CAT, "the nose of the horse", [None]),
        (CAT, "the horse's left ear", [None]),
        (COFFEE, "the handle of the cup", [HANDLE]),
        (COFFEE, "Is there a bicycle in this picture?", [None]),
        (CAT, "cat . dog . rabbit . hot dog", [WHOLE_CAT, None, None, None]),
    ],
)
def test_ground_finds_expected_boxes(grounder, image, caption, expected_boxes):
    assert_phrases(grounder.ground(image, caption), expected_boxes)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="a known error of the shipped weights")
@pytest.mark.parametrize(
    ("image", "caption", "expected_boxes"),
    [
        (COFFEE, "red cup . blue cup . green cup", [CUP, None, None]),
        (COFFEE, "cup handle", [HANDLE]),
        (CAMERA, "a woman", [None]),
    ],
)
def test_ground_on_known_failures(grounder, image, caption, expected_boxes):
    assert_phrases(grounder.ground(image, caption), expected_boxes)


@pytest.mark.parametrize(
    "caption", ["two women", "three women", "woman", "all women", "How many women are there?"]
)
def test_two_instances_get_two_boxes(grounder, caption):
    (phrase,) = grounder.ground(concatenate_images(ASTRONAUT), caption).phrases
    assert sorted(box[0] < 512 for box in phrase.boxes) == [False, True]
    x1, y1, x2, y2 = zip(*phrase.boxes, strict=True)
    assert phrase.box == (min(x1), min(y1), max(x2), max(y2))


def test_part_is_found_inside_its_whole(grounder):
    canvas = Image.new("RGB", (751, 300))
    canvas.paste(Image.open(ASTRONAUT), (-100, 0))
    canvas.paste(Image.open(CAT), (300, 0))
    assert_phrases(grounder.ground(canvas, "the mouth of the woman"), [(98, 135, 150, 160)])
    assert_phrases(grounder.ground(canvas, "the cat's nose"), [shift_box(NOSE, 300)])


def test_distinct_phrases_get_one_instance_each(grounder):
    phrases = grounder.ground(concatenate_images(ASTRONAUT), "a woman and another woman").phrases
    assert sorted(box[0] < 512 for phrase in phrases for box in phrase.boxes) == [False, True]


@pytest.mark.parametrize(("image", "noun"), [(ASTRONAUT, "woman"), (COFFEE, "cup"), (CAMERA, "man")])
@pytest.mark.parametrize("template", ["the {noun} on the {side}", "the {side} {noun}"])
def test_position_word_selects_side(grounder, image, noun, template):
    canvas = concatenate_images(image)
    for side in ("left", "right"):
        (phrase,) = grounder.ground(canvas, template.format(noun=noun, side=side)).phrases
        assert (phrase.box[0] + phrase.box[2] < canvas.width) == (side == "left")


@pytest.mark.parametrize(
    ("woman_relation", "man_relation"),
    [
        ("closest to the flag", "farthest from the flag"),
        ("in an orange suit", "not in an orange suit"),
        ("to the left of the tripod", "farthest from the flag"),
    ],
)
def test_relation_selects_one_of_two_people(grounder, woman_relation, man_relation):
    for relation, box in ((woman_relation, WOMAN), (man_relation, shift_box(MAN, 512))):
        result = grounder.ground(concatenate_images(ASTRONAUT, CAMERA), f"the person {relation}")
        assert compute_iou(result.phrases[0].box, box) > 0.5


def test_false_color_contradicts_only_its_claim(grounder):
    true_result, false_result = (
        grounder.ground(ASTRONAUT, f"a woman in {color} suit next to a flag")
        for color in ("an orange", "a green")
    )
    assert {claim.verdict for claim in true_result.claims} == {"supported"}
    claims = {claim.text: claim for claim in false_result.claims}
    assert claims["green"].verdict == "contradicted"
    assert claims["green"].reason.startswith("The suit looks")
    assert {claims[text].verdict for text in ("a woman", "suit", "next to", "a flag")} == {"supported"}
    assert true_result.support > 5 * false_result.support


def test_contradicted_color_keeps_score_below_threshold(grounder):
    exponent = grounder.config.calibration.constraint_exponent
    assert DEFAULT_POSTPROCESS_CONFIG.contradicted_threshold**exponent < grounder.threshold


def test_absent_second_instance_is_contradicted(grounder):
    result = grounder.ground(CAMERA, "a man and another man")
    assert sorted(phrase.found for phrase in result.phrases) == [False, True]
    reasons = [claim.reason for claim in result.claims if claim.verdict == "contradicted"]
    assert reasons == ["No other man can be seen."]


def test_true_negation_is_supported(grounder):
    result = grounder.ground(CAMERA, "A man without a backpack stands behind a camera on a tripod.")
    assert [claim.verdict for claim in result.claims if claim.kind == "negation"] == ["supported"]


def test_color_is_unchecked_in_grayscale_image(grounder):
    result = grounder.ground(CAMERA, "a blue coat")
    assert result.phrases[0].score > SCORE_MARGIN * result.threshold
    verdicts = {claim.kind: claim.verdict for claim in result.claims}
    assert verdicts == {"thing": "supported", "colour": "unchecked"}


def test_long_span_refers_to_its_head_noun(grounder):
    caption = (
        "the smiling woman in an orange suit who stands beside a big round black helmet and a model rocket"
    )
    assert_phrases(grounder.ground(ASTRONAUT, caption, [(0, len(caption))]), [WOMAN])


def test_zero_threshold_gives_box_for_absent_object(grounder):
    result = grounder.ground(COFFEE, "a giraffe")
    assert (result.phrases[0].boxes, result.phrases[0].box) == ([], None)
    assert result.with_threshold(0).phrases[0].box


@pytest.mark.parametrize("size", [(2400, 600), (600, 2400), (4800, 420)])
def test_boxes_are_correct_at_extreme_aspect_ratio(grounder, size):
    canvas, x, y = Image.new("RGB", size, "white"), (size[0] - 600) * 2 // 3, (size[1] - 400) * 2 // 3
    canvas.paste(Image.open(COFFEE), (x, y))
    assert_phrases(
        grounder.ground(canvas, "a cup and a saucer"), [shift_box(CUP, x, y), shift_box(SAUCER, x, y)]
    )


def test_closer_detects_small_object(grounder):
    canvas = Image.open(ROCKET).resize((1920, 1280))
    canvas.paste(Image.open(CAT).resize((112, 75)), (1300, 300))
    untiled, tiled = (grounder.detect(canvas, ["cat"], 0, closer).phrases[0] for closer in (False, True))
    assert tiled.score > 3 * untiled.score
    assert compute_iou(tiled.boxes[0], (1300, 300, 1412, 375)) > 0.5


def test_last_phrase_of_long_caption_is_grounded(grounder):
    caption = "A small silver spoon lies on a wooden table near a hot drink. " * 24 + "There is a saucer"
    last_phrase = grounder.ground(COFFEE, caption).phrases[-1]
    assert last_phrase.text == "a saucer"
    assert compute_iou(last_phrase.box, SAUCER) > 0.5
