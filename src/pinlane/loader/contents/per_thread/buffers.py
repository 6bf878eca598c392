"""A dataset's arrays under threads: small and written ones are copied, and the rest are watched."""

import array
import ctypes
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

KINDS = (np.ndarray, torch.Tensor, bytearray, memoryview, array.array)
MOST_BYTES = 1 << 16
"""An array or a table that is larger is shared, unless the dataset's code writes to it."""
_PROBES = 512
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Buffer:
    """An array that the dataset holds, and the addresses that it spans."""

    value: Any
    path: str
    start: int
    end: int
    is_written: bool = False
    is_table: bool = False
    """Whether it has a row for each sample. The trainer may then update it while threads read."""

    @classmethod
    def of(cls, value: Any, path: str) -> "Buffer | None":
        """None for memory that worker processes would share too, or that cannot be written."""
        if isinstance(value, torch.Tensor):
            is_plain = value.is_cpu and value.layout is torch.strided and not value.is_nested
            is_weight = value.requires_grad or isinstance(value, torch.nn.Parameter)
            if (
                not is_plain
                or is_weight
                or value.is_quantized
                or value.is_shared()
                or not value.numel()
            ):
                return None
            last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
            start = value.data_ptr()
            return cls(value, path, start, start + (last + 1) * value.element_size())
        view = owner = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
        while (base := getattr(owner, "obj", getattr(owner, "base", None))) is not None:
            owner = base
        is_shared = isinstance(owner, torch.Tensor) and owner.is_shared()
        if is_shared or isinstance(owner, mmap.mmap | ctypes.Array | bytes):
            return None
        return (
            cls(value, path, *byte_bounds(view)) if view.size and not view.dtype.hasobject else None
        )

    def probe(self) -> Callable[[], bytes]:
        """Return a function that samples the items: the first ones, and some spread over all."""
        value = self.value
        if isinstance(value, torch.Tensor):
            tensor = value.detach().as_subclass(torch.Tensor)
            indices = torch.from_numpy(_places(tensor.numel()))
            flat = (
                tensor.view(_INTEGERS[tensor.element_size()])
                if tensor.element_size() <= 8
                else tensor
            )
            return lambda: flat.take(indices).numpy().tobytes()
        if isinstance(value, np.ndarray):
            places = _places(value.size)
            return lambda: np.asarray(value).flat[places].tobytes()
        # No view is kept, since a bytearray cannot grow while there is one.
        places = _places(len(value))
        return lambda: np.asarray(memoryview(value)).take(places, mode="clip").tobytes()


def _places(count: int) -> Any:
    spread = np.arange(_PROBES) * 0x9E3779B1 % count  # with no period that a layout could match
    return np.concatenate([np.arange(min(count, _PROBES)), spread, [count - 1]])


@dataclass
class Span:
    """Arrays that overlap. They are copied as one piece, so that the copies overlap alike."""

    buffers: list[Buffer]
    start: int
    end: int

    def is_copied(self) -> bool:
        if any(buffer.is_written for buffer in self.buffers):
            return True
        is_usual = all(type(buffer.value) in KINDS for buffer in self.buffers)
        return is_usual and self.end - self.start <= MOST_BYTES

    def snapshot(self) -> bytes:
        """Return the bytes. Call it at once: the arrays may move to other addresses later."""
        return ctypes.string_at(self.start, self.end - self.start)

    def views_of(self, snapshot: bytes) -> Iterator[tuple[Any, Any]]:
        """Yield each array with its copy."""
        memory = bytearray(snapshot)
        for buffer in self.buffers:
            yield buffer.value, _view_like(buffer.value, memory, buffer.start - self.start)


def spans(buffers: list[Buffer]) -> list[Span]:
    """Group arrays by the memory that they span."""
    found: list[Span] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.start):
        if found and buffer.start < found[-1].end:
            found[-1].buffers.append(buffer)
            found[-1].end = max(found[-1].end, buffer.end)
        else:
            found.append(Span([buffer], buffer.start, buffer.end))
    return found


def _view_like(value: Any, memory: bytearray, offset: int) -> Any:
    """An array of the same type and layout, whose lowest byte is at this offset."""
    if isinstance(value, torch.Tensor):
        count = (len(memory) - offset) // value.element_size()
        flat = torch.frombuffer(memory, dtype=value.dtype, count=count, offset=offset)
        return flat.as_strided(value.shape, value.stride()).as_subclass(type(value))
    if isinstance(value, np.ndarray):
        offset += value.ctypes.data - byte_bounds(value)[0]
        view = np.ndarray(value.shape, value.dtype, memory, offset, value.strides).view(type(value))
        view.flags.writeable = value.flags.writeable
        return view
    if isinstance(value, memoryview):
        return memoryview(memory)[offset : offset + value.nbytes].cast(value.format, value.shape)  # type: ignore[call-overload]
    return memory if isinstance(value, bytearray) else value[:]
