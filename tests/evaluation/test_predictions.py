"""`evaluate --predictions`, from the files to the printed JSON and the report."""

import csv
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grounding import __version__
from grounding.datasets.formats.coco_writer import write_coco
from grounding.datasets.formats.export_manifest import MANIFEST_NAME
from grounding.evaluation.image_lookup import pair_images

LEFT, RIGHT, BOTTOM = [10, 10, 110, 110], [200, 10, 300, 110], [10, 150, 110, 250]
CAT_AND_DOG = "a cat and a dog"


def make_coco(annotations, names=("cat", "Teddy_Bear", "dog"), size=(400, 300)):
    """`annotations` are (image id, category id, box). The ids are 10, 20, ... and 1, 3, ...."""
    return {
        "info": {},
        "images": [
            {"id": 10 * number, "file_name": f"{name}.png", "width": size[0], "height": size[1]}
            for number, name in enumerate("abcd", 1)
        ],
        "categories": [{"id": 2 * index + 1, "name": name} for index, name in enumerate(names)],
        "annotations": [
            make_result(*annotation) | {"id": number, "iscrowd": 0, "area": 1}
            for number, annotation in enumerate(annotations, 1)
        ],
    }


def make_result(image_id, category_id, box, score=1.0):
    x1, y1, x2, y2 = map(float, box)
    bbox = [x1, y1, x2 - x1, y2 - y1]
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": float(score)}


def make_row(image, caption, boxes_by_text, **fields):
    """A fifth number of a box is its score. `None` marks an absent phrase."""
    phrases = []
    for text, boxes in boxes_by_text.items():
        start = caption.index(text)
        phrase = {"start": start, "end": start + len(text), "text": text, "absent": boxes is None}
        phrase["boxes"] = [box[:4] for box in boxes or ()]
        phrase["box_scores"] = [[*box, 1][4] for box in boxes or ()]
        phrases.append(phrase)
    return {"image": f"images/{image}.png", "caption": caption, "phrases": phrases, **fields}


def make_class_row(image, boxes_by_name, **fields):
    return make_row(image, "\n".join(boxes_by_name), boxes_by_name, inventory=True, **fields)


def write_batch_coco(path, rows, class_names, captioned):
    with path.open("w") as file:
        write_coco(file, lambda: [(row["image"], row) for row in rows], class_names, captioned)
    return path


def read_table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture
def detection_data(write_json):
    return write_json("data.json", make_coco([(10, 1, LEFT), (10, 3, RIGHT), (20, 1, LEFT), (30, 1, BOTTOM)]))


CLASS_ROWS = [
    make_class_row("a", {"cat": [[*RIGHT, 0.6], [*LEFT, 0.9]], "teddy bear": []}, width=400, height=300),
    make_class_row("b", {"cat": [[*LEFT, 0.8]], "teddy bear": [[*BOTTOM, 0.2]]}, width=400, height=300),
]


