"""Parses a caption into a `CaptionGraph`."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from grounding.errors import GroundingError
from grounding.language.chunk_repair import repair_chunks
from grounding.language.graph import CaptionGraph, Span
from grounding.language.graph_builder import build_graph
from grounding.language.noun_phrases import find_phrases
from grounding.language.prompts import ListedName, build_list_graph, find_listed_names, strip_request
from grounding.language.relations import find_edges
from grounding.language.spacy_pipeline import SpacyPipeline
from grounding.language.tokenizer import Word, split_sentences
from grounding.language.validation import check_caption, check_spans
from grounding.storage.resources import CHECKPOINTS
from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)

RULES_VERSION = 6
"""Increment this with any change to a graph's content or fields, to invalidate cached graphs."""
_BATCH_SIZE = 128


class Parser:
    """Finds a caption's phrases and the relations between them. Thread-safe."""

    def __init__(self, pipeline: SpacyPipeline, fingerprint: str) -> None:
        self._pipeline = pipeline
        self.fingerprint = fingerprint
        """A hash of the weights and `RULES_VERSION`, for use as a cache key."""

    @classmethod
    def load(cls, directory: Path | None = None) -> Parser:
        """Load the parser that `train_parser` wrote to `directory`, or by default the shipped one."""
        directory = CHECKPOINTS / "parser" if directory is None else Path(directory)
        with log_duration(logger, "Loaded the parser from %s", directory):
            pipeline = SpacyPipeline.load(directory)
        digest = hashlib.sha256(str(RULES_VERSION).encode())
        for weights_path in sorted(directory.glob("*/model")):
            digest.update(weights_path.read_bytes())
        return cls(pipeline, digest.hexdigest()[:16])

    def parse(self, caption: str, spans: Sequence[Span] | None = None) -> CaptionGraph:
        """`spans` are half-open character ranges to ground instead of the parser's phrases."""
        return next(self.parse_many([(caption, spans)]))

    def parse_many(self, items: Iterable[tuple[str, Sequence[Span] | None]]) -> Iterator[CaptionGraph]:
        """Parse (caption, spans) pairs in batches. An invalid item raises after the earlier ones yield."""
        batch: list[tuple[str, list[Span] | None]] = []
        for caption, spans in items:
            try:
                batch.append((check_caption(caption), None if spans is None else check_spans(caption, spans)))
            except GroundingError:
                yield from self._parse_batch(batch)
                raise
            if len(batch) == _BATCH_SIZE:
                yield from self._parse_batch(batch)
                batch = []
        yield from self._parse_batch(batch)

    def _parse_batch(self, batch: list[tuple[str, list[Span] | None]]) -> Iterator[CaptionGraph]:
        tokenized = [_tokenize_prompt(caption, spans) for caption, spans in batch]
        pipeline_inputs = [
            words for lines, names in tokenized if not names for line in lines for words in line
        ]
        annotated = iter(self._pipeline.annotate_sentences(pipeline_inputs))
        for (caption, spans), (lines, names) in zip(batch, tokenized, strict=True):
            if names:
                yield build_list_graph(caption, names)
                continue
            sentences, phrases, edges = [], [], []
            for line in lines:
                line_sentences = [repair_chunks(sentence) for sentence in islice(annotated, len(line))]
                phrases_by_sentence = [find_phrases(sentence) for sentence in line_sentences]
                sentences += line_sentences
                phrases += [phrase for group in phrases_by_sentence for phrase in group]
                edges += find_edges(phrases_by_sentence)
            yield build_graph(caption, sentences, phrases, edges, spans)


def _tokenize_prompt(
    caption: str, spans: list[Span] | None
) -> tuple[list[list[list[Word]]], list[ListedName]]:
    """Return the words of each sentence of each line without request words, and any listed class names."""
    lines = split_sentences(caption)
    if spans is not None and len(spans) > 1:  # Any word may be in a span, so keep all of them.
        return lines, []
    stripped_lines = [[strip_request(words) for words in line] for line in lines]
    lines = [[words for words, _ in line if words] for line in stripped_lines]
    if spans:
        return lines, []
    has_request = any(is_request for line in stripped_lines for _, is_request in line)
    return lines, find_listed_names([words for line in lines for words in line], has_request)
