"""The base class of every stored config."""

from pydantic import BaseModel, ConfigDict

TIMM_NAME = r"^\w[\w.]*$"
"""Matches a name in timm's registry, and never a path or a Hub id."""


class FrozenConfig(BaseModel):
    """An immutable config that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
