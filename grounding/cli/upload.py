"""`grounding upload` and `grounding space`: upload a checkpoint, or the app, to the Hugging Face Hub.

The Hub's client is imported lazily, so that `--help` starts quickly.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from typer import echo

from grounding.errors import GroundingError
from grounding.storage.catalog import SHIPPED_MODELS
from grounding.storage.resources import CHECKPOINTS
from grounding.utils.hub import LOGIN_HINT, describe_hub_error

if TYPE_CHECKING:
    from huggingface_hub import HfApi

type UploadFiles = Mapping[str, Path | bytes]
"""Maps each path in the repository to a local file, or to its content."""

FREE_HARDWARE = "zero-a10g"
"""ZeroGPU: the only hardware on which a free account can host a Gradio Space."""
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RESOURCE_DIRECTORY = CHECKPOINTS.parent
"""The checkout's root. In a wheel, it is inside the package."""
_MANIFEST_PATH = Path(__file__).with_name("space_manifest.txt")


def run_model_upload(repository_id: str, directory: Path, is_private: bool, is_dry_run: bool) -> None:
    _check_repository_id(repository_id, "model")
    from grounding.checkpoint import collect_checkpoint_files, resolve_checkpoint

    files = collect_checkpoint_files(resolve_checkpoint(directory))
    if is_dry_run:
        _print_dry_run(files, repository_id, "model")
    else:
        url = _upload_model(repository_id, files, is_private)
        echo(f"Uploaded {_format_upload_size(files)} to {url}")


def run_space_upload(repository_id: str, is_private: bool, hardware: str | None, is_dry_run: bool) -> None:
    from huggingface_hub import SpaceHardware

    _check_repository_id(repository_id, "Space")
    hardware_names = [member.value for member in SpaceHardware]
    if hardware is not None and hardware not in hardware_names:
        raise GroundingError(f"Unknown hardware '{hardware}': use {', '.join(hardware_names)}.")
    files = collect_space_files()
    if is_dry_run:
        _print_dry_run(files, repository_id, "Space")
    else:
        url = _upload_space(repository_id, files, is_private, hardware)
        echo(f"Uploaded {_format_upload_size(files)} to {url}")


def collect_space_files() -> UploadFiles:
    """Return the manifest's files, the package's modules and the shipped checkpoints without local paths."""
    from grounding.checkpoint import collect_checkpoint_files

    files: dict[str, Path | bytes] = {}
    for name in _MANIFEST_PATH.read_text(encoding="utf-8").splitlines():
        if not name.startswith("#"):
            is_in_package = name.startswith(f"{_PACKAGE_DIRECTORY.name}/")
            files[name] = (_PACKAGE_DIRECTORY.parent if is_in_package else _RESOURCE_DIRECTORY) / name
    for model in SHIPPED_MODELS:
        for name, source in collect_checkpoint_files(CHECKPOINTS / model).items():
            files[f"{CHECKPOINTS.name}/{model}/{name}"] = source
    for path in _find_modules(_PACKAGE_DIRECTORY):
        files[path.relative_to(_PACKAGE_DIRECTORY.parent).as_posix()] = path
    return files


def _find_modules(package_directory: Path) -> Iterator[Path]:
    """Yield the importable source files of a package and its subpackages."""
    for path in sorted(package_directory.iterdir()):
        if path.stem.isidentifier():
            if path.suffix == ".py":
                yield path
            elif (path / "__init__.py").is_file():
                yield from _find_modules(path)


def _upload_model(repository_id: str, files: UploadFiles, is_private: bool) -> str:
    """Create or update the model repository in one commit, and return its URL."""
    from huggingface_hub import CommitOperationAdd

    additions = [CommitOperationAdd(target, source) for target, source in files.items()]
    with _connect_to_hub(repository_id) as api:
        is_update = api.repo_exists(repository_id)
        # `private=False` would override an organization's private default.
        url = api.create_repo(repository_id, private=is_private or None, exist_ok=True)
        if is_update and is_private:  # `create_repo` does not change an existing repository.
            api.update_repo_settings(repository_id, private=True)
        api.create_commit(repository_id, additions, commit_message="Upload checkpoint")
    return str(url)


