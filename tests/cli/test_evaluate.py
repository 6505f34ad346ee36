import json

import pytest

from helpers.teaching import COFFEE, CUP, write_rows


@pytest.mark.slow
def test_evaluate_prints_json_metrics_and_writes_report(run_cli, tmp_path):
    data_path = write_rows(tmp_path / "data.jsonl", [(COFFEE, "a cup", [CUP])])
    result = run_cli(
        "evaluate", "--data", data_path, "--json", "--report", tmp_path / "report", "--device", "cpu"
    )
    assert result.status == 0 and json.loads(result.out)["metrics"]["accuracy"] == 100
    assert (tmp_path / "report/index.html").is_file() and "index.html" in result.err
