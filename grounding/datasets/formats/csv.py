"""Reads the rows of a CSV or TSV file that has an `image` column."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

from grounding.datasets.formats.problems import Problem, report_read_errors
from grounding.errors import GroundingError

CSV_SUFFIXES = (".csv", ".tsv")
_MAX_HEADER_ROW = 20
_MAX_HEADER_CHARS = 100_000
_INPUT_COLUMNS = ("image", "caption")
BOX_COLUMNS = ("name", "score", "x1", "y1", "x2", "y2")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_NEEDS_ESCAPE = re.compile(
    rf"'*(?!')(\s*[=+\-@].*|[\t\r].*|true|false|(?=.*\d)([\d\s.,:/%$€£()+-]|(?<=\d)e|[ap]m|{_MONTH})+)",
    re.IGNORECASE | re.DOTALL,
)
"""Text that a spreadsheet would run as a formula, or convert to a number, a date or a boolean."""


def read_csv(
    path: Path, columns_by_header: Mapping[str, str] | None = None
) -> Iterator[tuple[int, dict[str, str] | Problem]]:
    """Yield the non-empty rows below the header, each with its row number in a spreadsheet.

    `columns_by_header` maps lowercase headers to column names. Other headers are kept as they are.
    """
    columns_by_header = columns_by_header or {column: column for column in _INPUT_COLUMNS}
    with report_read_errors(path), path.open(encoding="utf-8-sig", newline="") as file:
        header_number, delimiter, header = _find_header(path, file, columns_by_header)
        is_unquoted = delimiter == "\t" and _is_unquoted_tsv(file)
        file.seek(0)
        rows = csv.reader(
            islice(file, header_number, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        row_number = header_number
        try:
            for row_number, cells in enumerate(rows, header_number + 1):
                if any(cell.strip() for cell in cells[len(header) :]):
                    message = f"The row has more cells than the header: quote text that holds {delimiter!r}."
                    yield row_number, Problem(f"{path}:{row_number}", message)
                elif any(cell.strip() for cell in cells):
                    row = {
                        column: _unescape_cell(cell.strip() if column in _INPUT_COLUMNS else cell)
                        for column, cell in zip_longest(header, cells, fillvalue="")
                        if column
                    }
                    yield row_number, row
        except csv.Error as error:
            raise GroundingError(
                f"{path}:{row_number + 1}: A quotation mark is misplaced ({error})."
            ) from error


def _is_unquoted_tsv(file: TextIO) -> bool:
    """Return whether quotation marks are literal text, as in plain TSV, and not a spreadsheet's quoting."""
    rows = csv.reader(file, delimiter="\t", skipinitialspace=True, strict=True)
    try:
        # Two literal marks on different lines enclose whole rows.
        return any("\t" in cell and len(cell.splitlines()) > 1 for row in rows for cell in row)
    except csv.Error:
        return True


def _find_header(
    path: Path, file: TextIO, columns_by_header: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """Return the header's row number, delimiter and columns. A title or Excel's `sep=;` may precede it."""
    for row_number, line in enumerate(islice(file, _MAX_HEADER_ROW), 1):
        for delimiter in ",;\t":
            reader = csv.reader([line[:_MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True)
            cells = map(str.strip, next(reader, []))
            columns = [columns_by_header.get(cell.lower(), cell) for cell in cells]
            if "image" in columns:
                if duplicate := next((name for name in columns if name and columns.count(name) > 1), None):
                    raise GroundingError(f"'{path}' has two columns called '{duplicate}'.")
                return row_number, delimiter, columns
    raise GroundingError(f"'{path}' has no header with a column called 'image'.")


def escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NEEDS_ESCAPE.fullmatch(cell) else cell


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NEEDS_ESCAPE.fullmatch(cell) else cell
