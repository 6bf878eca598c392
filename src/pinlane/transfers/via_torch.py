"""Copies to and from the devices that torch drives, through torch's own streams and events."""

import contextlib
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.accelerator import devices
from pinlane.accelerator.fences import PASSED, EventPool
from pinlane.accelerator.hooks import AcceleratorHooks, Fence
from pinlane.accelerator.waiting import on_torch_device
from pinlane.arrays import leaves, ndarrays, tensor_parts, tensors
from pinlane.arrays.layout import AddressRange, Contents, Extent, Form, Member
from pinlane.arrays.nests import Reduction
from pinlane.errors import AcceleratorUnavailableError
from pinlane.system.mappings import bytes_at
from pinlane.transfers.in_flight import CopiedRange, Copy
from pinlane.transfers.interface import OnDevice, compact

_events = EventPool()


class TorchStream(NamedTuple):
    """One of torch's streams as a `Stream`. Its device memory is any tensor, for its whole storage.

    When torch leaves a stream or destroys an event of another device, it sets the current device
    again, which makes a context there: on GPU 0, for a rank that has only named its own. So all is
    done inside `device_index`, which makes none, and events are recorded again, never destroyed.
    """

    device: torch.device
    stream: Any
    """None on a device without events, where every copy blocks."""

    def allocate(self, nbytes: int) -> torch.Tensor:
        with self._entered():  # torch's allocator ties memory to the stream that is current
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def upload(self, ptr: int, nbytes: int) -> torch.Tensor:
        with self._entered():
            return _host_bytes(ptr, nbytes).to(self.device, non_blocking=self.stream is not None)

    def upload_into(self, memory: torch.Tensor, offset: int, ptr: int, nbytes: int) -> None:
        with self._entered():
            target = tensors.as_bytes(memory.untyped_storage())[offset : offset + nbytes]
            target.copy_(_host_bytes(ptr, nbytes), non_blocking=self.stream is not None)

    def download(self, memory: torch.Tensor, offset: int, ptr: int, nbytes: int) -> None:
        with self._entered():
            source = tensors.as_bytes(memory.untyped_storage())[offset : offset + nbytes]
            _host_bytes(ptr, nbytes).copy_(source, non_blocking=self.stream is not None)

    def record(self) -> Fence:
        if self.stream is None:
            return PASSED
        with on_torch_device(self.device.index):
            return _events.take(self.device, self.stream.record_event, self.device.index)

    def wait_for(self, fence: Any) -> None:
        if self.stream is not None:
            with torch.accelerator.device_index(self.device.index):
                self.stream.wait_event(fence.event)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Make this stream current for a block. Unlike `with self.stream`, it is thread-safe."""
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
    if not _is_accelerator(device.type):
        return False
    try:
        with on_torch_device(device.index):  # torch's first stream call uses the current device
            TorchStream(device, torch.accelerator.current_stream(device.index)).record()
    except RuntimeError as error:  # a young out-of-tree backend
        if "support" not in str(error):
            raise
        return False
    return True


@cache
def _side_stream(device: torch.device) -> TorchStream | None:
    """Return the device's copy stream. All loaders share it: torch caches memory per stream."""
    if (current := current_stream(device).stream) is None:
        return None
    try:
        with on_torch_device(device.index):
            stream = torch.Stream(device)
            if stream != current:
                torch.empty(1, device=device).record_stream(stream)
    except RuntimeError:  # it has one stream, or cannot share memory between two
        return None
    return TorchStream(device, stream)


def link(hooks: AcceleratorHooks, kind: str, index: int | None) -> "TorchLink":
    """The link to a device of torch's. Without an index, to the current one."""
    if index is None and _is_accelerator(kind):
        index = torch.accelerator.current_device_index()
    return _checked_link(hooks, kind, index)


@cache
def link_on(hooks: AcceleratorHooks, device: torch.device) -> "TorchLink":
    """The link to the device of a tensor."""
    return TorchLink(hooks, device)


@cache
def _checked_link(hooks: AcceleratorHooks, kind: str, index: int | None) -> "TorchLink":
    if _is_accelerator(kind):
        devices.check_index(hooks, index, torch.accelerator.device_count())
    elif kind == hooks.torch_device_type:
        raise AcceleratorUnavailableError(
            f"The installed torch cannot use {kind} devices. Install a build that can, or "
            "pass device='cpu'."
        )
    return link_on(hooks, torch.device(kind) if index is None else torch.device(kind, index))


