"""Finds taught words in a caption, and parses it with a placeholder noun for each.

The placeholder keeps any name in one piece. A caption without taught words is parsed unchanged.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from grounding.language import word_lists as lists
from grounding.language.class_names import build_class_node, normalize_text, strip_determiners
from grounding.language.colours import match_colors
from grounding.language.graph import CaptionGraph, Node, Span
from grounding.language.lexicon import category, compound, get_verb_lemmas, lookup_entry, singular
from grounding.language.taught import TaughtWord
from grounding.language.tokenizer import split_words
from grounding.language.validation import check_caption, check_spans

ParseRequest = tuple[str, Sequence[Span] | None]
"""A caption and its given spans."""

_PIECE_PATTERN = re.compile(r"[^\W\d_]+|\d+|[^\w\s-]")
_PIECE_SEPARATOR = r"(?:[^\S\n]|[_-])*"
_ASCII_PUNCTUATION = str.maketrans("‘’ʼ“”‐‑–−", "'''\"\"----")
_VERB_CUES = lists.make_word_set("i you he she we they who to")
_COLOR_CUES = lists.BE_FORMS | lists.NEGATIONS | {"in"}
_CONTEXT_CHARS = 40
_PREFIX_CHARS = 3


class Mention(NamedTuple):
    """An occurrence of a taught word, as a half-open character range."""

    start: int
    end: int
    word: TaughtWord
    is_plural: bool


class Spelling:
    """Matches the spelling variants of one name: "XR-200", "xr 200", "XR200s"."""

    def __init__(self, name: str) -> None:
        *leading_pieces, last_piece = _PIECE_PATTERN.findall(_fold_text(name)[0])
        lemma = singular(last_piece)
        # "Lucas" is singular, while "zorps" and "Pliers" follow the lexicon.
        is_proper_noun = name.split()[-1][0].isupper() and not lookup_entry(lemma).noun
        self._singular = last_piece if is_proper_noun else lemma
        self._plurals = {last_piece, self._singular + "s", self._singular + "es", self._singular[:-1] + "ies"}
        pieces = [*leading_pieces, self._singular]
        self.key = "".join(pieces)
        """The same for all variants."""
        self.prefix = pieces[0][:_PREFIX_CHARS]
        last_pattern = r"[^\W\d_]+" if last_piece.isalpha() else re.escape(last_piece) + "s?"
        pattern = _PIECE_SEPARATOR.join([*map(re.escape, leading_pieces), f"({last_pattern})"])
        self._pattern = re.compile(rf"(?<![^\W_])(?={pattern}(?![^\W_]))")

    def iter_matches(self, folded_text: str) -> Iterator[tuple[int, int, bool]]:
        """Yield (start, end, is_plural) for each match."""
        for match in self._pattern.finditer(folded_text):
            piece = match[1]
            if piece == self._singular:
                yield match.start(), match.end(1), False
            elif (piece in self._plurals and not any(lookup_entry(piece))) or singular(
                piece
            ) == self._singular:
                yield match.start(), match.end(1), True


normalize_spelling = lru_cache(2**13)(Spelling)


class TaughtVocabulary:
    """A model's taught words. Of two words whose names are spelling variants, the later is kept."""

    def __init__(self, words: Iterable[TaughtWord] = ()) -> None:
        self.words = tuple({normalize_spelling(word.name).key: word for word in words}.values())
        # Only words with a prefix that occurs in a text are matched against it, so thousands are cheap.
        self._words_by_prefix: dict[str, list[tuple[Spelling, TaughtWord]]] = {}
        for word in self.words:
            spelling = normalize_spelling(word.name)
            self._words_by_prefix.setdefault(spelling.prefix, []).append((spelling, word))

    def find_mentions(self, text: str) -> list[Mention]:
        """Return the mentions in order. Of two that overlap, the longer is kept, then the singular."""
        folded_text, offsets = _fold_text(text)
        forms = {form for piece in _PIECE_PATTERN.findall(folded_text) for form in (piece, singular(piece))}
        prefixes = sorted({form[:length] for form in forms for length in range(1, _PREFIX_CHARS + 1)})
        matches = [
            (*match, word)
            for prefix in prefixes
            for spelling, word in self._words_by_prefix.get(prefix, ())
            for match in spelling.iter_matches(folded_text)
        ]
        mentions: list[Mention] = []
        for start, end, is_plural, word in sorted(matches, key=lambda match: (match[0] - match[1], match[2])):
            mention = Mention(offsets[start], max(offsets[end], offsets[end - 1] + 1), word, is_plural)
            is_disjoint = all(mention.end <= other.start or other.end <= mention.start for other in mentions)
            if is_disjoint and not _has_other_sense(folded_text, start, end):
                mentions.append(mention)
        return sorted(mentions, key=lambda mention: mention.start)

    def find_word(self, name: str) -> TaughtWord | None:
        """Return the word that matches all of `name`, ignoring determiners."""
        mention = self._find_final_mention(strip_determiners(name.strip()))
        return mention.word if mention and mention.start == 0 else None

    def build_name_node(self, name: str) -> Node:
        """Build the node of a class name, which may end in a taught word: "red XR-200"."""
        if (mention := self._find_final_mention(name)) is None:
            return build_class_node(name)
        substitution = _Substitution(name, [mention])
        return substitution.restore_node(build_class_node(substitution.text))

    def parse(
        self, items: Sequence[ParseRequest], parse: Callable[[list[ParseRequest]], Iterable[CaptionGraph]]
    ) -> list[CaptionGraph]:
        """Apply `parse` to `items`, with each taught word as one noun."""
        if not self.words:
            return list(parse(list(items)))
        substitutions = [
            _Substitution(caption, self.find_mentions(check_caption(caption)), spans)
            for caption, spans in items
        ]
        graphs = parse([(substitution.text, substitution.spans) for substitution in substitutions])
        return [
            substitution.restore_graph(graph)
            for substitution, graph in zip(substitutions, graphs, strict=True)
        ]

    def _find_final_mention(self, name: str) -> Mention | None:
        mentions = self.find_mentions(name) if self.words else []
        return mentions[-1] if mentions and mentions[-1].end == len(name) else None


