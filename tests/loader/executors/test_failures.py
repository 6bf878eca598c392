"""Every fault, with real processes."""

import contextlib
import ctypes
import errno
import functools
import gc
import mmap
import os
import platform
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from pinlane import DataLoader, PinlaneError, WorkerError
from pinlane.loader.executors.processes import ProcessExecutor
from pinlane.loader.scheduling import recovery
from tests.loader.datasets import Bundle, ResumableStream, Stream, Table, filled, noise, seed_all
from tests.support import ROOT, assert_same, children, descriptors

WORKERS = {
    "turns": {"num_workers": 2},
    "seed": {"num_workers": 2, "seed": 0},
    "concurrency": {"num_workers": 2, "concurrency": 2},
}
EXECUTORS = {"inline": {}, "threads": {"concurrency": 2}} | WORKERS
with_workers = pytest.mark.parametrize("options", WORKERS.values(), ids=WORKERS)
on_every_executor = pytest.mark.parametrize("options", EXECUTORS.values(), ids=EXECUTORS)


def failing(action, at=5, otherwise=lambda index: index):
    return lambda index: action() if index == at else otherwise(index)


def raising(error):
    def action(*_):
        raise error

    return action


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


class TwoArguments(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} gave {code}")
        self.path, self.code, self.lock = path, code, threading.Lock()


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (TwoArguments("a.jpg", 3), ("args", "path", "code")),
        (FileNotFoundError(errno.ENOENT, "gone", "a.jpg"), ("errno", "filename")),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ("object", "reason")),
        (subprocess.CalledProcessError(2, ["ffmpeg"], b"out"), ("returncode", "cmd", "output")),
        (KeyError("label"), ("args",)),
        (ValueError("plain"), ()),
    ],
)
def test_exception_keeps_its_type_and_attributes_and_iteration_goes_on(error, attributes):
    batches = iter(DataLoader(Table(12, failing(raising(error))), 4, num_workers=2))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(type(error)) as caught:
        next(batches)
    assert type(caught.value) is type(error)
    assert [getattr(caught.value, n) for n in attributes] == [getattr(error, n) for n in attributes]
    for part in ("DataLoader worker process 1", "in action", "index 5"):
        assert part in text_of(caught.value)
    assert [batch.tolist() for batch in batches] == [[8, 9, 10, 11]]


@on_every_executor
def test_an_error_comes_at_its_batchs_turn_and_the_epoch_goes_on(options):
    batches = iter(DataLoader(Table(12, failing(raising(KeyError("label")))), 4, **options))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="index 5"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[8, 9, 10, 11]]


def test_exception_of_a_local_class_arrives_as_its_nearest_base():
    class Local(LookupError):
        pass

    with pytest.raises(LookupError, match="Caught Local"):
        list(DataLoader(Table(9, failing(raising(Local("x")))), num_workers=1))


@with_workers
def test_exceptions_in_collate_and_in_worker_init(options):
    with pytest.raises(TwoArguments, match=r"collating the dataset's indices \[0, 1\]"):
        list(DataLoader(range(4), 2, collate_fn=raising(TwoArguments("a", 1)), **options))
    with pytest.raises(TwoArguments, match=r"(?s)worker process 0.*starting the worker"):
        list(DataLoader(range(4), worker_init_fn=raising(TwoArguments("a", 1)), **options))


@on_every_executor
def test_stop_iteration_is_an_error_and_never_a_short_epoch(options):
    with pytest.raises(WorkerError, match=r"(?s)StopIteration.*index 5"):
        list(DataLoader(Table(9, failing(raising(StopIteration()))), 2, **options))
    dataset = range(4) if "concurrency" in options else Stream(4)
    with pytest.raises(WorkerError, match=r"(?s)StopIteration.*collating"):
        list(DataLoader(dataset, collate_fn=raising(StopIteration()), **options))


@with_workers
def test_unpicklable_part_is_located(options):
    def collate(samples):
        return {"x": torch.ones(2), "meta": [0, Bundle(threading.Lock(), samples)]}

    with pytest.raises(
        WorkerError, match=r"(?s)batch\['meta'\]\[1\]\.data, a lock.*indices \[0, 1\]"
    ):
        list(DataLoader(range(4), 2, collate_fn=collate, **options))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"x": (1, torch.ones(9001))},
            r"sample\['x'\]\[1\] has shape \[9000\] at index 4 but shape \[9001\] at index 5",
        ),
        ({"x": (1,)}, r"sample\['x'\] has 2 items at index 4 but 1 items at index 5"),
        ({"y": 1}, r"the key 'x' at index 4 but no such key at index 5"),
        ({"x": (1, None)}, r"shape \[9000\] at index 4 but a value of type NoneType at index 5"),
    ],
)
def test_mismatched_samples_name_the_key_both_shapes_and_the_index(odd, message, workers):
    sample = failing(lambda: odd, otherwise=lambda _: {"x": (1, torch.ones(9000))})
    with pytest.raises((RuntimeError, KeyError, TypeError), match=message):
        list(DataLoader(Table(8, sample), 4, num_workers=workers))


