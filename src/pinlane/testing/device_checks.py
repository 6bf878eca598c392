"""Conformance of fences, copies and device facts."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pinlane.accelerator.facts import DeviceInfo, ProcessList
from pinlane.accelerator.hooks import DeviceView, Fence, SupportsCopies
from pinlane.errors import AcceleratorUnavailableError
from pinlane.memory.lease import Bytes, address_of
from pinlane.system.sizes import MIB
from pinlane.testing.subject import StartCopy, Subject, pattern, require


def fences(subject: Subject) -> None:
    """A device-wide fence covers copies on every stream."""
    _check_fence(subject, subject.hooks.record_fence, "record_fence()", (False, True))


def stream_fences(subject: Subject) -> None:
    """A stream fence covers copies on the current stream."""
    _check_fence(subject, subject.hooks.record_stream_fence, "record_stream_fence()", (False,))


def synchronizing(subject: Subject) -> None:
    """`synchronize` waits for copies on every stream."""

    def wait() -> None:
        subject.wait(subject.hooks.synchronize, "synchronize()")

    wait()
    for side_stream in (False, True):
        _race(subject, wait, "synchronize() returned", side_stream)


def _check_fence(
    subject: Subject, record: Callable[[], Fence], call: str, streams: tuple[bool, ...]
) -> None:
    """Race the fences that `record` makes against copies, through `wait` and through `done`."""

    def wait() -> None:
        fence = record()
        subject.wait(fence.wait, f"wait() on the fence of {call}")
        require(fence.done(), f"The fence of {call} is not done() after its wait().")

    def ask() -> None:
        if not (fence := record()).done():
            subject.wait(fence.wait, f"wait() on the fence of {call}")

    wait()
    for side_stream in streams:
        _race(subject, wait, f"wait() on the fence of {call} returned", side_stream)
        _race(subject, ask, f"The fence of {call} was done()", side_stream)


def _race(subject: Subject, wait: Callable[[], None], event: str, side_stream: bool) -> None:
    """Do as the allocator does: once the wait is over, write into the source of a copy."""
    if (start_copy := subject.start_copy or _own_copies(subject)) is None:
        return
    source = subject.block(MIB)
    values = pattern(MIB)
    source[:] = values
    subject.keep.append(received := start_copy(source, side_stream))
    wait()
    source[:] = 0
    require(
        np.array_equal(received(), values),
        f"{event} while a copy on {'a side' if side_stream else 'the current'} stream still read "
        "its source. Reusing memory behind it corrupts data.",
    )
    subject.free(address_of(source))


def _own_copies(subject: Subject) -> StartCopy | None:
    """A `start_copy` made from the backend's own streams, if it has them."""

    def start(source: Bytes, side_stream: bool) -> Callable[[], Bytes]:
        stream = hooks.new_stream() if side_stream else hooks.current_stream()
        memory = stream.upload(address_of(source), source.nbytes)
        return lambda: _download(subject, stream, memory, 0, source.nbytes)

    hooks = subject.hooks
    return start if isinstance(hooks, SupportsCopies) else None


def _upload(subject: Subject, stream: Any, source: Bytes) -> Any:
    source[:] = pattern(source.nbytes)
    memory = stream.upload(address_of(source), source.nbytes)
    subject.keep += source, memory
    return memory


def _download(subject: Subject, stream: Any, memory: Any, offset: int, nbytes: int) -> Bytes:
    target = subject.block(nbytes)
    stream.download(memory, offset, address_of(target), nbytes)
    subject.wait(stream.record().wait, "wait() on the fence of a stream's record()")
    values = target.copy()
    subject.free(address_of(target))
    return values


def copies(subject: Subject) -> None:
    """Bytes come back from the device as they went, from any offset."""
    stream = subject.hooks.current_stream()
    for kind, source in (("pinned", subject.block(MIB)), ("ordinary", np.empty(MIB, np.uint8))):
        memory = _upload(subject, stream, source)
        for offset in (0, 4099):
            require(
                (_download(subject, stream, memory, offset, MIB - offset) == source[offset:]).all(),
                f"upload() of {kind} memory, download() from offset {offset} and a wait for "
                "record() gave other bytes back.",
            )
    if hasattr(stream, "upload_into"):
        subject.keep.append(memory := stream.allocate(2 * MIB))
        stream.upload_into(memory, 4099, address_of(source), MIB)
        require(
            (_download(subject, stream, memory, 4099, MIB) == source).all(),
            "upload_into() and download() at the same offset gave other bytes back.",
        )


def stream_order(subject: Subject) -> None:
    """`wait_for` orders one stream behind another."""
    first = subject.hooks.new_stream()
    second = subject.hooks.current_stream()
    memory = _upload(subject, first, source := subject.block(MIB))
    second.wait_for(first.record())
    require(
        (_download(subject, second, memory, 0, MIB) == source).all(),
        "A download() overtook the upload() of another stream, in spite of wait_for().",
    )


def arrays(subject: Subject) -> None:
    """`view_of` undoes `array_of`."""
    hooks = subject.hooks
    stream = subject.hooks.current_stream()
    source = subject.block(4096)
    view = DeviceView(_upload(subject, stream, source), 64, np.dtype(np.float32), (3, 5), (4, 32))
    array = hooks.array_of(view, stream)
    weakref.ref(array)
    found = hooks.view_of(array)
    require(
        found is not None
        and found[0].memory is view.memory
        and replace(found[0], memory=None) == replace(view, memory=None),
        f"view_of(array_of(view)) must give the same view, of the same object: {view} came back "
        f"as {found}.",
    )
    require(hooks.view_of(source) is None, "view_of() must return None for a NumPy array.")


def graph_capture(subject: Subject) -> None:
    """No capture is reported while there is none."""
    require(
        not subject.hooks.is_capturing(),
        "is_capturing() is true outside a capture, so no memory would ever be reused.",
    )


def device_facts(subject: Subject) -> None:
    """The current device's facts are well formed. Another device may be another rank's."""
    hooks = subject.hooks
    require(hooks.device_count() > 0, "device_count() must be at least 1.")
    for call, kind in (("device_info", DeviceInfo), ("list_processes", ProcessList)):
        answer = getattr(hooks, call)(None)
        require(isinstance(answer, kind), f"{call}() must return a {kind.__name__}; got {answer!r}")
    with contextlib.suppress(AcceleratorUnavailableError):
        free, total = hooks.mem_get_info(None)
        require(0 <= free <= total, f"mem_get_info() must be (free, total); got {(free, total)}.")
