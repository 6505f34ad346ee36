"""Extracts (subject, relation, object) edges between the phrases of one line.

The words before a phrase give its relation, and the dependency tree gives the subject.
"""

from collections.abc import Iterator
from typing import NamedTuple

from grounding.language import word_lists as lists
from grounding.language.graph import RelationType
from grounding.language.negation import find_phrase_negation, find_relation_negation
from grounding.language.noun_phrases import NounPhrase
from grounding.language.relation_types import classify_relation
from grounding.language.spacy_pipeline import Sentence
from grounding.language.tokenizer import Word, is_lexical

_MAX_PREPOSITION_WORDS = 7  # "on the far left hand side of"
_MAX_SUBJECTS = 8  # Otherwise a verb between two long lists gives thousands of edges.
_PREPOSITION_TAGS = ("IN", "TO", "RP")
_SUBJECT_DEPS = ("nsubj", "nsubjpass")
_CONJUNCTIONS = lists.COORDINATORS | {"nor"}
_AUXILIARIES = lists.BE_FORMS | lists.NEGATIONS | {"do", "does", "did"}
_ANAPHORS = lists.PERSONAL_PRONOUNS | lists.RELATIVE_PRONOUNS
_WORN_CATEGORIES = ("clothing", "bodyparts")
# Relation words that the caption does not contain.
_IMPLICIT_HAS = (Word("has", -1, -1),)
_IMPLICIT_ON = (Word("on", -1, -1),)


class Edge(NamedTuple):
    subject: NounPhrase
    object: NounPhrase
    words: tuple[Word, ...]
    negation: Word | None = None
    """The cue that negates it, such as "not" or "without"."""

    @property
    def relation_type(self) -> RelationType:
        return classify_relation(self.subject, [word.text for word in self.words], self.object)


def find_edges(phrases_by_sentence: list[list[NounPhrase]]) -> list[Edge]:
    """Return the edges of one line, with no self-loops and at most one edge for each ordered pair."""
    phrases = [phrase for sentence_phrases in phrases_by_sentence for phrase in sentence_phrases]
    edges: dict[tuple[NounPhrase, NounPhrase], Edge] = {}
    for sentence_phrases in filter(None, phrases_by_sentence):
        for edge in _EdgeExtractor(sentence_phrases).iter_edges():
            subject = _resolve_pronoun(edge.subject, phrases, other_argument=edge.object)
            target = _resolve_pronoun(edge.object, phrases, other_argument=subject)
            if subject is not target:
                edges.setdefault((subject, target), edge._replace(subject=subject, object=target))
    for edge in _iter_possessive_edges(phrases):
        edges.setdefault((edge.subject, edge.object), edge)
    return list(edges.values())


