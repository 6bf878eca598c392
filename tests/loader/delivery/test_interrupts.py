"""Ctrl-C at any call of a loader: it arrives, the next epoch is right, and nothing stays pinned."""

import gc

import pytest
import torch

import pinlane
from pinlane.system import mappings
from tests.interrupts import at_every_call
from tests.loader.datasets import Table, filled
from tests.support import children, descriptors

# An interrupt can leave a file that only its finalizer could close.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

LENGTH = 5
OPTIONS = {
    "lent": {},
    "current_stream": {"fence": "current_stream"},
    "device": {"device": "sim"},
    "seed": {"seed": 0, "prefetch_next_epoch": True},
    "concurrency": {"concurrency": 2},
    "no workers": {"num_workers": 0, "persistent_workers": False},
    "threads": {"num_workers": 0, "persistent_workers": False, "concurrency": 2},
}


@pytest.fixture(autouse=True)
def _no_wait_is_given_up(monkeypatch):
    """A thread waits for each fence, and a busy machine may be slow to run it."""
    monkeypatch.setattr("pinlane.accelerator.fences.PATIENCE_SECONDS", 120)


def growing(index):
    return filled(index, 10_000 * (1 + index)), index


def steps(step, stride):
    """Every place in the full suite, and a sample of them in the quick one."""
    return [(step, stride), pytest.param(step, 1, marks=pytest.mark.full)]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("step", "stride"), steps("begin", 61) + steps("next", 23) + steps("end", 23)
)
def test_interrupt_at_any_call_of_an_epoch(sim, options, step, stride):
    before = descriptors(), len(mappings.live)
    options = {"num_workers": 1, "persistent_workers": True, "pin_memory": True} | OPTIONS[options]
    loader = pinlane.DataLoader(Table(LENGTH, growing), **options)
    copies = []

    def use(batch):
        on_host = not hasattr(batch[0], "sim")
        return sim.read_later(batch[0].data_ptr(), 4) if on_host else batch[0].view.memory

    def prepare():
        if step == "begin":
            return lambda: iter(loader)
        batches = iter(loader)
        copies.extend(use(next(batches)) for _ in range(LENGTH if step == "end" else 2))
        return lambda: next(batches, None)

    def check():
        assert not torch.overrides.has_torch_function_unary(0)  # a mode would redirect our draws
        again = [use(batch) for batch in loader]
        sim.synchronize()
        assert [copy[0] for copy in again] == list(range(LENGTH))
        assert [copy[0] for copy in copies] == list(range(len(copies)))
        copies.clear()

    check()
    assert at_every_call(prepare, check, stride) > 30
    loader.close()
    assert_nothing_left(before)


@pytest.mark.parametrize(("step", "stride"), steps("close", 41) + steps("drop", 17))
def test_interrupt_at_any_call_of_the_end_of_a_loader(sim, step, stride):
    before, loaders = (descriptors(), len(mappings.live)), []

    def prepare():
        options = {"num_workers": 1, "persistent_workers": True, "pin_memory": True}
        loaders.append(pinlane.DataLoader(Table(LENGTH, growing), **options))
        sim.read_later(next(iter(loaders[0]))[0].data_ptr(), 4)
        return loaders[0].close if step == "close" else loaders.clear

    def check():
        loaders.clear()
        assert_nothing_left(before)

    assert at_every_call(prepare, check, stride) > 30


def assert_nothing_left(before):
    gc.collect()
    pinlane.empty_cache()
    assert pinlane.memory_stats().reserved_bytes == 0
    assert (descriptors(), len(mappings.live)) == before
    assert not children()


def test_ctrl_c_during_a_wait_for_the_device_loses_no_batch_and_no_worker(sim, monkeypatch):
    loader = pinlane.DataLoader(
        Table(20, filled), num_workers=1, persistent_workers=True, pin_memory=True
    )
    batches, copies, interrupts = iter(loader), [], 0
    workers = [worker.pid for worker in loader.stats().workers]
    kind, armed = type(sim.record_fence()), [True] * 3
    wait = kind.wait

    def interrupted(fence):
        if armed and armed.pop():
            raise KeyboardInterrupt
        wait(fence)

    monkeypatch.setattr(kind, "wait", interrupted)
    while len(copies) < 20:
        try:
            batch = next(batches)
            copies.append(sim.read_later(batch.data_ptr(), 4))
        except KeyboardInterrupt:
            interrupts += 1
    sim.synchronize()
    assert (interrupts, [copy[0] for copy in copies]) == (3, list(range(20)))
    assert sum(1 for _ in loader) == 20
    assert [worker.pid for worker in loader.stats().workers] == workers
