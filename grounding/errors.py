"""The one exception that users of the package need to catch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class GroundingError(Exception):
    """Invalid input or an unavailable resource. The message is one sentence that names the cause."""


def format_validation_error(error: ValidationError) -> str:
    """Format the first error, for example as "model.width: Input should be a valid integer"."""
    first_error = error.errors()[0]
    field_path = ".".join(map(str, first_error["loc"]))
    return f"{field_path}: {first_error['msg']}" if field_path else first_error["msg"]
