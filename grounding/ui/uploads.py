"""The images that the server may read, which are uploads and examples, and the deletion of old uploads."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from grounding.errors import GroundingError
from grounding.preprocessing.image import LazyImage, load_image
from grounding.storage.resources import ASSETS

EXAMPLES_DIRECTORY = ASSETS.resolve()
MAX_UPLOAD_BYTES = 64 * 2**20
RETENTION_SECONDS = 3600
CLEANUP_INTERVAL_SECONDS = 300
_DIRECTORY_NAME = "grounding-uploads"


class UploadExpiredError(GroundingError):
    """The page still has the files, and uploads those of `paths` again."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__("The image is no longer on the server: add it again.")
        self.paths = paths


def get_upload_directory() -> Path:
    """Return a subdirectory of Gradio's, so that the cleanup touches no other program's files."""
    base = Path(os.environ.get("GRADIO_TEMP_DIR") or Path(tempfile.gettempdir(), "gradio")).absolute()
    return base if base.name == _DIRECTORY_NAME else base.resolve() / _DIRECTORY_NAME


def resolve_upload_path(location: object) -> Path | None:
    """Return the normalized path, or `None` unless it is in the upload or the examples directory."""
    if not isinstance(location, str) or "\0" in location:
        return None
    path = Path(os.path.normpath(location))
    return path if any(map(path.is_relative_to, (get_upload_directory(), EXAMPLES_DIRECTORY))) else None


class _FileBackedImage(LazyImage):
    """Reads its file at each use, so that a whole annotation set takes no memory."""

    def __init__(self, location: object) -> None:
        if (path := resolve_upload_path(location)) is None:
            raise GroundingError("The image must be uploaded: this server opens no URL and no local file.")
        self.path = path

    @property
    def content(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise UploadExpiredError([str(self.path)]) from error


def read_upload_bytes(location: object) -> bytes:
    return _FileBackedImage(location).content


def read_upload(location: object) -> LazyImage:
    """Read with `load_image`, since Gradio's decoder loses orientation, alpha and bit depth."""
    return load_image(read_upload_bytes(location))


def open_upload(location: object) -> LazyImage:
    """Like `read_upload`, but the image holds only its path, so a cached result retains no file content."""
    read_upload(location)
    return _FileBackedImage(location)


def open_uploads(locations: Iterable[str]) -> dict[str, LazyImage]:
    """Return the images by location, or raise one `UploadExpiredError` that lists every missing file."""
    images = {location: _FileBackedImage(location) for location in locations}
    missing = [location for location, image in images.items() if not os.path.isfile(image.path)]  # noqa: PTH113
    if missing:
        raise UploadExpiredError(missing)
    return dict(images)


def delete_old_files(directory: Path, cutoff_time: float) -> None:
    """Delete the files and the empty directories that were last modified before `cutoff_time`."""
    for path in sorted(directory.rglob("*"), reverse=True):
        with suppress(OSError):  # The path is already deleted, or is a directory that is not empty.
            if path.lstat().st_mtime >= cutoff_time:
                continue
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()


@asynccontextmanager
async def run_upload_cleanup(_app: object) -> AsyncIterator[None]:
    """An ASGI lifespan that periodically deletes what Gradio's cleanup does not track.

    That is interrupted uploads, empty directories, and the uploads of a killed server. The cutoff leaves
    Gradio time to delete its files first, as it tracks a file forever if something else deletes it.
    """

    async def delete_periodically(directory: Path) -> None:
        while True:
            delete_old_files(directory, time.time() - RETENTION_SECONDS - 2 * CLEANUP_INTERVAL_SECONDS)
            await asyncio.sleep(CLEANUP_INTERVAL_SECONDS)

    task = asyncio.create_task(delete_periodically(get_upload_directory()))
    try:
        yield
    finally:
        task.cancel()
