from types import SimpleNamespace

import pytest
from PIL import Image

from grounding import GroundingError
from grounding.ui.cost import estimate_encoding_seconds, estimate_request_seconds
from grounding.ui.result_cache import ResultCache
from grounding.ui.scheduler import MAX_ORDINARY_SECONDS
from grounding.ui.schemas import (
    AnnotationSet,
    AnswerRequest,
    FigureRequest,
    FileRequest,
    Prompt,
    ResultRequest,
    TeachRequest,
)
from grounding.ui.uploads import get_upload_directory
from helpers.app import CAPTION, SPOON_BOX, make_prompt

PHONE_SIZE, PANORAMA_SIZE = (4000, 3000), (2400, 300)
EMPTY_CACHE = SimpleNamespace(get_cached_run=lambda *_: None)


@pytest.fixture
def write_upload(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    get_upload_directory().mkdir()

    def write_upload(size, index=0):
        path = get_upload_directory() / f"{index}.png"
        Image.new("1", size).save(path)
        return str(path)

    return write_upload


def is_expensive(message, cache=EMPTY_CACHE):
    return estimate_request_seconds(message, cache) > MAX_ORDINARY_SECONDS


@pytest.mark.parametrize(
    ("size", "fields", "expected"),
    [
        pytest.param(PHONE_SIZE, {"text": CAPTION * 10}, False, id="caption"),
        pytest.param(PHONE_SIZE, {"text": "[a cup]", "mode": "marked", "closer": True}, False, id="closer"),
        pytest.param(PHONE_SIZE, {"text": "a cup\n" * 10, "mode": "lines"}, False, id="10 lines"),
        pytest.param(
            PHONE_SIZE,
            {"text": ",".join(f"class {index}" for index in range(80)), "mode": "names"},
            False,
            id="80 names",
        ),
        pytest.param(PANORAMA_SIZE, {"closer": True}, True, id="closer on a panorama"),
        pytest.param((64, 64), {"text": "a cup\n" * 128, "mode": "lines"}, True, id="128 lines"),
        pytest.param((64, 64), {"text": "a man by " * 440}, True, id="longest caption"),
        pytest.param(
            (64, 64),
            {"text": ",".join(f"a red cup {index}" for index in range(1500)), "mode": "names"},
            True,
            id="1500 names",
        ),
    ],
)
def test_prompt_cost_decides_for_answer_figure_and_file(write_upload, size, fields, expected):
    prompt = make_prompt(image_path=write_upload(size), **fields)
    assert is_expensive(AnswerRequest(question=prompt, models=["g3raphground", "lspn"])) == expected
    assert is_expensive(FigureRequest(question=prompt, model="lspn", threshold=0)) == expected
    assert is_expensive(FileRequest(question=prompt, model="lspn", threshold=0, file="pdf")) == expected


@pytest.mark.parametrize(("image_count", "expected"), [(5, False), (50, True)])
def test_teach_and_dataset_costs_grow_with_image_count(write_upload, image_count, expected):
    paths = [write_upload((1200, 900), index) for index in range(image_count)]
    support_set = {"name": "wumple", "examples": [{"photo": path, "boxes": [SPOON_BOX]} for path in paths]}
    assert is_expensive(TeachRequest(model="lspn", lessons=[support_set])) == expected
    images = [{"photo": path, "name": "a.jpg", "labels": []} for path in paths]
    assert is_expensive(AnnotationSet(photos=images)) == expected


@pytest.mark.slow
def test_mask_cost_grows_with_box_count_and_is_high_without_cached_result(engine):
    cache, fields = ResultCache(engine), {"question": make_prompt(), "model": "lspn", "threshold": 0}
    assert is_expensive(ResultRequest(**fields), cache)
    cache.get_or_compute_runs(Prompt(**make_prompt()), ["lspn"])
    assert not is_expensive(ResultRequest(**fields), cache)
    assert not is_expensive(FileRequest(**fields, file="cut-outs"), cache)
    fields["corrections"] = {0: [SPOON_BOX] * 100}
    assert is_expensive(ResultRequest(**fields), cache)
    assert is_expensive(FileRequest(**fields, file="cut-outs"), cache)
    assert not is_expensive(FileRequest(**fields, file="crops"), cache)


def test_estimate_rejects_caption_over_limit():
    with pytest.raises(GroundingError, match="limit"):
        is_expensive(AnswerRequest(question=make_prompt("a cup " * 9000), models=["lspn"]))


def test_estimate_is_zero_for_image_that_handler_refuses(write_upload, tmp_path):
    Image.new("1", PANORAMA_SIZE).save(tmp_path / "private.png")
    (get_upload_directory() / "text.jpg").write_text("Not an image.")
    paths = [
        tmp_path / "private.png",
        get_upload_directory() / "text.jpg",
        get_upload_directory() / "missing",
    ]
    assert [estimate_encoding_seconds(path, closer=True) for path in [*map(str, paths), None]] == [0] * 4
