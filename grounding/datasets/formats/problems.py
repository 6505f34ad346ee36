"""Reports invalid dataset files with their location: the file readers and field types of all formats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple
from xml.etree.ElementTree import ParseError

from pydantic import AfterValidator, FiniteFloat, ValidationError

from grounding.errors import GroundingError, format_validation_error

_MAX_LISTED_PROBLEMS = 20


class Problem(NamedTuple):
    """A reader yields one instead of an invalid example and continues, so that one error lists many."""

    source: str
    message: str

    def __str__(self) -> str:
        return f"{self.source}: {self.message}"


def format_problems(problems: Sequence[Problem]) -> str:
    if len(problems) == 1:
        return str(problems[0])
    heading = f"The data has {len(problems):,} problems"
    if len(problems) > _MAX_LISTED_PROBLEMS:
        heading += f"; the first {_MAX_LISTED_PROBLEMS} are"
    return "\n  ".join([f"{heading}:", *map(str, problems[:_MAX_LISTED_PROBLEMS])])


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert a failure to read or parse `path` to a `GroundingError`."""
    try:
        yield
    except OSError as error:
        raise GroundingError(f"'{path}' cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise GroundingError(f"'{path}' is not UTF-8 text: save it as UTF-8.") from error
    except ValidationError as error:
        raise GroundingError(
            f"'{path}' is not in the expected format: {format_validation_error(error)}."
        ) from error
    except (ParseError, ValueError) as error:
        raise GroundingError(f"'{path}' is damaged: {error}.") from error


def read_text(path: Path) -> str:
    with report_read_errors(path):
        return path.read_text(encoding="utf-8-sig")


def iter_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line, stripped, with its 1-based line number."""
    with report_read_errors(path), path.open(encoding="utf-8-sig") as lines:
        for line_number, line in enumerate(lines, 1):
            if text := line.strip():
                yield line_number, text


def _check_file_name(name: str) -> str:
    if not name or "\0" in name:
        raise ValueError("this is not a file name")
    return name


FileName = Annotated[str, AfterValidator(_check_file_name)]
"""A POSIX or Windows path, for `resolve_path`."""
BoxCoordinates = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
