"""Batches in their slots: never overwritten early, never stalling, never left behind."""

import gc
import os
import tempfile
import threading

import pytest
import torch

import pinlane
from pinlane import DataLoader, is_pinned
from pinlane.accelerator.fences import PASSED, fencing
from pinlane.backends.host import Host
from pinlane.system import mappings
from pinlane.testing import Sim
from tests.loader.datasets import Table, filled
from tests.support import children, descriptors, locked_bytes, locks_much, run_python

pytestmark = pytest.mark.usefixtures("host")

BATCH_BYTES = 80_000


def labelled(index):
    return filled(index, 1 << 18), index


def intact(batches):
    return all((batch == position).all() for position, batch in enumerate(batches))


def accelerator(kind):
    name = f"{kind.__name__}-{id(kind)}"
    pinlane.register_accelerator(name, kind)
    return pinlane.use_accelerator(name)


def late_copies(sim, **options):
    """Drop each batch while the device has yet to read it. Returns whether it read them right."""
    copies = []
    with DataLoader(Table(30, filled), **options) as loader:
        for batch in loader:
            copies.append(sim.read_later(batch.data_ptr(), batch.nbytes))
            del batch
        pinned = pinlane.memory_stats().reserved_bytes
        sim.synchronize()
    return intact(copy.view("i4") for copy in copies), pinned


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2, "pin_memory": True},
        {"num_workers": 2, "pin_memory": True, "fence": "current_stream"},
        {"num_workers": 2, "pin_memory": False},
    ],
)
def test_a_slot_is_not_reused_while_the_device_reads_it(sim, options):
    right, pinned = late_copies(sim, **options)
    assert right
    assert pinned <= 9 * BATCH_BYTES  # it waited for the device instead of growing


