"""Imports of the dependencies that only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager

from grounding.errors import GroundingError


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to a `GroundingError` that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise GroundingError(
            f"The module '{error.name}' is missing: install this package with its [{extra}] extra."
        ) from error
