"""Reads prompts that are not descriptions: questions, commands and lists of class names.

The spaCy pipeline was trained on descriptive sentences. So request words are removed before it runs, and a
list of class names bypasses it.
"""

import re
from itertools import combinations, groupby, pairwise
from typing import NamedTuple

from grounding.language import lexicon
from grounding.language import word_lists as lists
from grounding.language.attributes import is_number
from grounding.language.colours import find_noun_colors, is_unambiguous_color, match_colors
from grounding.language.graph import CaptionGraph, Node
from grounding.language.graph_builder import has_conflicting_description
from grounding.language.lexicon import is_inflected_verb, is_plural, lookup_entry, singular
from grounding.language.tokenizer import Word, is_lexical
from grounding.language.validation import check_phrase_count

# These patterns match a sentence in which each word is followed by one space.
_IMAGE = "(?:picture|image|photo|photograph|pic|img|scene|frame|screenshot)"
_POLITE_PREFIX = (
    "(?:(?:please|pls|plz|kindly|hi|hey|hello|ok|okay|now|also|and|then|just|,|help me(?: to)?"
    "|(?:can|could|would|will) you|(?:i|we) (?:want|need|would like|'d like)(?: you)? to|try to|let 's) )*"
)
_COMMAND = (
    "find|locate|detect|identify|localize|localise|select|provide|give(?! way)"
    "|segment|count|annotate|describe|get(?! well)"
    "|highlight|outline"
    "|show(?= me | us | [a-z]+s (?:[.] )?$)"
    "|(?:look|search) (?:for|at)|point (?:to|at|out)|pick out|(?:i 'm |i am )?looking for"
)
# These are also nouns, so a determiner must follow: "mark the dog", but not "box of pears".
_AMBIGUOUS_COMMAND = "show|mark|box|label|circle|spot|track|draw|put|return|output|ground|crop"
_OUTPUT_FORMAT = (
    "(?:(?:the|a|all|all the) )?(?:(?:bounding (?:box|boxes)|bbox|bboxes)(?: coordinates)?|coordinates"
    "|locations?|positions?|number|(?:segmentation )?masks?(?= for)"
    "|(?:box|boxes|rectangle|circle)(?= around| round| for)) (?:of|for|around|round) "
)
_QUESTION = (
    "(?:is|are) there|(?:(?:do|can) you )?see(?= an? | any | the )|(?:do|can) you see|how many(?: of)?"
    "|where(?: is| are| 's| can i (?:find|see))?"
    "|(?:tell me|check|see) (?:if|whether|where|how many)(?: there (?:is|are))?"
    f"|(?:does|do) (?:this|the) {_IMAGE} (?:contain|have|show|include)|is (?:this|that|it)(?= an? )"
    "|(?:what|which) (?:colou?r|size|kind|type) (?:is|are|of)|(?:what|who) (?:is|are|'s)"
    "|(?P<which>which|what(?! a | appears | looks | seems ))"
    "|(?:is|are|does|do)(?= the | an? | any| all | both | this | these )"
)
_REQUEST_PREFIX_PATTERN = re.compile(
    f"(?:in (?:this|the) {_IMAGE} (?:, )?)?{_POLITE_PREFIX}"
    f"(?:(?:(?:{_COMMAND})|(?:{_AMBIGUOUS_COMMAND})(?= (?:the|an?|all|every|each|any) )|{_QUESTION}) "
    f"(?:me |us )?(?:: )?(?:where )?(?:{_OUTPUT_FORMAT})?|(?=(?:the )?bounding ){_OUTPUT_FORMAT})"
    "(?:any (?=.))?"
)
_IN_THIS_IMAGE = f"(?:in|on|from|within|inside) (?:this|(?:the|this) (?:given|attached|following)) {_IMAGE}"
_FILLER_PATTERN = re.compile(
    f"(?<![^ ])(?:{_IN_THIS_IMAGE} (?!of )|^(?:please|thanks|thank you) (?:[,.!] )?)"
)
# Removed only from a sentence with a request prefix.
_REQUEST_FILLER_PATTERN = re.compile(
    f"(?<![^ ])(?:(?:in|on|from|within) (?:the |my )?{_IMAGE}(?! of )|(?:are|is) there|there (?:are|is)"
    "|(?:(?:that )?(?:do|can) )?you (?:can )?(?:see|count|find)|(?:, )?please|for me|anywhere|here"
    "|(?:(?:is|are) )?(?:visible|present|shown|located)(?= [?.]| in | $)"
    f"|(?:is|are|appear)(?= [?.] $| $| in (?:this|the) {_IMAGE})) "
)
_NON_NOUNS = lists.FUNCTION_WORDS | lists.ORDINALS

