import base64
import io
import json
from pathlib import Path
from zipfile import ZipFile

import pytest
from jinja2 import UndefinedError

from grounding import GroundingError, Request
from grounding.datasets.loading import read_examples
from grounding.ui import rendering
from grounding.ui.handlers import Handlers
from grounding.ui.schemas import (
    AnnotationSet,
    AnswerRequest,
    CheckpointRequest,
    FigureRequest,
    FileRequest,
    ImageMessage,
    TeachRequest,
)
from helpers.app import IMAGE_PATH, SPOON_BOX, make_prompt

pytestmark = pytest.mark.slow

TEACH_REQUEST = TeachRequest(
    model="lspn", lessons=[{"name": "XR-200", "examples": [{"photo": str(IMAGE_PATH), "boxes": [SPOON_BOX]}]}]
)


@pytest.fixture(scope="module")
def handlers(engine):
    return Handlers(engine)


@pytest.fixture(scope="module")
def words(handlers):
    return handlers.teach_words(TEACH_REQUEST)["words"]


def get_phrases(handlers, text, **fields):
    request = AnswerRequest(question=make_prompt(text, **fields), models=["lspn"])
    return handlers.render_answer(request)["runs"][0]["phrases"]


def open_archive(download):
    return ZipFile(io.BytesIO(base64.b64decode(download["base64"])))


@pytest.mark.parametrize(
    ("mode", "text", "word", "is_unmodified", "is_common"),
    [
        ("caption", "My Torque Wrench lies on a bench", "torque wrench", True, False),
        ("caption", "two old torque wrenches on a bench", "torque wrench", False, False),
        ("caption", "two big red wumples on a bench", "wumple", False, False),
        ("caption", "the cups on a bench", "cup", True, True),
        ("caption", "a hot dog on a bench", "hot dog", True, True),
        ("caption", "the xr 200s on a bench", "xr-200", True, False),
        ("lines", "the wumple on the left\na bench", "wumple", False, False),
        ("names", "Blue_Widgets, bench", "blue widget", True, False),
    ],
)
def test_answer_has_correction_target_with_class_name(
    handlers, words, mode, text, word, is_unmodified, is_common
):
    phrase = get_phrases(handlers, text, mode=mode, words=words)[0]
    target = phrase["wording"]
    assert (target["word"], target["said"] == word, target["common"]) == (word, is_unmodified, is_common)
    assert target["caption"][target["start"] : target["end"]] == phrase["text"]
    assert ("bench" in target["caption"]) == (mode == "caption")


def test_undefined_template_variable_raises():
    with pytest.raises(UndefinedError, match="runs"):
        rendering._render_template("inspector")


def test_taught_words_affect_only_prompts_that_carry_them(engine, handlers, words):
    text = "an XR-200 on a saucer"

    def get_api_score():
        return engine.ground(["lspn"], [Request(IMAGE_PATH, text)])[0].result.phrases[0].score

    untaught_score = get_api_score()
    assert get_phrases(handlers, text, words=words)[0]["score"] > untaught_score
    assert get_phrases(handlers, text)[0]["score"] == get_api_score() == untaught_score
    prompt = make_prompt(text, words=words)
    request = FigureRequest(question=prompt, model="lspn", threshold=0, view="what_if", cut=[0])
    assert "Model: lspn, taught. Cut between" in handlers.render_figure(request)["html"]


