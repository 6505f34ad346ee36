"""The prompt of `predict` and `batch`: a caption or class names, with the inference options."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grounding.datasets.formats.problems import read_text
from grounding.errors import GroundingError
from grounding.language.class_lists import is_placeholder, parse_class_list
from grounding.language.class_names import check_names
from grounding.language.validation import check_caption

_TEXT_SUFFIXES = (".txt", ".names", ".csv")
_UNSUPPORTED_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Prompt:
    """With neither a caption nor class names, each row of a batch supplies its caption."""

    caption: str | None = None
    class_list: tuple[str, ...] = ()
    """The names as the user wrote them, by class index, including placeholders."""
    class_names_path: Path | None = None
    closer: bool = False
    threshold: float | None = None

    @property
    def is_shared(self) -> bool:
        """Whether the same text applies to every image."""
        return bool(self.caption or self.class_names)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The names to detect: `class_list` without placeholders."""
        return tuple(name for name in self.class_list if not is_placeholder(name))

    @cached_property
    def class_names_by_phrase(self) -> dict[str, str]:
        """`class_list`, by the text of each name's phrase in a result. No phrase has a placeholder's key."""
        return {name if is_placeholder(name) else check_names([name])[0]: name for name in self.class_list}


def parse_prompt(
    caption: str | None, classes: str | None, closer: bool = False, threshold: float | None = None
) -> Prompt:
    """Validate the options. `classes` is a list of class names, or the path of a text file."""
    if classes is None:
        return Prompt(None if caption is None else check_caption(caption), closer=closer, threshold=threshold)
    if caption is not None:
        raise GroundingError("Give a caption or --classes, not both.")
    path = Path(classes).expanduser() if _is_path(classes) else None
    if path and path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise GroundingError(f"--classes takes a text file with one name per line, not '{path}'.")
    is_csv = path is not None and path.suffix.lower() == ".csv"
    class_list = parse_class_list(read_text(path) if path else classes, is_csv)
    return Prompt(None, class_list, path, closer, threshold)


def _is_path(classes: str) -> bool:
    """A bare word is a class name, even if a file has that name."""
    if classes.lower().endswith(_TEXT_SUFFIXES + _UNSUPPORTED_SUFFIXES):
        return True
    return any(character in classes for character in "./\\") and os.access(classes, os.F_OK)