def _upload_space(repository_id: str, files: UploadFiles, is_private: bool, hardware: str | None) -> str:
    """Create or update the Space in one commit, and return its URL.

    Without `hardware`, a new Space gets `FREE_HARDWARE`. Without `is_private`, it gets its owner's default
    visibility. An existing Space keeps each setting that is not given.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, SpaceHardware

    requested_hardware = SpaceHardware(hardware or FREE_HARDWARE)
    additions = [CommitOperationAdd(target, source) for target, source in files.items()]
    with _connect_to_hub(repository_id) as api:
        is_update = api.repo_exists(repository_id, repo_type="space")
        with _explain_payment_error(requested_hardware.value):
            url = api.create_repo(
                repository_id,
                repo_type="space",
                space_sdk="gradio",
                space_hardware=None if is_update else requested_hardware,
                private=is_private or None,  # False would override an organization's private default.
                exist_ok=True,
            )
        remote_paths = set(api.list_repo_files(repository_id, repo_type="space"))
        if remote_paths - {".gitattributes", "README.md"} and "grounding/__init__.py" not in remote_paths:
            raise GroundingError(f"The Space '{repository_id}' contains another app: choose a new name.")
        if is_update and is_private:  # `create_repo` does not change an existing Space.
            api.update_repo_settings(repository_id, repo_type="space", private=True)
        if is_update and hardware:
            with _explain_payment_error(hardware):
                api.request_space_hardware(repository_id, requested_hardware)
        deletions = [
            CommitOperationDelete(path) for path in remote_paths - set(files) if path.startswith("grounding/")
        ]
        api.create_commit(
            repository_id, [*deletions, *additions], repo_type="space", commit_message="Upload grounding"
        )
    return str(url)


def _check_repository_id(repository_id: str, kind: str) -> None:
    """`kind` is "Space" or "model", for the error message."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository_id)
    except HFValidationError as error:
        raise GroundingError(
            f"'{repository_id}' is not a valid name for a {kind}: use OWNER/NAME."
        ) from error
    if "/" not in repository_id:
        raise GroundingError(f"The {kind} '{repository_id}' has no owner: use OWNER/NAME.")


@contextmanager
def _connect_to_hub(repository_id: str) -> Iterator["HfApi"]:
    """Yield a client, and convert any failure of the upload into a `GroundingError`."""
    from huggingface_hub import HfApi, get_token

    if not get_token():
        raise GroundingError(f"Uploading needs a Hugging Face token: {LOGIN_HINT}.")
    try:
        yield HfApi()
    except GroundingError:
        raise
    except Exception as error:  # Network errors come from whichever HTTP library the Hub's client uses.
        raise GroundingError(
            f"The upload to '{repository_id}' failed ({describe_hub_error(error)})."
        ) from error


@contextmanager
def _explain_payment_error(hardware: str) -> Iterator[None]:
    """Convert the Hub's "402 Payment Required" into a `GroundingError` with advice."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code != 402:
            raise
        advice = (
            "a free account must be personal, verified and over 30 days old, and may host two such Spaces"
            if hardware == FREE_HARDWARE
            else f"a free account can use only --hardware {FREE_HARDWARE}, which is ZeroGPU"
        )
        raise GroundingError(
            f"The Hub requires payment for a Space on {hardware} ({describe_hub_error(error)}): {advice}."
        ) from error


def _print_dry_run(files: UploadFiles, repository_id: str, kind: str) -> None:
    echo("\n".join(files))
    echo(f"Would upload {_format_upload_size(files)} to the {kind} '{repository_id}'.", err=True)


def _format_upload_size(files: UploadFiles) -> str:
    byte_count = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
    return f"{len(files)} files ({byte_count / 10**6:.0f} MB)"
