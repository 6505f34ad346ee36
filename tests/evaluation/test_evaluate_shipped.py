"""`evaluate` with the shipped models and the backbone baseline, on the example images."""

import json

import pytest
import torch

from grounding import GroundingError
from grounding.datasets.loading import read_labeled_examples
from grounding.evaluation.evaluator import ACCURACY, evaluate
from helpers.teaching import CAT, COFFEE, CUP, SPOON, WHOLE_CAT, write_rows
from helpers.training import write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return read_labeled_examples(write_dataset(tmp_path_factory.mktemp("data")), None, "val")


@pytest.mark.parametrize("model", ["backbone", "g3raphground", "lspn"])
def test_evaluate_scores_models_and_backbone_baseline(examples, model):
    metrics = evaluate(model, examples, "cpu", probes=True, seen=examples[:1]).metrics
    accuracy = metrics[ACCURACY]
    assert accuracy.phrases == 9
    assert accuracy.low <= accuracy.value <= accuracy.high
    assert min(accuracy.value, metrics["from the raw caption"].value) > 60


def test_evaluate_disables_graph(examples):
    full, ablated = (evaluate("lspn", examples, "cpu", off=off).records[0] for off in ([], ["propagation"]))
    assert not torch.equal(full.score_features, ablated.score_features)
    with pytest.raises(GroundingError, match="not 'phrase_graph'"):
        evaluate("lspn", examples, "cpu", off=["phrase_graph"])


@pytest.mark.parametrize("is_detection", [True, False])
def test_model_and_its_batch_output_get_equal_metrics(run_cli, tmp_path, is_detection):
    def evaluate_json(*arguments):
        return json.loads(run_cli("evaluate", "--json", *arguments).out)

    data_path, out_path, options = tmp_path / "data.jsonl", tmp_path / "out.jsonl", []
    if is_detection:
        options = ["--classes", "cup,cat"]
        rows = [
            {
                "image": str(image),
                "caption": "cup\ncat",
                "inventory": True,
                "phrases": [{"start": 0, "end": 3, "boxes": cups}, {"start": 4, "end": 7, "boxes": cats}],
            }
            for image, cups, cats in ((COFFEE, [CUP, SPOON], []), (CAT, [], [WHOLE_CAT]))
        ]
        data_path.write_text("\n".join(map(json.dumps, rows)))
    else:
        rows = [(COFFEE, "a cup", [CUP]), (COFFEE, "a spoon", [CUP]), (CAT, "a cat", [WHOLE_CAT])]
        write_rows(data_path, [*rows, (CAT, "a bus", [])])
    batch = run_cli("batch", data_path, *options, "--out", out_path, "--threshold", 0, "--device", "cpu")
    assert batch.status == 0
    model = evaluate_json("--data", data_path, "--device", "cpu")
    file = evaluate_json("--data", data_path, "--predictions", out_path, "--threshold", model["threshold"])
    assert file["model"] == model["model"]
    assert 0 < file["metrics"]["f1"] < 100
    assert file["metrics"] == pytest.approx({key: model["metrics"][key] for key in file["metrics"]})
