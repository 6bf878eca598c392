import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pinlane
from pinlane.memory import budget, foreign
from pinlane.system.sizes import GIB, MIB
from tests.memory.fakes import FakeFenced, FakeSyncOnly, address, reserved, using
from tests.support import locked_bytes, run_python


def block(nbytes):
    return pinlane.empty(nbytes, np.uint8)


def size_of(pool):
    return sum(segment["total_size"] for segment in pool.snapshot()["segments"])


def test_the_error_names_the_request_the_limit_and_the_largest_holders(host):
    pinlane.set_memory_limit("4MiB")
    with pinlane.use_mem_pool(pinlane.MemPool("kv cache")):
        kept = [block(2 * MIB)]
    kept.append(block(MIB))
    with pytest.raises(MemoryError) as caught:
        block(3 * MIB // 2)
    assert isinstance(caught.value, pinlane.OutOfPinnedMemoryError)
    assert caught.match(
        r"1\.5 MiB.*4\.0 MiB.*kv cache \(host\) 2\.0 MiB, default pool.*set_memory_l"
    )
    assert reserved() == 3 * MIB


def test_the_caches_of_all_pools_go_back_before_a_refusal(host):
    pinlane.set_memory_limit(4 * MIB)
    pool = pinlane.MemPool()
    with pinlane.use_mem_pool(pool):
        block(3 * MIB)
    assert block(4 * MIB).nbytes == 4 * MIB
    assert size_of(pool) == 0


def test_a_small_block_fits_under_a_small_limit(host):
    pinlane.set_memory_limit("64KiB")
    assert pinlane.is_pinned([block(100) for _ in range(100)])


def test_a_lower_limit_drops_the_cache_and_keeps_live_arrays(host):
    kept, before = block(MIB), locked_bytes()
    block(2 * MIB)
    pinlane.set_memory_limit(0)
    assert locked_bytes() == before
    assert pinlane.is_pinned(kept)
    with pytest.raises(pinlane.OutOfPinnedMemoryError):
        block(1)


def test_live_blocks_of_torchs_pool_count_until_their_last_view_dies(host):
    pinlane.set_memory_limit(MIB)
    storage = foreign.adopt(MIB, lambda: torch.UntypedStorage(MIB))
    view = torch.empty(0).set_(storage)[5:]
    del storage
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"torch's pool 1\.0 MiB"):
        block(1)
    del view
    assert reserved() == 0


def test_a_drivers_refusal_is_ours_and_costs_nothing():
    class FakeFull(FakeFenced):
        def allocate(self, nbytes):
            raise MemoryError("code 2")

    with using(FakeFull), pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"2\.0 MiB.*code 2"):
        block(2 * MIB)
    assert reserved() == 0


def test_the_variable_gives_the_default_and_nonsense_names_it(monkeypatch):
    monkeypatch.setenv("PINLANE_MEMORY_LIMIT", " 512M ")
    pinlane.set_memory_limit("unlimited")
    assert pinlane.memory_stats().limit_bytes is None
    pinlane.set_memory_limit(None)
    assert pinlane.memory_stats().limit_bytes == 512 * MIB
    with pytest.raises(ValueError, match="set_memory_limit"):
        pinlane.set_memory_limit("lots")
    assert pinlane.memory_stats().limit_bytes == 512 * MIB
    code = "import pinlane; print('imported'); pinlane.empty(1, 'u1')"
    result = run_python(code, env={"PINLANE_MEMORY_LIMIT": "lots"}, check=False)
    assert result.stdout == "imported\n"
    assert "ValueError: PINLANE_MEMORY_LIMIT must be" in result.stderr


@pytest.mark.parametrize(("total", "limit"), [(64, 48), (6, 4), (2, 1)])
def test_the_default_limit_leaves_room_to_live(monkeypatch, total, limit):
    monkeypatch.setattr(budget.limits, "host_memory", lambda: (0, total * GIB))
    assert budget._default_limit.__wrapped__() == limit * GIB


