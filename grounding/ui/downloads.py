"""Builds the files that a user downloads. Each is sent in the reply, and is not kept on the server."""

import base64
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import TypedDict
from zipfile import ZipFile

from anyascii import anyascii
from PIL import Image

from grounding.datasets.formats.coco_writer import to_coco
from grounding.errors import GroundingError
from grounding.grounder import Grounder
from grounding.result import Result

MAX_ARCHIVE_BYTES = 64 * 2**20
CHECKPOINT_DIRECTORY = "my-model"

ArchiveMember = tuple[str, bytes]
"""A file's name and content."""


class Download(TypedDict):
    name: str
    base64: str


def make_download(name: str, content: bytes) -> Download:
    return Download(name=name, base64=base64.b64encode(content).decode())


def encode_image(image: Image.Image) -> bytes:
    """Return a PNG file for an image with alpha, and otherwise a JPEG file."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if image.mode == "RGBA" else "JPEG", quality=92)
    return buffer.getvalue()


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode()


def encode_coco(result: Result, image_name: str) -> bytes:
    """A class list gives a plain detection file, in which a class without boxes is absent."""
    is_class_list = result.explanation.is_class_name.all()
    return encode_json(to_coco(result, PurePath(image_name).name, captioned=not is_class_list))


def build_crops_archive(result: Result, cut_out: bool, mask_device: str) -> bytes:
    """Zip one image for each box. `2-a-spoon-1.jpg` is the first box of the second phrase."""
    if not any(phrase.found for phrase in result.phrases):
        raise GroundingError("Nothing is found, so there is nothing to cut out: lower the threshold.")
    extension = "png" if cut_out else "jpg"
    members = (
        (f"{index + 1}-{slugify(result.phrases[index].text)}-{number}.{extension}", encode_image(crop))
        for index, crops in enumerate(result.crops(cut_out, mask_device))
        for number, crop in enumerate(crops, 1)
    )
    return build_archive(members, "raise the threshold, or ask for fewer things")


def build_checkpoint_archive(grounder: Grounder) -> bytes:
    """Zip the checkpoint as the directory `CHECKPOINT_DIRECTORY`."""
    with TemporaryDirectory() as directory:
        grounder.save(directory)
        paths = sorted(path for path in Path(directory).iterdir() if not path.name.startswith("."))
        members = ((f"{CHECKPOINT_DIRECTORY}/{path.name}", path.read_bytes()) for path in paths)
        return build_archive(members, "use the library")


def build_archive(members: Iterable[ArchiveMember], size_hint: str) -> bytes:
    """Return a ZIP file. `size_hint` tells the user what to do if it exceeds `MAX_ARCHIVE_BYTES`."""
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
            if buffer.tell() > MAX_ARCHIVE_BYTES:
                raise GroundingError(
                    f"The archive exceeds the limit of {MAX_ARCHIVE_BYTES // 2**20} MB: {size_hint}."
                )
    return buffer.getvalue()


def slugify(text: str) -> str:
    """Convert a user's text to a safe part of a file name."""
    return "-".join(re.findall("[a-z0-9]+", anyascii(text).lower()))[:40]
