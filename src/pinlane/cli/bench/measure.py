"""Consume a loader's batches as a trainer would, time that, and fingerprint what arrived."""

import ctypes
import dataclasses
import hashlib
import mmap
import time
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pinlane.errors import PinlaneError

WATCH_INTERVAL_S = 0.05
# One ctypes type serves every length; making a type per length would cost more than the reads.
_Memory = ctypes.c_char * 2**40
_SCALARS = (str, bytes, int, float, complex, type(None), np.generic)


@dataclasses.dataclass(frozen=True)
class Speed:
    """One timed window. `cpu_ms` is per batch, and counts every thread of this process."""

    batches_per_s: float
    cpu_ms: float
    consumed: int  # warm-up included


def _children(node: Any) -> Iterable[Any]:
    """The values directly inside a container or an object."""
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, Mapping):
        return node.values()
    if dataclasses.is_dataclass(node):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return () if callable(node) else getattr(node, "__dict__", {}).values()


def tensors(batch: Any) -> list[torch.Tensor]:
    """Every tensor in a nest of sequences, mappings and objects."""
    found = []
    pending = [batch]
    seen = set()
    for node in pending:
        if type(node) is str:
            continue
        if isinstance(node, torch.Tensor):
            found.append(node)
        elif not isinstance(node, _SCALARS) and id(node) not in seen:
            seen.add(id(node))
            pending.extend(_children(node))
    return found


def touch(batch: Any) -> None:
    """Read a byte from every page, so that memory which is mapped lazily is paid for."""
    for tensor in tensors(batch):
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_cpu:
            continue
        if not tensor.is_contiguous():
            tensor.sum()
        elif (nbytes := tensor.nbytes) and (address := tensor.data_ptr()):
            memory = _Memory.from_address(address)
            memory[0 : nbytes : mmap.PAGESIZE], memory[nbytes - 1]


def _contents(node: Any) -> list[Any]:
    """Return the parts that decide whether two nodes are equal: child nodes, or scalars."""
    if isinstance(node, torch.Tensor):
        tensor = node.detach().cpu()
        if tensor.is_nested:
            return list(tensor.unbind())
        head = f"{tensor.dtype} {tensor.shape} {tensor.layout}"
        if tensor.layout is not torch.strided:
            entries = tensor.to_sparse_coo().coalesce()
            return [head, entries.indices(), entries.values()]
        packed = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        return [head, packed.view(torch.uint8).numpy().tobytes()]
    if isinstance(node, np.ndarray):
        values = node.tolist() if node.dtype.hasobject else node.tobytes()
        return [f"{node.dtype} {node.shape}", values]
    if isinstance(node, list | tuple):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, type | types.FunctionType | types.BuiltinFunctionType):
        return [node.__qualname__]
    # What pickle would keep: this reaches slots, and state held in C such as an image's pixels.
    reduced = node.__reduce_ex__(4)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def digest(batch: Any) -> str:
    """A fingerprint of a batch's structure, types, shapes and bytes."""
    state = hashlib.sha256()
    pending: list[tuple[Any, tuple[int, ...]]] = [(batch, ())]
    for node, parents in pending:
        state.update(type(node).__qualname__.encode())
        if isinstance(node, _SCALARS):
            state.update(node if isinstance(node, bytes) else repr(node).encode())
        elif id(node) not in parents:
            contents = _contents(node)
            state.update(str(len(contents)).encode())
            pending.extend((part, (*parents, id(node))) for part in contents)
    return state.hexdigest()


def epochs(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """The loader's batches, epoch after epoch."""
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise PinlaneError("The dataset gave no batch. Pass one that has samples.")


def time_batches(
    batches: Iterator[Any], seconds: float, workers: int, watch: Callable[[Any], None] | None = None
) -> Speed:
    """Warm up, then consume batches for about `seconds`, showing one to `watch` now and then.

    Workers tend to finish together, so both ends of the window fall on a whole turn of them.
    The warm-up outlasts the prefetch queue, so the window starts with nothing in hand.
    """
    turn = max(workers, 1)

    def consume(at_least: int, duration: float) -> int:
        count = 0
        start = watched = now = time.perf_counter()
        while count < at_least or now - start < duration or count % turn:
            # As in a `for` loop, one batch stays alive until the next has arrived.
            held[0] = next(batches)
            touch(held[0])
            count += 1
            now = time.perf_counter()
            if watch and now - watched > WATCH_INTERVAL_S:
                watch(held[0])
                watched = now
        return count

    held = [None]
    warm = consume(3 * turn + 2, seconds / 5)
    wall = time.perf_counter()
    cpu = time.process_time()
    count = consume(3 * turn, seconds)
    wall = time.perf_counter() - wall
    cpu = time.process_time() - cpu
    if watch:
        watch(held[0])
    return Speed(count / wall, 1e3 * cpu / count, warm + count)
