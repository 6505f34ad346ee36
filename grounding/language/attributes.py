"""Extracts the attributes of each phrase: its colors, count, quantifier, selector and negation."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from grounding.language import word_lists as lists
from grounding.language.colours import find_noun_colors, match_colors
from grounding.language.graph import ColorAttribute, Count, Node, Span
from grounding.language.negation import find_phrase_negation
from grounding.language.noun_phrases import NounPhrase
from grounding.language.relations import Edge
from grounding.language.tokenizer import Word

_LINKING_VERBS = lists.BE_FORMS | lists.make_word_set("looks look appears seems")
_COLOR_COPULAS = _LINKING_VERBS | lists.make_word_set("painted colored coloured")
_DEGREE_WORDS = lists.make_word_set("all mostly mainly completely entirely very also a bit")
_COLOR_NEGATIONS = lists.NEGATIONS | {"neither"}
_PREDICATE_PREFIX_WORDS = _COLOR_COPULAS | _DEGREE_WORDS | _COLOR_NEGATIONS | {"that", "which"}
_SELECTOR_PREFIX_WORDS = lists.BE_FORMS | lists.make_word_set("that who which the far")
_POSTNOMINAL_SELECTORS = lists.SELECTORS - lists.LOCATION_WORDS - {"near", "next"}

_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_VALUES = {
    **{word: value for value, word in enumerate(_SMALL_NUMBERS.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
}
_MAX_COUNT = 100  # The numbers in "747 jets" and "1950 cars" are not counts.
_TWO_WORD_NUMBER = f"(?:{'|'.join(_TENS.split())})[ -](?:{'|'.join(_SMALL_NUMBERS.split()[1:10])})"
_NUMBER = f"(?:{_TWO_WORD_NUMBER}|{'|'.join(_NUMBER_VALUES)}|[0-9]{{1,3}})"
_QUANTIFIER_BOUNDS: dict[str, tuple[int, int | None]] = {
    "both": (2, 2),
    "a couple": (2, 3),
    "couple": (2, 3),
    "a trio": (3, 3),
    "half a dozen": (6, 6),
    "a half dozen": (6, 6),
    "a dozen": (12, 12),
    "a single": (1, 1),
    "a few": (2, None),
    "multiple": (2, None),
    "several": (3, None),
    "many": (3, None),
    "numerous": (3, None),
}
_COUNT_PATTERN = re.compile(
    rf"""(?<![^ ])(?:
      (?P<quantifier>{"|".join(_QUANTIFIER_BOUNDS).replace(" ", "[ ]")})
    | (?:(?P<prefix>at[ ](?:least|most)|(?:no[ ]|not[ ])?(?:more|fewer|less)[ ]than
         |up[ ]to|about|exactly)[ ])?
      (?P<number>{_NUMBER})
      (?:(?:[ ](?:or|to)[ ]|-)(?P<range_end>{_NUMBER})|[ ]or[ ](?P<suffix>more|fewer|less))?
    )(?![^ ])""",
    re.VERBOSE,
)
_MAX_COUNT_PREFIX_WORDS = 3
# A number before these is a measurement, or counts something else: "5 year olds", "two pairs of shoes".
_UNIT_WORDS = lists.make_word_set("""
    year years yr month months week day hour minute story storey inch foot feet ft meter metre mile pound lb
    oz ounce gallon liter litre dollar cent wheel wheeled wheeler wheelers door piece tier layer lane way
    legged sided seat seater speed star o'clock dozen hundred thousand % group groups pair pairs set sets
    bunch bunches kind kinds type types