class _Substitution:
    """A caption with placeholder nouns, as `text` and `spans`, and the mapping back to the original."""

    def __init__(self, caption: str, mentions: list[Mention], spans: Sequence[Span] | None = None) -> None:
        self._caption, self._mentions = caption, mentions
        self._given_spans = None if spans is None else check_spans(caption, spans)
        self._mention_spans = [(mention.start, mention.end) for mention in mentions]
        self._placeholder_spans: list[Span] = []
        self.text, position = "", 0
        for start, end, word, is_plural in mentions:
            noun = f"{word.placeholder_noun}s" if is_plural else word.placeholder_noun
            self.text += caption[position:start] + noun
            self._placeholder_spans.append((len(self.text) - len(noun), len(self.text)))
            position = end
        self.text += caption[position:]
        self.spans = self._given_spans and [
            _map_span(span, self._mention_spans, self._placeholder_spans) for span in self._given_spans
        ]

    def restore_graph(self, graph: CaptionGraph) -> CaptionGraph:
        """Convert the graph of `text` to a graph of the original caption."""
        if not self._mentions:
            return graph
        nodes = [self.restore_node(node) for node in graph.nodes]
        for index, (start, end) in enumerate(self._given_spans or ()):  # A span may cover part of a word.
            nodes[index] = replace(nodes[index], start=start, end=end, text=self._caption[start:end])
        names = [(index, node.taught) for index, node in enumerate(nodes) if node.taught and not node.denial]
        taught_pairs = {(i, j) for (i, name_a), (j, name_b) in combinations(names, 2) if name_a != name_b}
        distinct = (*graph.distinct, *sorted(taught_pairs - set(graph.distinct)))
        return replace(graph, caption=self._caption, nodes=tuple(nodes), distinct=distinct, reworded=graph)

    def restore_node(self, node: Node) -> Node:
        start, end = self._restore_span((node.start, node.end))
        restored = replace(
            node,
            start=start,
            end=end,
            text=self._caption[start:end],
            core=self._restore_span(node.core),
            colours=tuple(replace(color, span=self._restore_span(color.span)) for color in node.colours),
            count=node.count and replace(node.count, span=self._restore_span(node.count.span)),
            denial=node.denial and self._restore_span(node.denial),
        )
        for mention, (noun_start, noun_end) in zip(
            self._mentions[::-1], self._placeholder_spans[::-1], strict=True
        ):
            is_in_core = node.core[0] <= noun_start and noun_end <= node.core[1]
            # A class name's head is singularized, and a parsed phrase's is not.
            noun_forms = (self.text[noun_start:noun_end], mention.word.placeholder_noun)
            if is_in_core and node.head.rpartition(" ")[2] in noun_forms:
                return replace(
                    restored,
                    head=normalize_text(self._caption[mention.start : mention.end]),
                    category=category(mention.word.placeholder_noun) or "other",
                    taught=mention.word.name,
                )
        return restored

    def _restore_span(self, span: Span) -> Span:
        return _map_span(span, self._placeholder_spans, self._mention_spans)


