"""The reader of Flickr30k Entities (Plummer et al. 2017), in its published layout."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from grounding.datasets.formats.example import Example, Label
from grounding.datasets.formats.problems import Problem, read_text, report_read_errors
from grounding.errors import GroundingError
from grounding.result import Box

_MENTION_PATTERN = re.compile(r"\[/EN#(?P<chain>\d+)(?P<types>(?:/[^\s/\]]+)+) (?P<words>[^\]]*)\]")


class Mention(NamedTuple):
    """An annotated phrase, as a half-open character span of the plain caption."""

    start: int
    end: int
    chain: str
    """The id of its coreference chain, or "0" if it is not visual."""
    types: tuple[str, ...]


def list_flickr_splits(directory: Path) -> tuple[str, ...]:
    """Return the names of the split files, or nothing if `directory` has another format."""
    if not (directory / "Sentences").is_dir():
        return ()
    return tuple(sorted(path.stem for path in directory.glob("*.txt")))


def read_flickr(directory: Path, split: str) -> Iterator[Example | Problem]:
    """Skip captions without an annotated phrase, which include all of `UNRELATED_CAPTIONS`."""
    split_path = directory / f"{split}.txt"
    for line_number, line in enumerate(read_text(split_path).splitlines(), 1):
        try:
            if image_id := line.strip():
                yield from _read_image_examples(directory, image_id)
        except GroundingError as error:
            yield Problem(f"{split_path}:{line_number}", str(error))


def read_markup(line: str) -> tuple[str, list[Mention]]:
    """Split `[/EN#7/people A man] in [/EN#8/clothing a hat] .` into the plain caption and its mentions."""
    line = " ".join(line.split())
    caption, mentions, position = "", [], 0
    for match in _MENTION_PATTERN.finditer(line):
        caption += line[position : match.start()]
        if text := match["words"].strip():
            types = tuple(match["types"][1:].split("/"))
            mentions.append(Mention(len(caption), len(caption) + len(text), match["chain"], types))
            caption += text
        position = match.end()
    return caption + line[position:], mentions


def _read_image_examples(directory: Path, image_id: str) -> Iterator[Example]:
    image = directory / "flickr30k-images" / f"{image_id}.jpg"
    boxes_by_chain = _read_boxes(directory / "Annotations" / f"{image_id}.xml")
    sentences_path = directory / "Sentences" / f"{image_id}.txt"
    for line_number, line in enumerate(read_text(sentences_path).splitlines(), 1):
        caption, mentions = read_markup(line)
        labels = tuple(
            Label(start, end, tuple(boxes_by_chain.get(chain, ())), types)
            for start, end, chain, types in mentions
        )
        if labels:
            yield Example(image, caption, labels, f"{sentences_path}:{line_number}")


def _read_boxes(path: Path) -> dict[str, list[Box]]:
    """Return each chain's boxes. The file's coordinates are 1-based and inclusive."""
    boxes_by_chain: dict[str, list[Box]] = {}
    with report_read_errors(path):
        for element in ElementTree.parse(path).iterfind("object[bndbox]"):
            x1, y1, x2, y2 = (
                float(element.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            for chain in element.iterfind("name"):
                boxes_by_chain.setdefault(chain.text or "", []).append((x1 - 1, y1 - 1, x2, y2))
    return boxes_by_chain
