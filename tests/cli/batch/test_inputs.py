import os
import sys
from contextlib import closing

import pytest

from grounding.cli.batch.inputs import BatchInput
from grounding.cli.batch.progress import TaskTable


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems reject such a file name.")
def test_iter_tasks_handles_undecodable_name_and_symlink_cycle(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.jpg", "sub/b.jpg", os.fsdecode(b"caf\xe9.jpg")):
        (tmp_path / name).touch()
    (tmp_path / "sub/parent").symlink_to("..")
    with closing(TaskTable()) as table:
        table.add_tasks(BatchInput(tmp_path).iter_tasks(lambda _: False))
        tasks = [(task.key, task.input_error is None) for task in table.iter_pending_tasks(0, 1)]
    assert tasks == [("caf\\udce9.jpg", False), ("a.jpg", True), ("sub/b.jpg", True)]
