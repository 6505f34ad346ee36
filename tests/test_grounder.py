"""The library's interface. `test_weights.py` tests the shipped weights' predictions."""

import json
import logging
import math
import multiprocessing
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from grounding import Grounder, GroundingError, Request
from grounding.backbones.cache import get_embedding_cache
from grounding.storage.resources import ASSETS
from helpers.teaching import CAT, COFFEE, CUP, ROCKET

pytestmark = pytest.mark.slow

ASTRONAUT = ASSETS / "astronaut.jpg"


@pytest.fixture(scope="module")
def default_grounder():
    """For the code that does not depend on the model. `grounder` is each model in turn."""
    return Grounder.load(device="cpu")


def assert_results_close(actual, expected):
    np.testing.assert_allclose(actual.explanation.scores, expected.explanation.scores, atol=1e-4)
    for actual_phrase, expected_phrase in zip(actual.phrases, expected.phrases, strict=True):
        assert actual_phrase.score == pytest.approx(expected_phrase.score, abs=1e-4)
        np.testing.assert_allclose(actual_phrase.boxes, expected_phrase.boxes, atol=0.01)


@pytest.mark.parametrize("color", ["white", "black", "gray", "skyblue", "green", "tan", "navy"])
def test_blank_image_scores_zero(grounder, color):
    image = Image.new("RGB", (640, 480), color)
    caption = (
        "A man in a white shirt and a dog stand on the grass by a wall under the sky, near sand and water"
    )
    for result in (grounder.ground(image, caption), grounder.detect(image, ["sky", "snow", "wall"])):
        assert {phrase.score for phrase in result.phrases} == {0}


def test_non_english_caption_gets_note_and_no_box(grounder):
    result = grounder.ground(COFFEE, "Una taza de café con una cuchara en la mesa")
    assert "English" in result.notes[0]
    assert not any(phrase.found for phrase in result.phrases)


@pytest.mark.parametrize("template", ["{} and {}", "{}, {}", "{}\n{}", "A table with {} and {}."])
def test_boxes_are_independent_of_list_order(grounder, template):
    def get_boxes(*texts):
        phrases = grounder.ground(COFFEE, template.format(*texts), threshold=0).phrases
        return [phrase.box for phrase in phrases[-2:]]

    np.testing.assert_allclose(get_boxes("a cup", "a spoon"), get_boxes("a spoon", "a cup")[::-1], atol=0.01)


def test_ground_many_matches_ground(grounder):
    requests = [
        Request(COFFEE, "a spoon on a saucer"),
        Request(ROCKET, "sky"),
        Request(COFFEE, "a cup", [(2, 5)]),
    ]
    for request, result in zip(requests, grounder.ground_many(requests), strict=True):
        assert_results_close(result, grounder.ground(request.image, request.caption, request.spans))


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([(COFFEE, "a cup")], "item 0 is tuple"),
        ([Request(COFFEE, "a cup"), (COFFEE, "a spoon")], "item 1 is tuple"),
        (Request(COFFEE, "a cup"), "not Request"),
    ],
)
def test_ground_many_rejects_other_types_than_request(default_grounder, requests, message):
    with pytest.raises(GroundingError, match=rf"`requests` must be a list of Request.*{message}"):
        default_grounder.ground_many(requests)


def test_to_dict_is_json_with_attribute_names(grounder):
    result = grounder.ground(ASTRONAUT, "A woman in an orange suit")
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data == result.to_dict()
    assert data["relations"] == [{"subject": 0, "object": 1, "text": "in"}]
    assert data["phrases"][0].keys() == vars(result.phrases[0]).keys() - {"track_ids"}  # Only video has ids.


def test_detect_gives_one_phrase_per_name_and_thresholds_each_box(grounder):
    result = grounder.detect(COFFEE, iter(["Tea_spoon", "cup", "a, b", "cup"]), threshold=0)
    assert [phrase.text for phrase in result.phrases] == ["Tea spoon", "cup", "a, b", "cup"]
    for phrase in result.phrases:
        assert phrase.text == result.caption[phrase.start : phrase.end]
        assert phrase.found
    spoon = result.phrases[0]
    assert spoon.box_scores == sorted(spoon.box_scores, reverse=True)
    assert spoon.score >= spoon.box_scores[0]
    assert len(spoon.boxes) == len(spoon.box_scores) > 2
    assert result.with_threshold(spoon.box_scores[1]).phrases[0].boxes == spoon.boxes[:2]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()


@pytest.mark.parametrize(
    "caption", ["cup, spoon, cell phone", "cup . spoon . cell phone", "cup/spoon/cell phone"]
)
def test_caption_of_class_names_matches_detect(grounder, caption):
    actual, expected = (
        [(phrase.text, phrase.boxes, phrase.score) for phrase in result.phrases]
        for result in (
            grounder.ground(COFFEE, caption),
            grounder.detect(COFFEE, ["cup", "spoon", "cell phone"]),
        )
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cup", "must be a list"),
        ([], "from 1 to"),
        (["cup"] * 1501, "1,500"),
        (["cup", " _"], "Name 2 is empty"),
        ([3], "not int"),
    ],
)
def test_detect_rejects_invalid_names(default_grounder, names, message):
    with pytest.raises(GroundingError, match=message):
        default_grounder.detect(COFFEE, names)


