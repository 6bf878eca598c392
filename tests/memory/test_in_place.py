import gc
import itertools
import mmap
import pickle
import weakref
from multiprocessing import reduction, shared_memory, sharedctypes

import numpy as np
import pytest
import torch

import pinlane
from pinlane import is_pinned, pin_in_place, unpin
from pinlane.system.mappings import PAGE_BYTES as PAGE
from pinlane.system.sizes import MIB
from tests.memory.fakes import (
    FakeCapturing,
    FakeFenced,
    FakeSyncOnly,
    FakeTwoHooks,
    address,
    reserved,
    using,
)
from tests.support import locked_bytes, run_python


def carve(*ranges):
    """Tensors with storages of their own, at these bytes of a fresh mapping."""
    arena = np.frombuffer(mmap.mmap(-1, 16 * PAGE), np.uint8)
    return [torch.from_numpy(arena[start:end]).fill_(n) for n, (start, end) in enumerate(ranges, 1)]


def read_later(sim, array):
    sim.check_copy(address(array), array.nbytes)
    return sim.read_later(address(array), array.nbytes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(50_000, dtype=torch.bfloat16),
        lambda: torch.ones(50_000).share_memory_(),
        lambda: torch.nn.Parameter(torch.ones(300, 300)),
        lambda: torch.eye(300).to_sparse(),
        lambda: torch.nn.Linear(200, 200),
        lambda: np.ones((300, 300))[::-2, 5],
        lambda: np.lib.stride_tricks.sliding_window_view(np.ones(9000), 3),
        lambda: np.from_dlpack(torch.ones(9000)),
        lambda: bytearray(90_000),
        lambda: bytes(90_000 + PAGE),
        lambda: mmap.mmap(-1, 90_000),
        lambda: memoryview(mmap.mmap(-1, 90_000))[10:],
        lambda: sharedctypes.RawArray("f", 9000),
    ],
)
def test_the_pin_is_real_repeatable_and_ends_with_the_memory(host, make):
    obj, before = make(), locked_bytes()
    assert not is_pinned(obj)
    assert pin_in_place(obj) is obj
    calls = pinlane.memory_stats().driver_allocations
    pin_in_place(obj)
    pinlane.empty_cache()
    assert pinlane.memory_stats().driver_allocations == calls
    assert is_pinned(obj)
    assert reserved() == locked_bytes() - before > 0
    unpin(obj)
    unpin(obj)
    assert not is_pinned(obj)
    assert locked_bytes() == before
    pin_in_place(obj)
    del obj
    assert reserved() == locked_bytes() - before == 0


def test_a_state_dict_keeps_its_addresses_and_ties(host):
    model = torch.nn.Sequential(torch.nn.Embedding(99, 8), torch.nn.Linear(8, 99, bias=False))
    model[1].weight = model[0].weight
    start = model[0].weight.data_ptr()
    pin_in_place({"model": model.state_dict(), "note": b"bytes", "empty": torch.ones(0), "step": 3})
    assert pinlane.memory_stats().requested_bytes == model[0].weight.nbytes
    assert model[1].weight.data_ptr() == start
    assert is_pinned(model.state_dict())


def test_a_memory_map_still_writes_to_its_file(host, tmp_path):
    mapped = pin_in_place(np.memmap(tmp_path / "data", np.uint8, "w+", shape=3 * PAGE))
    mapped[:] = 7
    mapped.flush()
    assert (tmp_path / "data").read_bytes() == bytes([7]) * 3 * PAGE
    assert is_pinned(pin_in_place(np.memmap(tmp_path / "data", mode="r", offset=5)))


def test_shared_memory_stays_shared_and_cannot_be_closed_under_its_pin(host):
    memory = shared_memory.SharedMemory(create=True, size=2 * PAGE)
    other = shared_memory.SharedMemory(memory.name)
    memory.unlink()
    pin_in_place(memory)
    other.buf[5] = 9
    assert memory.buf[5] == 9
    assert is_pinned(memory.buf)
    assert is_pinned(memory)
    with pytest.raises(BufferError):
        memory.close()
    unpin(memory)
    memory.close()
    pin_in_place(other)
    del other
    assert reserved() == 0


