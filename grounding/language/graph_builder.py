"""Builds a `CaptionGraph` from phrases and edges, and aligns given spans with the phrases (LSPN §3.1)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise, product

from grounding.language import word_lists as lists
from grounding.language.attributes import AttributeExtractor
from grounding.language.graph import CaptionGraph, Node, Relation, Span
from grounding.language.lexicon import is_kind_of, may_coincide
from grounding.language.noun_phrases import NounPhrase, make_phrase
from grounding.language.relations import Edge
from grounding.language.spacy_pipeline import Sentence
from grounding.language.tokenizer import Word, is_lexical
from grounding.language.validation import MAX_PHRASES, check_phrase_count, check_relation_count

_AlignedNode = tuple[Node, NounPhrase | None]
"""A node, and the parsed phrase whose edges it inherits."""

_COREFERENCE_WORDS = lists.BE_FORMS | lists.make_word_set("as like named called becomes including")
_INDEFINITE_DETERMINERS = lists.make_word_set("a an one")


def build_graph(
    caption: str,
    sentences: list[Sentence],
    phrases: list[NounPhrase],
    edges: list[Edge],
    spans: list[Span] | None,
) -> CaptionGraph:
    """Build the graph that grounds `spans`, or the parsed phrases if `spans` is `None`."""
    attributes = AttributeExtractor(caption, phrases, edges)
    targets: list[_AlignedNode] = []
    if spans is None:
        targets = [
            (_build_phrase_node(caption, phrase, attributes), phrase)
            for phrase in phrases
            if not (phrase.is_context or phrase.is_filler)
        ]
        check_phrase_count(len(targets))
        spans = [] if targets else [(len(caption) - len(caption.lstrip()), len(caption.rstrip()))]
    subjects = {edge.subject for edge in edges}
    for span in spans:
        phrase = _align_span(span, phrases, subjects)
        targets.append((_build_span_node(caption, span, phrase, phrases, sentences, attributes), phrase))

    target_phrases = {phrase for _, phrase in targets}
    context = [phrase for phrase in phrases if phrase not in target_phrases and not phrase.is_filler]
    if len(context) > MAX_PHRASES:
        context.sort(key=lambda phrase: min(abs(phrase.start - node.start) for node, _ in targets))
        context = sorted(context[:MAX_PHRASES], key=lambda phrase: phrase.start)
    aligned_nodes = targets + [
        (_build_phrase_node(caption, phrase, attributes), phrase) for phrase in context
    ]
    nodes = tuple(node for node, _ in aligned_nodes)
    relations = _build_relations(aligned_nodes, edges, attributes)
    return CaptionGraph(caption, nodes, relations, len(targets), _find_distinct_pairs(aligned_nodes, edges))


def has_conflicting_description(a: Node, b: Node) -> bool:
    """Return whether their head nouns or their colors are exclusive: "a red cup" and "a blue cup"."""
    shades_a, shades_b = (
        {shade for color in node.colours if not color.denied for shade in color.shades} for node in (a, b)
    )
    return bool(shades_a and shades_b and shades_a.isdisjoint(shades_b)) or not may_coincide(a.head, b.head)


def _build_phrase_node(caption: str, phrase: NounPhrase, attributes: AttributeExtractor) -> Node:
    start, end = phrase.start, phrase.end
    head = _get_head_text(caption, phrase, (start, end))
    node = Node(start, end, caption[start:end], phrase.category, _get_core_span(phrase), head)
    return attributes.annotate_node(node, phrase)


def _get_core_span(phrase: NounPhrase) -> Span:
    first, last = phrase.core_range
    return phrase.sentence.words[first].start, phrase.sentence.words[last].end


def _get_head_text(caption: str, phrase: NounPhrase, span: Span) -> str:
    """Return the part of the head noun that lies in `span`, in lower case."""
    return " ".join(
        caption[max(span[0], word.start) : min(span[1], word.end)].lower()
        for word in phrase.sentence.words[phrase.noun_first : phrase.head + 1]
        if _has_overlap(word, span)
    )


def _align_span(span: Span, phrases: list[NounPhrase], subjects: set[NounPhrase]) -> NounPhrase | None:
    """Return a phrase whose head word `span` covers, or else the phrase that shares most words with it."""
    covered = [phrase for phrase in phrases if _has_overlap(phrase.head_word, span)]
    covered_set = set(covered)
    if candidates := [phrase for phrase in covered if phrase.parent not in covered_set]:

        def rank_candidate(phrase: NounPhrase) -> tuple[bool, bool]:
            # The first visual phrase that is not a stray adjective: "a dog" in "a picture of a dog".
            return phrase.is_visual, phrase in subjects or phrase.sentence.tags[phrase.head] != "JJ"

        return max(candidates, key=rank_candidate)
    overlaps = {phrase: sum(_has_overlap(word, span) for word in phrase.words) for phrase in phrases}
    return max((phrase for phrase in phrases if overlaps[phrase]), key=overlaps.__getitem__, default=None)


def _build_span_node(
    caption: str,
    span: Span,
    phrase: NounPhrase | None,
    phrases: list[NounPhrase],
    sentences: list[Sentence],
    attributes: AttributeExtractor,
) -> Node:
    start, end = span
    text = caption[start:end]
    if phrase is None or not _has_overlap(phrase.head_word, span):
        phrase, phrases = _make_span_phrase(span, sentences), []
        if phrase is None:
            return Node(start, end, text, "other", span, text.split()[-1].lower())

    # The core includes the words before the head's phrase, unless they contain another phrase.
    core_start, core_end = _get_core_span(phrase)
    has_earlier_phrase = any(start < other.end <= core_start for other in phrases)
    has_later_word = any(
        core_end <= word.start < end and is_lexical(word.text)
        for sentence in sentences
        for word in sentence.words
    )
    core = (core_start if has_earlier_phrase else start, core_end if has_later_word else end)
    node = Node(start, end, text, phrase.category, core, _get_head_text(caption, phrase, span))
    node = attributes.annotate_node(node, phrase, is_given_span=True)
    # An expression that is only a location, such as "top left", refers to the object there.
    is_only_location = phrase.is_location and all(other.is_location for other in phrases)
    return replace(node, category="other") if is_only_location else node


def _make_span_phrase(span: Span, sentences: list[Sentence]) -> NounPhrase | None:
    """Make a phrase from the words of a span that covers no parsed head word."""
    for sentence in sentences:
        indices = [index for index, word in enumerate(sentence.words) if _has_overlap(word, span)]
        if indices and (phrase := make_phrase(sentence, indices[0], indices[-1])):
            return phrase
    return None


def _build_relations(
    aligned_nodes: list[_AlignedNode], edges: list[Edge], attributes: AttributeExtractor
) -> tuple[Relation, ...]:
    """Give each node the edges of its phrase. Raise `GroundingError` if that exceeds `MAX_RELATIONS`."""
    nodes = [node for node, _ in aligned_nodes]
    node_indices = defaultdict(list)
    for index, (_, phrase) in enumerate(aligned_nodes):
        if phrase is not None:
            node_indices[phrase].append(index)

    # With the spans "a cup" and "tea" in the parsed phrase "a cup of tea", "of" becomes a relation.
    intra_phrase = []
    for phrase, indices in node_indices.items():
        for i, j in pairwise(sorted(indices, key=lambda index: nodes[index].start)):
            gap = [
                word.text
                for word in phrase.words
                if nodes[i].end <= word.start and word.end <= nodes[j].start
            ]
            if gap and lists.COORDINATORS.isdisjoint(gap):
                intra_phrase.append(Relation(i, j, " ".join(gap)))

    # The inherited relations are quadratic in the number of spans, so count them before building them.
    inherited_count = sum(len(node_indices[edge.subject]) * len(node_indices[edge.object]) for edge in edges)
    check_relation_count(inherited_count + len(intra_phrase))
    inherited = [
        Relation(
            i,
            j,
            _get_relation_text(edge, nodes[i], nodes[j]),
            edge.relation_type,
            attributes.is_negated(edge),
        )
        for edge in edges
        for i, j in product(node_indices[edge.subject], node_indices[edge.object])
    ]
    return (*inherited, *intra_phrase)


def _get_relation_text(edge: Edge, subject: Node, target: Node) -> str:
    words = [
        word
        for word in edge.words
        if not (_has_overlap(word, subject.core) or _has_overlap(word, target.core))
    ]
    # With the span "a boat" in the parsed phrase "the side of a boat", "on" becomes "on the side of".
    omitted_words = [word for word in edge.object.words if word.end <= target.start]
    if omitted_words and omitted_words[-1].text == "of":
        words += omitted_words
    return " ".join("not" if word.text == "n't" else word.text for word in words or edge.words)


def _find_distinct_pairs(
    aligned_nodes: Sequence[_AlignedNode], edges: list[Edge]
) -> tuple[tuple[int, int], ...]:
    """Return the pairs (i, j), with i < j, of nodes that cannot be the same object."""
    edge_by_pair = {frozenset((edge.subject, edge.object)): edge for edge in edges}
    objects = [
        (index, node, phrase)
        for index, (node, phrase) in enumerate(aligned_nodes)
        if phrase and phrase.is_visual and not (node.denial or phrase.is_color)
    ]
    pairs = []
    for (i, node_a, phrase_a), (j, node_b, phrase_b) in combinations(objects, 2):
        edge = edge_by_pair.get(frozenset((phrase_a, phrase_b)))
        if phrase_a is phrase_b or (edge and edge.words[-1].text in _COREFERENCE_WORDS):
            continue  # "the man is a chef"
        if (
            (edge and (edge.relation_type != "other" or phrase_a.is_plural == phrase_b.is_plural))
            or (node_a.placed and node_b.placed and phrase_a.sentence is phrase_b.sentence)
            or has_conflicting_description(node_a, node_b)
            or _is_new_referent(*sorted((phrase_a, phrase_b), key=lambda phrase: phrase.start))
        ):
            pairs.append((i, j))
    return tuple(pairs)


def _is_new_referent(earlier: NounPhrase, later: NounPhrase) -> bool:
    """Return whether `later` introduces another object than `earlier`: "another dog", "a man and a skier"."""
    if any(word.text in ("another", "other") for word in later.words) and not earlier.is_plural:
        return True
    if earlier.sentence is not later.sentence or earlier.is_plural != later.is_plural or later.parent:
        return False
    # The rules need only the last word of the gap, and whether it is the only one.
    gap = later.sentence.texts[max(earlier.last + 1, later.first - 2) : later.first]
    if gap in ([","], ["("], ["-"], [":"], ["or"]) or (gap and gap[-1] in _COREFERENCE_WORDS):
        return False  # An apposition: "a man, a chef, cooks".
    if is_kind_of(earlier.noun, later.noun) != is_kind_of(later.noun, earlier.noun):
        return False
    determiner = later.words[0].text
    return determiner in _INDEFINITE_DETERMINERS or (determiner == "the" and gap == ["and"])


def _has_overlap(word: Word, span: Span) -> bool:
    return word.start < span[1] and span[0] < word.end
