"""Builds a caption's claims, each with a verdict, from the scores in its `Explanation`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from grounding.explanation import Explanation
from grounding.language.graph import COLOURS, NOT_VISUAL, Node, Relation, RelationType, Span
from grounding.language.lexicon import add_article, has_plural_form, is_abstract, is_kind_of
from grounding.language.modifiers import find_adjectives, find_modifiers, find_noun_start
from grounding.language.relation_types import measure_verb_prefix
from grounding.postprocessing.config import DEFAULT_POSTPROCESS_CONFIG, PostprocessConfig
from grounding.result import Claim, ClaimKind, Verdict

_RELATION_PHRASES: dict[RelationType, str] = {
    "on": "on",
    "inside": "in",
    "near": "near",
    "left": "to the left of",
    "right": "to the right of",
    "above": "above",
    "below": "below",
    "front": "in front of",
    "behind": "behind",
    "nearest": "the nearest to",
    "farthest": "the farthest from",
    "touches": "touching",
}
_CHECKED_RELATION_TYPES = {"has", *_RELATION_PHRASES}


def build_claims(
    explanation: Explanation, config: PostprocessConfig = DEFAULT_POSTPROCESS_CONFIG
) -> list[Claim]:
    """Return the claims in caption order."""
    graph, builder = explanation.graph, _ClaimBuilder(explanation, config)
    claims = [claim for index in range(len(graph.nodes)) for claim in builder.iter_node_claims(index)]
    claims += [
        claim for index in range(len(graph.relations)) for claim in builder.iter_relation_claims(index)
    ]
    claims += builder.build_remaining_modifier_claims()
    return sorted(claims, key=lambda claim: (claim.start, -claim.end))


class _ClaimBuilder:
    def __init__(self, explanation: Explanation, config: PostprocessConfig) -> None:
        graph = explanation.graph
        self._explanation, self._graph, self._config = explanation, graph, config
        self._negated_objects = {
            edge.object for edge in graph.relations if edge.denied and edge.link == "has"
        }
        self._subjects = {edge.subject for edge in graph.relations}
        self._distinct_nodes: dict[int, list[int]] = defaultdict(list)
        for first, second in graph.distinct:
            self._distinct_nodes[first].append(second)
            self._distinct_nodes[second].append(first)
        self._pending_modifiers = {word.span: word.node for word in find_modifiers(graph) if graph.english}

    def iter_node_claims(self, index: int) -> Iterator[Claim]:
        node, caption, config = self._graph.nodes[index], self._graph.caption, self._config
        if node.category == NOT_VISUAL:
            return
        name, presence = _format_name(node), float(self._explanation.noun_presence[index])
        if not self._graph.english:
            yield self._make_unchecked_claim("thing", node.core, "The models read only English.")
        elif node.denial is None:
            # The noun's span excludes the leading words that have their own claims.
            noun_text = caption[find_noun_start(caption, node) : node.core[1]].lstrip(" ,-")
            noun_span = node.core[1] - len(noun_text), node.core[1]
            yield from (self._make_modifier_claim("thing", span) for span in find_adjectives(caption, node))
            if presence < config.supported_threshold and is_abstract(node.head) and not node.taught:
                factor = max(presence, config.contradicted_threshold) / config.unchecked_score
                yield self._make_modifier_claim("thing", noun_span, factor)
            else:
                absent = f"No {'other ' * self._has_present_subtype(index)}{name} can be seen."
                yield self._make_claim("thing", noun_span, presence, _describe_presence(node), absent)
            yield from self._iter_color_claims(index, node)
            yield from self._iter_count_claims(index, node)
        elif index not in self._negated_objects:
            absent = f"No {name} can be seen."
            yield self._make_claim("negation", node.denial, 1 - presence, absent, _describe_presence(node))

    def iter_relation_claims(self, index: int) -> Iterator[Claim]:
        relation, scores = self._graph.relations[index], self._explanation.relation_scores
        subject, target = self._graph.nodes[relation.subject], self._graph.nodes[relation.object]
        if NOT_VISUAL in (subject.category, target.category) or not self._graph.english:
            return
        kind: ClaimKind = "negation" if relation.denied else "relation"
        span = (relation.denied and target.denial) or self._find_relation_span(relation)
        score = np.nan if scores is None else float(scores[index])
        required_nodes = [relation.subject] + [relation.object] * (target.denial is None)
        if np.isnan(score) or relation.link not in _CHECKED_RELATION_TYPES:
            yield self._make_modifier_claim(kind, span)
        elif absent_nodes := list(filter(self._is_absent, required_nodes)):
            self._pop_modifiers(span)
            reason = f"No {_format_name(self._graph.nodes[absent_nodes[0]])} can be seen."
            yield self._make_unchecked_claim(kind, span, reason)
        elif relation.link == "touches" and (score >= self._config.contradicted_threshold or relation.denied):
            yield self._make_modifier_claim(kind, span, score)
        else:
            verb_length = measure_verb_prefix(self._graph.caption[slice(*span)])
            if verb_length and relation.link != "touches" and not relation.denied:
                yield self._make_modifier_claim(kind, (span[0], span[0] + verb_length))
                span = span[0] + verb_length + 1, span[1]
            self._pop_modifiers(span)
            reasons = _describe_relation(subject, relation.link, target)[:: -1 if relation.denied else 1]
            yield self._make_claim(kind, span, score, *reasons)

    def build_remaining_modifier_claims(self) -> list[Claim]:
        """Return claims for the modifiers outside every earlier claim: "sleeps" in "a dog sleeps"."""
        return [self._make_modifier_claim("thing", span) for span in list(self._pending_modifiers)]

    def _is_absent(self, index: int) -> bool:
        return bool(self._explanation.noun_presence[index] < self._config.contradicted_threshold)

    def _is_present(self, index: int) -> bool:
        return bool(self._explanation.noun_presence[index] >= self._config.supported_threshold)

    def _has_present_subtype(self, index: int) -> bool:
        """Whether a distinct node is present whose noun is a kind of this node's noun."""
        nodes = self._graph.nodes
        return any(
            self._is_present(other) and is_kind_of(nodes[other].head, nodes[index].head)
            for other in self._distinct_nodes[index]
        )

    def _iter_color_claims(self, index: int, node: Node) -> Iterator[Claim]:
        color_scores, claim_scores = self._explanation.color_scores, self._explanation.color_claim_scores
        reasons_by_shades: dict[tuple[str, ...], list[str]] = {}
        for color_index, color in enumerate(node.colours):
            kind: ClaimKind = "negation" if color.denied else "colour"
            if claim_scores is None or color_scores is None:
                yield self._make_unchecked_claim(kind, color.span, "The model sees no colours here.")
            elif self._is_absent(index):
                yield self._make_unchecked_claim(kind, color.span, f"No {_format_name(node)} can be seen.")
            else:
                if color.shades not in reasons_by_shades:
                    reasons_by_shades[color.shades] = _describe_colors(
                        node, color.shades, color_scores[index]
                    )
                reasons = reasons_by_shades[color.shades][:: -1 if color.denied else 1]
                yield self._make_claim(kind, color.span, float(claim_scores[index][color_index]), *reasons)

    def _iter_count_claims(self, index: int, node: Node) -> Iterator[Claim]:
        if (count := node.count) is None:
            return
        explanation, config = self._explanation, self._config
        if explanation.detections is None or self._is_absent(index):
            yield self._make_unchecked_claim("count", count.span, "The model cannot count these.")
            return
        (scores, areas), box_count = explanation.detections[index].T, len(explanation.predicted_boxes[index])
        # Occlusion lowers every instance's score, so the last required one is compared with the top one.
        limit, low = config.max_counted_instances, config.contradicted_threshold
        last_score = np.pad(scores, (0, limit))[min(count.least, limit) - 1]
        odds = (last_score / (config.min_relative_score * scores[0] + 1e-9)) ** 1.8 * low / (1 - low)
        score, estimated_count = float(odds / (1 + odds)) if count.least > 1 else 1.0, box_count
        if count.most is not None and not (node.placed or index in self._subjects):
            counted = scores[areas >= config.min_counted_area * areas[scores.argmax()]]
            if (at_most := 1 - _compute_tail_probability(counted, count.most + 1)) < score:
                score, estimated_count = at_most, max(count.most + 1, round(counted.sum()))
        # Keep the verdict consistent with the number of predicted boxes.
        if count.least <= estimated_count <= (count.most or estimated_count):
            score = max(score, low)
        elif estimated_count == box_count:
            score = min(score, config.supported_threshold - 0.01)
        reasons = f"The model counts {box_count}.", f"The model counts {estimated_count}."
        yield self._make_claim("count", count.span, score, *reasons)

    def _find_relation_span(self, relation: Relation) -> Span:
        """Return the longest suffix of the relation's words between its phrases, or else both phrases."""
        first, second = sorted(self._graph.nodes[index].core for index in (relation.subject, relation.object))
        gap, words = self._graph.caption[first[1] : second[0]], relation.text.split()
        for start in range(len(words)):
            if matches := list(re.finditer(rf"\b{re.escape(' '.join(words[start:]))}\b", gap, re.IGNORECASE)):
                return first[1] + matches[-1].start(), first[1] + matches[-1].end()
        return first[0], max(first[1], second[1])

    def _pop_modifiers(self, span: Span) -> dict[Span, int]:
        """Remove and return the pending modifiers that start in `span`, with their node indices."""
        covered = [modifier for modifier in self._pending_modifiers if span[0] <= modifier[0] < span[1]]
        return {modifier: self._pending_modifiers.pop(modifier) for modifier in covered}

    def _make_modifier_claim(self, kind: ClaimKind, span: Span, factor: float = 1) -> Claim:
        """Make a claim that is never supported. The modifier head's logits update its prior score."""
        logits, caption = self._explanation.modifier_logits or {}, self._graph.caption
        prior = self._config.unchecked_score
        scored = [
            (1 / (1 + math.exp(-min(max(logits[modifier], -9), 9)) * (1 - prior) / prior), modifier, node)
            for modifier, node in self._pop_modifiers(span).items()
            if modifier in logits and self._is_present(node)
        ]
        score = factor * (math.prod(probability for probability, _, _ in scored) if scored else prior)
        if scored and min(scored)[0] < self._config.contradicted_threshold:
            _, modifier, node = min(scored)
            reason = (
                f"“{caption[slice(*modifier)]}” does not suit the {_format_name(self._graph.nodes[node])}."
            )
            return self._make_claim(kind, span, score, "", reason)
        return self._make_unchecked_claim(
            kind, span, f"The model cannot judge “{caption[slice(*span)]}”.", score
        )

    def _make_claim(
        self, kind: ClaimKind, span: Span, score: float, supported_reason: str, contradicted_reason: str
    ) -> Claim:
        is_supported = score >= self._config.supported_threshold
        if not is_supported and score >= self._config.contradicted_threshold:
            return self._make_unchecked_claim(kind, span, "The model cannot tell.", score)
        verdict: Verdict = "supported" if is_supported else "contradicted"
        reason = supported_reason if is_supported else contradicted_reason
        return Claim(kind, *span, self._graph.caption[slice(*span)], verdict, score, reason)

    def _make_unchecked_claim(
        self, kind: ClaimKind, span: Span, reason: str, score: float | None = None
    ) -> Claim:
        score = self._config.unchecked_score if score is None else score
        return Claim(kind, *span, self._graph.caption[slice(*span)], "unchecked", score, reason)


