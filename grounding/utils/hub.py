"""Downloads and loads files of the Hugging Face Hub. Cached files are used without a network request."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grounding.errors import GroundingError
from grounding.utils.timing import log_duration

LOGIN_HINT = "run 'hf auth login' or set HF_TOKEN"
_PROBE_TIMEOUT_SECONDS = 10
_MAX_ETAG_TIMEOUT_SECONDS = 24 * 60 * 60

_logger = logging.getLogger(__name__)


def clamp_hub_timeout() -> None:
    """Limit `HF_HUB_ETAG_TIMEOUT`. Over 24 days, meant as no timeout, overflows in the Hub client."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)


def download_files(repository: str, files: Sequence[str], revision: str | None = None) -> Path:
    """Return the cache directory that holds `files` of a model repository, and download any that are missing.

    The Hub client shows its progress bar only if stderr is a terminal.
    """
    from huggingface_hub import (
        errors,
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    clamp_hub_timeout()
    try:
        paths = [try_to_load_from_cache(repository, name, revision=revision) for name in files]
        if not all(isinstance(path, str) for path in paths):
            # Without a network, `hf_hub_download` retries for half a minute. This request fails at once.
            url = hf_hub_url(repository, files[0], revision=revision)
            get_hf_file_metadata(url, timeout=_PROBE_TIMEOUT_SECONDS)
            with log_duration(_logger, "Downloaded '%s'", repository):
                paths = [hf_hub_download(repository, name, revision=revision) for name in files]
    except errors.GatedRepoError as error:
        raise GroundingError(
            f"The model '{repository}' is gated: ask for access on its page on the Hub, then {LOGIN_HINT}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise GroundingError(f"The Hub has no model '{repository}', or it is private.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise GroundingError(f"'{repository}' on the Hub lacks one of {', '.join(files)}.") from error
    except Exception as error:  # The type of a network error depends on the Hub client's HTTP library.
        raise GroundingError(
            f"'{repository}' is not in the local cache and could not be downloaded"
            f" from the Hugging Face Hub ({describe_hub_error(error)})."
        ) from error
    return Path(str(paths[0])).parent


def load_pretrained(model_class: Any, source: str | Path, **options: Any) -> Any:
    """Call a transformers class's `from_pretrained`, with a progress bar only if stderr is a terminal."""
    from transformers.utils.logging import set_tqdm_hook

    def create_progress_bar(
        factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        kwargs = {"disable": None, **kwargs}
        return previous_hook(factory, args, kwargs) if previous_hook else factory(*args, **kwargs)

    # `disable_progress_bar` would instead overwrite the application's settings, the Hub client's included.
    previous_hook = set_tqdm_hook(create_progress_bar)
    try:
        return model_class.from_pretrained(source, **options)
    finally:
        set_tqdm_hook(previous_hook)


def describe_hub_error(error: BaseException) -> str:
    """Return the cause of a Hub client error and its remedy, as a clause for an error message."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # `hf_hub_download` reports most HTTP errors as a connection error.
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 401:
            return f"the Hub does not accept the token; {LOGIN_HINT}"
        if status == 429:
            return "the Hub's rate limit is reached; try again in a few minutes"
        if status >= 500:
            return f"the Hub is failing, with status {status}; try again later"
        server_message = " ".join((error.server_message or "").split()).rstrip(".")
        return f"status {status}: {server_message}" if server_message else f"status {status}"
    if isinstance(error, OSError) and error.strerror:  # For example a full disk or a read-only cache.
        return error.strerror
    return f"{type(error).__name__}; check the connection"


def get_repository_id(directory: Path) -> str | None:
    """Return the model id of a directory from `download_files`, or `None` for any other directory.

    The Hub's cache stores a model as `models--OWNER--NAME/snapshots/REVISION`.
    """
    repository_type, _, repository = directory.parent.parent.name.partition("--")
    is_snapshot = repository_type == "models" and directory.parent.name == "snapshots"
    return repository.replace("--", "/") if is_snapshot else None
