"""CUDA autocast blocks on a machine without CUDA, where torch would switch them off."""

import inspect
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Literal

import torch

from pinlane.compute.fake.mode import FakeDeviceError
from pinlane.compute.fake.redirect import Function
from pinlane.system import torch_private

Treatment = Literal["keep", "refuse", "on_cpu"]


class _AutocastState(threading.local):
    """Per-thread state: how CUDA autocast blocks are treated."""

    treatment: Treatment = "keep"


_thread = _AutocastState()
_made_in_a_block: weakref.WeakSet[torch.autocast] = weakref.WeakSet()


@contextmanager
def cuda_autocast(treatment: Treatment) -> Iterator[None]:
    """Choose whether CUDA autocast stays on, is an error, or becomes the CPU's autocast."""
    outer = _thread.treatment
    _thread.treatment = treatment
    try:
        yield
    finally:
        _thread.treatment = outer


def initialize(
    original: Function,
    block: torch.autocast,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """`torch.autocast.__init__`, without asking whether this machine has CUDA."""
    if device_type != "cuda":
        original(block, device_type, dtype, enabled, cache_enabled)
        return
    if _thread.treatment == "on_cpu":
        original(block, "cpu", dtype or torch.get_autocast_dtype("cuda"), enabled, cache_enabled)
        return
    if enabled and _thread.treatment == "refuse":
        raise FakeDeviceError(
            "The model has a CUDA autocast block, which a trace on the CPU cannot follow, and "
            "tracing on the fake device failed (see above). Export on a machine with CUDA, or "
            "cast the tensors yourself."
        )
    original(block, device_type, dtype, False, cache_enabled)
    torch_private.set_autocast_block_enabled(block, enabled)
    _made_in_a_block.add(block)


def check_entry(block: torch.autocast, caller: FrameType) -> None:
    """Refuse to export a block that torch may have switched off when it was made."""
    doubtful = (
        block.device == "cuda"
        and block not in _made_in_a_block
        and not torch.cuda.is_available()
        and torch.compiler.is_exporting()
    )
    if doubtful and not _is_decorator_that_disables(caller):
        raise FakeDeviceError(
            "The model uses a CUDA autocast object that was made before the export, such as a "
            "decorator. Without CUDA, torch has switched it off, and the program would keep it "
            'off. Write `with torch.autocast("cuda", ...):` inside the method instead.'
        )


def _is_decorator_that_disables(caller: FrameType) -> bool:
    """Whether `caller` is torch's wrapper of a function whose decorator says `enabled=False`.

    Only the source can tell: the object does not remember who switched it off.
    """
    if caller.f_code.co_name == "__enter__" and caller.f_back:  # of torch.cuda.amp.autocast
        caller = caller.f_back
    try:
        decorators = re.split(r"\bdef ", inspect.getsource(caller.f_locals["func"]))[0]
    except (OSError, TypeError, KeyError):
        return False
    return bool(re.search(r"autocast\([^@]*enabled\s*=\s*False", decorators))
