"""Work that involves other contexts. The hardware tests and their stand-ins share it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import pinlane


@contextmanager
def another_context(api):
    """Make a CUDA context other than the primary one current, as `pycuda.autoinit` does."""
    from cuda.bindings import __version__ as version

    device = api.cuDeviceGet(0)[1]
    arguments = (0, device) if version.startswith("12.") else (None, 0, device)
    status, context = api.cuCtxCreate(*arguments)
    assert not status
    try:
        yield
    finally:
        api.cuCtxDestroy(context)


def work_on_device_one(sets_device):
    """Load and wait in each way that uses a thread. Without `sets_device`, only name the device."""
    import torch

    device = torch.device(torch.accelerator.current_accelerator().type, 1)
    if sets_device:
        torch.accelerator.set_device_index(1)
    data = torch.utils.data.TensorDataset(torch.ones(40, 1 << 16))
    with pinlane.DataLoader(data, 2, num_workers=2, device=device) as loader:
        assert sum(1 for _ in loader) == 20
    with pinlane.DataLoader(data, 2, num_workers=2, pin_memory=True, collate_fn=_stack) as loader:
        assert sum(1 for _ in loader) == 20
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pinlane.wait, pinlane.to_device(torch.ones(1 << 20), device)).result()
        thread.submit(pinlane.synchronize).result()


def _stack(samples):
    return np.stack([sample.numpy() for (sample,) in samples])
