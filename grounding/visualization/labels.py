"""Phrase selection, labels and notes for figures. A `node` is an index into `CaptionGraph.nodes`."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

from grounding.errors import GroundingError
from grounding.language.graph import CaptionGraph
from grounding.result import Result
from grounding.visualization.style import NEUTRAL_COLOR, get_phrase_color
from grounding.visualization.text_layout import FONT_SIZE, is_within_width, normalize_line, truncate_text

NOT_FOUND, DENIED = "not found", "said to be absent"
_STOP_WORDS = frozenset(("a", "an", "the", "of", "in", "on", "at", "to", "and", "who", "that", "is", "are"))
_MAX_LISTED_PHRASES = 4
_MAX_SUBTITLE_PHRASE_WIDTH = 450


def check_phrase(result: Result, phrase: int) -> int:
    """Return `phrase` as an index into `result.phrases`, or raise `GroundingError`."""
    phrase_count = len(result.phrases)
    if not (isinstance(phrase, Integral) and 0 <= phrase < phrase_count):
        raise GroundingError(f"The phrase must be a number from 0 to {phrase_count - 1}, not {phrase!r}.")
    return int(phrase)


def rank_phrases(result: Result) -> list[int]:
    """Return the phrase indices, found ones first, each group by descending score."""
    phrases = result.phrases
    return sorted(range(len(phrases)), key=lambda index: (not phrases[index].found, -phrases[index].score))


def get_node_window(graph: CaptionGraph, node: int, max_count: int) -> range:
    """Return up to `max_count` consecutive nodes, centered on `node` where possible."""
    start = max(0, min(node - max_count // 2, len(graph.nodes) - max_count))
    return range(len(graph.nodes))[start : start + max_count]


def get_node_color(graph: CaptionGraph, node: int) -> str:
    return get_phrase_color(node) if node < graph.asked else NEUTRAL_COLOR


def get_missing_reason(result: Result, node: int) -> str:
    """Return `NOT_FOUND` or `DENIED` for a node without a box; "" for a found phrase or plain context."""
    if node < len(result.phrases) and result.phrases[node].found:
        return ""
    if result.explanation.graph.nodes[node].denial:
        return DENIED
    return NOT_FOUND if node < len(result.phrases) else ""


def format_limit_note(shown_count: int, total_count: int, noun: str) -> str:
    """Return a sentence such as "Shows 16 of 128 phrases.", or "" if nothing is omitted."""
    return f"Shows {shown_count:,} of {total_count:,} {noun}." if shown_count < total_count else ""


def format_list(names: Sequence[str], total_count: int) -> str:
    """Join `names`, the first of `total_count` items, as in "a, b and 3 more"."""
    text, omitted_count = ", ".join(names), total_count - len(names)
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_missing_notes(result: Result, nodes: Sequence[int]) -> list[str]:
    """Return sentences such as "Not found: “a dog”." for those of `nodes` that have no box."""
    notes = []
    for reason in (NOT_FOUND, DENIED):
        if missing_nodes := [node for node in nodes if get_missing_reason(result, node) == reason]:
            labels = build_labels(result.explanation.graph, missing_nodes[:_MAX_LISTED_PHRASES], 130)
            quoted_labels = [f"“{label}”" for label in labels.values()]
            notes.append(f"{reason.capitalize()}: {format_list(quoted_labels, len(missing_nodes))}.")
    return notes


def quote_phrase(graph: CaptionGraph, node: int) -> str:
    return f"“{build_labels(graph, [node], 150)[node]}”"


def quote_with_status(result: Result, node: int) -> str:
    """Quote a node for a title, with the reason if it has no box."""
    quoted, reason = quote_phrase(result.explanation.graph, node), get_missing_reason(result, node)
    return f"{quoted} ({reason})" if reason else quoted


def format_subtitle(result: Result, phrase: int | None = None) -> str:
    """Return "Model: lspn. Phrase: “a dog”.", or only the first sentence if `phrase` is `None`."""
    if phrase is None:
        return f"Model: {result.model}."
    label = build_labels(result.explanation.graph, [phrase], _MAX_SUBTITLE_PHRASE_WIDTH)[phrase]
    return f"Model: {result.model}. Phrase: “{label}”."


def build_labels(
    graph: CaptionGraph, nodes: Sequence[int], width: float, font_size: float = FONT_SIZE
) -> dict[int, str]:
    """Abbreviate each node's text to `width`. Different texts that collide get their node index appended."""
    labels = {node: _abbreviate_phrase(graph, node, width, font_size) for node in nodes}
    distinct_pairs = {(labels[node], normalize_line(graph.nodes[node].text)) for node in nodes}
    text_counts = Counter(label for label, _ in distinct_pairs)
    for node, label in labels.items():
        if text_counts[label] > 1:
            labels[node] = f"{_abbreviate_phrase(graph, node, width - 3.5 * font_size, font_size)} #{node}"
    return labels


def _abbreviate_phrase(graph: CaptionGraph, node: int, width: float, font_size: float) -> str:
    """Keep as many words as fit in `width`, in the order of `_rank_words`. Ellipses replace the others."""
    text = normalize_line(graph.nodes[node].text)
    if not text or is_within_width(text, width, font_size):
        return text
    words, ranking = text.split(), _rank_words(graph, node)
    prefix = "…" if ranking[0] > 0 else ""
    label = truncate_text(prefix + _join_words(words, ranking[:1]), width, font_size)
    for word_count in range(2, len(words)):
        longer_label = _join_words(words, sorted(ranking[:word_count]))
        if not is_within_width(longer_label, width, font_size):
            break
        label = longer_label
    return label


def _rank_words(graph: CaptionGraph, node: int) -> list[int]:
    """Rank word indices: the word that is rarest among phrases with the same head noun, then that noun."""
    text, head = graph.nodes[node].text, graph.nodes[node].head
    tokens = _tokenize(text)
    same_head_texts = {other.text for other in graph.nodes if other.head == head} - {text}
    token_counts = Counter(token for other in same_head_texts for token in set(_tokenize(other)))
    keys = [(token in _STOP_WORDS, token_counts[token], token == head) for token in tokens]
    ranking = sorted(range(len(tokens)), key=keys.__getitem__)
    if head in tokens:
        head_index = tokens.index(head)
        ranking.remove(head_index)
        ranking.insert(1 if same_head_texts else 0, head_index)
    return ranking


def _join_words(words: Sequence[str], indices: Sequence[int]) -> str:
    """Join the words at ascending `indices`, with an ellipsis for each gap after the first of them."""
    text = words[indices[0]]
    for previous, index in pairwise(indices):
        text += (" " if index == previous + 1 else "…") + words[index]
    return f"{text}…" if indices[-1] < len(words) - 1 else text


def _tokenize(text: str) -> list[str]:
    return [word.strip(".,;:!?") for word in normalize_line(text).lower().split()]
