"""`fake_device`: torch's fake tensors, with what a machine without the device needs on top."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pinlane.compute.fake.mode import FakeDeviceMode
from pinlane.compute.fake.patches import patched
from pinlane.compute.fake.redirect import parse_device
from pinlane.system import torch_private


@contextmanager
def fake_device(device: torch.device | str) -> Iterator[torch.device]:
    """Let this thread use `device` ("cuda", "xpu" or "mps") whether or not the machine has it.

    Tensors made in the block have shapes, dtypes and devices, but no values. A call that needs
    autograd on the device raises. Modules moved in the block get their real weights back when it
    ends. Yields the device, with its index.
    """
    target = parse_device(device)
    mode = FakeDeviceMode(target)
    # An inner block shares the outer one's fake mode, or their tensors could not meet.
    with torch_private.unset_fake_temporarily() as outer:
        fake_tensors = outer or torch_private.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=ShapeEnv()
        )
    try:
        with patched(target), fake_tensors, mode:
            yield target
    finally:
        mode.freeze()