_LIST_SEPARATORS = frozenset(",./;!?")
_UNIVERSAL_QUANTIFIERS = lists.make_word_set("all every each any")
_MAX_NAME_WORDS = 5
_NON_NAME_WORDS = (
    lists.FUNCTION_WORDS
    | lists.NEVER_VISUAL
    | lists.UNAMBIGUOUS_LOCATIONS
    | {"'", "lacking", "missing", "zero"}
)


class ListedName(NamedTuple):
    start: int
    """The character offset of the list item, including any "all" or "the"."""
    words: list[Word]


def strip_request(words: list[Word]) -> tuple[list[Word], bool]:
    """Return the words that describe the target, and whether the sentence is a question or a command.

    "Is there a dog in this picture?" gives "a dog".
    """
    text = "".join(f"{word.text} " for word in words)
    prefix = _REQUEST_PREFIX_PATTERN.match(text)
    matches = list(_FILLER_PATTERN.finditer(text))
    if prefix:
        matches += [prefix, *_REQUEST_FILLER_PATTERN.finditer(text)]
    dropped: set[int] = set()
    for match in matches:
        dropped.update(range(text.count(" ", 0, match.start()), text.count(" ", 0, match.end())))
    kept = [word for index, word in enumerate(words) if index not in dropped]
    while dropped and kept and not is_lexical(kept[0].text):
        del kept[0]
    # "which dog is black" refers to one instance, as "the dog" does.
    if prefix and prefix["which"] and kept and kept[0].text.isalpha() and kept[0].text not in _NON_NOUNS:
        kept.insert(0, Word("the", kept[0].start, kept[0].start))
    return kept, prefix is not None


def find_listed_names(sentences: list[list[Word]], is_request: bool) -> list[ListedName]:
    """Return the class names that a caption lists, or an empty list if it has any other content.

    In a request, a singular name may start with "the".
    """
    items = [item for words in sentences for item in _split_list_items(words)]
    if len(items) > 2 and all(len(item) == 1 and item[0].text.isdigit() for item in items[::2]):
        items = items[1::2]  # A numbered list.
    if len(items) > 1 or (items and all(is_plural(part[-1].text) for part in _split_conjuncts(items[0]))):
        items[-1:] = _split_conjuncts(items[-1])
    elif items and (is_request or len(items[0]) == 3):
        items = _split_conjuncts(items[0])
    names = [_strip_quantifier(item, is_request) for item in items]
    # In a list of single words, none is an adjective or a location: "top, skirt", "male, female".
    is_word_list = len(names) > 1 and all(len(name) == 1 for name in names)
    for name in names:
        texts = [word.text for word in name]
        if not (_is_class_name(texts) or (is_word_list and _may_name_object(texts[0]))):
            return []
    if len(names) == 1 and len(names[0]) > 1:
        whole, part = names[0][-2:]
        if lexicon.is_part(part.text) and lexicon.has_parts(whole.text):
            return []  # "cup handle" has a part-whole relation.
    return [ListedName(item[0].start, name) for item, name in zip(items, names, strict=True)]


def build_list_graph(caption: str, names: list[ListedName]) -> CaptionGraph:
    check_phrase_count(len(names))
    nodes = tuple(_build_node(caption, *name) for name in names)
    distinct_pairs = tuple(
        (i, j) for (i, a), (j, b) in combinations(enumerate(nodes), 2) if has_conflicting_description(a, b)
    )
    return CaptionGraph(caption, nodes, (), len(nodes), distinct_pairs, listed=True)


def _split_list_items(words: list[Word]) -> list[list[Word]]:
    items = []
    for is_separator, group in groupby(words, lambda word: word.text in _LIST_SEPARATORS):
        item = list(group)
        # Trim bullets, quotes and brackets.
        lexical_indices = [index for index, word in enumerate(item) if is_lexical(word.text)]
        if lexical_indices and not is_separator:
            items.append(item[lexical_indices[0] : lexical_indices[-1] + 1])
    return items


