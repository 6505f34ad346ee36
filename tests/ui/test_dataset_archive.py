import io
import json
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from grounding import GroundingError
from grounding.datasets.loading import read_examples
from grounding.ui import dataset_archive
from grounding.ui.dataset_archive import MANIFEST_FILE, build_dataset_archive, read_dataset_archive
from grounding.ui.schemas import AnnotationSet
from helpers.app import IMAGE_PATH, SPOON_BOX


@pytest.fixture(scope="module")
def members():
    caption = {"caption": "a cup, a wumple", "listed": False, "boxes": [SPOON_BOX]}
    labels = [
        {**caption, "start": 0, "end": 5, "wordName": "cup", "teaches": False},
        {**caption, "start": 7, "end": 15, "wordName": "gizmo", "teaches": True},
    ]
    annotation_set = AnnotationSet(photos=[{"photo": str(IMAGE_PATH), "name": "a.jpg", "labels": labels}])
    with ZipFile(io.BytesIO(build_dataset_archive(annotation_set))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_zip(members):
    with ZipFile(buffer := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_words_file_has_only_selected_words_under_their_new_names(members, tmp_path):
    ZipFile(io.BytesIO(build_zip(members))).extractall(tmp_path)
    (example,) = read_examples(tmp_path / "words.jsonl")
    assert (example.caption, example.inventory, example.labels[0].boxes) == ("gizmo", True, (SPOON_BOX,))
    assert json.loads(members["labels.jsonl"])["caption"] == "a cup, a wumple"


def test_read_dataset_archive_accepts_directory_zipped_by_finder(members):
    rezipped = {f"__MACOSX/set/._{MANIFEST_FILE}": b"\0"} | {f"set/{name}": members[name] for name in members}
    annotation_set, contents = read_dataset_archive(build_zip(rezipped))
    assert [annotation.word_name for annotation in annotation_set.images[0].annotations] == ["cup", "gizmo"]
    assert contents == [members["images/01-a.jpg"]]


def test_read_dataset_archive_names_cause_of_rejection(members, monkeypatch):
    for content, message in [
        (build_zip(members)[:-30], "damaged"),
        (build_zip({"labels.jsonl": b""}), f"has no {MANIFEST_FILE}"),
        (build_zip({MANIFEST_FILE: b"{}"}), "is invalid"),
        (build_zip({MANIFEST_FILE: members[MANIFEST_FILE]}), "has no 'images/01-a.jpg'"),
    ]:
        with pytest.raises(GroundingError, match=message):
            read_dataset_archive(content)
    monkeypatch.setattr(dataset_archive, "MAX_ARCHIVE_BYTES", 2000)
    with pytest.raises(GroundingError, match="exceeds the limit"):
        read_dataset_archive(build_zip(members))