@pytest.mark.parametrize("module", [np, torch])
def test_overlapping_views_are_unpinned_one_by_one(sim, module):
    base = module.ones(9000)
    first, second = pin_in_place(base[:6000]), pin_in_place(base[3000:])
    read_later(sim, base)  # one registration, over all of it
    unpin(first)
    assert is_pinned(second)
    unpin(second)
    assert reserved() == 0
    pin_in_place([first, second])
    unpin(base)
    assert reserved() == 0


@pytest.mark.parametrize(
    "alias", [torch.Tensor.numpy, torch.Tensor.untyped_storage, np.from_dlpack]
)
def test_any_alias_keeps_the_pin(host, alias):
    kept = alias(pin_in_place(torch.ones(9000)))
    pinlane.empty_cache()
    assert is_pinned(kept)
    del kept
    assert reserved() == 0


def test_neighbours_on_a_page_keep_their_locks(host):
    a, b, c = carve((0, PAGE + 10), (PAGE + 10, 3 * PAGE + 10), (3 * PAGE + 50, 5 * PAGE))
    before = locked_bytes()
    for tensor in (a, c, b):
        pin_in_place(tensor)
    assert reserved() == locked_bytes() - before == 5 * PAGE
    unpin(b)
    assert [is_pinned(t) for t in (a, b, c)] == [True, False, True]
    assert reserved() == locked_bytes() - before == 4 * PAGE


def test_no_copy_spans_two_registrations_or_meets_half_of_one(sim):
    edges = (0, PAGE + 10, PAGE + 20, 3 * PAGE + 5, 3 * PAGE + 99, 3 * PAGE + 200, 6 * PAGE)
    tensors = carve(*itertools.pairwise(edges))
    copies = []
    for change, index in [(pin_in_place, n) for n in (1, 4, 2)] + [(unpin, 2), (unpin, 1)]:
        change(tensors[index])
        assert not any(is_pinned(tensors[stranger]) for stranger in (0, 3, 5))
        copies += [(read_later(sim, t), n) for n, t in enumerate(tensors, 1)]
    sim.synchronize()
    assert all((device == tag).all() for device, tag in copies)


def test_a_dead_neighbour_is_held_until_its_pin_has_ended(sim):
    arena = np.zeros(4 * PAGE, np.uint8)
    dying = arena[: 2 * PAGE + 10]
    alive = weakref.ref(dying)
    kept = pin_in_place([torch.from_numpy(dying), torch.from_numpy(arena[2 * PAGE + 10 :])])[1]
    del dying
    read_later(sim, kept)
    assert pinlane.memory_stats().requested_bytes == kept.nbytes
    assert alive() is not None
    pinlane.empty_cache()
    assert alive() is None
    assert is_pinned(kept)
    assert not sim.is_pinned_ptr(address(arena))


@pytest.mark.parametrize("fake", [FakeFenced, FakeSyncOnly])
def test_the_memory_outlives_the_pin_and_the_pin_the_copy(fake):
    with using(fake) as hooks:
        array, at_death = pin_in_place(np.full(MIB, 7, np.uint8)), []
        start, device = address(array), read_later(hooks.sim, array)
        weakref.finalize(array, lambda: at_death.append((hooks.is_pinned_ptr(start), device.all())))
        del array
        gc.collect()
        pinlane.memory_stats()
        pinlane.empty_cache()
    assert at_death == [(False, True)]


def test_bytes_cannot_move_under_their_pin(sim):
    tensor, array, data = pin_in_place([torch.ones(9000), np.ones(9000), bytearray(9000)])
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(10**6)
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(10**6)
    with pytest.raises(BufferError):
        data.extend(bytes(10**6))


@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, reduction.ForkingPickler.dumps])
def test_moving_to_shared_memory_ends_the_pin_first(sim, share):
    tensor = pin_in_place(torch.ones(9000, dtype=torch.uint8))
    device = read_later(sim, tensor)
    share(tensor)
    assert device.all()
    assert reserved() == 0
    assert is_pinned(pin_in_place(tensor).share_memory_())
    assert torch.equal(pickle.loads(pickle.dumps(tensor)), tensor)