def _split_conjuncts(item: list[Word]) -> list[list[Word]]:
    """Split "fork and spoon", but not "black and white cat" or "macaroni and cheese"."""
    texts = [word.text for word in item]
    if lexicon.compound(texts):
        return [item]
    boundaries = [
        index
        for index, text in enumerate(texts[:-1])
        if text in ("and", "or", "&") and not (index and match_colors(item[index - 1 : index + 4], 0)[1] > 2)
    ]
    return [
        item[left + 1 : right] for left, right in pairwise([-1, *boundaries, len(item)]) if right > left + 1
    ]


def _strip_quantifier(item: list[Word], is_request: bool) -> list[Word]:
    """Remove a leading "all", "all of the" and the like."""
    first = 0
    if item[0].text in _UNIVERSAL_QUANTIFIERS:
        first = 2 if len(item) > 1 and item[1].text == "of" else 1
    if first < len(item) and item[first].text == "the":
        is_inserted = item[first].start == item[first].end  # By `strip_request`, for "which".
        if not is_inserted and (first or is_request or is_plural(item[-1].text)):
            first += 1
    return item[first:]


def _is_class_name(texts: list[str]) -> bool:
    """Return whether `texts` are a noun, optionally preceded by adjectives or other nouns."""
    if not 0 < len(texts) <= _MAX_NAME_WORDS:
        return False
    noun_length = lexicon.count_noun_words(texts)
    modifiers, noun = texts[:-noun_length], texts[-noun_length:]
    if noun_length == 1 and not _is_noun(noun[0], has_modifiers=bool(modifiers)):
        return False
    if noun_length > 1 and noun[0] in lists.SIDES:
        return False
    follows_noun = False
    for text, next_text in zip(modifiers, texts[1:], strict=False):
        if text == "-" or (text in ("and", "&") and is_unambiguous_color(next_text)):
            continue
        if text in _NON_NAME_WORDS or text in lists.SELECTORS or is_number(text) or not is_lexical(text):
            return False
        entry = lookup_entry(singular(text))
        is_object = (
            entry.is_concrete
            and entry.noun >= lookup_entry(text).adjective
            and not is_unambiguous_color(text)
        )
        # "dog chases cat", "dogs chase cats", "girl red shirt"
        if (follows_noun and _is_descriptive(text)) or (is_object and is_plural(text) and text != "sports"):
            return False
        follows_noun |= is_object and not _is_descriptive(text)
    if not follows_noun:
        return True
    if noun_length == 1:  # "dog bowls", but not "dog runs"
        entry = lookup_entry(singular(noun[0]))
        return not (is_inflected_verb(noun[0]) and (entry.verb > 2 * entry.noun or not entry.is_concrete))
    return not (noun[0].endswith("ing") and lexicon.category(modifiers[-1]) in ("people", "animals"))


def _is_noun(text: str, has_modifiers: bool) -> bool:
    if text in _NON_NAME_WORDS or is_number(text) or is_unambiguous_color(text) or not text[0].isalpha():
        return False
    if text in lists.SELECTORS and not (has_modifiers and text == "top"):
        return False
    entry, sense = lookup_entry(singular(text)), lexicon.get_primary_sense(text)
    if entry.adjective > entry.noun:  # "remote" and "orange", but not "small"
        return sense is not None and sense.supersense in ("artifact", "food", "plant")
    if is_inflected_verb(text) and not is_plural(text):  # "building", but not "running"
        return entry.is_concrete
    return bool(entry.noun) or not any(entry)


def _may_name_object(text: str) -> bool:
    has_visual_sense = bool(lookup_entry(text).sense_ids)
    return has_visual_sense and text not in _NON_NAME_WORDS and not is_unambiguous_color(text)


def _is_descriptive(text: str) -> bool:
    entry = lookup_entry(text)
    return is_inflected_verb(text) or entry.adjective > entry.noun or is_unambiguous_color(text)


def _build_node(caption: str, start: int, words: list[Word]) -> Node:
    end, texts = words[-1].end, [word.text for word in words]
    noun_words = words[-lexicon.count_noun_words(texts) :]
    head = " ".join(caption[word.start : word.end].lower() for word in noun_words)
    category = lexicon.category(" ".join(texts)) or "other"
    colors = find_noun_colors(caption, words, category)
    return Node(start, end, caption[start:end], category, (words[0].start, end), head, colors, every=True)
