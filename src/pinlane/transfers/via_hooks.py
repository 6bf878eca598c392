"""Copies to and from a vendor's own arrays, through its backend's `SupportsCopies`."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from pinlane.accelerator.hooks import DeviceView
from pinlane.arrays import layout, leaves, ndarrays
from pinlane.arrays.layout import Contents, Extent, Form, Member
from pinlane.system.weak_map import WeakIdentityMap
from pinlane.transfers.in_flight import Copy
from pinlane.transfers.interface import OnDevice, compact

_host_forms = WeakIdentityMap[Form]()
"""The host type and layout of each device array that we made, so that `to_host` restores them."""


class HooksLink:
    """The `DeviceLink` to a device that torch does not drive."""

    def __init__(self, hooks: Any, index: int | None = None) -> None:
        self.hooks = hooks
        self._index = index

    def current_stream(self) -> Any:
        return self.hooks.current_stream(self._index)

    def new_stream(self) -> Any:
        return self.hooks.new_stream(self._index)

    def open(self, obj: Any) -> None:
        return None

    def dense(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return compact(leaf) if ndarrays.holds_numbers(leaf) else None
        if not leaves.is_tensor(leaf):
            return None
        if not leaf.is_cpu or not leaves.adapter().is_strided(leaf):
            raise TypeError(
                f"The {self.hooks.name} accelerator takes dense tensors from the host; got a "
                f"{type(leaf).__name__} with layout {leaf.layout} on {leaf.device}. "
                "Convert it, or send its parts."
            )
        return compact(leaves.bare(leaf))

    def move(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        found = self.locate(leaf)
        if found is None or found.stream.device != self.current_stream().device:
            raise ValueError(
                f"Cannot copy {type(leaf).__name__} from another device to "
                f"{self.hooks.name}. Bring it back with pinlane.to_host() first."
            )
        return leaf

    def array(self, memory: Any, offset: int, extent: Extent, stream: Any) -> Any:
        form = extent.form
        dtype = leaves.adapter().NUMPY_DTYPES.get(form.dtype) if form.is_tensor else form.dtype
        if dtype is None or not ndarrays.is_numpys_own(dtype):
            dtype = np.dtype(f"V{form.dtype.itemsize}")
        view = DeviceView(memory, offset, dtype, form.shape, form.byte_strides)
        array = self.hooks.array_of(view, stream)
        _host_forms.add(array, form)
        return array

    def hand_over(self, memory: Any, stream: Any) -> None:
        pass

    def locate(self, leaf: Any) -> OnDevice | None:
        if (found := self.hooks.view_of(leaf)) is None:
            return None
        view, stream = found
        form = _host_forms.get(leaf)
        if form is None or (form.shape, form.byte_strides) != (view.shape, view.strides):
            form = Form(False, view.dtype, view.shape, view.strides)
        return OnDevice(self, stream, view.memory, layout.extent_at(view.offset, form, leaf))

    def host_contents(self, source: OnDevice) -> Contents:
        extent = source.extent
        return Contents(extent.nbytes, [Member(extent.origin - extent.start, extent.form)])

    def download(self, source: OnDevice, host: Any) -> Copy:
        return source.download_bytes(source.extent.start, leaves.extent(host).range, host)

    def key(self, memory: Any) -> Hashable:
        return id(memory)

    def keep(self, memory: Any) -> Any:
        return memory
