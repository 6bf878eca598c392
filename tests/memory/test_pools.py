"""`MemPool.reserve` and `MemPool.stats`."""

import numpy as np
import pytest
import torch

import pinlane
from pinlane import MemoryStats, MemPool, use_mem_pool
from pinlane.memory import allocator
from pinlane.system.sizes import KIB, MIB
from tests.memory.fakes import FakeFenced, FakeSyncOnly, FakeTwoHooks, address, reserved, using


def block(nbytes):
    return pinlane.empty(nbytes, np.uint8)


@pytest.mark.parametrize("limit", [None, 2 * MIB])
@pytest.mark.parametrize("fake", [FakeFenced, FakeSyncOnly])
def test_a_reserve_serves_every_size_and_is_reused_only_after_copies(fake, limit):
    copies = []
    with using(fake) as hooks, use_mem_pool(MemPool(limit=limit)) as pool:
        pool.reserve("2MiB")
        for tag, nbytes in enumerate([10, 2 * MIB, 4 * KIB, MIB, MIB, MIB] * 3):
            array = block(nbytes)
            array[:] = tag
            copies.append(hooks.sim.read_later(address(array), nbytes))
            del array
        hooks.sim.synchronize()
    assert [(copy.min(), copy.max()) for copy in copies] == [(tag, tag) for tag in range(18)]
    assert pool.stats() == MemoryStats(0, 2 * MIB, 2 * MIB, 1, 0, limit)


def test_a_reserve_stays_until_the_pool_and_its_last_block_have_died(host, monkeypatch):
    monkeypatch.setattr(allocator, "IDLE_SECONDS", 0)
    pool = MemPool()
    pool.reserve(MIB)
    pool.reserve(MIB)
    with use_mem_pool(pool):
        block(3 * MIB)
    pinlane.empty_cache()
    pinlane.set_memory_limit(3 * MIB)
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"2\.0 MiB is idle fragments"):
        block(2 * MIB)
    assert reserved() == pool.stats().reserved_bytes == 2 * MIB
    with use_mem_pool(pool):
        kept = block(10)
    del pool
    assert reserved() == MIB
    del kept
    assert reserved() == 0


def test_a_reserve_serves_tensors_that_would_come_from_torchs_pool():
    class DrivenByTorch(FakeSyncOnly):
        torch_device_type = "privateuseone"

    with using(DrivenByTorch), use_mem_pool(MemPool(limit=MIB)) as pool:
        pool.reserve(MIB)
        tensors = pinlane.empty(8, torch.float32), pinlane.pin_memory({"x": torch.ones(8)})
        assert pinlane.is_pinned(tensors)
        assert pool.stats().driver_allocations == 1


def test_a_refused_reserve_says_why_and_pins_nothing(host):
    pool = MemPool("kv", limit=MIB)
    for size, error, text in [
        ("2MiB", pinlane.OutOfPinnedMemoryError, "MemPool 'kv'"),
        ("unlimited", ValueError, "needs a size"),
        (-1, ValueError, "reserve"),
        (None, TypeError, "reserve"),
    ]:
        with pytest.raises(error, match=text):
            pool.reserve(size)
    with using(FakeTwoHooks), pytest.raises(pinlane.AcceleratorUnavailableError, match="reused"):
        pool.reserve(MIB)
    pool.reserve(0)
    assert pool.stats() == MemoryStats(0, 0, 0, 0, 0, MIB)


def test_stats_count_only_the_pools_own_memory(host):
    other, pool = block(2 * MIB), MemPool()
    with use_mem_pool(pool):
        kept = block(MIB)
        block(2 * MIB)
    pinlane.empty_cache()
    assert pool.stats() == MemoryStats(kept.nbytes, MIB, 3 * MIB, 2, 1, None)
    assert pinlane.memory_stats().requested_bytes == kept.nbytes + other.nbytes


def test_a_refusal_says_how_much_is_idle_fragments(host):
    with use_mem_pool(MemPool(limit=2 * MIB)):
        blocks = [block(128 * KIB) for _ in range(16)]
        del blocks[::2]
        with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"1\.0 MiB is idle fragments"):
            block(256 * KIB)