def test_memory_that_is_pinned_already_is_left_to_its_owner(sim):
    tensor = pinlane.empty(9, torch.uint8)
    before = pinlane.memory_stats()
    unpin(pin_in_place(tensor))
    assert is_pinned(tensor)
    assert pinlane.memory_stats() == before


def test_the_limit_refuses_all_of_a_nest_or_none(host):
    kept, *others = carve((0, 10), (10, 2 * PAGE), (8 * PAGE, 11 * PAGE))
    pinlane.empty(MIB, np.uint8)
    pinlane.set_memory_limit(MIB)
    pin_in_place(kept)  # the cache makes room
    with pinlane.use_mem_pool(pinlane.MemPool("tight", 4 * PAGE)):
        with pytest.raises(pinlane.OutOfPinnedMemoryError, match="'tight'"):
            pin_in_place(others)
        assert [is_pinned(t) for t in (kept, *others)] == [True, False, False]
    assert reserved() == PAGE


def test_a_refusal_by_the_driver_leaves_the_neighbour_pinned():
    class FakeTight(FakeFenced):
        def register(self, ptr, nbytes):
            if nbytes > PAGE:
                raise MemoryError("too much")
            super().register(ptr, nbytes)

    small, large = carve((0, 10), (10, 3 * PAGE))
    with using(FakeTight) as hooks:
        pin_in_place(small)
        with pytest.raises(pinlane.OutOfPinnedMemoryError, match="too much"):
            pin_in_place(large)
        assert hooks.is_pinned_ptr(address(small))
        assert reserved() == PAGE


def test_a_capture_puts_unpinning_off_and_refuses_a_merge():
    first, second = carve((0, 10), (10, 20))
    with using(FakeCapturing) as hooks:
        pin_in_place(first)
        hooks.capturing = True
        with pytest.raises(pinlane.PinlaneError, match="graph capture"):
            pin_in_place(second)
        unpin(first)
        assert reserved() == PAGE
        hooks.capturing = False
        assert reserved() == 0


def test_what_cannot_be_pinned_says_why(host):
    class OnlyDLPack:
        def __dlpack__(self, **options):
            return np.ones(3).__dlpack__(**options)

    with pytest.raises(ValueError, match="on meta"):
        pin_in_place([torch.ones(3), torch.ones(3, device="meta")])
    with pytest.raises(TypeError, match=r"np\.from_dlpack"):
        pin_in_place(OnlyDLPack())
    with using(FakeTwoHooks), pytest.raises(pinlane.AcceleratorUnavailableError) as caught:
        pin_in_place(np.ones(3))
    assert caught.match("cannot register.*pin_memory")
    assert reserved() == 0


def test_exit_is_silent_with_pins_left():
    result = run_python("""
        from multiprocessing.shared_memory import SharedMemory
        import numpy as np, pinlane

        memory = pinlane.pin_in_place(SharedMemory(create=True, size=9000))
        memory.unlink()
        array = pinlane.pin_in_place(np.ones(9000))
        imported = pinlane.from_dlpack(array.__dlpack__())
        unused = imported.__dlpack__()
    """)
    assert result.stderr == ""


def test_a_private_mapping_of_a_file_warns_that_it_is_copied(host, tmp_path):
    path = tmp_path / "weights.pt"
    torch.save({name: torch.ones(16_384) for name in "abcd"}, path)
    weights, array = torch.load(path, mmap=True), np.memmap(path, mode="c", shape=1 << 17)
    for private, size in ((weights, "256.0 KiB"), (array, "128.0 KiB")):
        with pytest.warns(RuntimeWarning, match=f"copies {size}.*private mapping") as seen:
            pin_in_place(private)
        assert seen[0].filename == __file__
        assert "keep the file in memory" in str(seen[0].message)
        assert is_pinned(pin_in_place(private))  # with no second warning
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        assert is_pinned(pin_in_place(torch.load(path, mmap=True)))
    assert is_pinned(pin_in_place(np.memmap(path, mode="r")))
