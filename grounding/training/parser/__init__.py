"""Trains and evaluates the caption parser."""

import random
from dataclasses import dataclass
from pathlib import Path

from grounding.errors import GroundingError
from grounding.language.parser import Parser
from grounding.training.parser.samples import (
    DEFAULT_TRAINING_CONFIG,
    ParserTrainingConfig,
    build_sample,
    generate_synthetic_samples,
    read_captions,
)
from grounding.training.parser.teacher import add_teacher_labels
from grounding.training.parser.trainer import train_pipeline

DEFAULT_TEACHER = "en_core_web_trf"


@dataclass(frozen=True)
class ParserMetrics:
    """Two counts, then percentages. A phrase is correct if its span equals an annotated span."""

    captions: int
    phrases: int
    precision: float
    recall: float
    f1: float
    category_accuracy: float
    """Among the correct phrases."""


def train_parser(
    flickr_directory: Path,
    output_directory: Path,
    teacher: str = DEFAULT_TEACHER,
    epochs: int = 3,
    seed: int = 0,
    config: ParserTrainingConfig = DEFAULT_TRAINING_CONFIG,
) -> None:
    """Train on Flickr30k Entities. `teacher` is the name or the directory of a spaCy pipeline."""
    rng = random.Random(seed)
    samples = (build_sample(*caption) for caption in read_captions(flickr_directory, "train"))
    annotated = [sample for sample in samples if sample.words]
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GroundingError(f"Cannot write the parser to {output_directory}: {error.strerror}.") from error
    rng.shuffle(annotated)
    ratio, teacher_count = config.captions_per_synthetic_sample, config.max_teacher_captions
    synthetic = generate_synthetic_samples(annotated, len(annotated) // ratio, rng, config)
    teacher_samples = add_teacher_labels(
        annotated[:teacher_count] + synthetic[: teacher_count // ratio], teacher
    )
    nlp = train_pipeline(teacher_samples, annotated + synthetic, epochs, seed, config)
    nlp.meta.update(
        name="grounding_parser",
        description="Phrases from Flickr30k Entities (non-commercial); tags and dependencies model-labelled.",
        training={"teacher": Path(teacher).name, "captions": len(annotated), "epochs": epochs, "seed": seed},
    )
    nlp.to_disk(output_directory, exclude=["tokenizer"])


def evaluate_parser(
    flickr_directory: Path, split: str = "val", parser_directory: Path | None = None
) -> ParserMetrics:
    """Score the non-context phrases of the parser in `parser_directory`, or by default the shipped one."""
    captions = read_captions(flickr_directory, split)
    graphs = Parser.load(parser_directory).parse_many((caption, None) for caption, _ in captions)
    predicted_count = annotated_count = correct_count = correct_category_count = 0
    for (_, mentions), graph in zip(captions, graphs, strict=True):
        categories = {(mention.start, mention.end): mention.types for mention in mentions}
        matches = [node for node in graph.nodes[: graph.asked] if (node.start, node.end) in categories]
        predicted_count += graph.asked
        annotated_count += len(mentions)
        correct_count += len(matches)
        correct_category_count += sum(node.category in categories[node.start, node.end] for node in matches)
    return ParserMetrics(
        captions=len(captions),
        phrases=annotated_count,
        precision=100 * correct_count / predicted_count,
        recall=100 * correct_count / max(annotated_count, 1),
        f1=200 * correct_count / (predicted_count + annotated_count),
        category_accuracy=100 * correct_category_count / max(correct_count, 1),
    )
