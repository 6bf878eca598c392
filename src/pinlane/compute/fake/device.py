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
    ends.

    Args:
        device: The device to fake, with or without an index.

    Returns:
        A context manager that yields the device, with its index.

    Raises:
        ValueError: `device` is of another type.
        PinlaneError: A call in the block needs autograd on the device.

    Example:
        >>> with fake_device("cuda"), torch.no_grad():
        ...     shape = model.to("cuda")(torch.ones(2, 3, device="cuda")).shape
    """
    with faked(parse_device(device), warns_of_fake_weights=True) as target:
        yield target


@contextmanager
def faked(target: torch.device, warns_of_fake_weights: bool = False) -> Iterator[torch.device]:
    """`fake_device`, also for `export_for`, which puts real weights into its programs."""
    mode = FakeDeviceMode(target)
    # An inner block shares the outer one's fake mode, or their tensors could not meet.
    with torch_private.unset_fake_temporarily() as outer:
        fake_tensors = outer or torch_private.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=ShapeEnv()
        )
    try:
        with patched(target, warns_of_fake_weights), fake_tensors, mode:
            yield target
    finally:
        mode.freeze()
