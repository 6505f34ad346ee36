from grounding.datasets.formats.example import Label
from grounding.datasets.loading import list_splits, read_examples
from helpers.datasets import write_image, write_lines


def test_read_referit_groups_phrases_and_holds_out_val(tmp_path):
    for number in range(41):
        write_image(tmp_path / f"images/{number}.jpg")
    boxes = {f"{number}_1": [0, 0, 99, 79] for number in range(41)} | {"0_2": [5, 6, 5, 6]}
    write_lines(tmp_path / "referit_bbox.json", boxes)
    write_lines(tmp_path / "referit_query_trainval.json", {f"{number}_1": ["sky"] for number in range(1, 41)})
    write_lines(tmp_path / "referit_query_test.json", {"0_1": ["sky", " the  top "], "0_2": ["a bird"]})

    train, val, [test] = (read_examples(tmp_path, split) for split in list_splits(tmp_path))
    assert test.caption == "sky\nthe top\na bird"
    full_image = ((0, 0, 100, 80),)
    assert test.labels == (Label(0, 3, full_image), Label(4, 11, full_image), Label(12, 18, ((5, 6, 6, 7),)))
    assert sorted(int(example.image.stem) for example in train + val) == list(range(1, 41))
    assert len(val) < len(train) / 3