class _EdgeExtractor:
    """Extracts the edges of one sentence from its dependency tree. Integer arguments are word indices."""

    def __init__(self, phrases: list[NounPhrase]) -> None:
        self._sentence: Sentence = phrases[0].sentence
        self._phrases = [phrase for phrase in phrases if phrase.parent is None]
        self._phrase_by_word = {
            index: phrase for phrase in self._phrases for index in range(phrase.first, phrase.last + 1)
        }
        self._previous = dict(zip(self._phrases[1:], self._phrases, strict=False))
        self._first_conjunct = {phrase: phrase for phrase in self._phrases}
        self._incoming: dict[NounPhrase, list[Edge]] = {}

    def iter_edges(self) -> Iterator[Edge]:
        for phrase in self._phrases:
            if (conjunct := self._find_conjunct(phrase)) is None:
                edges = self._find_governed_edges(phrase) or self._find_location_edges(phrase)
            else:  # "wears a hat and a scarf": the scarf inherits the hat's edges.
                first_conjunct = self._first_conjunct[phrase] = self._first_conjunct[conjunct]
                edges = [edge._replace(object=phrase) for edge in self._incoming[first_conjunct]]
            self._incoming[phrase] = edges or self._find_implicit_possession(phrase)
            yield from self._incoming[phrase]
        yield from self._iter_relative_clause_edges()

    def _find_governed_edges(self, phrase: NounPhrase) -> list[Edge]:
        """Return the edges from the verb or the preposition before `phrase`."""
        sentence = self._sentence
        if phrase.is_filler:
            return []
        preposition = self._find_preposition(phrase)
        preceding = (preposition[0] if preposition else phrase.first) - 1
        if self._is_verb(preceding):  # "a man holds a cup", "a dog is chased by a boy"
            governor: int | None = preceding
        elif any(sentence.tags[index] in _PREPOSITION_TAGS for index in preposition):  # "a cup by a plate"
            governor = self._find_governor(preposition[0], phrase)
            if preceding in self._phrase_by_word and self._is_clothing_detail(governor, preposition[0]):
                governor = preceding
        elif sentence.deps[root := self._find_root(phrase)] == "dobj":  # "gives a dog a bone"
            governor, preposition = self._find_governor(root, phrase), []
        else:
            return []

        subjects, relation_indices = [], preposition
        if governor is not None and self._is_verb(governor):
            subjects = self._find_subjects(governor)
            if governor < phrase.first:  # Not "on the left, a man sits".
                relation_indices = self._expand_verb(governor, preposition)
        elif governor is not None:
            subjects = self._expand_conjuncts(self._phrase_by_word[governor], phrase.first)
        subjects = [subject for subject in subjects if subject is not phrase and not subject.is_filler]
        if not subjects and phrase in self._previous and not self._previous[phrase].is_filler:
            subjects = [self._previous[phrase]]
        # Adverbs of manner carry no spatial information.
        words = tuple(
            sentence.words[index] for index in relation_indices if not self._is_manner_adverb(index)
        )
        if not words:
            return []
        negation = find_relation_negation(sentence.words, relation_indices)
        negation = negation or self._find_shared_negation(phrase, relation_indices[0])
        if negation and negation not in words and negation.text in lists.NEGATIONS:
            words = (negation, *words)
        return [
            Edge(self._raise_subject(subject, phrase, words), phrase, words, negation) for subject in subjects
        ]

    def _find_shared_negation(self, phrase: NounPhrase, relation_first: int) -> Word | None:
        """Return "not" for the cup in "not wearing a hat or holding a cup"."""
        previous = self._previous.get(phrase)
        if previous is None or self._sentence.get_text(previous.last + 1, relation_first - 1) != "or":
            return None
        return next((edge.negation for edge in self._incoming[previous]), None)

    def _find_implicit_possession(self, phrase: NounPhrase) -> list[Edge]:
        """Return the "has" edge in "guy no hat", "girl red shirt" and "in a hat but no coat"."""
        owner = self._previous.get(phrase)
        if owner is None or owner.is_filler or not phrase.is_visual:
            return []
        gap = set(self._sentence.texts[owner.last + 1 : phrase.first])
        is_negated, is_worn = find_phrase_negation(phrase) is not None, phrase.category in _WORN_CATEGORIES
        is_adjacent = gap <= {",", "and", "but"} if is_negated else is_worn and not gap
        if not is_adjacent:
            return []
        is_owner_raised = False
        while edges := self._incoming.get(owner):
            edge = edges[0]
            if not (owner.is_location or edge.relation_type == "has") or edge.subject.first >= owner.first:
                break
            owner, is_owner_raised = edge.subject, True
        is_plausible = (is_worn and owner.is_animate) or (is_negated and (is_owner_raised or not gap))
        return [Edge(owner, phrase, _IMPLICIT_HAS)] if is_plausible and owner.is_visual else []

    def _find_location_edges(self, phrase: NounPhrase) -> list[Edge]:
        """Attach an ungoverned location to its neighbor: "zebra far left", "on the left, a zebra"."""
        candidates = [other for other in self._phrases if other.is_visual]
        if not phrase.is_location or not candidates:
            return []
        subject = next((other for other in reversed(candidates) if other.first < phrase.first), candidates[0])
        words = tuple(self._sentence.words[index] for index in self._find_preposition(phrase)) or _IMPLICIT_ON
        negation = next((word for word in words if word.text in lists.NEGATIONS), None)
        return [Edge(self._raise_subject(subject, phrase, words), phrase, words, negation)]

    def _iter_relative_clause_edges(self) -> Iterator[Edge]:
        """Yield edges to fronted objects: "the bag (that) a woman is holding", "the chair a man sits on"."""
        sentence = self._sentence
        for verb, dep in enumerate(sentence.deps):
            target = self._phrase_by_word.get(sentence.heads[verb])
            if dep != "relcl" or target is None or not self._is_verb(verb):
                continue
            stranded_prepositions = [
                index
                for index in sentence.get_children(verb, "prep")
                if index > verb and index + 1 not in self._phrase_by_word
            ]
            if stranded_prepositions or all(index < verb for index in sentence.get_children(verb, "dobj")):
                indices = self._expand_verb(verb, stranded_prepositions[:1])
                words = tuple(sentence.words[index] for index in indices)
                subjects, negation = self._find_subjects(verb), find_relation_negation(sentence.words, [verb])
                for subject in subjects:
                    if target not in subjects and subject.first > target.last:
                        yield Edge(subject, target, words, negation)

    def _find_preposition(self, phrase: NounPhrase) -> list[int]:
        """Return the words between `phrase` and the preceding verb, phrase or comma: "in front of"."""
        first = phrase.first
        while first > 0 and phrase.first - first < _MAX_PREPOSITION_WORDS:
            text = self._sentence.texts[first - 1]
            if (
                first - 1 in self._phrase_by_word
                or self._is_verb(first - 1)
                or not is_lexical(text)
                or text in _CONJUNCTIONS
                or text in lists.SUBORDINATORS
            ):
                break
            first -= 1
        return list(range(first, phrase.first))

    def _expand_verb(self, verb: int, preposition: list[int]) -> list[int]:
        """Return the verb with its particles and preposition: "picks up", "sits on", but "on" for "is on"."""
        if preposition and self._sentence.texts[verb] in lists.BE_FORMS:
            return preposition
        return sorted({verb, *self._sentence.get_children(verb, "prt", "neg"), *preposition})

    def _find_governor(self, index: int, phrase: NounPhrase) -> int | None:
        """Return the nearest ancestor that is a verb, or a word of a phrase before `phrase`."""
        for ancestor in self._iter_ancestors(index):
            if self._is_verb(ancestor) or (ancestor < phrase.first and ancestor in self._phrase_by_word):
                return ancestor
        return None

    def _find_subjects(self, verb: int) -> list[NounPhrase]:
        """Return the verb's subjects, or else those of the clause or phrase that it depends on."""
        sentence = self._sentence
        # After "but" the tree tends to keep the first subject: "he has a hat but she does not have one".
        preceding = verb - 1
        while preceding > 0 and sentence.texts[preceding] in _AUXILIARIES:
            preceding -= 1
        nearest = self._phrase_by_word.get(preceding)
        if (
            nearest
            and preceding < verb - 1
            and sentence.get_text(nearest.first - 1, nearest.first - 1) == "but"
        ):
            return [nearest]
        for index in (verb, *self._iter_ancestors(verb)):
            if index in self._phrase_by_word:  # "a man holding a cup"
                return self._expand_conjuncts(self._phrase_by_word[index], verb)
            # "there is a cup on the table"
            deps = ("attr",) if sentence.get_children(index, "expl") else _SUBJECT_DEPS
            for child in reversed(sentence.get_children(index, *deps)):
                if subject := self._phrase_by_word.get(child):
                    if subject.head_word.text not in lists.RELATIVE_PRONOUNS:
                        return self._expand_conjuncts(subject, max(verb, subject.last))
                    if sentence.deps[index] != "relcl" and subject in self._previous:  # "a man who holds"
                        return [self._previous[subject]]
        return [phrase for phrase in self._phrases if phrase.is_visual and phrase.last < verb][:1]

    def _expand_conjuncts(self, phrase: NounPhrase, end: int) -> list[NounPhrase]:
        """Return `phrase` and its conjuncts before `end`: both people in "a man and a woman sit"."""
        if self._first_conjunct[phrase] is not phrase:
            return [phrase]
        conjuncts = [
            other
            for other in self._phrases
            if self._first_conjunct[other] is phrase and other is not phrase and other.last < end
        ]
        return [phrase, *conjuncts][:_MAX_SUBJECTS]

    def _find_conjunct(self, phrase: NounPhrase) -> NounPhrase | None:
        """Return the earlier phrase that `phrase` is coordinated with."""
        sentence = self._sentence
        if phrase not in self._previous or sentence.texts[phrase.first - 1] not in _CONJUNCTIONS:
            return None
        root, previous = self._find_root(phrase), self._previous[phrase]
        gap = sentence.get_text(previous.last + 1, phrase.first - 1)
        for edge in self._incoming[previous]:
            if (
                gap == "and"
                and edge.relation_type == "between"
                and self._first_conjunct[previous] is previous
            ):
                return previous
            if edge.negation or find_phrase_negation(previous):
                if gap.endswith(("or", "nor")) and gap.count(" ") < 2:
                    return previous
                if phrase.category == "people" and previous.category != "people":
                    return None  # "a man without a bag and a woman"
        # The tree is least reliable in lists, and adjacent phrases of one category are nearly always a list.
        is_adjacent = lists.COORDINATORS.issuperset(sentence.texts[previous.last + 1 : phrase.first])
        is_same_category = phrase.category == previous.category and phrase.is_visual and not phrase.is_animate
        if is_adjacent and is_same_category and sentence.deps[root] not in _SUBJECT_DEPS:
            return previous
        if sentence.deps[root] not in ("conj", "appos"):
            return None
        conjunct = self._phrase_by_word.get(sentence.heads[root])
        if conjunct is None or conjunct.first >= phrase.first or conjunct.is_location != phrase.is_location:
            return None
        # In "a man in a hat and a woman", the woman is not coordinated with the hat.
        return None if conjunct.category in _WORN_CATEGORIES and phrase.is_animate else conjunct

    def _raise_subject(self, subject: NounPhrase, target: NounPhrase, words: tuple[Word, ...]) -> NounPhrase:
        """Attach to the man, not to the hat or the left, in "a man in a hat on the left with a dog"."""
        is_detail = words[0].text in ("with", "of") or target.category in _WORN_CATEGORIES
        while edges := self._incoming.get(subject):
            edge = edges[0]
            is_possessed = edge.words[-1].text in lists.POSSESSION_WORDS
            is_worn = is_possessed and subject.category == "clothing" and not is_detail
            # An absent object has no position: "a man without a bag next to a car".
            is_negated = bool(edge.negation or find_phrase_negation(subject))
            is_absent = is_possessed and is_negated and target.category != "bodyparts"
            is_owner_location = target.is_location and (is_possessed or not subject.is_visual)
            should_raise = subject.is_location or is_worn or is_absent or is_owner_location
            if edge.subject.first >= subject.first or not should_raise:
                break
            subject = edge.subject
        return subject

    def _find_root(self, phrase: NounPhrase) -> int:
        """Return the word of `phrase` that is highest in the dependency tree."""
        path = (phrase.head, *self._iter_ancestors(phrase.head))
        return [index for index in path if phrase.first <= index <= phrase.last][-1]

    def _iter_ancestors(self, index: int) -> Iterator[int]:
        heads = self._sentence.heads
        for _ in heads:
            if heads[index] == index:
                return
            index = heads[index]
            yield index

    def _is_verb(self, index: int) -> bool:
        if index < 0 or index in self._phrase_by_word or not self._sentence.tags[index].startswith("VB"):
            return False
        return self._sentence.texts[index] != "left"  # "the cup left of the plate"

    def _is_clothing_detail(self, verb: int | None, preposition: int) -> bool:
        """Detect "wears a dress with stripes", where the stripes attach to the dress whatever the tree is."""
        texts = self._sentence.texts
        return verb is not None and texts[verb] in lists.WEAR_VERBS and texts[preposition] in ("with", "over")

    def _is_manner_adverb(self, index: int) -> bool:
        return self._sentence.tags[index] == "RB" and self._sentence.texts[index].endswith("ly")


