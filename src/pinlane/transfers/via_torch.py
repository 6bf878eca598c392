"""Copies to and from the devices that torch drives, through torch's own streams and events."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from pinlane.accelerator import devices
from pinlane.accelerator.fences import PASSED, EventPool
from pinlane.accelerator.hooks import AcceleratorHooks, Fence
from pinlane.arrays import leaves, tensor_parts, tensors
from pinlane.arrays.layout import Contents, Extent, Form, Member
from pinlane.arrays.nests import Reduction
from pinlane.errors import AcceleratorUnavailableError
from pinlane.pinning import placing
from pinlane.pinning.pin import pin_for
from pinlane.system import torch_private
from pinlane.system.mappings import bytes_at
from pinlane.transfers import in_flight, links
from pinlane.transfers.in_flight import Copy, Piece

_events = EventPool()


@dataclass(frozen=True)
class TorchStream:
    """When torch leaves a stream or destroys an event of another device, it sets the current device
    again, which makes a context there: on GPU 0, for a rank that has only named its own. So all is
    done inside `device_index`, which makes none, and events are recorded again, never destroyed.
    """

    device: torch.device
    stream: Any
    """None on a device without events, where every copy blocks."""

    def upload(self, ptr: int, nbytes: int) -> torch.Tensor:
        with self._entered():  # torch's allocator ties memory to the stream that is current
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            return memory.copy_(_host_bytes(ptr, nbytes), non_blocking=self.stream is not None)

    def download(self, memory: torch.Tensor, offset: int, ptr: int, nbytes: int) -> None:
        with self._entered():
            source = memory[offset : offset + nbytes]
            _host_bytes(ptr, nbytes).copy_(source, non_blocking=self.stream is not None)

    def record(self) -> Fence:
        if self.stream is None:
            return PASSED
        with torch.accelerator.device_index(self.device.index):
            return _events.take(self.device, self.stream.record_event)

    def wait_for(self, fence: Any) -> None:
        if self.stream is not None:
            with torch.accelerator.device_index(self.device.index):
                self.stream.wait_event(fence.event)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Not by `with self.stream`, which two threads cannot be inside at once."""
        if self.stream is None or self == (before := current_stream(self.device)):
            yield
            return
        with torch.accelerator.device_index(self.device.index):
            torch.accelerator.set_stream(self.stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before.stream)


def _host_bytes(ptr: int, nbytes: int) -> torch.Tensor:
    return torch.from_numpy(bytes_at(ptr, nbytes))


def current_stream(device: torch.device) -> TorchStream:
    stream = torch.accelerator.current_stream(device.index) if _has_events(device) else None
    return TorchStream(device, stream)