def _is_accelerator(kind: str) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == kind


class TorchLink:
    """The `DeviceLink` to a device that torch drives."""

    def __init__(self, hooks: AcceleratorHooks, device: torch.device) -> None:
        self.hooks = hooks
        self.device = device

    def current_stream(self) -> TorchStream:
        return current_stream(self.device)

    def new_stream(self) -> TorchStream:
        return _side_stream(self.device) or self.current_stream()

    def open(self, obj: Any) -> Reduction | None:
        if isinstance(obj, torch.Tensor) and _can_take_apart(obj):
            return tensor_parts.open_tensor(obj)
        return None

    def dense(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return compact(leaf) if tensors.is_dense(leaf) else None
        if not isinstance(leaf, np.ndarray) or not ndarrays.holds_numbers(leaf):
            return None
        array = compact(leaf)
        _torch_dtype(array.dtype)
        return array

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
            form = Form(True, _torch_dtype(form.dtype), form.shape, strides)
        # Not a slice of the storage: torch would then ignore the user's own `record_stream`.
        return tensors.view_of_storage(memory.untyped_storage(), offset, form)

    def hand_over(self, memory: Any, stream: Any) -> None:
        memory.record_stream(stream.stream)

    def locate(self, leaf: Any) -> OnDevice | None:
        if not tensors.is_strided(leaf):
            return None
        bare = leaves.bare(leaf)
        extent = tensors.extent(bare, bare.storage_offset() * bare.itemsize)
        return OnDevice(self, self.current_stream(), bare, extent)

    def host_contents(self, source: OnDevice) -> Contents:
        form = source.extent.form._replace(flags=0)
        if not source.extent.is_gapless:
            form = form._replace(strides=torch.empty_like(source.memory, device="meta").stride())
        return Contents(form.nbytes, [Member(0, form)])

    def download(self, source: OnDevice, host: Any) -> Copy:
        if isinstance(host, np.ndarray):
            form = self.host_contents(source).members[0].form
            host = tensors.view(host.ravel("K").view(np.uint8), 0, form)
        # torch would change the sign on the host, before the bytes have arrived.
        resolved = source.memory.resolve_conj().resolve_neg()
        with torch.inference_mode(host.is_inference()):
            host.copy_(resolved, non_blocking=source.stream.stream is not None)
        return self.describe(host, source.memory, source.stream, fills_host=True)

    def describe(self, host: Any, other: Any, stream: TorchStream, *, fills_host: bool) -> Copy:
        """The `copy_` that has just been queued between a compact host tensor and another."""
        nbytes = host.nbytes
        storage = other.untyped_storage()
        offset = other.storage_offset() * other.itemsize
        ranges = [CopiedRange(AddressRange(host.data_ptr(), nbytes), offset)]
        keep = host.untyped_storage(), storage
        return Copy(self.hooks, stream, fills_host, ranges, other, self.key(other), nbytes, keep)

    def key(self, memory: Any) -> Hashable:
        return self.device, memory.untyped_storage().data_ptr()

    def keep(self, memory: Any) -> Any:
        return None  # torch reuses freed memory only in the order of the stream that fills it


def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    name = ndarrays.dtype_name(dtype)
    if not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise TypeError(f"torch has no {name}. Convert the array with astype().")
    return found


def _can_take_apart(tensor: torch.Tensor) -> bool:
    """Whether a tensor can be put together again on a device from dense parts."""
    if leaves.locate(tensor) is not leaves.HOST:
        return False
    if tensors.is_strided(tensor) or tensor.layout is torch.jagged:
        return True
    sparse = tensor.layout is not torch.strided and not tensor.is_mkldnn
    return sparse and type(tensor) is torch.Tensor


def move_fake(leaf: Any, device: Any) -> Any:
    """Move one leaf of a nest that holds fake tensors, without starting a driver."""
    target = torch.accelerator.current_accelerator() if device is None else device
    return leaf.to(target, non_blocking=True) if isinstance(leaf, torch.Tensor) else leaf
