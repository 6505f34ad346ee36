"""Derives file names that stay within the length limit of file systems."""

import hashlib
import os
from pathlib import Path

_MAX_NAME_BYTES = 255
_DIGEST_LENGTH = 16


def compute_name_digest(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:_DIGEST_LENGTH]


def append_suffix(path: Path, suffix: str) -> Path:
    """Return `path` with `suffix` after its name. A name that would be too long ends in its digest."""
    if len(os.fsencode(path.name + suffix)) <= _MAX_NAME_BYTES:
        return path.with_name(path.name + suffix)
    ending = f"-{compute_name_digest(path.name)}{suffix}"
    prefix = os.fsencode(path.name)[: _MAX_NAME_BYTES - len(os.fsencode(ending))].decode(errors="ignore")
    return path.with_name(prefix + ending)
