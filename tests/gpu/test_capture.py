"""A graph captured beside a running loader must replay."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pinlane
from tests.gpu.support import BATCHES, load

pytestmark = pytest.mark.gpu


class Counter:
    """A graph that adds one, before and after whatever happens during its capture."""

    def __init__(self, device):
        self._device, self._module = device, torch.get_device_module(device)
        if (kind := getattr(self._module, f"{device.type.upper()}Graph", None)) is None:
            pytest.skip(f"torch has no graphs for {device.type}")
        self._graph, self._stream = kind(), self._module.Stream(device)
        self._count = torch.full((1,), -1.0).to(device).add_(1)  # loads the kernel

    @contextlib.contextmanager
    def capture(self, *, thread_local=False):
        """torch's own allocators, used on another thread, break a capture in the global mode."""
        relax = thread_local and self._device.type == "cuda"
        options = {"capture_error_mode": "thread_local"} if relax else {}
        torch.accelerator.set_device_index(self._device)
        with self._module.graph(self._graph, stream=self._stream, **options):
            self._count.add_(1)
            yield
            self._count.add_(1)

    def assert_replays(self):
        for _ in range(3):
            self._graph.replay()
        assert self._count.cpu().item() == 6


def labels(batches, count=None):
    return [int(label[0]) for _, label in itertools.islice(batches, count)]


def test_loading_and_pinning_inside_a_capture(device):
    counter = Counter(device)
    with load() as loader:
        seen = labels(batches := iter(loader), 4)
        with counter.capture():
            seen += labels(batches, 12)
            pinlane.pin_memory(np.ones(1 << 20))
            pinlane.empty_cache()
        seen += labels(batches)
    assert seen == list(range(1, BATCHES + 1))
    counter.assert_replays()


def test_a_replay_reads_what_was_pinned_during_its_capture(device):
    counter, target = Counter(device), torch.zeros(1024).to(device)
    with pinlane.patch_torch():
        with counter.capture():
            target.copy_(torch.full((1024,), 1.0).pin_memory(), non_blocking=True)
        torch.accelerator.synchronize()
        later = [torch.full((1024,), 2.0).pin_memory() for _ in range(4)]
    counter.assert_replays()
    assert target.cpu().unique().tolist() == [1.0]
    assert pinlane.is_pinned(later)


def test_loading_on_a_second_thread_during_a_capture(hooks, device):
    counter = Counter(device)
    with load() as loader, ThreadPoolExecutor(1) as thread:
        batches = thread.submit(iter, loader).result()
        with counter.capture(thread_local=hooks.name == "torch"):
            seen = thread.submit(labels, batches).result()
    assert seen == list(range(1, BATCHES + 1))
    counter.assert_replays()


@pytest.mark.parametrize("option", ["fence", "device"])
def test_loading_while_a_second_thread_captures(device, option):
    counter, began, may_end = Counter(device), threading.Event(), threading.Event()

    def capture():
        try:
            with counter.capture(thread_local=True):
                began.set()
                may_end.wait()
        finally:
            began.set()

    value = {"fence": "current_stream", "device": device}[option]
    with load(**{option: value}) as loader, ThreadPoolExecutor(1) as thread:
        batches = iter(loader)
        captured = thread.submit(capture)
        try:
            began.wait()
            kept = [label for _, label in batches]
        finally:
            may_end.set()
        captured.result()
    assert [int(label.cpu()[0]) for label in kept] == list(range(1, BATCHES + 1))
    counter.assert_replays()
