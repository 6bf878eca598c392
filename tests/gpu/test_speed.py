"""Figures for a person to read. What is asserted is only that the data arrive."""

import time

import pytest
import torch

import pinlane
from pinlane.cli.doctor.trial import can_copy, self_test

pytestmark = pytest.mark.gpu

BATCH_SIZE, BATCHES, EPOCHS = 32, 40, 3


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self._images = torch.randint(256, (61, 3, 224, 224), dtype=torch.uint8)

    def __len__(self):
        return BATCH_SIZE * BATCHES

    def __getitem__(self, index):
        return self._images[index % len(self._images)], index


def test_bandwidth(hooks):
    if not can_copy(hooks):
        pytest.skip(f"the installed torch does not drive {hooks.name}")
    result = self_test(hooks)
    assert result.passed, result.error
    print(
        f"\nTo the device: {result.pinned_gb_per_s:.1f} GB/s pinned, "
        f"{result.pageable_gb_per_s:.1f} GB/s pageable"
    )


def run(loader, device):
    """Batches per second in the best epoch, and each batch's sums as the device saw them."""
    seconds = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        for batch in loader:
            for leaf in batch:
                leaf.to(device, non_blocking=True)
        torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    sums = [leaf.to(device, non_blocking=True).sum() for batch in loader for leaf in batch]
    return BATCHES / min(seconds), [total.cpu().item() for total in sums]


def test_the_loader_against_torchs(device):
    data = Images()
    options = {"batch_size": BATCH_SIZE, "num_workers": 2, "persistent_workers": True}
    theirs = torch.utils.data.DataLoader(data, pin_memory=device.type != "mps", **options)
    torch_speed, expected = run(theirs, device)
    del theirs  # ends its workers
    print(f"\ntorch: {torch_speed:.0f} batches/s")
    for name, extra in {"pin_memory=True": {}, "device=": {"device": device}}.items():
        with pinlane.DataLoader(data, pin_memory=True, **options, **extra) as loader:
            speed, sums = run(loader, device)
        print(f"pinlane, {name}: {speed:.0f} batches/s, {speed / torch_speed:.1f}x")
        assert sums == expected
