"""`grounding predict`: runs one prompt on one image, and prints or writes the result."""

from __future__ import annotations

import gc
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from typer import echo

from grounding.errors import GroundingError
from grounding.preprocessing.image import load_image
from grounding.utils.files import write_atomically

if TYPE_CHECKING:
    from grounding.cli.prompt import Prompt
    from grounding.result import Result

_OUTPUT_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp")


def run_prediction(
    image_path: Path,
    prompt: Prompt,
    model: str | None,
    device: str,
    output_paths: Sequence[Path],
    explanation_directory: Path | None,
    as_json: bool,
) -> None:
    """Validate the image and the output paths before the model is loaded."""
    image = load_image(image_path)
    image.decode(at_least=(1, 1))  # Only decoding detects a truncated file.
    for output_path in output_paths:
        check_output_path(output_path, _OUTPUT_SUFFIXES, image_path)
    if explanation_directory and explanation_directory.exists() and not explanation_directory.is_dir():
        raise GroundingError(f"--explain must be a directory, and '{explanation_directory}' is a file.")

    with _suspend_garbage_collection():
        from grounding.grounder import Grounder

        grounder = Grounder.load(model, device)
        if prompt.caption:
            result = grounder.ground(image, prompt.caption, threshold=prompt.threshold, closer=prompt.closer)
        else:
            result = grounder.detect(image, prompt.class_names, prompt.threshold, closer=prompt.closer)
    for output_path in output_paths:
        from grounding.visualization.box_annotations import save_annotated

        save_annotated(result, output_path)
    if explanation_directory:
        _write_explanations(result, explanation_directory, image_path)

    echo(json.dumps(result.to_dict()) if as_json else _format_result(result, bool(prompt.caption)))
    for note in result.notes:
        echo(note, err=True)


def check_output_path(output_path: Path, suffixes: Sequence[str], input_path: Path) -> None:
    """Raise `GroundingError` unless `output_path` has one of `suffixes`, and is not `input_path`."""
    _check_not_input(output_path, input_path)
    if output_path.suffix.lower() not in suffixes or output_path.is_dir():
        raise GroundingError(f"--out must be a file that ends in {', '.join(suffixes)}, not '{output_path}'.")


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Imports create many objects and little garbage, and scanning them, now and at exit, is slow."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _format_result(result: Result, include_claims: bool) -> str:
    """Return one line for each phrase and relation, and optionally for each claim and the support."""
    phrase_texts = [" ".join(phrase.text.split()) for phrase in result.phrases]
    width = max(map(len, phrase_texts))
    lines = []
    for text, phrase in zip(phrase_texts, result.phrases, strict=True):
        boxes = " ".join(str([round(coordinate) for coordinate in box]) for box in phrase.boxes)
        absence_text = "said to be absent" if phrase.denied else "not found"
        lines.append(f"{text:{width}}  {phrase.score:.2f}  {boxes or absence_text}")
    for relation in result.relations:
        lines.append(f"{phrase_texts[relation.subject]} --{relation.text}--> {phrase_texts[relation.object]}")
    if include_claims:
        claim_texts = [" ".join(claim.text.split()) for claim in result.claims]
        width = max(map(len, claim_texts), default=0)
        lines.append("")
        for text, claim in zip(claim_texts, result.claims, strict=True):
            lines.append(f"{claim.verdict:12}  {claim.kind:8}  {text:{width}}  {claim.reason}".rstrip())
        lines.append(f"Support for the whole caption: {result.support:.2f}")
    return "\n".join(lines)


def _check_not_input(output_path: Path, input_path: Path) -> None:
    if output_path.exists() and output_path.samefile(input_path.expanduser()):
        raise GroundingError(f"Writing '{output_path}' would overwrite the input file: choose another path.")


def _write_explanations(result: Result, directory: Path, image_path: Path) -> None:
    """Render to a temporary directory first, to check the file names against `image_path`."""
    from grounding.visualization.report import write_explanations

    with TemporaryDirectory() as temporary_directory:
        write_explanations(result, Path(temporary_directory))
        targets_by_source = {path: directory / path.name for path in Path(temporary_directory).iterdir()}
        for target in targets_by_source.values():
            _check_not_input(target, image_path)
        for source, target in targets_by_source.items():
            with write_atomically(target) as temporary_path:
                shutil.copyfile(source, temporary_path)
