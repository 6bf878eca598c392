"""The ranks of a job share one store. Other jobs and users do not, and nothing outlives a kill."""

import multiprocessing
import os
import pickle
import signal
import socket
import uuid
import warnings

import pytest

from pinlane.cache import ranks
from pinlane.cache.settings import CacheSettings
from tests.cache.support import write_jpegs
from tests.support import run_python

KEY = bytes(16)


class Rank:
    """A process that opens the store, says what it found there, and adds an entry."""

    def __init__(self, settings, job, prepare=lambda: None):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(
            target=self._run, args=(settings, job, prepare, theirs)
        )
        self.process.start()
        theirs.close()

    @staticmethod
    def _run(settings, job, prepare, pipe):
        os.environ.update(WORLD_SIZE="2", MASTER_ADDR=job, MASTER_PORT="1")  # only a name here
        prepare()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            store = settings.open()
        found = store.find(KEY) is not None
        store.add(KEY, [b"value"])
        pipe.send((found, os.fstat(store.descriptors[1]).st_ino, [str(w.message) for w in caught]))
        pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


@pytest.fixture
def start():
    started = []

    def start(*arguments):
        started.append(Rank(*arguments))
        return started[-1]

    yield start
    for rank in started:
        rank.kill()


@pytest.fixture
def job():
    return uuid.uuid4().hex


def test_ranks_that_start_together_share_and_another_job_does_not(size, start, job):
    together = [start(CacheSettings(size), job) for _ in range(3)]
    other = start(CacheSettings(size), f"not {job}")
    files = {rank.pipe.recv()[1] for rank in together}
    assert len(files) == 1
    assert other.pipe.recv()[1] not in files


def test_nothing_is_left_of_a_killed_job(size, start, job, tmp_path):
    settings = CacheSettings(size, str(tmp_path))
    first = start(settings, job)
    assert not first.pipe.recv()[0]
    second = start(settings, job)
    assert second.pipe.recv()[0]
    for rank in (first, second):
        rank.kill()
        assert rank.process.exitcode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []
    assert start(settings, job).pipe.recv()[::2] == (False, [])


def test_files_pass_neither_to_nor_from_another_user(size, start, job, monkeypatch):
    """The first rank believes that it is another user, so that this test need not be root."""
    name = ranks.address(job, "test")
    user = os.geteuid()
    monkeypatch.setattr(ranks, "address", lambda job, purpose: name)

    def be_another_user():
        os.geteuid = lambda: user + 1

    start(CacheSettings(size), job, be_another_user).pipe.recv()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(name)
        assert socket.recv_fds(connection, 1, 8)[:2] == (b"", [])
    found, _, (warning,) = start(CacheSettings(size), job, be_another_user).pipe.recv()
    assert not found
    assert "another user's process" in warning


def test_remote_workers_of_one_program_share(size, start):
    sent = pickle.loads(pickle.dumps(CacheSettings(size)))
    assert [start(sent, f"job {n}").pipe.recv()[0] for n in range(2)] == [False, True]


def test_a_program_of_one_process_shares_with_no_one(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")  # clusters set it for every program
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert ranks.job_name() is None


_RANK = """
import os, sys, torch, pinlane
from pathlib import Path
from tests.cache.support import Photos, counts

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
paths = sorted(Path(sys.argv[1]).glob("*.jpg"))
for half in (rank, 1 - rank):
    loader = torch.utils.data.DataLoader(Photos(paths[half::2]), 2, num_workers=1)
    list(loader)
    assert counts(loader) == ((0, 4) if half == rank else (4, 0)), counts(loader)
    torch.distributed.barrier()
assert pinlane.loader_stats(loader).cache_bytes == 8 * (260 * 200 * 4 + 64)
torch.distributed.destroy_process_group()
"""


@pytest.mark.full
def test_two_torchrun_ranks_hold_one_copy(tmp_path):
    write_jpegs(tmp_path, 8)
    (script := tmp_path / "rank.py").write_text(_RANK)
    run = ["-m", "pinlane", "run", "--cache", "16MiB", "--cache-dir", str(tmp_path)]
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    arguments = [*launch, *run, str(script), str(tmp_path)]
    run_python(f"from torch.distributed.run import main; main({arguments})", timeout=280)
