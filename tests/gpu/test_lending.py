"""Slots are really lent, and memory that we register reaches the device intact."""

import mmap

import pytest
import torch

import pinlane
from pinlane.hooks import SupportsFences, SupportsRegister
from tests.gpu.support import BATCHES, assert_intact, load

pytestmark = pytest.mark.gpu


def lies_in_a_pinned_slot(tensor):
    return any(
        segment["kind"] == "slots"
        and 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
        for segment in pinlane.snapshot()["segments"]
    )


@pytest.mark.parametrize("fence", ["all_streams", "current_stream"])
def test_slots_are_lent_wherever_the_backend_can(hooks, device, note_lent_slots, fence):
    """A driver that refuses our shared memory fails here. The other tests would pass on copies."""
    can_fence = fence == "current_stream" or isinstance(hooks, SupportsFences)
    lends = can_fence and isinstance(hooks, SupportsRegister)
    moved, lent = [], []
    with load(fence=fence) as loader:
        for batch in loader:
            lent.append(lies_in_a_pinned_slot(batch[0]))
            moved.append([leaf.to(device, non_blocking=True) for leaf in batch])
            torch.accelerator.synchronize()  # a device that is behind makes the loader copy
        route = loader.stats().route
    print(f"\nfence={fence!r}: {route}")
    assert route.startswith("lent" if lends else "copied"), route
    assert lent == [lends] * BATCHES
    assert_intact(moved)
    if lends:
        note_lent_slots()


class Varied(torch.utils.data.Dataset):
    """Whole batches from 64 KiB to 4 MiB, each filled with its own number."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((16_384 * (1 + index * 37 % 64),), float(index))


@pytest.mark.parametrize("option", ["default", "fence", "device"])
def test_varied_sizes_arrive_intact_and_stop_unregistering(
    hooks, device, long_kernel, monkeypatch, option
):
    unregistered = []
    if unregister := getattr(hooks, "unregister", None):
        monkeypatch.setattr(
            hooks, "unregister", lambda *where: (unregistered.append(where), unregister(*where))
        )
    options = {"default": {}, "fence": {"fence": "current_stream"}, "device": {"device": device}}
    dataset, moved = Varied(), []
    with pinlane.DataLoader(
        dataset, None, num_workers=2, pin_memory=True, persistent_workers=True, **options[option]
    ) as loader:
        for _ in range(3):  # the first two epochs let the slots grow
            moved.clear()
            for number, batch in enumerate(loader):
                if number == 0:
                    unregistered.clear()
                if number % 50 == 0:
                    long_kernel(0.02)
                moved.append(batch.to(device, non_blocking=True))
                while_loading = len(unregistered)
    torch.accelerator.synchronize()
    assert [n for n, got in enumerate(moved) if not torch.equal(got.cpu(), dataset[n])] == []
    assert len(moved) == len(dataset)
    assert while_loading <= 1


@pytest.mark.parametrize("kind", ["private", "shared", "neighbours"])
def test_memory_pinned_in_place_is_copied_intact(hooks, device, long_kernel, kind):
    if kind == "neighbours":  # small tensors that share pages, and so a registration
        tensors = [torch.rand(100 + n) for n in range(50)]
    elif kind == "shared":
        tensors = [torch.rand(1 << 20).share_memory_()]
    else:
        tensors = [torch.rand(1 << 20)]
    addresses, expected = [t.data_ptr() for t in tensors], [t.clone() for t in tensors]
    if not isinstance(hooks, SupportsRegister):
        with pytest.raises(pinlane.AcceleratorUnavailableError):
            pinlane.pin_in_place(tensors)
        return
    pinlane.pin_in_place(tensors)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert pinlane.is_pinned(tensors)
    assert device.type != "cuda" or all(tensor.is_pinned() for tensor in tensors)
    long_kernel()
    moved = [tensor.to(device, non_blocking=True) for tensor in tensors]
    pinlane.unpin(tensors)  # waits for the copies, so the sources may be overwritten
    assert not any(map(pinlane.is_pinned, tensors))
    for tensor in tensors:
        tensor.zero_()
    torch.accelerator.synchronize()
    torch.testing.assert_close([tensor.cpu() for tensor in moved], expected, rtol=0, atol=0)


def test_a_read_only_mapping_is_pinned_or_refused_with_advice(hooks, device, tmp_path):
    """Which of the two happens, and with what code, is the driver's choice. It is printed."""
    (tmp_path / "file").write_bytes(bytes(1 << 20))
    with (
        open(tmp_path / "file", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        try:
            pinlane.pin_in_place(mapped)
        except pinlane.PinlaneError as error:
            outcome = str(error)
        else:
            outcome = "pinned"
            pinlane.unpin(mapped)
    print(f"\nA read-only mapping: {outcome}")
    assert outcome == "pinned" or "pin_memory" in outcome or "NOT_SUPPORTED" in outcome
    assert torch.ones(8).to(device).sum().item() == 8, "no error is left for torch to find"
