"""Conformance of the two hooks, and of registering."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pinlane.memory.lease import address_of
from pinlane.system.mappings import PAGE_BYTES, Mapping, bytes_at, grow_file, shared_file
from pinlane.system.sizes import MIB
from pinlane.testing.subject import Subject, pattern, require

SIZES = (64, PAGE_BYTES, 3 * PAGE_BYTES + 1, MIB)  # well within the usual memlock limit
IMPOSSIBLE_BYTES = 1 << 50


def allocation(subject: Subject) -> None:
    """Blocks are aligned, writable and separate."""
    for nbytes in SIZES * 2:
        ptr = address_of(subject.block(nbytes))
        require(ptr % 64 == 0, f"allocate({nbytes}) returned {ptr:#x}, which is not aligned to 64.")


def pinned_pointers(subject: Subject) -> None:
    """Every byte of a block is reported as pinned."""
    for nbytes in SIZES:
        _require_pinned(subject, subject.allocate(nbytes), nbytes, "allocate")


def ordinary_pointers(subject: Subject) -> None:
    """Memory next to a block is not reported as pinned."""
    before = Mapping(MIB)
    _ = subject.allocate(MIB)
    after = Mapping(MIB)
    for ptr in (before.address, after.address + MIB - 1):
        require(
            not subject.hooks.is_pinned_ptr(ptr),
            "is_pinned_ptr() is true of ordinary memory, which pin_memory() would then not pin.",
        )


def freeing(subject: Subject) -> None:
    """Freeing unpins that block and no other."""
    freed = subject.allocate(MIB)
    kept = subject.allocate(MIB)
    subject.free(freed)
    # A pool below the backend, such as torch's, may keep the block, and then it is still pinned.
    require(
        not subject.hooks.is_pinned_ptr(freed) or _is_mapped(freed),
        "is_pinned_ptr() is true of memory that free() has given back to the system.",
    )
    require(subject.hooks.is_pinned_ptr(kept), "free() of one block unpinned another.")


def out_of_memory(subject: Subject) -> None:
    """An impossible size raises MemoryError, and the backend works afterwards."""
    try:
        subject.allocate(IMPOSSIBLE_BYTES)
    except MemoryError:
        subject.block(PAGE_BYTES)  # pinlane empties its caches and tries again
        return
    except Exception as error:
        raise AssertionError(
            f"allocate() of 1 PiB must raise MemoryError; got {type(error).__name__}: {error}"
        ) from error
    raise AssertionError("allocate() of 1 PiB must raise MemoryError; it returned an address.")


def other_threads(subject: Subject) -> None:
    """One thread can use and free what another has allocated."""

    def use(ours: int) -> int:
        _require_pinned(subject, ours, MIB, "another thread's allocate")
        subject.free(ours)
        return subject.allocate(MIB)

    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(use, subject.allocate(MIB)).result()
    _require_pinned(subject, theirs, MIB, "another thread's allocate")


def registering(subject: Subject) -> None:
    """Registering works on a shared file, twice, and on an array that ends inside pages."""
    descriptor = shared_file()
    subject.callback(os.close, descriptor)
    grow_file(descriptor, MIB)
    parent, worker = (np.asarray(Mapping(MIB, descriptor)) for _ in range(2))
    hooks = subject.hooks
    values = pattern(MIB)
    for memory in (parent, parent, np.asarray(Mapping(MIB))[192:-320]):
        ptr = address_of(memory)
        nbytes = memory.nbytes
        memory[:] = values[:nbytes]
        hooks.register(ptr, nbytes)
        try:
            _require_pinned(subject, ptr, nbytes, "register")
            require((memory == values[:nbytes]).all(), "register() changed the memory's contents.")
            worker[:] = 0
            require(
                not parent.any(),
                "After register(), shared memory no longer shows what a worker writes into it.",
            )
        finally:
            hooks.unregister(ptr, nbytes)
        require(not hooks.is_pinned_ptr(ptr), "is_pinned_ptr() is still true after unregister().")


def _require_pinned(subject: Subject, ptr: int, nbytes: int, source: str) -> None:
    for offset in (0, nbytes // 2, nbytes - 1):
        require(
            subject.hooks.is_pinned_ptr(ptr + offset),
            f"is_pinned_ptr() is false of byte {offset} of the {nbytes} from {source}().",
        )


def _is_mapped(ptr: int) -> bool:
    """Whether the address can be read. The kernel tries it, so a bad one does not crash."""
    reader, writer = os.pipe()
    try:
        return bool(os.write(writer, bytes_at(ptr, 1).data))
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
