"""The stored form of a word that a user has taught, and the rules for its name."""

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydantic import Field, field_validator, model_validator

from grounding.errors import GroundingError
from grounding.language import word_lists as lists
from grounding.language.attributes import is_number
from grounding.language.class_names import MAX_NAME_CHARS, check_names, strip_determiners, strip_leading_words
from grounding.language.colours import is_unambiguous_color
from grounding.language.graph import Node
from grounding.language.lexicon import lookup_entry
from grounding.language.modifiers import find_noun_start
from grounding.language.tokenizer import is_lexical, split_words
from grounding.migrations import migrate_taught_word
from grounding.storage.settings import FrozenConfig

MAX_TAUGHT_WORDS = 1500
_RESERVED_WORDS = lists.FUNCTION_WORDS | lists.NEVER_VISUAL | lists.SELECTORS
_NAME_PREFIX_WORDS = lists.DETERMINERS | lists.SELECTORS | lists.make_word_set("of all every each any")
_EMBEDDING_DTYPE = "<f2"


class TaughtWord(FrozenConfig):
    """An immutable word of about 1.5 kB, valid for all models on one backbone. Supports pickle and JSON."""

    name: str = Field(min_length=1, max_length=MAX_NAME_CHARS)
    placeholder_noun: str = Field(pattern=r"^[a-z]+$")
    """The common noun that replaces it for the parser and the graph networks."""
    embedding: str = Field(repr=False)
    """The backbone's query embedding: little-endian float16 in base64."""
    image_count: int = Field(default=1, ge=1)
    """The number of images that it was fitted on, which is its weight when it is taught again."""
    redefined: bool = False
    """Whether its meaning differs from that of the model's class with the same name."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: Any) -> Any:
        return migrate_taught_word(fields)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Migrate a pickled word, as unpickling skips validation."""
        explicit_fields = migrate_taught_word(dict.fromkeys(state["__pydantic_fields_set__"]))
        fields = migrate_taught_word(state["__dict__"])
        super().__setstate__({**state, "__dict__": fields, "__pydantic_fields_set__": set(explicit_fields)})

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not is_lexical(name):
            raise ValueError("it has no letter or digit")
        return name

    @field_validator("embedding")
    @classmethod
    def _validate_embedding(cls, embedding: str) -> str:
        if not np.isfinite(_decode_embedding(embedding)).all():
            raise ValueError("some values are not numbers")
        return embedding

    @property
    def vector(self) -> np.ndarray:
        """The embedding as float32."""
        return _decode_embedding(self.embedding)


def encode_embedding(vector: Iterable[float]) -> str:
    """Encode a vector for `TaughtWord.embedding`."""
    return base64.b64encode(np.asarray(vector, _EMBEDDING_DTYPE).tobytes()).decode()


def extract_class_name(caption: str, node: Node) -> str:
    """Return the class name as it is typed: "torque wrenches" in "a pair of red torque wrenches"."""
    name = caption[find_noun_start(caption, node) : node.core[1]].rpartition("'s ")[2].strip(" ,-")
    quantifier, _, remainder = name.partition(" of ")
    if remainder and quantifier.lower().rpartition(" ")[2] in lists.QUANTIFIERS:
        name = remainder
    # The head noun is kept whole, even if it starts with a selector: "top hat".
    word_count = max(len(strip_leading_words(_NAME_PREFIX_WORDS, name).split()), len(node.head.split()))
    return " ".join(caption[slice(*node.core)].split()[-word_count:])


def check_word_name(name: str) -> str:
    """Return `name` without determiners and with spaces for underscores, or raise `GroundingError`."""
    if not isinstance(name, str):
        raise GroundingError(f"The name must be text, not {type(name).__name__}.")
    if len(name) > MAX_NAME_CHARS:
        raise GroundingError(f"The name is longer than the limit of {MAX_NAME_CHARS} characters.")
    if not is_lexical(name) or not " ".join(name.split()).isprintable():
        raise GroundingError(f"The name {name!r} needs a letter or a digit, and only printable characters.")
    name = strip_determiners(check_names([name])[0])
    if all(_is_reserved_word(word.text) for word in split_words(name) if is_lexical(word.text)):
        raise GroundingError(f"The name '{name}' is reserved by the parser: add a noun, as in '{name} tool'.")
    return name


def _decode_embedding(embedding: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(embedding, validate=True), _EMBEDDING_DTYPE).astype(np.float32)


def _is_reserved_word(text: str) -> bool:
    """Return true for "the", "red", "two" and "left", but not for "orange", "top" or "can"."""
    if text in lists.UNAMBIGUOUS_LOCATIONS or is_number(text):
        return True
    return (text in _RESERVED_WORDS or is_unambiguous_color(text)) and not lookup_entry(text).is_concrete
