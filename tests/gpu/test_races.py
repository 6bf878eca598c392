"""A batch is dropped while its copy is held behind a long kernel."""

import pytest
import torch

import pinlane
from tests.gpu.support import Numbered, assert_intact, load

pytestmark = pytest.mark.gpu


def copy_late(batches, stream, long_kernel):
    moved, held = [], 0
    for batch in batches:
        with stream:
            long_kernel()
            moved.append([leaf.to(stream.device, non_blocking=True) for leaf in batch])
        copied = stream.record_event()
        del batch
        held += not copied.query()
    assert held, "no copy outlived its batch, so this proves nothing"
    return moved


def test_a_held_copy_does_see_a_later_write(device, long_kernel):
    """The control: were memory reused too early, the other tests would notice."""
    source, side = pinlane.pin_memory(torch.ones(1 << 20)), torch.Stream(device)
    for _ in range(2):  # a stream's first allocation or kernel may block
        source.fill_(1)
        with side:
            long_kernel(0.5)
            moved = source.to(device, non_blocking=True)
        source.fill_(2)
        torch.accelerator.synchronize()
    assert moved.cpu().unique().tolist() == [2]


@pytest.mark.parametrize("workers", [2, 0])
def test_a_dropped_batch_survives_a_side_streams_copy(device, long_kernel, workers):
    with load(num_workers=workers) as loader:
        moved = copy_late(loader, torch.Stream(device), long_kernel)
    assert_intact(moved)


def test_so_does_a_block_of_pin_memory(device, long_kernel):
    batches = map(pinlane.pin_memory, torch.utils.data.DataLoader(Numbered(), 4))
    assert_intact(copy_late(batches, torch.Stream(device), long_kernel))


def test_the_current_stream_fence_follows_the_stream_of_the_loop(device, long_kernel):
    main, side = torch.accelerator.current_stream(), torch.Stream(device)
    torch.accelerator.set_stream(side)
    try:
        with load(fence="current_stream") as loader:
            moved = copy_late(loader, side, long_kernel)
    finally:
        torch.accelerator.set_stream(main)
    assert_intact(moved)


def test_device_batches_are_whole_when_a_busy_stream_reads_and_drops_them(device, long_kernel):
    kept = []
    with load(device=device) as loader:
        for batch in loader:
            long_kernel()
            kept.append([leaf.clone() for leaf in batch])
    assert_intact(kept)