def test_average_precision_matches_pycocotools(write_json, evaluate_file):
    rng = np.random.default_rng(0)
    annotations, results = [], []
    for _ in range(60):
        corner, image_id = rng.uniform(20, 150, 2), int(rng.choice([10, 20, 30]))
        box, category_id = np.r_[corner, corner + rng.uniform(50, 120, 2)], int(rng.choice([1, 3]))
        annotations.append((image_id, category_id, box))
        for _ in range(rng.integers(4)):
            predicted_id = category_id if rng.random() < 0.8 else int(rng.choice([1, 3, 5]))
            results.append(make_result(image_id, predicted_id, box + rng.normal(0, 6, 4), rng.random()))
    results += [make_result(40, 1, LEFT, 0.99), make_result(40, 1, RIGHT, 0.98)]
    coco = make_coco([*annotations, (40, 1, [0, 0, 150, 300]), (10, 3, [0, 0, 200, 200])])
    for crowd in coco["annotations"][-2:]:
        crowd["iscrowd"] = 1
    data_path, results_path = write_json("data.json", coco), write_json("results.json", results)
    summary = evaluate_file(results_path, data_path).summary

    labels = COCO(data_path)
    reference = COCOeval(labels, labels.loadRes(str(results_path)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    keys = ("map50_95", "ap50", "ap75", "ar_at_1", "ar_at_10", "ar_at_100")
    expected = 100 * reference.stats[[0, 1, 2, 6, 7, 8]]
    assert [summary["metrics"][key] for key in keys] == pytest.approx(expected)
    for index, name in enumerate(["cat", "teddy bear"]):
        precision = 100 * reference.eval["precision"][:, :, index, 0, -1]
        assert summary["classes"][name]["ap50"] == pytest.approx(precision[0].mean())
        assert summary["classes"][name]["map50_95"] == pytest.approx(precision.mean())
    assert summary["classes"]["dog"]["ap50"] is None
    images = [image for image in reference.evalImgs if image and image["aRng"] == [0, 1e10]]
    hits = np.concatenate([image["dtMatches"][0][~image["dtIgnore"][0].astype(bool)] > 0 for image in images])
    assert len(hits) < len(results)
    assert summary["metrics"]["f1"] == pytest.approx(200 * hits.sum() / (len(hits) + 60))


def test_summary_names_model_data_and_version(write_json, evaluate_file, detection_data):
    path = write_json("out.jsonl", [row | {"model": "other"} for row in CLASS_ROWS])
    result = evaluate_file(path, detection_data)
    assert [result.summary[key] for key in ("model", "data", "version")] == [
        "other",
        str(detection_data),
        __version__,
    ]
    assert [result.metrics[key] for key in ("precision", "recall", "f1")] == [50, 50, 50]
    assert all(0 <= value <= 100 for value in result.metrics.values())
    assert "count as misses: 2 of 4" in result.err
    metrics = evaluate_file(path, detection_data, "--threshold", 0.8).metrics
    assert (metrics["precision"], metrics["recall"], metrics["ap50"]) == (100, 50, result.metrics["ap50"])
    assert metrics["f1"] == pytest.approx(result.metrics["best_f1"])


def test_all_formats_give_equal_metrics(write_json, evaluate_file, detection_data, tmp_path):
    expected = evaluate_file(write_json("out.jsonl", CLASS_ROWS), detection_data).metrics
    results = [(10, 1, LEFT, 0.9), ("10", 1, RIGHT, 0.6), (20.0, 1.0, LEFT, 0.8), (20, 3, BOTTOM, 0.2)]
    results_path = tmp_path / "results.json"
    results_path.write_text(json.dumps([make_result(*result) for result in results], indent=1), "utf-8-sig")
    names = {"teddy bear": "teddy_bear", "cat": "cat"}
    paths = [write_batch_coco(tmp_path / f"{flag}.json", CLASS_ROWS, names, flag) for flag in (False, True)]
    moved = [row | {"image": "D:\\run\\" + row["image"].replace("/", "\\")} for row in CLASS_ROWS]
    for path in (results_path, *paths, write_json("moved.jsonl", moved)):
        assert evaluate_file(path, detection_data).metrics == expected


def test_coco_results_use_annotated_image_size(write_json, evaluate_file):
    data_path = write_json("data.json", make_coco([(10, 1, RIGHT)], size=(800, 600)))
    assert evaluate_file(write_json("out.json", [make_result(10, 1, RIGHT)]), data_path).metrics["f1"] == 100


def test_cvat_masks_are_not_crowds(write_json, evaluate_file):
    coco = make_coco([(10, 1, RIGHT)])
    coco["annotations"][0] |= {"iscrowd": 1, "segmentation": {"counts": [1]}}
    results_path = write_json("out.json", [make_result(10, 1, RIGHT)] * 2)
    assert evaluate_file(results_path, write_json("data.json", coco)).metrics["precision"] == 50


def test_empty_results_score_zero(write_json, evaluate_file, detection_data):
    assert set(evaluate_file(write_json("out.json", []), detection_data).metrics.values()) == {0}


def test_existing_image_of_same_name_must_be_a_copy(write_json, evaluate_file, detection_data, tmp_path):
    (tmp_path / "other").mkdir()
    for name in "ab":
        shutil.copy(tmp_path / "images/a.png", tmp_path / f"other/{name}.png")
    rows = [row | {"image": row["image"].replace("images", "other")} for row in CLASS_ROWS]
    result = evaluate_file(write_json("out.jsonl", rows), detection_data)
    assert result.metrics["recall"] == 25
    assert "are not scored: 1 of 2" in result.err


def test_phrase_metrics_match_worked_example(write_json, evaluate_file, tmp_path):
    labels = [
        make_row("a", CAT_AND_DOG, {"a cat": [LEFT], "a dog": [RIGHT]}),
        make_row("b", CAT_AND_DOG, {"a cat": [LEFT], "a dog": None}),
        make_row("c", "a cat", {"a cat": [LEFT]}),
    ]
    rows = [
        make_row("b", CAT_AND_DOG, {"cat": [[*LEFT, 0.9], [*RIGHT, 0.1]], "dog": [[*RIGHT, 0.3]]}),
        make_row("a", CAT_AND_DOG, {"a dog": [[*BOTTOM, 0.7], [*RIGHT, 0.2]], "a cat": [[*LEFT, 0.9]]}),
    ]
    paths = write_json("out.jsonl", rows), write_json("data.jsonl", labels)
    keys = ("accuracy", "recall_at_1", "recall_at_5", "absent_boxed", "precision", "recall")
    metrics = evaluate_file(*paths).metrics
    assert [metrics[key] for key in keys] == [25, 50, 75, 100, 50, 75]
    metrics = evaluate_file(*paths, "--threshold", 0.5, "--report", tmp_path / "report").metrics
    assert [metrics[key] for key in keys] == pytest.approx([50, 50, 75, 0, 200 / 3, 50])
    outcomes = [row["outcome"] for row in read_table(tmp_path / "report/items.csv")]
    assert outcomes == ["correct", "wrong box", "correct", "correct", "missed"]
    cells = [list(row.values()) for row in read_table(tmp_path / "report/confusion-matrix.csv")]
    assert cells == [
        ["absent", "no box", "1"],
        ["present", "correct box", "2"],
        ["present", "no box", "1"],
        ["present", "wrong box", "1"],
    ]


def test_coco_file_with_captions_is_matched_by_span(write_json, evaluate_file, tmp_path):
    data_path = write_json("data.jsonl", [make_row("a", CAT_AND_DOG, {"a cat": [LEFT], "a dog": [RIGHT]})])
    row = make_row("a", CAT_AND_DOG, {"a cat": [LEFT], "a dog": [LEFT]}, width=400, height=300)
    path = write_batch_coco(tmp_path / "out.json", [row], {"a cat": "animals", "a dog": "animals"}, True)
    assert evaluate_file(path, data_path).metrics["accuracy"] == 50


def test_exported_upright_copy_pairs_with_its_source(write_json, tmp_path):
    source, copy = tmp_path / "images/a.png", tmp_path / "out.json.images/a-0f3c.png"
    copy.parent.mkdir()
    copy.write_bytes(b"re-encoded")
    (copy.parent / MANIFEST_NAME).touch()
    assert pair_images([copy], [source, tmp_path / "images/b.png"]) == {copy: source}


def test_repeated_captions_pair_with_rows_in_order(write_json, evaluate_file):
    path = write_json("data.jsonl", [make_row("a", "a cat", {"a cat": [box]}) for box in (LEFT, RIGHT)])
    summary = evaluate_file(path, path).summary
    assert summary["metrics"]["accuracy"] == 100
    assert summary["intervals"]["accuracy"]["low"] < 50


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("out.json", [make_result(11, 1, LEFT)], "entry 1: No image of --data has the id 11"),
        ("out.json", [make_result(10, 0, LEFT)], "entry 1: No category of --data has the id 0"),
        ("out.json", [make_result(10, 1, [0.1, 0.1, 0.5, 0.5])], "give pixels"),
        ("out.json", [make_result(10, 1, LEFT, float("nan"))], "finite number"),
        ("out.jsonl", [], "is empty"),
        ("out.jsonl", [CLASS_ROWS[0], {"image": "a.png"}], "out.jsonl:2: The row is malformed"),
        ("out.jsonl", CLASS_ROWS[:1] * 2, "repeat those of"),
        ("out.jsonl", [CLASS_ROWS[0] | {"inventory": False}], '"inventory": true'),
        ("out.jsonl", [CLASS_ROWS[0] | {"width": 300, "height": 400}], "aspect ratio"),
        ("out.jsonl", [make_class_row("a", {"cat": [[200, 10, 100, 100]]})], "negative size"),
        ("out.jsonl", [make_class_row("a", {"bus": [LEFT]})], "No predicted class"),
        ("out.jsonl", [CLASS_ROWS[0] | {"image": f"/{name}/a.png"} for name in "xy"], "could be"),
    ],
)
def test_invalid_predictions_are_rejected(write_json, evaluate_file, detection_data, name, content, message):
    result = evaluate_file(write_json(name, content), detection_data)
    assert result.status == 1
    assert message in result.err


