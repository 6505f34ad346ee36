import json

import pytest

from grounding.datasets.formats.example import Label
from grounding.datasets.loading import list_splits, read_examples
from helpers.datasets import HAT_ROW

HAT_LINE = json.dumps(HAT_ROW)


@pytest.mark.parametrize(
    "text",
    [
        f"{HAT_LINE}\n{HAT_LINE}\n",
        f"\ufeff{HAT_LINE}\r\n{HAT_LINE}",
        f"\n  \n{HAT_LINE}\r\n\r\n\t{HAT_LINE} \n\n",
        f"{HAT_LINE}\r{HAT_LINE}\r",
        f"{HAT_LINE}\n{HAT_LINE}".replace("images/", ".\\\\images\\\\"),
        f"{HAT_LINE}\n{HAT_LINE}".replace('"end": 9', '"end": 9.0, "note": "x"'),
    ],
)
def test_read_jsonl_accepts_format_variations(jsonl_path, text):
    jsonl_path.write_bytes(text.encode())
    actual = [
        (example.image, example.caption, example.labels) for example in read_examples(jsonl_path, "val")
    ]
    assert (
        actual == [(jsonl_path.parent / "images/a.jpg", "a red hat", (Label(0, 9, ((10, 20, 90, 70),)),))] * 2
    )
    assert list_splits(jsonl_path) == ()
