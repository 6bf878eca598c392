"""torch's own copies. Run by test_switch.py, in a process whose torch has the fake device."""

import pytest
import torch

import pinlane
from pinlane import RaceError
from tests.backends.rigs import choice

rig = choice.rig

DEVICE = "lazydev"

UPLOADS = {
    "to": lambda x: x.to(DEVICE, non_blocking=True),
    "to another dtype": lambda x: x.to(DEVICE, torch.float64, non_blocking=True),
    "to a tensor": lambda x: x.to(torch.empty(1, device=DEVICE), non_blocking=True),
    "copy_": lambda x: torch.empty(16, device=DEVICE)[8:].copy_(x, non_blocking=True),
}


def pinned():
    return torch.arange(8.0).pin_memory()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("how", UPLOADS)
def test_a_write_during_torchs_upload_is_a_race_until_torchs_own_wait(rig, how, inference):
    with pinlane.sanitize(), torch.inference_mode(inference):
        source = pinned()
        moved = UPLOADS[how](source)
        pinlane.wait(source)
        with pytest.raises(RaceError, match=r"(?s)still reading.*knows only pinlane's own"):
            source.zero_()
        torch.accelerator.current_stream().record_event().synchronize()
        source.zero_()
    assert moved.cpu().tolist() == list(range(8))


def test_a_read_during_torchs_download_is_a_race(rig):
    moved = torch.ones(8).to(DEVICE)
    with pinlane.sanitize():
        back = moved.to("cpu", non_blocking=True)
        with pytest.raises(RaceError, match="still filling"):
            back.tolist()
        moved.cpu()
        assert back.tolist() == [1] * 8


def test_a_write_through_numpy_is_found_after_the_copy_has_ended(rig):
    source = pinned()
    with pinlane.sanitize():
        moved = source.to(DEVICE, non_blocking=True)
        source.numpy()[0] = 5
        torch.accelerator.synchronize()
        with pytest.raises(RaceError, match="checksum"):
            moved.cpu()


def test_unordered_streams_are_a_race(rig):
    buffer, side = pinned(), torch.Stream()
    moved = torch.ones(8).to(DEVICE)
    with pinlane.sanitize():
        with side:
            buffer.copy_(moved, non_blocking=True)
        buffer.to(DEVICE, non_blocking=True)
        with pytest.raises(RaceError, match="Unordered"):
            pinlane.synchronize()


def test_one_stream_may_read_and_refill_a_buffer(rig):
    buffer, ones = pinned(), torch.ones(8).to(DEVICE)
    with pinlane.sanitize():
        before = buffer.to(DEVICE, non_blocking=True)
        buffer.copy_(ones, non_blocking=True)
        after = buffer.to(DEVICE, non_blocking=True)
        buffer.copy_(before, non_blocking=True)
        pinlane.synchronize()
    assert (buffer.tolist(), after.cpu().tolist()) == (list(range(8)), [1] * 8)


def test_copies_that_end_on_return_are_not_watched(rig):
    unpinned, strided, blocking = torch.ones(8), pinned()[::2], pinned()
    with pinlane.sanitize():
        moved = [
            x.to(DEVICE, non_blocking=x is not blocking) for x in (unpinned, strided, blocking)
        ]
        for source in (unpinned, strided, blocking):
            source.zero_()
    assert all(tensor.cpu().any() for tensor in moved)


def test_work_on_the_device_may_change_an_uploaded_batch(rig):
    data = torch.utils.data.TensorDataset(torch.arange(64.0))
    with pinlane.sanitize(), pinlane.DataLoader(data, 8, num_workers=2, device=DEVICE) as loader:
        assert sum(x.mul_(2).sum().item() for (x,) in loader) == 63 * 64


def test_a_loop_of_torchs_own_copies_raises_no_alarm(rig):
    data, total = torch.utils.data.TensorDataset(torch.arange(64.0)), 0
    with pinlane.sanitize(), pinlane.DataLoader(data, 8, num_workers=2, pin_memory=True) as loader:
        for moved in [x.to(DEVICE, non_blocking=True) for (x,) in loader]:
            total += moved.sum().item()
    assert total == 63 * 32
