"""A worker's start and end, and the indices that it is sent."""

import dataclasses
import itertools
import os
import threading

import pytest
import torch

import pinlane
from tests.loader.datasets import Stream, Table, compare
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("host")


def test_generator_of_a_worker_is_closed_after_a_break(tmp_path):
    class Tidy(Stream):
        def __iter__(self):
            try:
                yield from itertools.count()
            finally:
                (tmp_path / "closed").touch()

    next(iter(pinlane.DataLoader(Tidy(0), num_workers=1)))
    assert (tmp_path / "closed").exists()


def test_stop_iteration_in_worker_init_fn_is_never_a_short_epoch():
    loader = pinlane.DataLoader(range(4), num_workers=1, worker_init_fn=lambda _: next(iter(())))
    with pytest.raises(pinlane.WorkerError, match="StopIteration"):
        list(loader)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("workers", [0, 1])
def test_frozen_exception_keeps_its_type(workers):
    def fail(index):
        raise FrozenError(index + 7)

    with pytest.raises(FrozenError, match="index 0") as caught:
        list(pinlane.DataLoader(Table(1, fail), num_workers=workers))
    assert caught.value.code == 7


def test_indices_that_numpy_cannot_hold():
    keys = [torch.ones(2, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)]
    compare(Table(2, lambda key: key.detach()), batch_size=None, sampler=keys)


def test_dataset_that_fills_in_its_index():
    def fill(record):
        record["file"] = threading.Lock()
        return record["n"]

    compare(Table(2, fill), sampler=[{"n": 0}, {"n": 1}])


def test_restart_replays_the_indices_of_a_sampler_that_reuses_its_list(tmp_path):
    def reusing(batch):
        for batch[0] in range(4):
            yield batch

    def die_once(index):
        if index == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return index

    options = {"batch_sampler": reusing([0]), "num_workers": 1, "max_worker_restarts": 1}
    with pytest.warns(RuntimeWarning, match="Restart 1"):
        batches = list(pinlane.DataLoader(Table(4, die_once), **options))
    assert list(map(int, batches)) == [0, 1, 2, 3]


class Key:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("wrap", [lambda key: key, lambda key: (key,), lambda key: [key]])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_dataset_that_makes_any_kind_of_index_unpicklable(wrap, batch_size):
    def fill(index):
        key = index if isinstance(index, Key) else index[0]
        key.lock = threading.Lock()
        return key.number

    compare(Table(4, fill), batch_size=batch_size, sampler=[wrap(Key(n)) for n in range(4)])


def test_index_that_the_worker_cannot_unpickle_spoils_only_its_batch():
    class Broken:
        def __reduce__(self):
            return int, ("not a number",)

    batches = iter(pinlane.DataLoader(range(4), None, sampler=[Broken(), 3], num_workers=1))
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    assert list(batches) == [3]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.full
def test_prefetch_deeper_than_the_limit_on_open_files(persistent):
    run_python(f"""
        import resource, warnings, torch, pinlane
        from tests.loader.datasets import Table, noise, seed_all

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        warnings.simplefilter("ignore")

        def run(kind):
            seed_all(0)
            loader = kind(Table(700, lambda i: str(noise())), num_workers=2, prefetch_factor=200,
                          persistent_workers={persistent})
            return next(iter(loader)), list(loader), list(loader)

        assert run(pinlane.DataLoader) == run(torch.utils.data.DataLoader)
    """)
