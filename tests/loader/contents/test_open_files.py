"""Files that were opened before the fork, and libraries that do not survive one."""

import multiprocessing
import os
import time

import numpy as np
import pytest

from pinlane import DataLoader, WorkerError
from pinlane.loader.contents.open_files import spawn_hint
from tests.loader.datasets import Table


@pytest.mark.parametrize("deleted", [False, True])
def test_each_worker_has_its_own_offset(tmp_path, deleted):
    (path := tmp_path / "rows").write_bytes(bytes(range(8)))
    both_have_moved = multiprocessing.Barrier(2)

    def read(index):
        file.seek(index)
        both_have_moved.wait(60)
        return file.read(1)[0]

    with open(path, "rb", buffering=0) as file:
        if deleted:
            path.unlink()
        assert list(DataLoader(Table(8, read), None, num_workers=2)) == list(range(8))
        assert file.tell() == 0


def test_a_worker_begins_where_the_file_was_at_the_fork(tmp_path):
    (path := tmp_path / "rows").write_bytes(bytes(range(8)))
    with open(path, "rb", buffering=0) as file:
        file.seek(3)
        dataset = Table(2, lambda _: (file.read(1)[0], os.get_inheritable(file.fileno())))
        batches = iter(DataLoader(dataset, None, num_workers=2))
        file.seek(7)
        assert list(batches) == [[3, False]] * 2


def test_an_open_archive_serves_all_workers(tmp_path):
    np.savez(tmp_path / "rows.npz", *np.arange(64).repeat(2048).reshape(64, -1))
    with np.load(tmp_path / "rows.npz") as archive:
        dataset = Table(64, lambda index: int(archive[f"arr_{index}"][-1]))
        assert list(DataLoader(dataset, None, num_workers=2)) == list(range(64))


def test_workers_still_add_to_one_log(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        list(DataLoader(Table(4, lambda index: log.write(b"x")), num_workers=2))
    assert (tmp_path / "log").read_bytes() == b"xxxx"


def test_a_timeout_in_a_library_that_does_not_survive_a_fork_suggests_spawn(monkeypatch):
    stack = 'File "/site-packages/polars/lazyframe/frame.py", line 9 in collect'
    monkeypatch.setattr("pinlane.processes.process.Process.stack", lambda self: stack)
    loader = DataLoader(Table(1, lambda _: time.sleep(600)), num_workers=1, timeout=0.2)
    with pytest.raises(WorkerError, match=r'stuck in polars.*multiprocessing_context="spawn"'):
        list(loader)
    assert "fsspec" in spawn_hint('File "/lib/fsspec/asyn.py", line 1 in sync')
    assert spawn_hint('File "/home/polars_user/train.py", line 1 in read') == ""
