"""The way to a device: through torch where torch drives it, or else through `SupportsCopies`."""

import sys
import weakref
from collections.abc import Hashable
from functools import cache
from typing import Any, Protocol

import numpy as np

from pinlane.accelerator import devices
from pinlane.accelerator.current import current_accelerator
from pinlane.accelerator.hooks import AcceleratorHooks, DeviceView, Stream, SupportsCopies
from pinlane.arrays import leaves
from pinlane.arrays.layout import Contents, Extent, Form, Member
from pinlane.arrays.nests import LEAF, Reduction
from pinlane.errors import AcceleratorUnavailableError
from pinlane.memory.lease import address_of
from pinlane.pinning import dlpack, placing
from pinlane.transfers import in_flight
from pinlane.transfers.in_flight import Copy, Piece

NUMBERS = "biufc"  # the kinds of NumPy dtype that devices have


class Link(Protocol):
    hooks: AcceleratorHooks

    def current_stream(self) -> Stream: ...

    def new_stream(self) -> Stream: ...

    def open(self, obj: Any) -> Reduction | None:
        """The opener of nests that go this way."""

    def dense(self, leaf: Any) -> Any:
        """A leaf as a host array whose bytes can be copied; None where `move` must see to it."""

    def move(self, leaf: Any) -> Any: ...

    def array(self, memory: Any, offset: int, extent: Extent, stream: Any) -> Any:
        """The device's array for a host array whose first item went to `offset`."""

    def hand_over(self, memory: Any, stream: Any) -> None:
        """Memory that another stream filled will be used on this one."""

    def download(self, leaf: Any) -> tuple[Any, Copy | None]:
        """Begin to copy a device array into fresh pinned memory. None: it has finished already."""

    def key_of(self, leaf: Any) -> Hashable | None:
        """The `key` of a device array's memory; None where it has no one memory."""

    def key(self, memory: Any) -> Hashable:
        """Names device memory without keeping it alive."""

    def keep(self, memory: Any) -> Any:
        """What must stay alive while the memory is filled."""


def link_to(device: Any, hooks: AcceleratorHooks | None = None) -> Link | None:
    """None stands for the host. `hooks` replaces the current accelerator."""
    kind, index = devices.parse(device)
    if kind == "meta":
        return _through_torch(hooks or current_accelerator(), kind, index)
    if hooks is None or kind not in (None, hooks.name, hooks.torch_device_type):
        hooks = devices.resolve(device).hooks
    if hooks.name == "host":
        devices.check_index(hooks, index, 1)
        return None
    if hooks.torch_device_type is not None:
        return _through_torch(hooks, hooks.torch_device_type, index)
    if has_arrays(hooks):
        return HooksLink(hooks, index)
    raise AcceleratorUnavailableError(
        f"Cannot copy to the {hooks.name} accelerator: torch does not drive it, and its back end "
        "lacks pinlane.hooks.SupportsCopies. Import a build of torch for this device first, or "
        "pass device='cpu'."
    )


def _through_torch(hooks: AcceleratorHooks, kind: str, index: int | None) -> Link:
    link: Link = torch_links().TorchLink(hooks, kind, index)
    return link


@cache
def torch_links() -> Any:

    from pinlane.transfers import via_torch

    return via_torch


_vendors: dict[AcceleratorHooks, bool] = {}
"""Whether each accelerator met so far has arrays of its own."""


def has_arrays(hooks: AcceleratorHooks) -> bool:
    if hooks not in _vendors:
        _vendors[hooks] = isinstance(hooks, SupportsCopies)
    return _vendors[hooks]


def link_from(obj: Any) -> Link | None:
    """The link that a device array came by, even outside `use_accelerator`; else None."""
    if isinstance(obj, np.ndarray):
        return None
    if leaves.is_tensor(obj):
        if obj.is_cpu or leaves.is_fake(obj):
            return None
        return _through_torch(current_accelerator(), obj.device.type, obj.device.index)
    vendors: list[Any] = [hooks for hooks, has in _vendors.copy().items() if has]
    return next((HooksLink(v) for v in vendors if v.view_of(obj) is not None), None)


def open_array(obj: Any) -> Reduction | None:
    """The opener of nests whose leaves are whole arrays, wherever they lie."""
    whole = isinstance(obj, np.ndarray) or leaves.is_tensor(obj) or link_from(obj) is not None
    return LEAF if whole else None


