import random
from itertools import product

import pytest

from grounding.datasets.formats.flickr import Mention, read_markup
from grounding.errors import GroundingError
from grounding.language.parser import Parser
from grounding.storage.resources import CHECKPOINTS
from grounding.training.parser import evaluate_parser, teacher, train_parser
from grounding.training.parser.samples import Sample, augment_sample


def write_captions(directory, lines):
    (directory / "Sentences").mkdir(parents=True)
    (directory / "Sentences" / "1.txt").write_text("\n".join(lines))
    (directory / "train.txt").write_text("1\n")
    return directory


def test_read_markup_returns_caption_and_mentions():
    caption, mentions = read_markup("[/EN#7/people A cook] lifts [/EN#0/other/scene her pan 's lid] .\n")
    assert caption == "A cook lifts her pan 's lid ."
    assert mentions == [Mention(0, 6, "7", ("people",)), Mention(13, 27, "0", ("other", "scene"))]


def test_augment_sample_keeps_labels_aligned():
    sample = Sample(
        ["a", "cat", "on", "a", "mat", "."],
        ["B-animals", "I-animals", "O", "B-other", "I-other", "O"],
        ["DT", "NN", "IN", "DT", "NN", "."],
        [1, 1, 1, 4, 2, 1],
        ["det", "ROOT", "prep", "det", "pobj", "punct"],
    )
    rng = random.Random(0)
    shortest = min(
        (augment_sample(sample, rng) for _ in range(100)), key=lambda augmented: len(augmented.words)
    )
    assert shortest == Sample(
        ["cat", "on", "mat"],
        ["B-animals", "O", "B-other"],
        ["NN", "IN", "NN"],
        [0, 0, 1],
        ["ROOT", "prep", "pobj"],
    )


def test_evaluate_parser_computes_span_metrics(tmp_path):
    # The parser finds four phrases; they match two of the three mentions, one in another category.
    lines = [
        "[/EN#1/people A cook] holds [/EN#2/animals a pan] .",
        "A girl rides a [/EN#3/animals horse] .",
    ]
    metrics = evaluate_parser(write_captions(tmp_path, lines), "train")
    assert (metrics.captions, metrics.phrases) == (2, 3)
    assert (metrics.precision, metrics.category_accuracy) == (50, 50)
    assert (metrics.recall, metrics.f1) == pytest.approx((200 / 3, 400 / 7))


@pytest.mark.slow
def test_train_parser_overfits_small_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path / "cache"))
    lines = [
        f"[/EN#1/people A {subject}] {verb} [/EN#2/animals a {animal}] ."
        for subject, verb, animal in product(
            ("cook", "nurse", "tall pilot"), ("feeds", "pats"), ("goat", "grey duck")
        )
    ]
    data_directory = write_captions(tmp_path / "data", lines)
    # The shipped pipeline is the teacher, without the chunker, which would overwrite its tags.
    load = teacher.spacy.load
    with monkeypatch.context() as patch:
        patch.setattr(teacher, "_load_teacher", lambda name: load(name, exclude=["tokenizer", "chunker"]))
        train_parser(data_directory, tmp_path / "out", str(CHECKPOINTS / "parser"), epochs=20)

    assert evaluate_parser(data_directory, "train", tmp_path / "out").f1 == 100
    assert Parser.load(tmp_path / "out").fingerprint != Parser.load().fingerprint
    assert "nurse" not in (tmp_path / "out" / "vocab" / "strings.json").read_text("utf-8")
    assert str(tmp_path) not in (tmp_path / "out" / "meta.json").read_text("utf-8")


def test_train_parser_rejects_missing_data_or_teacher(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path / "cache"))
    with pytest.raises(GroundingError, match="Cannot read the train captions"):
        train_parser(tmp_path, tmp_path / "out")
    data_directory = write_captions(tmp_path / "data", ["[/EN#1/people A cook] ."])
    with pytest.raises(GroundingError, match="Cannot load the teacher"):
        train_parser(data_directory, tmp_path / "out", str(tmp_path / "no teacher"))
