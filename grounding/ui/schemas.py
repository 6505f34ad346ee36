"""The messages that the page sends. Each is self-contained, so the server is stateless.

An alias is the JSON key that the scripts in `static/` use.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from grounding.language.taught import TaughtWord
from grounding.modeling.config import Switch
from grounding.result import DEFAULT_OPACITY, Box

MAX_IMAGE_COUNT = 50
"""The limit of an annotation set, and of one teach request."""
MAX_ANNOTATION_SET_BYTES = 256 * 2**20
MAX_ANNOTATION_BYTES = 2**19
"""The limit of an annotation set's boxes and captions, so that any message about it fits in a request."""
MAX_WORD_COUNT = 20

View = Literal["heatmap", "steps", "scores", "graph", "attention", "propagation", "place", "what_if"]
InputMode = Literal["caption", "marked", "lines", "names"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class ImageMessage(Message):
    image_path: str = Field(alias="photo")
    """The server's path of an upload or an example."""


class StoredWord(Message):
    """A taught word, as the browser stores it."""

    word: TaughtWord
    backbone: str = Field(min_length=1)
    """The identity of the backbone that it was fitted to. Its embedding is meaningless for any other."""


StoredWords = Annotated[tuple[StoredWord, ...], Field(max_length=MAX_WORD_COUNT)]


class Prompt(ImageMessage):
    """Every input of a result, except the model."""

    mode: InputMode = "caption"
    """How `text` is parsed. `marked` is a caption with its phrases in square brackets."""
    text: str
    closer: bool = False
    words: StoredWords = ()


class PromptRequest(Message):
    prompt: Prompt = Field(alias="question")


class AnswerRequest(PromptRequest):
    models: tuple[str, ...] = Field(min_length=1, max_length=2)


class ResultRequest(PromptRequest):
    """One model's result at the slider's threshold."""

    model: str
    threshold: Fraction
    corrections: dict[int, tuple[Box, ...]] = {}
    """The user's boxes, by phrase index. Figures ignore them."""


class FigureRequest(ResultRequest):
    view: View = "scores"
    phrase_index: int = Field(default=0, alias="phrase")
    show_patches: bool = Field(default=False, alias="cells")
    opacity: Fraction = DEFAULT_OPACITY
    point: tuple[Fraction, Fraction] = Field(default=(0.5, 0.5), alias="place")
    """(x, y) as fractions of the image's width and height."""
    cut: frozenset[int] = frozenset()
    """Indices into `ModelRun.edges`."""
    off: frozenset[Switch] = frozenset()


class FileRequest(FigureRequest):
    file_type: Literal["picture", "json", "coco", "crops", "cut-outs", "png", "svg", "pdf"] = Field(
        alias="file"
    )
    image_name: str = Field(default="image.jpg", alias="photo_name")


class AnnotationPrompt(Message):
    """The input that reopens a correction."""

    mode: InputMode
    text: str


class Annotation(Message):
    """A corrected phrase, with the keys of its `CorrectionTarget`. Without boxes, it is absent."""

    caption: str
    start: int
    end: int
    is_class_name: bool = Field(alias="listed")
    boxes: tuple[Box, ...]
    word: str = ""
    said: str = ""
    common: bool = False
    prompt: AnnotationPrompt = Field(default=AnnotationPrompt(mode="caption", text=""), alias="asked")
    word_name: str | None = Field(default=None, alias="wordName")
    """The user's name for `word`."""
    is_example: bool = Field(default=False, alias="teaches")
    """Whether it is an example of `word_name`, and that word is selected or taught."""


class AnnotatedImage(ImageMessage):
    id: str = ""
    """The content hash of the original file."""
    name: str
    annotations: tuple[Annotation, ...] = Field(alias="labels")


class SavedEmbedding(Message):
    """`SavedEmbedding` in `static/modules/serialization.js`."""

    name: str
    value: StoredWord
    image_count: int = Field(alias="imageCount")
    is_up_to_date: bool = Field(alias="isUpToDate")


class SavedWord(Message):
    """`SavedWord` in `static/modules/serialization.js`."""

    name: str
    aliases: tuple[str, ...]
    selected: bool | None
    embedding: SavedEmbedding | None = None


class AnnotationSet(Message):
    """The images that the user has corrected, and their words. A downloaded data set stores these keys."""

    images: tuple[AnnotatedImage, ...] = Field(alias="photos", min_length=1, max_length=MAX_IMAGE_COUNT)
    words: tuple[SavedWord, ...] = ()


class DatasetUpload(Message):
    archive_path: str = Field(alias="archive")
    """The server's path of an uploaded ZIP file."""


class SupportImage(ImageMessage):
    boxes: tuple[Box, ...]
    """Every instance in the image."""


class SupportSet(Message):
    """The examples of one word to teach."""

    name: str
    examples: tuple[SupportImage, ...] = Field(max_length=MAX_IMAGE_COUNT)


class TeachRequest(Message):
    model: str
    support_sets: tuple[SupportSet, ...] = Field(alias="lessons", min_length=1, max_length=MAX_WORD_COUNT)


class CheckpointRequest(Message):
    model: str
    words: StoredWords
