"""What the hardware tests share: a dataset whose batches can be told apart, and a long kernel."""

import math
import os
import time

import torch

import pinlane

NAMED = os.environ.get("PINLANE_ACCELERATOR")  # read now: every test starts without it
VENDORS = ("cuda", "rocm", "xpu", "mps")
BATCHES = 24


class Numbered(torch.utils.data.Dataset):
    """Batch n is an image of 4 MiB, which a loader lends, and a label, which it copies; all n."""

    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        number = index // 4 + 1
        return torch.full((1 << 18,), float(number)), number


def load(**options):
    return pinlane.DataLoader(Numbered(), 4, **{"num_workers": 2, "pin_memory": True} | options)


def assert_intact(batches):
    """Of batches on the device, once their copies have finished."""
    torch.accelerator.synchronize()
    seen = [[leaf.cpu().unique().tolist() for leaf in batch] for batch in batches]
    assert seen == [[[n], [n]] for n in range(1, BATCHES + 1)]


class LongKernel:
    """Keeps the current stream busy. Matrix products are the one kernel that every vendor has."""

    def __init__(self, device):
        # Few large products: a launch blocks the host once about a thousand are queued.
        for size in (256, 512, 1024, 2048, 4096, 8192):
            self._factor = torch.zeros(size, size).to(device)
            self._product = torch.empty_like(self._factor)
            self._seconds = min(self._time() for _ in range(3))
            if self._seconds > 0.005:
                break

    def __call__(self, seconds=0.1):
        self._launch(math.ceil(seconds / self._seconds))

    def _launch(self, count):
        for _ in range(count):
            torch.mm(self._factor, self._factor, out=self._product)

    def _time(self):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        self._launch(1)
        torch.accelerator.synchronize()
        return time.perf_counter() - start