def test_coco_results_need_coco_data(write_json, evaluate_file):
    result = evaluate_file(write_json("out.json", []), write_json("data.jsonl", CLASS_ROWS))
    assert "need a COCO detection file" in result.err


def test_model_options_are_rejected(write_json, evaluate_file, detection_data):
    result = evaluate_file(write_json("out.json", []), detection_data, "--model", "lspn", "--closer")
    assert "cannot be used with --model, --closer" in result.err


def test_report_has_plots_and_keeps_text_as_text(write_json, evaluate_file, tmp_path):
    names = ("=1+1", "1e3", "<b>$\\x$ 猫")
    data_path = write_json("data.json", make_coco([(10, 1, LEFT), (10, 3, RIGHT), (20, 5, LEFT)], names))
    results = [make_result(10, 1, box) for box in (LEFT, RIGHT, BOTTOM)]
    report = tmp_path / "report"
    summary = evaluate_file(write_json("out.json", results), data_path, "--report", report).summary

    assert json.loads((report / "summary.json").read_text()) == summary
    assert [
        (row["label"], row["prediction"], row["outcome"]) for row in read_table(report / "items.csv")
    ] == [
        ("'=1+1", "'=1+1", "correct"),
        ("'1e3", "'=1+1", "wrong class"),
        ("", "'=1+1", "false positive"),
        (names[2], "", "missed"),
    ]
    assert {"label": "'1e3", "prediction": "'=1+1", "count": "1"} in read_table(
        report / "confusion-matrix.csv"
    )
    assert {row["class"]: row["ap50"] for row in read_table(report / "classes.csv")}["'=1+1"] == "100.0"
    assert "<b>" not in (report / "index.html").read_text(encoding="utf-8")
    for stem in ("precision-recall", "confusion-matrix"):
        assert names[2] in "".join(ElementTree.parse(report / f"{stem}.svg").getroot().itertext())
        assert (report / f"{stem}.pdf").read_bytes().startswith(b"%PDF")
