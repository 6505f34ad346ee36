"""Builds the backbone's text queries for a phrase or a class name, including taught words."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from grounding.backbones.base import ImageEmbedding
from grounding.language.class_names import (
    build_noun_query,
    normalize_text,
    strip_colors,
    strip_determiners,
    strip_usage_note,
)
from grounding.language.graph import CaptionGraph
from grounding.language.lexicon import add_article, is_part
from grounding.language.modifiers import find_modifiers
from grounding.language.taught import TaughtWord
from grounding.language.vocabulary import TaughtVocabulary
from grounding.modeling.config import ModelConfig
from grounding.modeling.inputs import ClassQueries

TextEmbedder = Callable[[Sequence[str]], Tensor]
"""`Backbone.embed_phrases`, or a cached version of it."""
PhraseQueries = tuple[str, str, str]
"""A phrase's core, full text and head noun."""

_TAUGHT_SEPARATOR = "\n"
"""Joins a taught word to the phrase that it heads. No other query contains it."""


class QueryBuilder:
    """Without a config, it builds the queries of a model that has no region head."""

    def __init__(self, config: ModelConfig | None = None) -> None:
        self.use_region_head = config is not None and config.use_region_head
        self.vocabulary = TaughtVocabulary(config.words if config else ())
        self._find_taught_word = lru_cache(2**16)(self.vocabulary.find_word)
        self._class_indices: dict[str, int] = {}
        self._class_words: dict[str, TaughtWord] = {}
        """The taught classes by `build_noun_query` of their names, which is their query in training."""
        for index, name in enumerate(config.class_names if config else ()):
            if (word := self._find_taught_word(name)) is None:
                self._class_indices[build_noun_query(name)] = index
            elif not word.redefined:
                self._class_indices[self._build_word_query(word.name)] = index
                if self._class_indices.setdefault(query := build_noun_query(word.name), index) == index:
                    self._class_words[query] = word
        self._get_noun_query = lru_cache(2**16)(self._build_noun_query)

    def build_queries(self, graph: CaptionGraph) -> list[PhraseQueries]:
        return [self._build_node_queries(graph, index) for index in range(len(graph.nodes))]

    def list_texts(self, graph: CaptionGraph) -> list[str]:
        """List every text that grounding `graph` embeds: the queries, and the modifier head's words."""
        words = [modifier.word for modifier in find_modifiers(graph)] if self.use_region_head else []
        return [text for queries in self.build_queries(graph) for text in queries] + words

    def build_class_prompt(self, name: str) -> str:
        """Return the query of a class name. A known class drops its colors, which the color head checks."""
        if self.vocabulary.words and (taught_name := self.vocabulary.build_name_node(name).taught):
            return self._build_word_query(taught_name)
        if (noun := strip_usage_note(name)) != name and build_noun_query(name) not in self._class_indices:
            return self.build_class_prompt(noun)
        colorless = build_noun_query(strip_colors(name))
        return colorless if colorless in self._class_indices else build_noun_query(name)

    def build_class_queries(
        self, images: Sequence[ImageEmbedding], nouns_per_image: Sequence[Sequence[str]], embeddings: Tensor
    ) -> ClassQueries:
        """`embeddings` has one row for each noun query of `nouns_per_image`, in order."""
        nouns, device = [noun for group in nouns_per_image for noun in group], embeddings.device
        class_indices = torch.tensor([self._class_indices.get(noun, -1) for noun in nouns], device=device)
        flags = [self._split_query(noun)[0] is not None and noun not in self._class_indices for noun in nouns]
        is_taught = torch.tensor(flags, device=device) if any(flags) else None
        return ClassQueries(
            list(images), list(map(len, nouns_per_image)), embeddings, class_indices, is_taught
        )

    def wrap_embedder(self, embed: TextEmbedder) -> TextEmbedder:
        """Add taught words to `embed`. They never reach `embed`, so models can share its cache."""

        def embed_with_taught_words(queries: Sequence[str]) -> Tensor:
            texts = self.list_backbone_texts(queries)
            embeddings = dict(zip(texts, embed(texts), strict=True))
            return torch.stack([self._compose_embedding(query, embeddings) for query in queries])

        return embed_with_taught_words if self.vocabulary.words else embed

    def list_backbone_texts(self, queries: Iterable[str]) -> list[str]:
        """List the distinct texts that `wrap_embedder` passes to the backbone for `queries`."""
        return list(dict.fromkeys(text for query in queries for text in self._split_query(query)[1:]))

    def _build_word_query(self, name: str) -> str:
        """Return the query of a taught name. It is singularized only if it then matches the same word.

        "zorps" gives "a zorp", but "BX23S" and "Lucas" keep their last letter.
        """
        query = build_noun_query(name)
        is_same_word = self._find_taught_word(query) is self._find_taught_word(name)
        return query if is_same_word else add_article(normalize_text(name))

    def _split_query(self, query: str) -> tuple[TaughtWord | None, str, str]:
        """Return the query's taught word, the query with a common noun in its place, and that noun."""
        name, _, phrase = query.partition(_TAUGHT_SEPARATOR)
        if not self.vocabulary.words or not (
            word := self._find_taught_word(name) or self._class_words.get(name)
        ):
            return None, query, query
        noun = (
            build_noun_query(word.placeholder_noun) if word.redefined else self._build_word_query(word.name)
        )
        return word, phrase or noun, noun

    def _compose_embedding(self, query: str, embeddings: dict[str, Tensor]) -> Tensor:
        """For a taught word: "the striped zorp" = "zorp" + ("the striped gadget" - "a gadget")."""
        word, phrase, noun = self._split_query(query)
        if word is None:
            return embeddings[query]
        return embeddings[noun].new_tensor(word.vector) + (embeddings[phrase] - embeddings[noun])

    def _build_node_queries(self, graph: CaptionGraph, index: int) -> PhraseQueries:
        node = graph.nodes[index]
        if not (word := node.taught and self._find_taught_word(node.taught)):
            core = normalize_text(graph.caption[slice(*node.core)])
            if not self.use_region_head:
                return core, normalize_text(node.text), normalize_text(node.head)
            # A part's query omits its whole: for "cup handle", the backbone detects the cup.
            names_whole = node.core != (node.start, node.end) and is_part(node.head)
            return (
                core,
                core if names_whole else normalize_text(node.text),
                self._get_noun_query(core, node.head),
            )
        source = (graph.reworded if word.redefined else None) or graph
        noun, node = self._build_word_query(word.name), source.nodes[index]
        core, full_text = (
            noun if strip_determiners(text) == node.head else noun + _TAUGHT_SEPARATOR + text
            for text in (normalize_text(source.caption[slice(*node.core)]), normalize_text(node.text))
        )
        return core, full_text, noun

    def _build_noun_query(self, core: str, head: str) -> str:
        """Use the known class that `core` ends with, such as "potted plant", or else the head noun."""
        words = core.split()
        suffixes = (" ".join(words[-size:]) for size in (3, 2) if len(head.split()) < size <= len(words))
        known = (query for query in map(build_noun_query, suffixes) if query in self._class_indices)
        return next(known, build_noun_query(head))


def embed_queries(queries: Sequence[Sequence[str]], embed: TextEmbedder) -> Tensor:
    """Return (P, Q, text_dim) for P groups of Q texts. Each distinct text is embedded once."""
    rows: dict[str, int] = {}
    indices = [[rows.setdefault(text, len(rows)) for text in texts] for texts in queries]
    return embed(list(rows))[torch.tensor(indices)].float()


def embed_prompt_ensemble(nouns: Sequence[str], embed: TextEmbedder) -> Tensor:
    """Return (P, text_dim) for noun queries: the normalized mean of "a dog", "a photo of a dog" and "dog"."""
    prompts = [(noun, f"a photo of {noun}", noun.partition(" ")[2]) for noun in nouns]
    return torch.nn.functional.normalize(embed_queries(prompts, embed).sum(1))
