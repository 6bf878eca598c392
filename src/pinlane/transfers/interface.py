"""What transfers need from a device, and what its two implementations share."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import leaves
from pinlane.arrays.layout import AddressRange, Contents, Extent
from pinlane.arrays.nests import Reduction
from pinlane.transfers import in_flight
from pinlane.transfers.in_flight import CopiedRange, Copy


class OnDevice(NamedTuple):
    """The location of a dense device array: its device, stream, memory and byte range."""

    link: "DeviceLink"
    stream: Any
    """The stream to read and write it on."""
    memory: Any
    extent: Extent
    """The array's layout. The addresses in it are offsets into `memory`."""

    def download_bytes(self, offset: int, host: AddressRange, keep: Any) -> Copy:
        """Begin to fill `host`, which `keep` owns, from `offset` in this array's memory."""
        link, stream, memory, _ = self
        stream.download(memory, offset, *host)
        ranges = [CopiedRange(host, offset)]
        key = link.key(memory)
        return Copy(link.hooks, stream, True, ranges, memory, key, host.nbytes, (keep, memory))


class DeviceLink(Protocol):
    """Copies to and from one device. via_torch.py and via_hooks.py implement it."""

    hooks: AcceleratorHooks

    def current_stream(self) -> Any: ...

    def new_stream(self) -> Any: ...

    def open(self, obj: Any) -> Reduction | None:
        """Take apart a host array that this device can put together again."""

    def dense(self, leaf: Any) -> Any:
        """Return a leaf as a host array that can be copied as bytes, or None if it needs `move`."""

    def move(self, leaf: Any) -> Any:
        """Move a leaf that cannot be copied as bytes, such as one that is on a device already."""

    def array(self, memory: Any, offset: int, extent: Extent, stream: Any) -> Any:
        """Return the device array for a host array whose first item was copied to `offset`."""

    def hand_over(self, memory: Any, stream: Any) -> None:
        """Tell the device's allocator that memory filled on another stream is used on `stream`."""

    def locate(self, leaf: Any) -> OnDevice | None:
        """Return a device array's location, or None if it has several parts."""

    def host_contents(self, source: OnDevice) -> Contents:
        """Return the layout that a device array gets on the host when it is downloaded alone."""

    def download(self, source: OnDevice, host: Any) -> Copy:
        """Begin to copy a device array into a host array with that layout."""

    def key(self, memory: Any) -> Hashable:
        """Return a key that identifies device memory without keeping it alive."""

    def keep(self, memory: Any) -> Any:
        """Return the object to keep alive while a copy fills this device memory, if any."""


def compact(leaf: Any) -> Any:
    """Return a host array laid out as by `Tensor.to`: no gaps, repeats, reversals or lazy signs."""
    if not isinstance(leaf, np.ndarray):
        return leaf if leaves.adapter().is_compact(leaf) else readable(leaf).clone()
    if "numpy.ma" in sys.modules and isinstance(leaf, np.ma.MaskedArray):
        raise TypeError("A device has no masked arrays. Send `.filled()` and `.mask` instead.")
    leaf = np.asarray(leaf)
    odd = any(stride < 0 or stride % leaf.itemsize for stride in leaf.strides)
    if odd or not leaf.flags.forc or not leaf.dtype.isnative:
        native = leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder("=")
        return np.array(readable(leaf), native, order="C")
    return leaf


def readable(leaf: Any) -> Any:
    """Wait until no download is filling this dense host array, and return it."""
    in_flight.before_reading([leaves.extent(leaf).range])
    return leaf