def test_without_the_fence_that_test_fails(sim, monkeypatch):
    monkeypatch.setattr(fencing(sim), "record", lambda: PASSED)
    assert not late_copies(sim, num_workers=2, pin_memory=True)[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_back_end_that_can_only_synchronise_gets_one_safe_copy(workers):
    class SyncOnly(Sim):
        record_fence = record_stream_fence = None

    with accelerator(SyncOnly) as sim:
        assert late_copies(sim, num_workers=workers, pin_memory=True)[0]
        batches = list(DataLoader(Table(12, labelled), num_workers=workers, pin_memory=True))
        assert is_pinned(batches)
        assert intact(image for image, _ in batches)
    names = {thread.name for thread in threading.enumerate() if thread.name.startswith("pinlane")}
    assert names <= {"pinlane-async"}  # an earlier test's event loop lasts as long as the process


def test_driver_that_refuses_shared_memory_gets_one_copy_and_one_warning():
    class Refusing(Host):
        def register(self, ptr, nbytes):
            if ptr not in self.own:
                raise OSError("not supported")
            super().register(ptr, nbytes)

        def allocate(self, nbytes):
            self.own = range(1 << 62)
            try:
                return super().allocate(nbytes)
            finally:
                self.own = ()

        own = ()

    with accelerator(Refusing):
        with pytest.warns(RuntimeWarning, match="refused to register.*one copy") as seen:
            batches = list(DataLoader(Table(9, filled), num_workers=2, pin_memory=True))
        assert [w.category for w in seen].count(RuntimeWarning) == 1
        assert is_pinned(batches)
        assert intact(batches)


@pytest.mark.parametrize("pin", [False, True])
@locks_much
def test_kept_batches_outlive_epochs_and_close_and_cost_no_descriptors(pin):
    before, locked = descriptors(), locked_bytes()
    with DataLoader(Table(300, filled), num_workers=2, pin_memory=pin) as loader:
        kept = [batch.detach().numpy() for batch in loader]
        assert descriptors() - before < 80
        assert intact(loader)
    assert intact(kept)
    assert is_pinned(kept) == pin
    assert descriptors() == before
    del kept
    pinlane.empty_cache()
    assert locked_bytes() == locked


def test_kept_labels_hold_no_slot():
    loader = DataLoader(Table(40, labelled), num_workers=2, pin_memory=True)
    labels = [label for _, label in loader]
    assert torch.cat(labels).tolist() == list(range(40))
    assert is_pinned(labels)
    assert labels[0].untyped_storage().nbytes() == 8
    assert pinlane.memory_stats().reserved_bytes <= 8 << 20


def test_slots_are_kept_across_epochs():
    loader = DataLoader(Table(20, filled), num_workers=2, pin_memory=True, persistent_workers=True)
    assert intact(loader)
    assert intact(loader)
    calls = pinlane.memory_stats().driver_allocations
    assert intact(loader)
    assert pinlane.memory_stats().driver_allocations == calls


@locks_much
def test_batches_may_grow_a_hundred_times_and_slots_shrink_again():
    sizes = [20_000] * 12 + [2_000_000] * 8 + [20_000] * 80
    loader = DataLoader(Table(100, lambda i: filled(i, sizes[i])), num_workers=2, pin_memory=True)
    for position, batch in enumerate(loader):
        assert torch.equal(batch[0], filled(position, sizes[position]))
        assert is_pinned(batch)
    assert loader.stats().spills > 0
    assert pinlane.memory_stats().reserved_bytes < 2_000_000


def test_huge_index_lists_and_huge_pickles_do_not_deadlock():
    loader = DataLoader(
        range(1_200_000), 200_000, num_workers=2, collate_fn=lambda s: (str(s), bytes(3_000_000))
    )
    for position, (text, data) in enumerate(loader):
        assert text == str(list(range(position * 200_000, (position + 1) * 200_000)))
        assert data == bytes(3_000_000)
    assert position == 5


@pytest.mark.full
def test_early_breaks_and_two_live_iterators_leave_nothing_growing():
    loader = DataLoader(Table(10, filled), num_workers=2, pin_memory=True)
    for one, other in zip(loader, loader, strict=True):
        assert torch.equal(one, other)
    del one, other
    before = descriptors(), locked_bytes()
    for _ in range(100):
        for batch in loader:
            assert not batch.any()
            break
    assert descriptors() <= before[0]
    assert locked_bytes() <= before[1]
    assert not children()


def test_a_forked_child_keeps_its_batch_while_the_parent_goes_on():
    batches = iter(DataLoader(Table(30, filled), num_workers=2, pin_memory=True))
    first = next(batches)
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        code = 1
        try:
            os.read(read, 1)
            with pytest.raises(pinlane.WorkerError, match="parent process"):
                next(batches)
            code = int(first.numpy().any() or is_pinned(first))
        finally:
            os._exit(code)
    del first
    assert sum(1 for _ in batches) == 29
    os.write(write, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(read)
    os.close(write)


@pytest.mark.parametrize("workers", [0, 2])
def test_at_the_limit_it_goes_on_unpinned_with_one_warning(workers):
    pinlane.set_memory_limit(5 * BATCH_BYTES)
    loader = DataLoader(Table(20, filled), num_workers=workers, pin_memory=True)
    with pytest.warns(RuntimeWarning, match="not pinned.*set_memory_limit") as seen:
        batches = list(loader)
    assert [w.category for w in seen].count(RuntimeWarning) == 1
    assert intact(batches)
    assert 0 < sum(not is_pinned(b) for b in batches) == loader.stats().unpinned_batches < 20


def test_dropping_the_loader_gives_everything_back():
    before = descriptors(), locked_bytes()
    loader = DataLoader(Table(9, filled), num_workers=2, pin_memory=True, persistent_workers=True)
    next(iter(loader))
    gc.disable()  # it must not take a collection
    try:
        del loader
        assert not children()
        assert pinlane.memory_stats().reserved_bytes == 0
    finally:
        gc.enable()
    assert (descriptors(), locked_bytes()) == before


def test_portable_fallback_without_memfd(monkeypatch, tmp_path):
    monkeypatch.setattr(mappings, "_memfd_create", None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batches = list(DataLoader(Table(9, filled), num_workers=2, pin_memory=True))
    assert intact(batches)
    assert is_pinned(batches)
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) in maps.read()
    assert not list(tmp_path.iterdir())


def test_empty_in_a_collate_fn_allocates_in_the_slot_and_nothing_uses_dev_shm():
    def file_of(tensor):
        with open("/proc/self/maps") as maps:
            for line in maps:
                low, high = (int(part, 16) for part in line.split()[0].split("-"))
                if low <= tensor.data_ptr() < high:
                    return line

    def collate(samples):
        own = pinlane.empty(20_000, torch.int32).copy_(samples[0])
        stacked = torch.utils.data.default_collate(samples)
        return own, stacked, file_of(own), file_of(stacked)

    for position, batch in enumerate(
        DataLoader(Table(4, filled), num_workers=1, collate_fn=collate)
    ):
        assert (batch[0] == position).all()
        assert all("memfd:pinlane" in line for line in (*batch[2:], file_of(batch[1])))


def test_ordinary_user_with_few_descriptors_and_a_small_memlock_limit():
    result = run_python("""
        import os, resource, warnings, torch, pinlane
        from tests.loader.datasets import Table, filled
        list(pinlane.DataLoader(Table(2, filled), num_workers=1, pin_memory=True))  # imports
        pinlane.empty_cache()
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        if os.geteuid() == 0:
            os.setuid(65534)
        warnings.simplefilter("always")
        batches = list(pinlane.DataLoader(Table(2000, filled), num_workers=2, pin_memory=True))
        assert all((batch.numpy() == n).all() for n, batch in enumerate(batches))
        pinned = sum(map(pinlane.is_pinned, batches))
        assert 90 < pinned <= (8 << 20) // 80_000, pinned
    """)
    assert result.stderr.count("not pinned") == 1
    assert "ulimit -l" in result.stderr
