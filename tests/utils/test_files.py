import errno
import os
import re
from pathlib import Path
from unittest.mock import Mock

import pytest

from grounding import GroundingError
from grounding.storage.resources import get_cache_directory
from grounding.utils.files import lock_directory, write_all_atomically, write_atomically


def test_write_atomically_keeps_old_content_if_block_raises(tmp_path):
    target = tmp_path / "new" / "a.txt"
    with write_atomically(target) as temporary_path:
        temporary_path.write_text("old")
    with pytest.raises(KeyError), write_atomically(target) as temporary_path:
        temporary_path.write_text("new")
        raise KeyError
    assert target.read_text() == "old"
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("owner", "function_name"), [(Path, "mkdir"), (Path, "write_text"), (os, "fsync"), (Path, "replace")]
)
@pytest.mark.parametrize(
    ("error_number", "message"),
    [
        (errno.EROFS, os.strerror(errno.EROFS)),
        (errno.EACCES, os.strerror(errno.EACCES)),
        (errno.ENOSPC, "free some space"),
        (errno.EDQUOT, "free some space"),
    ],
)
def test_write_atomically_converts_os_error(
    tmp_path, monkeypatch, owner, function_name, error_number, message
):
    target = tmp_path / "a.txt"
    monkeypatch.setattr(
        owner, function_name, Mock(side_effect=OSError(error_number, os.strerror(error_number)))
    )
    with (
        pytest.raises(GroundingError, match=message) as error_info,
        write_atomically(target) as temporary_path,
    ):
        temporary_path.write_text("content")
    assert f"'{target}'" in str(error_info.value)
    assert not list(tmp_path.iterdir())


def test_write_atomically_ignores_cleanup_error_on_read_only_disk(tmp_path, monkeypatch):
    raise_read_only = Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    monkeypatch.setattr(Path, "unlink", raise_read_only)
    with pytest.raises(GroundingError, match="Read-only"), write_atomically(tmp_path / "a.txt"):
        raise_read_only()


def test_write_all_atomically_replaces_nothing_if_one_file_fails(tmp_path):
    targets = tmp_path / "a.txt", tmp_path / "b.txt"
    with pytest.raises(GroundingError, match=r"b\.txt"), write_all_atomically(*targets) as temporary_paths:
        temporary_paths[0].write_text("The second file is never written.")
    assert not list(tmp_path.iterdir())


def test_directory_creation_errors_name_the_path(tmp_path, monkeypatch):
    regular_file = tmp_path / "file"
    regular_file.touch()
    monkeypatch.setenv("GROUNDING_CACHE", str(regular_file))
    pattern = re.escape(f"'{regular_file / 'child'}' cannot be written")
    with pytest.raises(GroundingError, match=pattern):
        get_cache_directory("child")
    with pytest.raises(GroundingError, match=pattern), lock_directory(regular_file / "child", "run"):
        pytest.fail("The lock was acquired.")


def test_lock_directory_excludes_second_job_and_removes_empty_directory(tmp_path):
    directory = tmp_path / "output"
    with (
        lock_directory(directory, "run"),
        pytest.raises(GroundingError, match="Another run"),
        lock_directory(directory, "run"),
    ):
        pytest.fail("The lock was acquired twice.")
    assert not directory.exists()