""")
# A number after these is a label: "number 7".
_LABEL_WORDS = lists.make_word_set("a an number # $ size route aged age")


class AttributeExtractor:
    """Extracts attributes from the phrases and edges of one caption."""

    def __init__(self, caption: str, phrases: list[NounPhrase], edges: list[Edge]) -> None:
        self._caption = caption
        self._incoming: dict[NounPhrase, list[Edge]] = defaultdict(list)
        self._outgoing: dict[NounPhrase, list[Edge]] = defaultdict(list)
        for edge in edges:
            self._incoming[edge.object].append(edge)
            self._outgoing[edge.subject].append(edge)
        self._negation_spans: dict[NounPhrase, Span] = {}
        self._predicate_colors: dict[NounPhrase, list[ColorAttribute]] = defaultdict(list)
        self._cache: dict[NounPhrase, tuple[tuple[ColorAttribute, ...], Count | None, bool]] = {}
        top_level = [phrase for phrase in phrases if not (phrase.parent or phrase.is_filler)]
        for previous, phrase in zip([None, *top_level], top_level, strict=False):
            self._record_negation(phrase, previous)
            self._record_predicate_colors(phrase)

    def annotate_node(self, node: Node, phrase: NounPhrase, is_given_span: bool = False) -> Node:
        """Return `node` with the attributes of `phrase`."""
        if not phrase.is_visual:
            return node
        if phrase not in self._cache:  # Many spans can match one phrase.
            colors = (*self._find_attributive_colors(phrase), *self._predicate_colors[phrase])
            self._cache[phrase] = colors, _find_phrase_count(phrase), self._has_selector(phrase)
        colors, count, has_selector = self._cache[phrase]
        negation_span = self._negation_spans.get(phrase)
        return replace(
            node,
            colours=colors,
            count=None if negation_span and count and count.most == 0 else count,
            every=not negation_span and _is_universal(phrase, count, has_selector, is_given_span),
            placed=has_selector,
            denial=negation_span,
        )

    def is_negated(self, edge: Edge) -> bool:
        """Also true if an argument is negated: "on" in "no cat on the sofa", "with" in "with no hat"."""
        spans = self._negation_spans
        return edge.negation is not None or edge.subject in spans or edge.object in spans

    def _find_cue_start(self, cue: Word) -> int:
        """Return the offset of the whole word: of "isn't" for the cue "n't"."""
        start = cue.start
        while cue.text == "n't" and start and self._caption[start - 1].isalpha():
            start -= 1
        return start

    def _record_negation(self, phrase: NounPhrase, previous: NounPhrase | None) -> None:
        # A negated possession negates its object, as does a non-visual subject in "I don't see a dog".
        # The cue must precede the phrase: "the hat that he is not wearing" is present.
        edge_cues = (
            edge.negation
            for edge in self._incoming[phrase]
            if edge.negation
            and edge.negation.start < phrase.start
            and phrase.is_visual
            and (edge.relation_type in ("has", "of") or not edge.subject.is_visual)
        )
        spans = self._negation_spans
        if cue := next(edge_cues, None) or find_phrase_negation(phrase):
            spans[phrase] = min(self._find_cue_start(cue), phrase.start), max(cue.end, phrase.end)
        elif previous and previous in spans and previous.sentence is phrase.sentence:
            # The negation extends over "no cats, dogs or birds", but not over "no hat and a red coat".
            texts = phrase.sentence.texts
            gap = set(texts[previous.last + 1 : phrase.first])
            is_list_item = gap == {","} and texts[phrase.first] not in lists.DETERMINERS
            if gap - {","} == {"or"} or (is_list_item and "or" in texts[phrase.last :]):
                spans[phrase] = spans[previous][0], phrase.end

    def _record_predicate_colors(self, phrase: NounPhrase) -> None:
        """Handle "the car is red", "the cat that is not orange" and "the car by the bus is big and red"."""
        sentence, words = phrase.sentence, phrase.sentence.words
        prefix_first = phrase.last + 1
        if sentence.texts[prefix_first : prefix_first + 2] == [",", "which"]:
            prefix_first += 1
        first = prefix_first
        while first < len(words) and words[first].text in _PREDICATE_PREFIX_WORDS:
            first += 1
        prefix = words[prefix_first:first]
        has_copula = any(word.text in _COLOR_COPULAS for word in prefix)
        if (
            has_copula
            and sentence.tags[first : first + 2] == ["JJ", "CC"]
            and not match_colors(words, first)[0]
        ):
            first += 2
        colors, end = match_colors(words, first, allow_ambiguous=has_copula)
        if not colors or any(chunk.first <= first <= chunk.last for chunk in sentence.chunks):
            return
        if cue := next((word for word in words[prefix_first:first] if word.text in _COLOR_NEGATIONS), None):
            conjunction, start = sentence.get_text(end, end), self._find_cue_start(cue)
            if conjunction == "nor":
                colors += match_colors(words, end + 1)[0]
            colors = [replace(color, span=(start, color.span[1]), denied=True) for color in colors]
            if conjunction == "but":
                colors += match_colors(words, end + 1)[0]
        subject = self._find_clause_subject(phrase) if prefix and prefix[0].text in _LINKING_VERBS else phrase
        if subject.category != "people":
            self._predicate_colors[subject] += colors

    def _find_clause_subject(self, phrase: NounPhrase) -> NounPhrase:
        """Follow edges backward from the bus to the car in "the car by the bus is red"."""
        while subjects := [
            edge.subject for edge in self._incoming[phrase] if edge.subject.end <= phrase.start
        ]:
            if phrase.words[0].text in (*lists.POSSESSIVE_PRONOUNS, "whose") or phrase.possessed_range:
                break
            phrase = subjects[0]
        return phrase

    def _find_attributive_colors(self, phrase: NounPhrase) -> tuple[ColorAttribute, ...]:
        if phrase.is_color:
            return phrase.standalone_colors
        words, first = phrase.sentence.words, phrase.description_range[0]
        for index in range(phrase.first, phrase.head):
            if words[index].text == "of":
                first = max(first, index + 1)
        return find_noun_colors(self._caption, words[first : phrase.head + 1], phrase.category)

    def _has_selector(self, phrase: NounPhrase) -> bool:
        """Return whether position, order or size selects the instance."""
        edges, texts = self._outgoing[phrase], phrase.sentence.texts
        if any(edge.object.is_location and edge.object is not phrase.parent for edge in edges):
            return True
        first, last = phrase.description_range
        selectors = (set(texts[first : last + 1]) - set(phrase.noun.split())) & lists.SELECTORS
        if any(edge.relation_type in ("nearest", "farthest") for edge in edges):
            selectors -= lists.DISTANCE_WORDS
        if selectors:
            return True
        # "the dog closest to the camera", "the dog that is biggest"
        following = texts[phrase.last + 1 : phrase.last + 5]
        next_text = next((text for text in following if text not in _SELECTOR_PREFIX_WORDS), None)
        return next_text in _POSTNOMINAL_SELECTORS and not any(
            edge.object.is_visual and edge.relation_type != "has" for edge in edges
        )


def is_number(text: str) -> bool:
    """Return whether `text` is a numeral or a counting quantifier, such as "several"."""
    return text.isdigit() or _COUNT_PATTERN.fullmatch(text) is not None


def _is_universal(phrase: NounPhrase, count: Count | None, has_selector: bool, is_given_span: bool) -> bool:
    """Return whether the phrase refers to all instances of its class."""
    first_text = phrase.words[0].text
    is_one = count is not None and count.least == 1 and first_text in ("one", "1", "a")
    if phrase.is_color or (phrase.parent and not phrase.is_plural) or is_one:
        return False
    if first_text in ("every", "each", "all", "everyone", "everybody"):
        return True
    if has_selector:
        return False
    has_determiner = (
        first_text in lists.DETERMINERS
        or first_text in lists.PRONOUNS
        or first_text in lists.SELECTORS
        or is_number(first_text)
    )
    return phrase.is_plural or bool(count and count.least > 1) or not (is_given_span or has_determiner)


def _find_phrase_count(phrase: NounPhrase) -> Count | None:
    if any(left.text in lists.SELECTORS and right.text == "of" for left, right in pairwise(phrase.words)):
        return None  # "the bigger of two dogs"
    words = phrase.sentence.words
    is_plural = phrase.is_plural or phrase.head_word.text in lists.INVARIANT_PLURALS
    count = _match_count(words, phrase.description_range[0], phrase.head, is_plural)
    # "one dog chases another" has no upper bound.
    mentions_others = sum(word.text in ("one", "another", "other", "others") for word in words) > 1
    return replace(count, most=None) if count and count.most == 1 and mentions_others else count


def _match_count(words: Sequence[Word], first: int, head: int, is_plural: bool) -> Count | None:
    """Return the count of the phrase that starts at `words[first]`. "at least" may precede that word."""
    offset = max(0, first - _MAX_COUNT_PREFIX_WORDS)
    text = " ".join(word.text for word in words[offset:head])
    for match in _COUNT_PATTERN.finditer(text):
        match_first, match_last = (offset + text.count(" ", 0, position) for position in match.span())
        if match_last < first and not match["suffix"]:
            continue
        previous_text = words[match_first - 1].text if match_first > first else ""
        next_text = words[match_last + 1].text
        min_count, max_count = _parse_count_bounds(match)
        if previous_text in _LABEL_WORDS or next_text in _UNIT_WORDS or min_count > _MAX_COUNT:
            return None
        if min_count > 1 and not is_plural:
            return None
        if next_text == "of" and match["number"]:  # "one of the dogs" has no upper bound.
            max_count = None
        return Count((words[match_first].start, words[match_last].end), min_count, max_count)
    return None


def _parse_count_bounds(match: re.Match[str]) -> tuple[int, int | None]:
    if match["quantifier"]:
        return _QUANTIFIER_BOUNDS[match["quantifier"]]
    number = _parse_number(match["number"])
    if match["range_end"]:
        range_end = _parse_number(match["range_end"])
        return min(number, range_end), max(number, range_end)
    comparison = match["prefix"] or match["suffix"] or ""
    match comparison.replace("not ", "no ").replace("less", "fewer"):
        case "at least" | "more" | "no fewer than":
            return number, None
        case "at most" | "up to" | "fewer" | "no more than":
            return 0, number
        case "more than":
            return number + 1, None
        case "fewer than":
            return 0, max(0, number - 1)
        case "about":
            tolerance = max(1, number // 4)
            return number - tolerance, number + tolerance
        case _:
            return number, number


def _parse_number(text: str) -> int:
    return int(text) if text.isdigit() else sum(_NUMBER_VALUES[word] for word in re.split("[ -]", text))
