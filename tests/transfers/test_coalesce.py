"""How many copies a batch takes, and from where."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
import torch

import pinlane
from pinlane.memory.bounds import bounds
from pinlane.testing import Sim
from pinlane.transfers import coalesce, in_flight
from tests.support import assert_same

PAGE = mmap.PAGESIZE


def send(sim, batch):
    """The batch on the device, the copies it took, and the bytes that were packed for it."""
    copies, before = sim.copies, pinlane.memory_stats().requested_bytes
    moved = pinlane.to_device(batch)
    cost = sim.copies - copies, pinlane.memory_stats().requested_bytes - before
    assert_same(pinlane.to_host(moved), batch)
    return moved, *cost


def test_many_unpinned_leaves_go_in_one_copy(sim):
    assert send(sim, {index: torch.randn(index * 20) for index in range(200)})[1] == 1


def test_leaves_of_one_block_go_in_one_copy_from_where_they_lie(sim):
    block = pinlane.pin_memory(np.arange(1 << 16))
    assert send(sim, [block[at : at + 1000] for at in range(0, 60_000, 1600)])[1:] == (1, 0)


class Wide(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return [torch.full((2048,), index + column) for column in range(30)]


def test_a_loaders_batch_goes_in_one_copy_from_its_slot(sim, monkeypatch):
    monkeypatch.delattr(coalesce, "_packed")
    copies = sim.copies
    with pinlane.DataLoader(Wide(), 4, num_workers=2, device="sim") as loader:
        batches = list(loader)
    assert sim.copies - copies == len(batches) == 6
    assert_same(pinlane.to_host(batches), list(torch.utils.data.DataLoader(Wide(), 4)))


def test_small_leaves_of_different_segments_are_packed_into_one_copy(sim):
    far = pinlane.pin_memory(np.arange(1 << 18))
    assert send(sim, [far[:9], pinlane.pin_memory(np.ones(9)), np.ones(9)])[1] == 1


def test_a_large_gap_is_not_copied(sim):
    block = pinlane.pin_memory(np.arange(1 << 18))
    moved, copies, _ = send(sim, [block[:9], block[-9:]])
    assert (copies, moved[0].view.memory.nbytes) == (1, 256)


def test_a_kept_label_does_not_hold_the_images_on_the_device(sim):
    (_, *labels), copies, _ = send(sim, [torch.ones(2 << 20), torch.arange(8), torch.arange(8)])
    assert copies == 2
    assert [label.view.memory.nbytes for label in labels] == [128, 128]


def test_a_huge_nest_is_packed_a_part_at_a_time(sim, monkeypatch):
    monkeypatch.setattr(coalesce, "PACK_BYTES", 1 << 20)
    pinlane.set_memory_limit("2MiB")
    moved = pinlane.to_device([torch.full((1 << 18,), float(step)) for step in range(8)])
    assert [set(one.numpy()) for one in moved] == [{step} for step in range(8)]


def test_no_copy_spans_two_registrations_that_are_neighbours(sim):
    memory = mmap.mmap(-1, 64 * PAGE)
    halves = [np.frombuffer(memory, np.uint8, 32 * PAGE, at) for at in (0, 32 * PAGE)]
    for half in halves:
        sim.register(half.ctypes.data, half.nbytes)
        bounds(sim).add(half.ctypes.data, half.nbytes)
    try:
        whole = np.frombuffer(memory, np.uint8)
        whole[:] = np.arange(whole.size)
        with pytest.raises(pinlane.PinlaneError, match="cross the end"):
            sim.current_stream().upload(whole.ctypes.data, whole.nbytes)
        assert send(sim, whole)[1] == 1
        assert send(sim, [halves[0][:-64], halves[1]])[1:] == (2, 0)
    finally:
        for half in halves:
            bounds(sim).remove(half.ctypes.data, half.nbytes)
            sim.unregister(half.ctypes.data, half.nbytes)


def test_segments_and_in_place_pins_are_listed_just_while_they_are_pinned(sim):
    arrays = [pinlane.empty(1 << 20, np.uint8), pinlane.pin_in_place(np.ones(1 << 16))]
    addresses = [array.ctypes.data for array in arrays]
    assert all(map(bounds(sim).find, addresses))
    del arrays
    pinlane.empty_cache()
    assert not any(map(bounds(sim).find, addresses))


def test_a_lone_slice_arrives_aligned(sim):
    moved, *cost = send(sim, pinlane.pin_memory(np.arange(99))[1:])
    assert (moved.view.offset, cost) == (0, [1, 0])


def test_tied_leaves_stay_tied(sim):
    weight = torch.randn(8, 8)
    first, second, third = send(sim, [weight, weight, weight.t()])[0]
    assert first is second
    assert (first.view.memory.nbytes, third.view.offset) == (256, first.view.offset)


def test_copies_that_nobody_waits_for_do_not_pile_up(sim):
    for _ in range(in_flight.MOST_TRANSFERS + 20):
        pinlane.to_device(np.ones(4))
    assert len(in_flight.transfers()) == in_flight.MOST_TRANSFERS


class WithGraphs(Sim):
    capturing = False

    def is_capturing(self):
        return self.capturing


pinlane.register_accelerator("sim-with-graphs", WithGraphs)


def test_synchronize_frees_blocks_on_a_thread_that_may_not_wait_by_itself():
    addresses = []

    def work():
        with pinlane.use_accelerator("sim-with-graphs"):
            addresses.extend(pinlane.empty(64, np.uint8).ctypes.data for _ in range(2))
            pinlane.synchronize()
            addresses.append(pinlane.empty(64, np.uint8).ctypes.data)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert addresses[0] == addresses[2] != addresses[1]


def test_a_graph_capture_is_refused_rather_than_broken(monkeypatch):
    with pinlane.use_accelerator("sim-with-graphs") as hooks:
        moved = pinlane.to_device(np.ones(4))
        monkeypatch.setattr(hooks, "capturing", True)
        for call in (pinlane.to_device, pinlane.to_host, pinlane.wait):
            with pytest.raises(pinlane.PinlaneError, match="graph is being captured"):
                call(moved)
        pinlane.empty_cache()
        assert not in_flight.transfers()[-1].fence.done()


def test_arrays_come_home_outside_their_accelerators_scope(host):
    back = pinlane.to_host(pinlane.to_device(np.arange(3), "sim"))
    assert_same(back, np.arange(3))


def test_a_device_that_torch_does_not_drive_refuses_sparse_tensors(sim):
    with pytest.raises(TypeError, match="dense tensors"):
        pinlane.to_device(torch.eye(2).to_sparse())


def test_a_back_end_that_cannot_copy_says_what_it_lacks():
    class TwoHooks(pinlane.AcceleratorHooks):
        is_pinned_ptr = pinned_allocator = None

    pinlane.register_accelerator("cannot-copy", TwoHooks)
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="SupportsCopies"):
        pinlane.to_device(np.ones(2), "cannot-copy")


def neighbours(*ranges):
    """Tensors with storages of their own, on one page."""
    page = np.frombuffer(mmap.mmap(-1, PAGE), np.uint8)
    return [torch.from_numpy(page[start:end].view(dtype)) for start, end, dtype in ranges]


def test_an_unpinned_array_between_two_pins_may_be_written_at_once(sim):
    first, between, last = neighbours((0, 64, "u1"), (64, 128, "u1"), (128, 192, "u1"))
    pinlane.pin_in_place([first, last])
    moved = pinlane.to_device(between.fill_(1))
    between.fill_(2)
    assert pinlane.to_host(moved).unique().tolist() == [1]


def test_a_registration_that_begins_at_an_odd_byte_leaves_no_array_misaligned(sim):
    batch = pinlane.pin_in_place(neighbours((1, 9, "u1"), (64, 128, "f4")))
    assert send(sim, batch)[0][1].view.offset % 4 == 0


def test_another_threads_allocation_asks_no_fence_of_a_transfer():
    """torch's events cannot be asked on any thread during a capture, which that one cannot see."""
    with pinlane.use_accelerator("sim-with-graphs") as hooks:
        pinlane.to_device(np.ones(8))
        hooks.synchronize()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(copy_context().run, pinlane.empty, 1 << 21, np.uint8).result()
        assert len(in_flight.transfers()) == 1
        pinlane.memory_stats()
        assert not in_flight.transfers()


def test_tiny_batches_for_another_accelerators_device_do_not_pile_up_unfenced(host):
    data = np.arange(600 * 2000, dtype=np.float32).reshape(600, 2000)
    options = {"num_workers": 1, "collate_fn": np.stack, "device": "sim-with-graphs"}
    with pinlane.DataLoader(data, **options) as loader:
        assert_same(np.concatenate([batch.numpy() for batch in loader]), data)
        assert pinlane.memory_stats().reserved_bytes < data.nbytes / 4


def test_a_copy_that_another_thread_listed_first_is_held_until_its_own_end(sim, monkeypatch):
    stream, first = sim.current_stream(), pinlane.pin_memory(np.ones(4))

    def record_then_lose_the_turn():
        monkeypatch.undo()
        fence = stream.record()
        pinlane.to_device(pinlane.pin_memory(np.ones(4)))
        return fence

    monkeypatch.setattr(stream, "record", record_then_lose_the_turn)
    pinlane.wait(pinlane.to_device(first))
    assert [transfer.fence.done() for transfer in in_flight.transfers()] == [False]