def test_word_and_correction_stored_by_earlier_release_still_apply(handlers):
    """The fixture has the values that the page wrote to IndexedDB, with the old `TaughtWord` field names."""
    stored = json.loads((Path(__file__).parent / "fixtures" / "browser_storage.json").read_text())
    word, correction, caption = stored["word"], stored["correction"], stored["correction"]["asked"]["text"]
    assert {"stand_in", "photographs"} <= word["word"].keys()
    untaught, taught = (get_phrases(handlers, caption, words=words)[1] for words in ([], [word]))
    assert untaught["score"] < 0.1 and taught["score"] > 0.5
    assert open_archive(handlers.export_checkpoint(CheckpointRequest(model="lspn", words=[word]))).namelist()

    # The script finds a correction by the image's key and the phrase's `wording`.
    assert handlers.render_preview(ImageMessage(photo=str(IMAGE_PATH)))["key"] == stored["image_key"]
    assert untaught["wording"].items() <= correction.items()
    annotation_set = AnnotationSet(
        photos=[{"photo": str(IMAGE_PATH), "name": "a.jpg", "labels": [correction]}]
    )
    row = json.loads(open_archive(handlers.export_dataset(annotation_set)).read("labels.jsonl"))
    assert row["phrases"] == [{"start": 10, "end": 18, "boxes": correction["boxes"]}]


def test_answer_rejects_word_of_another_backbone(handlers, words):
    with pytest.raises(GroundingError, match="forget the word"):
        get_phrases(handlers, "a cup", words=[words[0] | {"backbone": "another"}])


def test_export_checkpoint_rejects_extra_model(handlers, words):
    with pytest.raises(GroundingError, match="can be downloaded"):
        handlers.export_checkpoint(CheckpointRequest(model="extra", words=words))


def test_teach_words_limits_image_count(handlers, monkeypatch):
    monkeypatch.setattr("grounding.ui.handlers.MAX_IMAGE_COUNT", 0)
    with pytest.raises(GroundingError, match="at most"):
        handlers.teach_words(TEACH_REQUEST)


@pytest.mark.parametrize("corrections", [{9: [SPOON_BOX]}, {0: [(5, 5, 1, 1)]}, {0: [(0, 0, "nan", 9)]}])
def test_export_file_rejects_invalid_correction(handlers, corrections):
    prompt = make_prompt("a cup")
    request = FileRequest(question=prompt, model="lspn", threshold=0, file="json", corrections=corrections)
    with pytest.raises(GroundingError, match=r"phrase`? must be|has no area"):
        handlers.export_file(request)


@pytest.mark.parametrize(
    ("file_type", "threshold", "message"),
    [("crops", 1, "Nothing is found"), ("crops", 0, "archive exceeds"), ("cut-outs", 0, "mask limit is 1")],
)
def test_export_file_rejects_empty_or_oversized_archive(handlers, monkeypatch, file_type, threshold, message):
    monkeypatch.setattr("grounding.ui.downloads.MAX_ARCHIVE_BYTES", 1000)
    monkeypatch.setattr("grounding.ui.handlers.MAX_MASK_COUNT", 1)
    request = FileRequest(question=make_prompt(), model="lspn", threshold=threshold, file=file_type)
    with pytest.raises(GroundingError, match=message):
        handlers.export_file(request)


def test_export_dataset_accepts_any_image_names(handlers, tmp_path):
    labels = [
        {"caption": "a cup\u2028and a hat", "start": 10, "end": 15, "listed": False, "boxes": []},
        {"caption": "cup", "start": 0, "end": 3, "listed": True, "boxes": []},
        {"caption": "wumple", "start": 0, "end": 6, "listed": True, "boxes": [SPOON_BOX]},
    ]
    names = ["a.jpg", "a.jpg", "", "..\\..\\CON", "/etc/x\0.png", "猫" * 300]
    images = [{"photo": str(IMAGE_PATH), "name": name, "labels": labels} for name in names]
    open_archive(handlers.export_dataset(AnnotationSet(photos=images))).extractall(tmp_path)
    examples = read_examples(tmp_path / "labels.jsonl")
    assert {example.image for example in examples} == set((tmp_path / "images").iterdir())
    assert len({example.image for example in examples}) == len(names)
    captioned, class_list = examples[:2]
    assert captioned.labels[0].absent and class_list.inventory
    boxes_by_name = [
        (class_list.caption[label.start : label.end], label.boxes) for label in class_list.labels
    ]
    assert boxes_by_name == [("wumple", (SPOON_BOX,))]