def _iter_possessive_edges(phrases: list[NounPhrase]) -> Iterator[Edge]:
    """Yield man -has-> hat for "a man's hat" and "his hat", and ear -of-> dog for "the ear of a dog"."""
    for phrase in phrases:
        determiner = phrase.words[0].text
        if phrase.parent and phrase.first > phrase.parent.head:
            yield Edge(phrase.parent, phrase, (phrase.sentence.words[phrase.parent.head + 1],))
        elif phrase.parent:
            yield Edge(phrase, phrase.parent, _IMPLICIT_HAS)
        elif determiner in lists.POSSESSIVE_PRONOUNS and phrase.is_visual:
            earlier_phrases = [other for other in phrases if other.end <= phrase.start]
            if owner := _find_antecedent(determiner, earlier_phrases):
                yield Edge(owner, phrase, _IMPLICIT_HAS)


def _resolve_pronoun(phrase: NounPhrase, phrases: list[NounPhrase], other_argument: NounPhrase) -> NounPhrase:
    """Return a pronoun's antecedent, or else `phrase`. Only a reflexive can refer to `other_argument`."""
    pronoun = phrase.head_word.text
    if phrase.first != phrase.last or pronoun not in _ANAPHORS:
        return phrase
    is_reflexive = pronoun.endswith(("self", "selves"))
    earlier_phrases = [
        other
        for other in phrases
        if other.end <= phrase.start and (other is not other_argument or is_reflexive)
    ]
    return _find_antecedent(pronoun, earlier_phrases) or phrase


def _find_antecedent(pronoun: str, earlier_phrases: list[NounPhrase]) -> NounPhrase | None:
    objects = [phrase for phrase in earlier_phrases if phrase.is_visual and not phrase.is_context]
    non_people = [phrase for phrase in objects if phrase.category != "people"]
    if pronoun in lists.RELATIVE_PRONOUNS or pronoun == "it":
        candidates = non_people if pronoun == "it" else objects
        return candidates[-1] if candidates else None
    if pronoun in lists.NEUTER_PRONOUNS:
        candidates = [phrase for phrase in objects if phrase.category == "animals"] or non_people
    else:
        excluded_nouns = lists.FEMALE_NOUNS if pronoun in lists.MALE_PRONOUNS else lists.MALE_NOUNS
        candidates = [
            phrase
            for phrase in objects
            if phrase.is_animate
            and (pronoun in lists.PLURAL_PRONOUNS or phrase.head_word.text not in excluded_nouns)
        ]
    # The first candidate in the nearest sentence is usually its subject.
    return next((phrase for phrase in candidates if phrase.sentence is candidates[-1].sentence), None)
