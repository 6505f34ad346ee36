"""Parses a list of class names: plain, numbered or CSV, with optional comments."""

import csv
import re
from collections.abc import Sequence

from grounding.errors import GroundingError
from grounding.language.class_names import MAX_NAMES, check_names, normalize_text

_PLACEHOLDER_PATTERN = re.compile(r"_+(?:ignore|background|unused_\d+)_+", re.IGNORECASE)
_COMMENT_PATTERN = re.compile(r"(?:^|\s)#(?!\d).*")  # "#2 pencil" and "C# book" are names.
_NUMBER = r"-?\d{1,9}"
# A digit directly after the delimiter belongs to a name: "1:18 model car".
_DELIMITED_NUMBER_PATTERN = re.compile(rf"({_NUMBER})(?: *[:,;\t](?!\d)|[.)] | - )\s*(.+)")
_SPACED_NUMBER_PATTERN = re.compile(rf"({_NUMBER})\s+(.+)")
_NAME_COLUMNS = (
    *("displayname", "name", "names", "classname", "categoryname", "labelname"),
    *("class", "classes", "category", "label", "labels"),
)
"""In order of precedence, without case or separators."""
_NUMBER_COLUMNS = ("id", "classid", "categoryid", "labelid", "index", "classindex", "idx", "number")


def parse_class_list(text: str, is_csv: bool = False) -> tuple[str, ...]:
    """Return the names by class index, including placeholders, or raise `GroundingError`.

    `text` has one class on each line, or is a single line with commas or semicolons. With `is_csv`, a
    header needs no number column.
    """
    lines = [line for raw_line in text.splitlines() if (line := _COMMENT_PATTERN.sub("", raw_line).strip())]
    if len(lines) == 1:
        numbers, names = _split_numbers(re.split("[,;]", lines[0]))
    else:
        numbers, names = _parse_table(lines, is_csv) or _split_numbers(lines)
    _check_unique_names(names)
    if all(map(is_placeholder, names)):
        raise GroundingError("The class list has only placeholders: add a class name.")
    return _order_by_number(numbers, names) if numbers else tuple(names)


def is_placeholder(name: str) -> bool:
    """Return whether `name` only reserves a class index, as `__ignore__` and `_background_` do."""
    return _PLACEHOLDER_PATTERN.fullmatch(name) is not None


def _parse_table(lines: Sequence[str], is_csv: bool) -> tuple[list[int], list[str]] | None:
    """Return the class numbers, if any, and the names, or `None` if the first line is not a header."""
    if not lines:
        return None
    try:
        header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True)
    except csv.Error as error:
        raise GroundingError(f"The class list cannot be read: {error}.") from error
    columns = [re.sub(r"[\s_-]", "", cell.lower()) for cell in header]
    name_index = next((columns.index(key) for key in _NAME_COLUMNS if key in columns), None)
    number_index = next((columns.index(key) for key in _NUMBER_COLUMNS if key in columns), None)
    if name_index is None or (number_index is None and not is_csv):
        return None
    rows = [row for row in rows if any(row)]
    for row in rows:
        if len(row) != len(header):
            raise GroundingError(
                f"The class list's header has {len(header)} columns, and the row {row} has {len(row)}."
            )
    names = [row[name_index].strip() for row in rows]
    cells = [] if number_index is None else [row[number_index].strip() for row in rows]
    numbers = [int(cell) for cell in cells if re.fullmatch(_NUMBER, cell)]
    if 0 < len(numbers) < len(names):
        raise GroundingError(f"The class list's column '{columns[number_index or 0]}' has a non-integer.")
    return numbers, names


def _split_numbers(raw_entries: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the class numbers, which are empty for a plain list, and the names."""
    entries = [entry for raw_entry in raw_entries if (entry := _strip_delimiters(raw_entry))]
    has_delimiter = any(map(_DELIMITED_NUMBER_PATTERN.fullmatch, entries))
    numbers, names = [], []
    for entry in entries:
        if match := _DELIMITED_NUMBER_PATTERN.fullmatch(entry) or _SPACED_NUMBER_PATTERN.fullmatch(entry):
            numbers.append(int(match[1]))
            names.append(_strip_delimiters(match[2]).strip("'"))
        elif has_delimiter:
            raise GroundingError(f"The class list is numbered, but '{entry}' has no number.")
        else:
            return [], entries
    # A number before a space may be part of the name: "1 euro coin" and "2 euro coin", or "8 ball".
    is_one_based = 1 in numbers and 1 < len(set(numbers)) == len(set(names)) == len(names)
    return (numbers, names) if has_delimiter or 0 in numbers or is_one_based else ([], entries)


def _strip_delimiters(entry: str) -> str:
    return entry.strip(' \t,;"')


def _check_unique_names(names: Sequence[str]) -> None:
    seen_keys = set()
    for name, checked_name in zip(names, check_names(names), strict=True):
        display_name = name if is_placeholder(name) else checked_name
        if (key := normalize_text(display_name)) in seen_keys:
            raise GroundingError(f"The class list has '{display_name}' twice.")
        seen_keys.add(key)


def _order_by_number(numbers: Sequence[int], names: Sequence[str]) -> tuple[str, ...]:
    """Numbers from 0 are YOLO indices, and numbers from 1 are COCO ids. A placeholder fills each gap."""
    names_by_number: dict[int, str] = {}
    for number, name in zip(numbers, names, strict=True):
        if names_by_number.setdefault(number, name) != name:
            raise GroundingError(f"The class list has the number {number} twice.")
    first, last = min(numbers), max(numbers)
    if first not in (0, 1):
        raise GroundingError(
            f"The class numbers start at {first}. They must start at 0 for YOLO indices or at 1 for COCO ids:"
            " give that number to a class, or to '__ignore__'."
        )
    if last - first >= MAX_NAMES:
        raise GroundingError(f"The class number {last:,} is above the limit of {MAX_NAMES - 1 + first:,}.")
    ordered = tuple(names_by_number.get(number, f"__unused_{number}__") for number in range(first, last + 1))
    _check_unique_names(ordered)
    return ordered