def open_source(obj: Any) -> Reduction | None:
    """`open_array`, and also DLPack objects, which travel as the arrays that they hold."""
    if (recipe := open_array(obj)) or not hasattr(type(obj), "__dlpack__"):
        return recipe
    pinned = dlpack.from_dlpack(obj)
    opaque = isinstance(pinned.dtype, str)
    return _same, (torch_links().torch.from_dlpack(pinned) if opaque else np.asarray(pinned),)


def _same(array: Any) -> Any:
    return array


def plain(leaf: Any) -> Any:
    """A host array as `Tensor.to` would lay it out: aligned, with no gaps, repeats or reversals."""
    if not isinstance(leaf, np.ndarray):
        dense = leaf.is_contiguous() or leaves.extent(leaf).nbytes == leaf.nbytes
        odd = leaf.is_conj() or leaf.is_neg() or leaf.data_ptr() % leaf.itemsize
        return leaf if dense and not odd else readable(leaf).clone()
    if "numpy.ma" in sys.modules and isinstance(leaf, np.ma.MaskedArray):
        raise TypeError("A device has no masked arrays. Send `.filled()` and `.mask` instead.")
    leaf = np.asarray(leaf)
    odd = any(stride < 0 or stride % leaf.itemsize for stride in leaf.strides)
    if odd or not leaf.flags.forc or not leaf.dtype.isnative or address_of(leaf) % leaf.itemsize:
        return np.array(readable(leaf), leaf.dtype.newbyteorder("="), order="C")
    return leaf


def readable(leaf: Any) -> Any:
    in_flight.before_reading([leaves.extent(leaf)[:2]])
    return leaf


_tensor_dtypes: dict[int, Any] = {}
"""By id, the vendors' arrays that were tensors, so that they come back as tensors."""


class HooksLink:
    def __init__(self, hooks: Any, index: int | None = None) -> None:
        self.hooks = hooks
        self._index = index

    def current_stream(self) -> Any:
        return self.hooks.current_stream(self._index)

    def new_stream(self) -> Any:
        return self.hooks.new_stream(self._index)

    def open(self, obj: Any) -> Reduction | None:
        return open_source(obj)

    def dense(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return plain(leaf) if leaf.dtype.kind in NUMBERS else None
        if leaves.is_tensor(leaf):
            return plain(torch_links().bare(leaf, self.hooks.name))
        return None

    def move(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        found = self.hooks.view_of(leaf)
        if found is None or found[1].device != self.current_stream().device:
            raise ValueError(
                f"Cannot copy {type(leaf).__name__} from another device to "
                f"{self.hooks.name}. Bring it back with pinlane.to_host() first."
            )
        return leaf

    def array(self, memory: Any, offset: int, extent: Extent, stream: Any) -> Any:
        is_tensor, dtype, shape, strides, _ = extent.form
        if not is_tensor:
            return self.hooks.array_of(DeviceView(memory, offset, dtype, shape, strides), stream)
        width = dtype.itemsize
        carrier = leaves.adapter().NUMPY_DTYPES.get(extent.array.dtype, np.dtype(f"V{width}"))
        view = DeviceView(memory, offset, carrier, shape, tuple(s * width for s in strides))
        array = self.hooks.array_of(view, stream)
        _tensor_dtypes[id(array)] = dtype
        weakref.finalize(array, _tensor_dtypes.pop, id(array), None).atexit = False
        return array

    def hand_over(self, memory: Any, stream: Any) -> None:
        pass

    def download(self, leaf: Any) -> tuple[Any, Copy | None]:
        view, stream = self.hooks.view_of(leaf)
        low, nbytes = _bounds(view)
        form = Form(False, view.dtype, view.shape, view.strides)
        if name := _tensor_dtypes.get(id(leaf)):
            form = Form(True, name, view.shape, tuple(s // name.itemsize for s in view.strides))
        [(address, [array])] = placing.place(self.hooks, [Contents(nbytes, [Member(-low, form)])])
        if not nbytes:
            return array, None
        piece, key = Piece((address, nbytes), view.offset + low), self.key(view.memory)
        in_flight.before_filling(address, nbytes)
        stream.download(view.memory, piece.offset, address, nbytes)
        keep = array, view.memory
        return array, Copy(self.hooks, stream, True, [piece], view.memory, key, nbytes, keep)

    def key_of(self, leaf: Any) -> Hashable | None:
        return self.key(self.hooks.view_of(leaf)[0].memory)

    def key(self, memory: Any) -> Hashable:
        return id(memory)

    def keep(self, memory: Any) -> Any:
        return memory


def _bounds(view: DeviceView) -> tuple[int, int]:
    """How far below its first item a view begins, and its size."""
    if 0 in view.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + view.dtype.itemsize
