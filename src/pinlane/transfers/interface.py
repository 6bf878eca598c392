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
    """Where a dense device array lies."""

    link: "Link"
    stream: Any
    """The stream to read and write it on."""
    memory: Any
    extent: Extent
    """Its addresses are offsets in `memory`."""

    def download_bytes(self, offset: int, host: AddressRange, keep: Any) -> Copy:
        """Begin to fill `host`, which `keep` owns, from `offset` in this array's memory."""
        link, stream, memory, _ = self
        stream.download(memory, offset, *host)
        ranges = [CopiedRange(host, offset)]
        key = link.key(memory)
        return Copy(link.hooks, stream, True, ranges, memory, key, host.nbytes, (keep, memory))


class Link(Protocol):
    """The way to one device: via_torch.py where torch drives it, and else via_hooks.py."""

    hooks: AcceleratorHooks

    def current_stream(self) -> Any: ...

    def new_stream(self) -> Any: ...

    def open(self, obj: Any) -> Reduction | None:
        """Take apart a host array that this device can put together again."""

    def dense(self, leaf: Any) -> Any:
        """A leaf as a host array whose bytes can be copied; None where `move` must see to it."""

    def move(self, leaf: Any) -> Any:
        """A leaf that is not dense, or not on the host, as it is to arrive."""

    def array(self, memory: Any, offset: int, extent: Extent, stream: Any) -> Any:
        """The device's array for a host array whose first item went to `offset`."""

    def hand_over(self, memory: Any, stream: Any) -> None:
        """Memory that another stream filled will be used on this one."""

    def locate(self, leaf: Any) -> OnDevice | None:
        """Where a device array lies. None if it has no one memory, as a sparse tensor has none."""

    def host_contents(self, source: OnDevice) -> Contents:
        """The layout on the host of a device array that is downloaded by itself."""

    def download(self, source: OnDevice, host: Any) -> Copy:
        """Begin to copy a device array into a host array with that layout."""

    def key(self, memory: Any) -> Hashable:
        """Names device memory without keeping it alive."""

    def keep(self, memory: Any) -> Any:
        """What must stay alive while the memory is filled."""


def compact(leaf: Any) -> Any:
    """A host array as `Tensor.to` would lay it out: no gaps, repeats, reversals or lazy signs."""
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
    """A dense host array, once no download is filling it."""
    in_flight.before_reading([leaves.extent(leaf).range])
    return leaf
