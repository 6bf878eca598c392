"""Unpinned sources go through a few reused blocks."""

import numpy as np
import pytest
import torch

import pinlane
from pinlane.transfers import in_flight, staging
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig
MIB = 1 << 20


def model(*sizes):
    return [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]


@pytest.mark.parametrize("sizes", [[9 * MIB + 3], [MIB] * 9, [7, 3 * MIB, 0, 70_001, 5 * MIB]])
@pytest.mark.parametrize("in_pool", [False, True])
def test_a_source_larger_than_the_limit_arrives(rig, sizes, in_pool):
    source, pool = model(*sizes), pinlane.MemPool(limit="4MiB" if in_pool else None)
    expected = [tensor.clone() for tensor in source]
    pinlane.set_memory_limit(None if in_pool else "4MiB")
    with pinlane.use_mem_pool(pool):
        moved = pinlane.to_device(source)
    for tensor in source:
        tensor.zero_()
    assert 0 < pool.stats().peak_reserved_bytes <= 4 * MIB
    pinlane.set_memory_limit(None)
    assert_same(pinlane.to_host(moved), expected)


def test_blocks_are_reused_and_filled_while_others_are_under_way(sim, monkeypatch):
    monkeypatch.setattr(staging, "BLOCK_BYTES", MIB)
    pack, seen = staging._pack, []

    def watched(bundle, start, end, address):
        seen.append((address, len(in_flight.transfers())))
        pack(bundle, start, end, address)

    monkeypatch.setattr(staging, "_pack", watched)
    source = model(12 * MIB)
    assert_same(pinlane.to_host(pinlane.to_device(source)), source)
    assert len({address for address, _ in seen}) == staging.BLOCKS
    assert [under_way for _, under_way in seen] == [0, 1, 2] + [3] * 9


def test_blocks_shrink_when_other_memory_takes_most_of_the_limit(sim):
    pinlane.set_memory_limit("32MiB")
    held, source = pinlane.empty(31 * MIB, np.uint8), model(6 * MIB)
    moved = pinlane.to_device(source)
    del held
    assert_same(pinlane.to_host(moved), source)