def segfault():
    ctypes.CDLL(None).strlen(None)


def illegal_instruction():
    code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(b"\x0f\x0b" if platform.machine() == "x86_64" else bytes(4))
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()


def abort():
    os.abort()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in_mid_message():
    def half(self, data, flags):
        self.send(data[: len(data) // 2])
        kill()

    socket.socket.sendall = half
    return 5


def kill_with_a_subprocess_left():
    if os.fork() == 0:  # it keeps the worker's socket open
        time.sleep(3)
        os._exit(0)
    kill()


@pytest.mark.parametrize(
    ("action", "parts"),
    [
        (
            segfault,
            ["killed by signal: Segmentation fault", "in segfault", "Native frames", "libffi"],
        ),
        (abort, ["killed by signal: Aborted", "in abort", "libc.so"]),
        (illegal_instruction, ["killed by signal: Illegal instruction", "in illegal_instruction"]),
        (kill, ["killed by signal: Killed", "out-of-memory"]),
        (kill_in_mid_message, ["killed by signal: Killed"]),
        (kill_with_a_subprocess_left, ["killed by signal: Killed"]),
        (lambda: os._exit(3), ["exited unexpectedly with exit code 3"]),
    ],
)
@with_workers
def test_dead_worker_is_explained(action, parts, options):
    before, handler = descriptors(), signal.getsignal(signal.SIGCHLD)
    loader = DataLoader(Table(40, failing(action)), 4, persistent_workers=True, **options)
    batches, seen = iter(loader), []
    with pytest.raises(WorkerError, match=r"^DataLoader worker \(pid \d+\) ") as caught:
        seen.extend(batches)
    for part in [*parts, "Worker 1", "[4, 5, 6, 7]"]:
        assert part in str(caught.value)
    assert len(seen) <= 1
    with pytest.raises(WorkerError, match="cannot go on"):
        next(batches)
    assert not children()
    assert iter(loader) is not batches
    loader.close()
    assert (descriptors(), signal.getsignal(signal.SIGCHLD)) == (before, handler)


@with_workers
def test_timeout_shows_the_stack_and_the_user_may_wait_on(options, clock):
    def stuck_here():
        clock.hang()
        return 0

    batches = iter(DataLoader(Table(3, failing(stuck_here, at=0)), timeout=2, **options))
    with pytest.raises(
        WorkerError, match=r"(?s)^DataLoader timed out after 2 seconds.*\[0\].*in stuck_here"
    ):
        next(batches)
    clock.release()
    assert [int(batch) for batch in batches] == [0, 1, 2]


def test_long_wait_without_a_timeout_warns_once(clock):
    def slow_here():
        clock.hang(3 * recovery.STALL_SECONDS)
        return 0

    with pytest.warns(RuntimeWarning, match=r"(?s)waits on.*Worker 0") as seen:
        assert len(list(DataLoader(Table(2, failing(slow_here, at=0)), num_workers=1))) == 2
    assert [w.category for w in seen].count(RuntimeWarning) == 1


def once(action, marker, at):
    def sample(index):
        value = filled(index) + noise()
        if index == at and not marker.exists():
            marker.touch()
            action()
        return value

    return sample


class StreamWithStatefulIterator(Stream):
    def __iter__(self):
        return StatefulIterator(self.shard(), self.sample)


class StatefulIterator:
    def __init__(self, indices, sample):
        self.left, self.sample = list(indices), sample

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.sample(self.left.pop(0))

    def state_dict(self):
        return {"left": list(self.left)}

    def load_state_dict(self, state):
        self.left = list(state["left"])


@pytest.mark.parametrize(
    ("kind", "action", "at", "options"),
    [
        (Table, kill, 0, {}),
        (Table, segfault, 13, {"shuffle": True, "persistent_workers": True}),
        (Table, "hang", 7, {"timeout": 2}),
        (Table, kill, 7, {"seed": 0, "shuffle": True, "persistent_workers": True}),
        (Table, "hang", 7, {"seed": 0, "timeout": 2}),
        (ResumableStream, kill, 9, {}),
        (StreamWithStatefulIterator, kill, 1, {}),
    ],
)
def test_restart_replays_bit_for_bit(kind, action, at, options, tmp_path, clock):
    action = clock.hang if action == "hang" else action

    def epochs():
        seed_all(0)
        data = kind(20, once(action, tmp_path / "marker", at))
        loader = DataLoader(
            data, 2, num_workers=2, max_worker_restarts=1, track_rng=True, **options
        )
        return [list(loader), list(loader)], loader.stats().restarts

    with pytest.warns(RuntimeWarning, match="Restart 1 of 1"):
        disturbed, restarts = epochs()
    assert restarts == 1
    assert_same(disturbed, epochs()[0])


@with_workers
def test_worker_killed_between_epochs_is_replaced(options):
    loader = DataLoader(range(9), persistent_workers=True, max_worker_restarts=1, **options)
    next(iter(loader))
    os.kill(pid := loader.stats().workers[1].pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with pytest.warns(RuntimeWarning, match="Restart 1"):
        assert [int(batch) for batch in loader] == list(range(9))


@with_workers
def test_restarts_run_out(options):
    loader = DataLoader(Table(9, failing(kill)), max_worker_restarts=2, **options)
    with pytest.warns(RuntimeWarning) as seen, pytest.raises(WorkerError, match="=2 are used up"):
        list(loader)
    assert [w.category for w in seen].count(RuntimeWarning) == 2


def test_iterable_without_a_state_is_read_again_after_a_restart(tmp_path):
    def epoch():
        torch.manual_seed(0)
        data = Stream(9, once(kill, tmp_path / "marker", 4))
        return list(DataLoader(data, num_workers=1, max_worker_restarts=1))

    with pytest.warns(RuntimeWarning, match="Restart 1"):
        disturbed = epoch()
    assert_same(disturbed, epoch())


def test_iterable_without_a_state_gives_no_batch_after_a_death_in_its_first(tmp_path):
    data = Stream(9, once(kill, tmp_path / "marker", 0))
    batches = iter(DataLoader(data, num_workers=1, max_worker_restarts=1))
    with (
        pytest.warns(RuntimeWarning, match="Restart 1"),
        pytest.raises(WorkerError, match=r"(?s)Killed.*no state_dict\(\)"),
    ):
        next(batches)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"concurrency": 2}])
