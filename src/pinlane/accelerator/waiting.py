"""Waiting for a device from another thread, which is how a wait gets a time limit."""

import _thread
import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context

from pinlane.accelerator.hooks import Fence

_STAY = nullcontext()


def wait_on_thread(fence: Fence, seconds: float) -> _thread.LockType | None:
    """Wait for a fence for at most `seconds`. Ctrl-C can interrupt the wait.

    `Fence.wait` has no timeout, and some devices make no progress while they are only polled, so
    a short-lived thread does the waiting.

    Returns:
        None if the fence has passed. Otherwise a lock that stays locked until that thread ends.
    """
    waiting = _thread.allocate_lock()
    errors: list[BaseException] = []

    def wait() -> None:
        try:
            fence.wait()
        except BaseException as error:
            errors.append(error)
        waiting.release()

    waiting.acquire()
    _thread.start_new_thread(copy_context().run, (wait,))
    passed = waiting.acquire(timeout=seconds)
    if errors:
        raise errors.pop()
    return None if passed else waiting


def on_torch_device(index: int | None) -> AbstractContextManager[None]:
    """Make a device torch's current one inside a `with` block. None changes nothing.

    Every new thread starts on device 0, and almost any call into torch's runtime creates a context
    on the current device. That would cost each rank memory on another rank's GPU.
    """
    if index is None:
        return _STAY
    accelerator = sys.modules["torch"].accelerator
    return _STAY if accelerator.current_device_index() == index else accelerator.device_index(index)