def _describe_presence(node: Node) -> str:
    return f"The picture shows {_format_noun_phrase(node)}."


def _describe_colors(node: Node, shades: tuple[str, ...], color_scores: np.ndarray) -> list[str]:
    """Return two sentences: on the top color in `shades`, and on the top color outside `shades`."""
    scores = dict(zip(COLOURS, color_scores, strict=True))
    name = "clothing" if node.head in COLOURS else _format_name(node)
    verb = "look" if has_plural_form(node.head) else "looks"
    groups = ([color for color in COLOURS if (color in shades) is is_stated] for is_stated in (True, False))
    return [f"The {name} {verb} {max(group, key=scores.__getitem__)}." for group in groups]


def _describe_relation(subject: Node, relation_type: RelationType, target: Node) -> tuple[str, str]:
    """Return the sentences for a relation that holds and for one that does not."""
    prefix, is_plural = f"The {_format_name(subject)}", has_plural_form(subject.head)
    if relation_type == "has":
        verb = "have" if is_plural else "has"
        # The color of an object that is not negated has its own claim.
        present = _format_noun_phrase(target, with_color=target.denial is not None)
        return f"{prefix} {verb} {present}.", f"{prefix} {verb} no {_format_name(target, with_color=True)}."
    verb, location = (
        "are" if is_plural else "is",
        f"{_RELATION_PHRASES[relation_type]} the {_format_name(target)}",
    )
    return f"{prefix} {verb} {location}.", f"{prefix} {verb} not {location}."


def _format_name(node: Node, with_color: bool = False) -> str:
    colors = [color.shades[0] for color in node.colours if with_color and not color.denied and color.shades]
    head = node.taught if node.taught.lower() == node.head else node.head  # "XR-200" keeps its capitals.
    return " ".join([*colors[:1], head] if node.head not in COLOURS else [node.head, "clothing"])


def _format_noun_phrase(node: Node, with_color: bool = False) -> str:
    name = _format_name(node, with_color)
    if has_plural_form(node.head):
        return name
    is_indefinite = node.head not in COLOURS and (node.denial or node.text.lower().startswith(("a ", "an ")))
    return add_article(name) if is_indefinite else f"the {name}"


def _compute_tail_probability(probabilities: np.ndarray, count: int) -> float:
    """Return the probability that at least `count` of the independent events occur."""
    distribution = np.ones(1)
    for probability in probabilities:
        distribution = np.convolve(distribution, [1 - probability, probability])
    return min(1.0, float(distribution[count:].sum()))