@cache
def _has_events(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return False
    try:
        TorchStream(device, torch.accelerator.current_stream(device.index)).record()
    except RuntimeError as error:  # a young out-of-tree back end
        if "support" not in str(error):
            raise
        return False
    return True


@cache
def _side_stream(device: torch.device) -> TorchStream | None:
    """One for all epochs and loaders, since torch caches device memory for each stream apart."""
    if (current := current_stream(device).stream) is None:
        return None
    try:
        stream = torch.Stream(device)
        if stream != current:
            torch.empty(1, device=device).record_stream(stream)
    except RuntimeError:  # it has one stream, or cannot share memory between two
        return None
    return TorchStream(device, stream)


class TorchLink:
    def __init__(self, hooks: AcceleratorHooks, kind: str, index: int | None) -> None:
        self.hooks = hooks
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is not None and accelerator.type == kind:
            devices.check_index(hooks, index, torch.accelerator.device_count())
            index = torch.accelerator.current_device_index() if index is None else index
        elif kind == hooks.torch_device_type:
            raise AcceleratorUnavailableError(
                f"The installed torch cannot use {kind} devices. Install a build that can, or "
                "pass device='cpu'."
            )
        self.device = torch.device(kind) if index is None else torch.device(kind, index)

    def current_stream(self) -> TorchStream:
        return current_stream(self.device)

    def new_stream(self) -> TorchStream:
        return _side_stream(self.device) or self.current_stream()

    def open(self, obj: Any) -> Reduction | None:
        if isinstance(obj, torch.Tensor) and _can_take_apart(obj):
            return tensor_parts.open_tensor(obj)
        return links.open_source(obj)

    def dense(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return links.plain(leaf) if tensors.is_dense(leaf) else None
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in links.NUMBERS:
            return None
        if not isinstance(getattr(torch, leaf.dtype.name, None), torch.dtype):
            raise TypeError(f"torch has no {leaf.dtype.name}. Convert the array with astype().")
        return links.plain(leaf)

    def move(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # From the host it blocks, since nothing would keep the source alive.
            return leaf.to(self.device, non_blocking=not leaf.is_cpu)
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        raise ValueError(
            f"Cannot copy {type(leaf).__name__} from another accelerator to {self.device}. "
            "Bring it back with pinlane.to_host() first."
        )

    def array(self, memory: Any, offset: int, extent: Extent, stream: Any) -> torch.Tensor:
        form = extent.form
        if not form.is_tensor:
            strides = tuple(stride // form.dtype.itemsize for stride in form.strides)
            form = Form(True, getattr(torch, form.dtype.name), form.shape, strides)
        # Not a slice of the storage: torch would then ignore the user's own `record_stream`.
        return tensors.view_of_storage(memory.untyped_storage(), offset, form)

    def hand_over(self, memory: Any, stream: Any) -> None:
        memory.record_stream(stream.stream)

    def download(self, leaf: Any) -> tuple[Any, Copy | None]:
        if not is_strided(leaf):
            return pin_for(self.hooks, leaf.cpu()), None
        strides = torch.empty_like(leaf.detach(), device="meta").stride()
        form = Form(True, leaf.dtype, tuple(leaf.shape), strides)
        [(address, [host])] = placing.place(self.hooks, [Contents(leaf.nbytes, [Member(0, form)])])
        in_flight.before_filling(address, leaf.nbytes)
        # torch would change the sign on the host, before the bytes have arrived.
        result = host.copy_(
            leaf.resolve_conj().resolve_neg(), non_blocking=_has_events(self.device)
        )
        return result, self.describe(host, leaf, fills_host=True)

    def describe(self, host: torch.Tensor, other: torch.Tensor, *, fills_host: bool) -> Copy:
        """The `copy_` that has just been queued between a dense host tensor and another."""
        piece = Piece((host.data_ptr(), host.nbytes), int(other.storage_offset()) * other.itemsize)
        memory, stream = tensors.as_bytes(other.untyped_storage()), self.current_stream()
        details = [piece], memory, self.key(other), host.nbytes, (host.detach(), memory)
        return Copy(self.hooks, stream, fills_host, *details)

    def key_of(self, leaf: Any) -> Hashable | None:
        return self.key(leaf) if is_strided(leaf) else None

    def key(self, memory: Any) -> Hashable:
        return memory.device, memory.untyped_storage().data_ptr()

    def keep(self, memory: Any) -> Any:
        return None  # torch reuses freed memory only in the order of the stream that fills it


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_quantized or _is_wrapper(tensor)
    )


def _can_take_apart(tensor: torch.Tensor) -> bool:
    """Whether a tensor can be put together again on a device from dense parts."""
    if not tensor.is_cpu or leaves.is_fake(tensor):
        return False
    sparse = tensor.layout is not torch.strided and type(tensor) is torch.Tensor
    return is_strided(tensor) or tensor.layout is torch.jagged or (sparse and not tensor.is_mkldnn)


def bare(tensor: torch.Tensor, accelerator: str) -> torch.Tensor:
    """Just the values, for a device that torch does not drive."""
    if not tensor.is_cpu or not is_strided(tensor):
        raise TypeError(
            f"The {accelerator} accelerator takes dense tensors from the host; got a "
            f"{type(tensor).__name__} with layout {tensor.layout} on {tensor.device}. "
            "Convert it, or send its parts."
        )
    with torch_private.no_subclass_functions():
        return tensor.detach()


def move_fake(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    target = torch.accelerator.current_accelerator() if device is None else device
    return tensor.to(target, non_blocking=True)
