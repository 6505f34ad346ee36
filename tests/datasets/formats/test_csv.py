import csv
import io

import pytest

from grounding import GroundingError
from grounding.datasets.formats.csv import read_csv
from grounding.datasets.formats.csv_writer import write_csv

EXPECTED_ROW = {"image": "a.jpg", "caption": 'a "café", old; red', "Id": "007"}
QUOTED_CAPTION = '"a ""café"", old; red"'


def read_csv_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
    return list(read_csv(tmp_path / "rows.csv"))


@pytest.mark.parametrize(
    ("text", "row_number"),
    [
        (f"image,caption,Id\na.jpg,{QUOTED_CAPTION},007", 2),
        (f"\ufeffImage;CAPTION ;Id;;\r\n;;;;\r\n a.jpg ;{QUOTED_CAPTION};007;;\r\n\r\n", 3),
        (f'sep=\t\r"Id"\t"image"\t"caption"\r007\ta.jpg\t{QUOTED_CAPTION}\r', 3),
        (f"My captions,,\n\nimage,caption,Id\na.jpg,{QUOTED_CAPTION},007\n", 4),
        (f"image, caption, Id\na.jpg, {QUOTED_CAPTION}, 007\n", 2),
    ],
)
def test_read_csv_accepts_dialects(tmp_path, text, row_number):
    assert read_csv_text(tmp_path, text) == [(row_number, EXPECTED_ROW)]


@pytest.mark.parametrize(
    ("text", "encoding", "expected_message"),
    [
        ("image,caption\na.jpg,café", "cp1252", "save it as UTF-8"),
        ("a.jpg,a cat", "utf-8", "no header"),
        ("image,caption,Caption\n", "utf-8", "two columns called 'caption'"),
        ('image,caption\na.jpg,"a cat\nb.jpg,a dog', "utf-8", "rows.csv:2: A quotation mark"),
    ],
)
def test_read_csv_rejects_ambiguous_file(tmp_path, text, encoding, expected_message):
    with pytest.raises(GroundingError, match=expected_message):
        read_csv_text(tmp_path, text, encoding)


@pytest.mark.parametrize(
    ("text", "is_escaped"),
    [
        *(
            (text, True)
            for text in ["=1+1", "+a", " -a", "@a", "\ta", "007", "1/2", "3E5", "May 5", "TRUE", "'=a"]
        ),
        *((text, False) for text in ["0001.jpg", "2 cats", "may", "a;=b", "'twas", "猫"]),
    ],
)
def test_write_csv_escapes_text_and_round_trips(tmp_path, text, is_escaped):
    phrase = {"text": text, "boxes": [[1, 2, 3, 4]], "box_scores": [0.5]}
    record = {"width": 9, "height": 8, "caption": text, "support": 0.25, "phrases": [phrase]}
    file = io.StringIO(newline="")
    write_csv(file, lambda: [("a.jpg", record)], None, True)
    _, row = csv.reader(io.StringIO(file.getvalue()[1:], newline=""), quoting=csv.QUOTE_NONNUMERIC)
    cell = f"'{text}" if is_escaped else text
    assert row == ["a.jpg", 9, 8, cell, 0.25, cell, 0.5, 1, 2, 3, 4]
    assert read_csv_text(tmp_path, file.getvalue())[0][1]["caption"] == text


@pytest.mark.parametrize(
    "captions", [['"Stop" on a sign', "a cat"], ['"a cat', "a dog"], ['"a cat', 'a pipe of 12"']]
)
def test_read_csv_keeps_literal_quotes_in_tsv(tmp_path, captions):
    text = "image\tcaption\n" + "".join(f"a.jpg\t{caption}\n" for caption in captions)
    assert [row["caption"] for _, row in read_csv_text(tmp_path, text)] == captions
