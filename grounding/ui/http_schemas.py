"""The form fields and the response bodies of the HTTP API. Their docstrings appear in its OpenAPI schema."""

from typing import Any

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, field_validator

from grounding.result import Box
from grounding.storage.catalog import DEFAULT_MODEL
from grounding.ui.schemas import Fraction


class InferenceForm(BaseModel):
    # An ignored field, such as a misspelled `threshold`, would silently change the result.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    image: UploadFile
    """A JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF file."""
    model: str = DEFAULT_MODEL
    """One of the models that /health lists."""
    threshold: Fraction | None = None
    """The minimum score of a found phrase. The default is the model's."""
    closer: bool = False
    """Whether to also encode the image in tiles, for small objects."""

    @field_validator("image", mode="before")
    @classmethod
    def reject_text_image(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError("expected a file upload, not text (in curl: -F image=@photo.jpg)")
        return value


class GroundForm(InferenceForm):
    caption: str
    """English text."""


class DetectForm(InferenceForm):
    names: list[str]
    """Class names: repeated fields, a list separated by commas, semicolons or newlines, or a JSON array."""


class PhraseBody(BaseModel):
    """One phrase or class name. A box is [x1, y1, x2, y2] in pixels of the upright image."""

    model_config = ConfigDict(extra="allow")

    text: str
    start: int
    end: int
    score: float
    found: bool
    boxes: list[Box]
    box_scores: list[float]


class ResultBody(BaseModel):
    """The library's `Result.to_dict()`."""

    model_config = ConfigDict(extra="allow")

    caption: str
    model: str
    width: int
    height: int
    threshold: float
    phrases: list[PhraseBody]
    relations: list[dict[str, Any]]
    claims: list[dict[str, Any]]
    support: float
    notes: list[str]


class HealthBody(BaseModel):
    models: list[str] = Field(description="The names of the loaded models.")


class ErrorBody(BaseModel):
    detail: str = Field(description="One sentence that names the cause.")