def _map_span(span: Span, sources: list[Span], targets: list[Span]) -> Span:
    """Map `span` to the text in which `targets` replace `sources`. It expands to whole replaced words."""
    start, end = span
    for (source_start, source_end), (target_start, target_end) in zip(sources, targets, strict=True):
        if source_start <= span[0]:
            start = target_start if span[0] < source_end else target_end + span[0] - source_end
        if source_start < span[1]:
            end = target_end + max(0, span[1] - source_end)
    return start, end


def _fold_text(text: str) -> tuple[str, list[int]]:
    """Remove case and accents. Also return the offset in `text` of each output character and of the end."""
    characters, offsets = [], []
    for offset, original in enumerate(text.translate(_ASCII_PUNCTUATION)):
        for character in unicodedata.normalize("NFKD", original).casefold():
            if unicodedata.category(character) not in ("Mn", "Cf"):
                characters.append(character)
                offsets.append(offset)
    return "".join(characters), [*offsets, len(text)]


def _has_other_sense(folded_text: str, start: int, end: int) -> bool:
    """Detect "dog" in "hot dog" and "dog-eared", "orange" in "orange cat", and "saw" in "she saw it"."""
    name = folded_text[start:end]
    left_context = folded_text[max(0, start - _CONTEXT_CHARS) : start]
    right_context = folded_text[end : end + _CONTEXT_CHARS]
    if re.search(r"\w-\Z", left_context) or re.match(r"-\w|\.\d", right_context):
        return True
    previous_word = "".join(re.findall(r"(\w+) +\Z", left_context))
    next_word = "".join(re.findall(r"^ +(\w+)", right_context))
    if (
        previous_word
        and previous_word not in lists.FUNCTION_WORDS
        and compound([previous_word, *name.split()])
    ):
        return True
    precedes_noun = next_word not in lists.FUNCTION_WORDS and lookup_entry(singular(next_word)).is_concrete
    if precedes_noun and compound([*name.split(), next_word]):
        return True
    is_color = name.isalpha() and match_colors(split_words(name), 0)[0]
    if is_color and (precedes_noun or previous_word in _COLOR_CUES):
        return True
    follows_subject = previous_word in _VERB_CUES or (
        bool(previous_word) and category(previous_word) == "people"
    )
    return (
        bool(next_word)
        and follows_subject
        and any(lookup_entry(lemma).verb for lemma in get_verb_lemmas(name))
    )
