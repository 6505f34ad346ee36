"""Runs the trained spaCy pipeline, and returns its tags, dependencies and chunks as plain Python values."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from grounding.errors import GroundingError
from grounding.language.graph import CATEGORIES
from grounding.language.tokenizer import Word
from grounding.language.word_lists import TOKEN_SUBSTITUTIONS

if TYPE_CHECKING:  # Importing spaCy takes 0.5 s, which `Grounder` overlaps with other loading.
    from spacy.language import Language
    from spacy.tokens import Doc
    from spacy.vocab import Vocab

CHUNK_LABELS = ("O", *(f"B-{name}" for name in CATEGORIES), *(f"I-{name}" for name in CATEGORIES))
_OUTSIDE, _BEGIN, _INSIDE = range(3)
_NULL_TOKENIZER = "grounding.NoTokenizer.v1"


@dataclass(frozen=True)
class Chunk:
    """A predicted phrase: the words `first` to `last` of a sentence, inclusive."""

    first: int
    last: int
    category: str


@dataclass(frozen=True)
class Sentence:
    """An annotated sentence. Each list except `chunks` has one entry for each word."""

    words: list[Word]
    tags: list[str]
    """Penn Treebank part-of-speech tags."""
    heads: list[int]
    """Dependency heads. The root is its own head."""
    deps: list[str]
    chunks: list[Chunk]
    category_probs: np.ndarray
    """(words, categories). Rows sum to 1."""

    @cached_property
    def texts(self) -> list[str]:
        return [word.text for word in self.words]

    def get_text(self, first: int, last: int) -> str:
        return " ".join(self.texts[first : last + 1])

    def get_children(self, parent: int, *deps: str) -> list[int]:
        """Return the indices of the words that depend on `parent` through one of `deps`."""
        return [
            index
            for index, head in enumerate(self.heads)
            if head == parent and index != parent and self.deps[index] in deps
        ]


class SpacyPipeline:
    """A token encoder shared by a tagger, a dependency parser and a phrase chunker. Thread-safe."""

    def __init__(self, nlp: Language) -> None:
        from spacy.attrs import SHAPE, SUFFIX

        self._vocab = nlp.vocab
        # Every word is new to the vocabulary, so compute only the attributes that the encoder reads.
        vocab: Any = nlp.vocab  # spaCy's stubs lack `lex_attr_getters`.
        vocab.lex_attr_getters = {attr: vocab.lex_attr_getters[attr] for attr in (SUFFIX, SHAPE)}
        self._pipes: dict[str, Any] = dict(nlp.pipeline)
        self._lock = threading.Lock()

    @classmethod
    def load(cls, directory: Path) -> SpacyPipeline:
        import spacy

        if not (directory / "config.cfg").is_file():
            raise GroundingError(f"There is no parser in {directory}.")
        # The input is already tokenized, and spaCy's English tokenizer is slow to build.
        spacy.registry.tokenizers.register(_NULL_TOKENIZER, func=lambda: lambda _: None)
        overrides = {"nlp.tokenizer": {"@tokenizers": _NULL_TOKENIZER}}
        try:
            pipeline = cls(spacy.load(directory, exclude=["tokenizer", "vocab"], config=overrides))
            pipeline.annotate_sentences([[Word("dog", 0, 3)]])
        except Exception as error:  # spaCy's deserializers share no exception type.
            raise GroundingError(f"The parser in {directory} is damaged ({type(error).__name__}).") from error
        return pipeline

    def annotate_sentences(self, sentences: Sequence[list[Word]]) -> list[Sentence]:
        if not sentences:
            return []
        encoder, tagger, parser, chunker = (
            self._pipes[name] for name in ("tok2vec", "tagger", "parser", "chunker")
        )
        tag_names = tagger.labels
        # The memory zone frees new words on exit, so no Doc may outlive it and zones must not overlap.
        with self._lock, self._vocab.memory_zone():
            docs = [
                make_doc(self._vocab, [TOKEN_SUBSTITUTIONS.get(word.text, word.text) for word in words])
                for words in sentences
            ]
            encoder.set_annotations(docs, encoder.predict(docs))
            parser.set_annotations(docs, parser.predict(docs))
            trees = [([token.head.i for token in doc], [token.dep_ for token in doc]) for doc in docs]
            all_tag_logits, all_chunk_logits = tagger.model.predict(docs), chunker.model.predict(docs)
        annotated = []
        for words, tag_logits, (heads, deps), chunk_logits in zip(
            sentences, all_tag_logits, trees, all_chunk_logits, strict=True
        ):
            tags = [tag_names[index] for index in tag_logits.argmax(1)]
            annotated.append(Sentence(words, tags, heads, deps, *_decode_chunks(chunk_logits)))
        return annotated


def make_doc(vocab: Vocab, words: list[str]) -> Doc:
    """Return a Doc that the dependency parser must keep as one sentence."""
    from spacy.tokens import Doc

    return Doc(vocab, words=words, sent_starts=[index == 0 for index in range(len(words))])


def _decode_chunks(logits: np.ndarray) -> tuple[list[Chunk], np.ndarray]:
    """Decode (words, `CHUNK_LABELS`) logits into chunks and (words, categories) probabilities.

    Boundaries are decoded with the categories marginalized, so an uncertain category never splits a phrase.
    """
    odds = np.exp(logits - logits.max(1, keepdims=True)) + 1e-20
    begin, inside = np.split(odds[:, 1:], 2, axis=1)
    category_probs = (begin + inside) / (begin + inside).sum(1, keepdims=True)
    states = _decode_viterbi(np.log(np.stack([odds[:, 0], begin.sum(1), inside.sum(1)], 1)).tolist())
    chunks = []
    for first, state in enumerate(states):
        if state == _BEGIN:
            last = first
            while last + 1 < len(states) and states[last + 1] == _INSIDE:
                last += 1
            category = CATEGORIES[int(category_probs[first : last + 1].sum(0).argmax())]
            chunks.append(Chunk(first, last, category))
    return chunks, category_probs


def _decode_viterbi(log_scores: list[list[float]]) -> list[int]:
    """Return the best sequence of outside, begin and inside states, where inside cannot follow outside."""
    totals = [0.0, -np.inf, -np.inf]
    backpointers = []
    for word_scores in log_scores:
        best = totals.index(max(totals))
        sources = (best, best, _BEGIN if totals[_BEGIN] >= totals[_INSIDE] else _INSIDE)
        totals = [totals[source] + score for source, score in zip(sources, word_scores, strict=True)]
        backpointers.append(sources)
    path = [totals.index(max(totals))]
    for sources in reversed(backpointers[1:]):
        path.append(sources[path[-1]])
    return path[::-1]
