import pytest

from grounding.errors import GroundingError
from grounding.language.class_lists import parse_class_list


@pytest.mark.parametrize(
    "text",
    [
        "0: person\n1: dog",
        "1: dog\n0: person",
        "0 person\n1 dog",
        "1 person\n2 dog",
        "0\tperson\n1\tdog",
        "1. person\n2. dog",
        "1,person\n2,dog",
        "  0: 'person',\n  1: \"dog\",",
        "0: person, 1: dog",
        "# Classes, version 2\nperson  # Any age\n#cat\ndog",
        "# Classes\nperson, dog",
        "id,name\n1,person\n2,dog\n,",
        'Class Name;Class ID;Notes\n"dog";1;"a; b"\nperson;0;',
        "id\tname\nn01\tperson\nn02\tdog",
    ],
)
def test_parse_class_list_removes_numbers_comments_and_header(text):
    assert parse_class_list(text) == ("person", "dog")


@pytest.mark.parametrize(
    "names",
    [
        ("1 euro coin", "2 euro coin"),
        ("1 euro coin",),
        ("7 up", "8 ball"),
        ("1:18 model car", "0 gauge train", "1.5 l bottle"),
        ("#2 pencil", "C# book", "key #3"),
        ("label", "bottle"),
        ("0", "1"),
        ("tench, Tinca tinca", "goldfish"),
        ("_background_", "background"),
    ],
)
def test_parse_class_list_keeps_plain_names(names):
    assert parse_class_list("\n".join(names)) == names


def test_parse_class_list_reads_csv_header_without_number_column():
    assert parse_class_list("name\nperson\ndog", is_csv=True) == ("person", "dog")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "from 1 to"),
        ("# Comment", "from 1 to"),
        ("0: person\ndog", "'dog' has no number"),
        ("0: person\n0: dog", "number 0 twice"),
        ("0 dog\n1 Dog", "'Dog' twice"),
        ("15: cat\n16: dog", "start at 15"),
        ("0: cat\n999999999: dog", "limit of 1,499"),
        ("id,name\n1,cat\n2", "2 columns"),
        ("id,name\n1,cat\n,dog", "non-integer"),
        ("__ignore__\n_background_", "only placeholders"),
    ],
)
def test_parse_class_list_rejects_invalid_list(text, message):
    with pytest.raises(GroundingError, match=message):
        parse_class_list(text)
