"""The doctor's live self-test: pin, copy, verify."""

import contextlib
import os
import time
from dataclasses import dataclass

import numpy as np

import pinlane
from pinlane.accelerator.hooks import AcceleratorHooks, Stream, SupportsRegister
from pinlane.memory.lease import Bytes, address_of
from pinlane.system.mappings import PAGE_BYTES, Mapping, grow_file, shared_file
from pinlane.system.sizes import MIB
from pinlane.transfers import links

HOST_BYTES = 2 * MIB  # fits the usual memlock limit
DEVICE_BYTES = 32 * MIB  # enough to hide what it costs to start a copy
ROUNDS = 5


@dataclass(frozen=True)
class SelfTest:
    """The outcome of pinning a buffer and, where there is a device, copying it there and back."""

    passed: bool
    nbytes: int = 0
    error: str | None = None
    pinned_gb_per_s: float | None = None
    pageable_gb_per_s: float | None = None
    """To the device. None where nothing was copied to one."""


def self_test(hooks: AcceleratorHooks) -> SelfTest:
    """Pin, copy and verify a buffer. An error becomes the result, and is not raised."""
    copies = can_copy(hooks)
    nbytes = DEVICE_BYTES if copies else HOST_BYTES
    # Unseeded, or what an earlier run left in memory could pass for a copy.
    source = np.random.default_rng().integers(0, 256, nbytes, np.uint8)
    try:
        pinned = pinlane.pin_memory(source)
        if not pinlane.is_pinned(pinned) or pinlane.is_pinned(source):
            return SelfTest(False, nbytes, "is_pinned() cannot tell pinned from ordinary memory.")
        back = pinlane.to_host(pinlane.to_device(pinned)) if copies else pinned
        if not np.array_equal(back, source):
            return SelfTest(False, nbytes, "The bytes that came back differ from those sent.")
        if not copies or (link := links.link_to(None)) is None:
            return SelfTest(True, nbytes)
        stream = link.current_stream()
        return SelfTest(True, nbytes, None, _gb_per_s(stream, pinned), _gb_per_s(stream, source))
    except Exception as error:
        return SelfTest(False, nbytes, describe(error))


def can_copy(hooks: AcceleratorHooks) -> bool:
    """Whether pinlane can copy arrays to this accelerator's devices."""
    return hooks.torch_device_type is not None or links.has_arrays(hooks)


def _gb_per_s(stream: Stream, source: Bytes) -> float:
    """Time uploads on the stream itself, since `to_device` would pin a pageable source first."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        memory = stream.upload(address_of(source), source.nbytes)
        stream.record().wait()
        seconds.append(time.perf_counter() - start)
        del memory
    return source.nbytes / min(seconds) / 1e9


def refusal_to_register(hooks: SupportsRegister) -> str | None:
    """Return the driver's reason for refusing to pin a loader's slot, or None."""
    descriptor = shared_file()
    try:
        grow_file(descriptor, PAGE_BYTES)
        slot = Mapping(PAGE_BYTES, descriptor)
        hooks.register(slot.address, slot.nbytes)
        hooks.unregister(slot.address, slot.nbytes)
    except MemoryError as error:
        # A matter of limits, unless the driver can still pin a page of its own.
        with contextlib.suppress(MemoryError):
            allocator = pinlane.current_accelerator().pinned_allocator()
            allocator.free(allocator.allocate(PAGE_BYTES), PAGE_BYTES)
            return describe(error)
    except Exception as error:
        return describe(error)
    finally:
        os.close(descriptor)
    return None


def describe(error: Exception) -> str:
    """Describe an error in one line."""
    ours = isinstance(error, pinlane.PinlaneError)
    return (str(error) if ours else f"{type(error).__name__}: {error}").partition("\n")[0]