def test_what_if_changes_scores_without_side_effects(grounder):
    result = grounder.ground(ASTRONAUT, "A woman in an orange suit")
    for change in [{"cut": [(0, 1)]}, *({"off": [switch]} for switch in grounder.switches)]:
        changed = grounder.what_if(result, **change)
        assert not np.allclose(changed.explanation.scores, result.explanation.scores)
    assert grounder.what_if(result).to_dict() == result.to_dict()
    for change, message in [({"cut": [(0, 2)]}, "from 0 to 1"), ({"off": ["wings"]}, "not 'wings'")]:
        with pytest.raises(GroundingError, match=message):
            grounder.what_if(result, **change)


@pytest.mark.parametrize("threshold", [-0.1, 1.5, math.nan, "high"])
def test_ground_rejects_invalid_threshold(default_grounder, threshold):
    with pytest.raises(GroundingError, match="threshold"):
        default_grounder.ground(COFFEE, "a cup", threshold=threshold)


@settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.text(max_size=12) | st.sampled_from([" a cup ", " on ", "\n", "<|endoftext|>"])).map("".join)
)
def test_any_caption_gives_valid_result_or_grounding_error(grounder, caption):
    try:
        result = grounder.ground(COFFEE, caption, threshold=0)
    except GroundingError:
        assert not any(character.isalnum() for character in caption)
        return
    assert result.phrases
    assert 0 <= result.support <= 1
    assert all(claim.text == caption[claim.start : claim.end] for claim in result.claims)
    for phrase in result.phrases:
        assert phrase.text == caption[phrase.start : phrase.end]
        assert 0 <= phrase.score <= 1
        assert all(0 <= x1 < x2 <= 600 and 0 <= y1 < y2 <= 400 for x1, y1, x2, y2 in phrase.boxes)


@pytest.fixture(scope="module")
def forkserver_executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        yield executor


def test_pickled_grounder_gives_same_result_in_worker(default_grounder, forkserver_executor):
    arguments = COFFEE, "a spoon on a saucer"
    result = forkserver_executor.submit(default_grounder.ground, *arguments).result()
    assert result.model == default_grounder.name
    assert all(phrase.found for phrase in result.phrases)
    assert_results_close(result, default_grounder.ground(*arguments))


def test_pickled_grounder_keeps_taught_word_without_its_directory(forkserver_executor, tmp_path):
    directory = tmp_path / "taught"
    Grounder.load("lspn", "cpu").teach("blick", [(COFFEE, [CUP]), (CAT, [])]).save(directory)
    taught = Grounder.load(directory, "cpu")
    shutil.rmtree(directory)
    arguments = COFFEE, "a blick next to a spoon"
    result = forkserver_executor.submit(taught.ground, *arguments).result()
    assert result.explanation.graph.nodes[0].taught == "blick"
    assert result.phrases[0].found
    assert_results_close(result, taught.ground(*arguments))


def test_load_logs_model_device_and_duration(caplog, capsys):
    with caplog.at_level(logging.INFO, "grounding"):
        Grounder.load("lspn", "cpu")
    (record,) = [record for record in caplog.records if record.name == "grounding.grounder"]
    assert record.levelno == logging.INFO
    assert re.fullmatch(r"Loaded model 'lspn' on cpu in \d+\.\d\d s", record.getMessage())
    assert capsys.readouterr().out == ""


def test_detect_many_equals_detect(default_grounder):
    results = default_grounder.detect_many(iter([CAT, COFFEE, CAT]), iter(["cat", "cup"]))
    for result, image in zip(results, [CAT, COFFEE, CAT], strict=True):
        assert_results_close(result, default_grounder.detect(image, ["cat", "cup"]))
    assert default_grounder.detect_many([], ["cat"]) == []


@pytest.mark.parametrize("images", [CAT, str(CAT), np.zeros((32, 32, 3), np.uint8)])
def test_detect_many_rejects_single_image(default_grounder, images):
    with pytest.raises(GroundingError, match="must be a list of images"):
        default_grounder.detect_many(images, ["cat"])


@pytest.mark.parametrize("caption", ["a cup on a saucer", ["cup", "saucer"]])
def test_track_encodes_only_key_frames_and_caches_none(default_grounder, monkeypatch, caption):
    with Image.open(COFFEE) as image:
        frames = [image.crop((3 * index, 0, 540 + 3 * index, 400)) for index in range(5)]
    encode_images = Mock(wraps=default_grounder.backbone.encode_images)
    monkeypatch.setattr(default_grounder.backbone, "encode_images", encode_images)
    results = list(default_grounder.track(frames, caption, frame_rate=10))
    assert encode_images.call_count == 2
    assert [result.timestamp for result in results] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert all([phrase.track_ids for phrase in result.phrases] == [[1], [2]] for result in results)
    shift = np.subtract(results[3].phrases[0].box, results[0].phrases[0].box)
    assert shift == pytest.approx([-9, 0, -9, 0], abs=1)
    key_images = [results[0].image, results[4].image]
    assert get_embedding_cache(default_grounder.backbone).find_uncached(key_images, False) == key_images


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"caption": " "}, "empty"),
        ({"caption": ["cat"], "spans": [(0, 3)]}, "needs a caption"),
        ({"caption": "a cat", "frame_rate": 0}, "`frame_rate` must be a positive"),
        ({"caption": "a cat", "key_frame_interval": math.nan}, "`key_frame_interval` must be a positive"),
    ],
)
def test_track_validates_arguments_before_iteration(default_grounder, arguments, message):
    with pytest.raises(GroundingError, match=message):
        default_grounder.track([CAT], **arguments)
