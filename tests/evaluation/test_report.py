import html
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grounding import GroundingError
from grounding.datasets.formats.example import Label
from grounding.evaluation.matching import DetectionRecord, make_box_array
from grounding.evaluation.report import remove_report, write_evaluation_report, write_report
from grounding.evaluation.scoring import score_records
from grounding.evaluation.summary import build_summary
from grounding.storage.resources import ASSETS


def make_error_record(image_path, caption="a cat", span=(0, 5)):
    return SimpleNamespace(
        image_path=image_path,
        caption=caption,
        label=Label(*span, ()),
        target_boxes=torch.tensor([[0, 0, 0.4, 0.4]]),
        boxes=torch.tensor([[0.5, 0.5, 1, 1]]),
        score_features=torch.ones(5),
    )


RECORDS = [make_error_record(ASSETS / "chelsea.jpg"), make_error_record(ASSETS / "coffee.jpg")]


def test_write_report_escapes_captions_and_names(tmp_path):
    image_path = tmp_path / "&lt;.jpg"
    shutil.copy(ASSETS / "chelsea.jpg", image_path)
    page = write_report(
        tmp_path, {"<s>": 1.0}, [make_error_record(image_path, "<b><i><u>", (3, 6))]
    ).read_text()
    assert "&lt;b&gt;<mark>&lt;i&gt;</mark>&lt;u&gt;" in page
    assert html.escape(image_path.name) in page
    assert "&lt;s&gt;" in page


@pytest.mark.parametrize("name", ["index.html", "figures.json", "mistake-02.jpg", "items.csv"])
def test_write_report_refuses_to_overwrite_user_file(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xff user data")
    with pytest.raises(GroundingError, match=f"{name}' is not a report's"):
        write_report(tmp_path, {}, RECORDS)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes() == b"\xff user data"


def test_write_report_replaces_only_previous_report(tmp_path):
    write_report(tmp_path, {}, RECORDS)
    (tmp_path / "notes.txt").write_text("user data")
    write_report(tmp_path, {}, RECORDS[:1])
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["figures.json", "index.html", "mistake-01.jpg", "notes.txt"]
    (tmp_path / "mistake-02.jpg").write_text("user data")
    with pytest.raises(GroundingError, match="mistake-02"):
        write_report(tmp_path, {}, RECORDS)


def test_remove_report_deletes_plots_and_tables(tmp_path):
    boxes = make_box_array([(0, 0, 50, 50)])
    scores = score_records(
        [], [DetectionRecord(ASSETS / "chelsea.jpg", "cat", boxes, boxes, np.ones(1), 1)], 0, 0
    )
    write_evaluation_report(tmp_path, scores, build_summary(scores, "model", "data", None))
    assert (tmp_path / "precision-recall.pdf").is_file()
    remove_report(tmp_path)
    assert not list(tmp_path.iterdir())