def test_an_ordinary_user_is_told_of_ulimit():
    run_python("""
        import os, resource, numpy as np, pinlane, pytest
        pinlane.empty(1, "u1"), pinlane.empty_cache()
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 20, 1 << 20))
        if os.getuid() == 0:
            os.setuid(65534)
        for pin in (pinlane.pin_memory, pinlane.pin_in_place):
            with pytest.raises(pinlane.OutOfPinnedMemoryError, match="2.0 MiB.*1.0 MiB.*ulimit -l"):
                pin(np.ones(2 << 20, np.uint8))
        assert pinlane.memory_stats().reserved_bytes == 0
        assert pinlane.is_pinned(pinlane.pin_memory(np.ones(9)))
    """)


def test_a_pool_at_its_limit_leaves_other_caches_alone(host):
    cached = address(block(2 * MIB))
    with pinlane.use_mem_pool(pinlane.MemPool("staging", "1MiB")):
        block(MIB // 2)
        kept = block(MIB)
        with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"MemPool 'staging' is 1\.0 MiB"):
            block(1)
    assert reserved() == 2 * MIB + kept.nbytes
    assert address(block(2 * MIB)) == cached


def test_scopes_nest_and_count(host):
    outer, inner = pinlane.MemPool(), pinlane.MemPool()
    assert outer.id != inner.id
    with pinlane.use_mem_pool(outer):
        with pinlane.use_mem_pool(inner), pinlane.use_mem_pool(inner):
            assert (outer.use_count(), inner.use_count()) == (2, 3)
            block(MIB)
        with pytest.raises(KeyError), pinlane.use_mem_pool(inner):
            raise KeyError
        block(2 * MIB)
    assert (outer.use_count(), inner.use_count()) == (1, 1)
    assert (size_of(outer), size_of(inner)) == (2 * MIB, MIB)


def test_a_scope_belongs_to_its_thread_or_task():
    pool = pinlane.MemPool()

    async def scoped():
        with pinlane.use_mem_pool(pool):
            await asyncio.sleep(0)
            return block(MIB)

    async def plain():
        return block(2 * MIB)

    async def both():
        return await asyncio.gather(scoped(), plain())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()  # started outside the scope, which a new thread may inherit
        with pinlane.use_mem_pool(pool):
            kept = [thread.submit(block, 3 * MIB).result()]
    kept += asyncio.run(both())
    assert size_of(pool) == MIB


@pytest.mark.parametrize("fake", [FakeFenced, FakeSyncOnly])
def test_blocks_outlive_their_pool_and_take_its_memory_with_them(fake):
    with using(fake) as hooks:
        with pinlane.use_mem_pool(pinlane.MemPool()):
            kept, dropped = pinlane.pin_memory(np.full(MIB, 7, np.uint8)), block(2 * MIB)
        del dropped
        assert reserved() == MIB
        assert (kept == 7).all()
        del kept
        assert reserved() == 0
        assert not hooks.live


def test_bad_arguments_of_pools_are_named():
    with pytest.raises(ValueError, match="limit of a MemPool"):
        pinlane.MemPool(limit="-1G")
    with pytest.raises(TypeError, match="limit="):
        pinlane.MemPool(1024)
    with pytest.raises(TypeError, match="MemPool"), pinlane.use_mem_pool("pool"):
        pass


@pytest.mark.parametrize("limit", [None, "unlimited"])
@pytest.mark.parametrize("nbytes", [2**50, 2**62, 2**64 + 4096, 2**200])
def test_an_absurd_size_is_refused_and_changes_no_statistic(host, limit, nbytes):
    pinlane.set_memory_limit(limit)
    before = pinlane.memory_stats()
    with pytest.raises(pinlane.OutOfPinnedMemoryError):
        pinlane.empty(nbytes, np.uint8)
    assert pinlane.memory_stats() == before


def test_a_refusal_does_not_ask_to_drop_memory_when_none_is_held(host):
    pinlane.set_memory_limit("1MiB")
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match=r"0 B is pinned\. Ask for less, or"):
        pinlane.empty(2 << 20, "u1")