def test_a_close_from_elsewhere_during_next_is_never_a_short_epoch(options, monkeypatch):
    loader = DataLoader(range(64), **options)
    batches = iter(loader)
    next(batches)
    # As a signal handler or another thread might, while `next()` waits for the device.
    monkeypatch.setattr(batches._scheduler.delivery, "wait_for_device", loader.close)
    with pytest.raises(PinlaneError, match="cannot go on: it was closed"):
        next(batches)


@with_workers
def test_a_reset_after_the_workers_have_ended_starts_new_ones(options):
    loader = DataLoader(range(4), **options)
    batches = iter(loader)
    assert len(list(batches)) == 4
    batches._reset(loader)
    assert [int(batch) for batch in batches] == [0, 1, 2, 3]


TRAINER = """
import ctypes, multiprocessing, time, pinlane
multiprocessing.set_start_method("fork")
from tests.loader.datasets import Table

def sample(index):
    if index == 60_000:
        ctypes.PyDLL(None).sleep(600)  # stuck, and holding the GIL
    return f"{index:0999}"[: 999 * (index % 2000 < 20)]

try:
    loader = pinlane.DataLoader(Table(10**8, sample), 20_000, num_workers=2, prefetch_factor=30)
    batches = iter(loader)
    next(batches)
    print("ready", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.full
def test_trainer_interrupted_or_killed_with_full_pipes_leaves_quietly(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER], cwd=ROOT, process_group=0, **pipes
    ) as trainer:
        try:
            assert trainer.stdout.readline() == "ready\n"
            assert len(psutil.Process(trainer.pid).children()) == 2
            (os.killpg if number == signal.SIGINT else os.kill)(trainer.pid, number)
            # The pipes end only when the workers, which share them, have gone too.
            assert trainer.communicate(timeout=30) == ("", "")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(trainer.pid, signal.SIGKILL)


def interrupted_wait(batches):
    """A `poll` during which a real SIGINT arrives, if it is one that waits."""
    poll = batches._scheduler.executor.poll

    def wait(seconds):
        if not seconds:
            return poll(0)
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        while True:
            poll(seconds)

    return wait


@pytest.mark.parametrize("options", [EXECUTORS["threads"], *WORKERS.values()])
def test_interrupted_wait_loses_no_batch(options, monkeypatch, tmp_path):
    def sample(index):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(DataLoader(Table(4, sample), **options))
    with monkeypatch.context() as patch:
        patch.setattr(batches._scheduler.executor, "poll", interrupted_wait(batches))
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    (tmp_path / "go").touch()
    assert [int(batch) for batch in batches] == [0, 1, 2, 3]


@with_workers
def test_a_kept_traceback_of_ctrl_c_does_not_keep_the_workers(options, monkeypatch):
    press = functools.partial(signal.default_int_handler, signal.SIGINT)

    def train():
        for _ in DataLoader(range(64), **options):
            # A built-in, so that no frame of this test holds the executor.
            monkeypatch.setattr(ProcessExecutor, "poll", staticmethod(press))

    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:  # it keeps the frames, as a notebook does
            train()
        assert caught.tb is not None
        assert not children()
    finally:
        gc.enable()
