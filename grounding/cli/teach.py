"""`grounding teach`: fits a taught word for each class name of a labeled dataset."""

from collections.abc import Sequence
from pathlib import Path

from typer import echo

from grounding.checkpoint import check_writable
from grounding.datasets.class_labels import gather_class_labels, list_labeled_names, teach_from_labels
from grounding.datasets.loading import read_labeled_examples
from grounding.datasets.samples import SampleBuilder
from grounding.errors import GroundingError
from grounding.grounder import Grounder
from grounding.language.taught import MAX_TAUGHT_WORDS, check_word_name
from grounding.preprocessing.queries import QueryBuilder


def run_teaching(
    data_paths: Sequence[Path],
    output_directory: Path,
    class_names: Sequence[str],
    model: str | None,
    device: str,
    overwrite: bool,
) -> None:
    """Teach `class_names`, or else every class that has a box, and every taught word that has a negative."""
    class_names = [check_word_name(name) for name in class_names]
    check_writable(output_directory)
    examples = [example for path in data_paths for example in read_labeled_examples(path, None, "train")]
    grounder = Grounder.load(model, device)
    builder = SampleBuilder(grounder.backbone, QueryBuilder(grounder.config.model))
    all_labels = gather_class_labels(
        [*list_labeled_names(examples, builder), *class_names], examples, builder
    )
    if class_names:
        selected_labels = [labels for labels in all_labels if labels.name in class_names]
    else:
        find_word = builder.query_builder.vocabulary.find_word
        selected_labels = [
            labels for labels in all_labels if labels.boxes or (labels.absent and find_word(labels.name))
        ]
    for labels in selected_labels:
        if not (labels.boxes or labels.absent):
            raise GroundingError(f"The data has no label for '{labels.name}'.")
    if not selected_labels:
        raise GroundingError("The data has no box with a class name.")
    if len(selected_labels) > MAX_TAUGHT_WORDS:
        raise GroundingError(
            f"The data has {len(selected_labels):,} class names, and the limit is {MAX_TAUGHT_WORDS:,}:"
            " select some with --classes."
        )

    image_paths = list(dict.fromkeys(example.image for example in examples))
    words = []
    for labels in selected_labels:
        words.append(teach_from_labels(labels, all_labels, image_paths, builder))
        echo(f"{labels.name}: {len(labels.boxes)} positive, {len(labels.absent)} negative")
    grounder.with_words(words).save(output_directory, overwrite)
    echo(f"The taught model is in '{output_directory}'.")
