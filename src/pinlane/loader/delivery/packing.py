"""In the worker: a batch becomes bytes in its slot, a small pickle and a layout."""

import ctypes
import pickle
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from pinlane.arrays import leaves, ndarrays, tensor_parts, tensors
from pinlane.arrays.layout import Extent, Form, Region, contents
from pinlane.errors import WorkerError
from pinlane.loader.collate.errors import unpicklable
from pinlane.loader.delivery.batch_format import PackedBatch, PackedRegion
from pinlane.memory.lease import Bytes, address_of
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import KIB, MIB
from pinlane.transport.codec import DIVERT, Encoder
from pinlane.transport.writer import SlotWriter

_INLINE_BYTES = 32 * KIB  # a larger pickle goes in the slot, so that the pipe never fills
# Under torch's loader NumPy arrays arrive in native byte order, unless pickle uses protocol 5.
_PICKLE_SWAPS_BYTES = pickle.DEFAULT_PROTOCOL < 5


class Packer:
    """Puts the arrays of a worker's batches into their slots, and pickles the rest."""

    def __init__(self, writer: SlotWriter) -> None:
        self.copied_bytes = self.placed_bytes = 0
        """Of the last batch: bytes that had to be copied, and those that were in the slot."""
        self._writer = writer
        self._encoder = Encoder(self._classify)
        self._layout: list[PackedRegion] | None = None
        self._sunk: list[Any] | None = None
        self._taken = Ranges()  # bytes of the slot serve one region only, or two would alias
        self._pins_itself = self._has_arrays = False

    def sink(self, shape: Any, dtype: torch.dtype, nbytes: int) -> tuple[Any, Bytes, int, int]:
        """A collator's `Sink`: room in the slot, and a gap that stands for the leaf."""
        buffer, offset, address = self._writer.reserve(nbytes)
        return self._encoder.gap((offset, nbytes, shape, dtype)), buffer, offset, address

    def pack(self, batch: Any) -> PackedBatch:
        """Copy into the open slot what does not lie there yet, and describe the batch."""
        self._pins_itself = self._has_arrays = False
        try:
            payload, items = self._encoder.encode(batch)
        except Exception as error:
            culprit = unpicklable(batch, self._encoder.encode)
            raise WorkerError(
                f"The batch cannot be sent to the trainer: {culprit}, cannot be pickled "
                f"({error}). Leave it out of the batch, or use num_workers=0."
            ) from error
        # Most batches have the last one's layout, which then need not be worked out or sent.
        changed = None
        if self._has_arrays or items != self._sunk:
            layout, self._sunk = self._place(items), None if self._has_arrays else items
            changed, self._layout = (None if layout == self._layout else layout), layout
        used, large = self._writer.used, len(payload) > _INLINE_BYTES
        body = (self._writer.append(payload), len(payload)) if large else payload
        return PackedBatch(used, body, changed, self._pins_itself)

    def clear(self, *, sent: bool) -> None:
        """Let go of the batch. If it was not `sent`, the next one must bring its own layout."""
        self._encoder.clear()
        if not sent:
            self._layout = self._sunk = None

    def _classify(self, obj: Any) -> Any:
        """How the encoder should send an object."""
        kind: Any = type(obj)
        if isinstance(obj, torch.Tensor):
            if tensors.is_dense(obj):
                self._has_arrays = True
                return DIVERT
            ours = obj.is_cpu and (kind is torch.Tensor or not pickles_itself(kind))
            return tensor_parts.parts(obj) if ours else NotImplemented
        if kind is np.ndarray:
            self._has_arrays = True
            return DIVERT if ndarrays.holds_bytes(obj) else NotImplemented
        if isinstance(obj, np.ndarray) and not pickles_itself(kind):
            return ndarrays.open_array(obj) or NotImplemented
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            reduction = tensor_parts.open_storage(obj)
            return reduction if reduction[1][0].is_cpu else NotImplemented
        if hasattr(kind, "pin_memory"):
            self._pins_itself = True
        return NotImplemented

    def _place(self, arrays: list[Any]) -> list[PackedRegion]:
        """Give each array its bytes in the slot. A `place` is an index of the pickle's gaps."""
        self.copied_bytes = self.placed_bytes = 0
        self._taken = Ranges()
        layout: list[PackedRegion] = []
        extents, places = [], []
        for place, array in enumerate(arrays):
            if type(array) is tuple:  # from the sink
                offset, nbytes, shape, dtype = array
                form = tuple(tensors.contiguous_form(tuple(shape), dtype))
                layout.append((offset, nbytes, [(0, form)], [place]))
                continue
            if type(array) is np.ndarray:
                layout.append(self._place_array(array, place))
                continue
            extent = tensors.extent(array)
            if extent.nbytes > MIB and extent.nbytes > 8 * array.nbytes:
                extent = tensors.extent(array.contiguous())  # a column of a large table
            extents.append(extent)
            places.append(place)
        for region in _regions(extents):
            offset = self._place_bytes(region.start, region.nbytes, region.lead)
            nbytes, found = contents(region, extents)
            members = [(at, tuple(form)) for at, form in found]
            layout.append((offset, nbytes, members, [places[i] for i in region.indices]))
        return layout

    def _place_bytes(self, start: int, nbytes: int, lead: int) -> int:
        """The offset of these bytes in the slot, to which they are copied if need be."""
        offset = self._writer.offset_of(start) if nbytes else None
        if offset is not None and not self._taken.find(offset, nbytes):
            self._taken.add(offset, nbytes)
            self.placed_bytes += nbytes
            return offset - lead
        _, offset, address = self._writer.reserve(lead + nbytes)
        ctypes.memmove(address + lead, start, nbytes)
        self.copied_bytes += nbytes
        return offset

    def _place_array(self, array: Any, place: int) -> PackedRegion:
        """Place a NumPy array. It arrives compact and unaliased, as torch's loader pickles it."""
        if _PICKLE_SWAPS_BYTES and not array.dtype.isnative and array.dtype.names is None:
            return self._place_array(array.astype(array.dtype.newbyteorder("=")), place)
        if array.flags.c_contiguous or array.flags.f_contiguous:
            offset, strides = self._place_bytes(address_of(array), array.nbytes, 0), array.strides
        else:
            buffer, offset, _ = self._writer.reserve(array.nbytes)
            compact = np.ndarray(array.shape, array.dtype, buffer, offset)
            compact[...] = array
            strides = compact.strides
            self.copied_bytes += array.nbytes
        form = Form(False, array.dtype, array.shape, strides)
        return offset, array.nbytes, [(0, tuple(form))], [place]


def _regions(extents: list[Extent]) -> Iterator[Region]:
    """Group the tensors that must still alias when they arrive.

    Under torch's loader only views of one storage do, and not two `from_numpy` of one array.
    """
    for region in leaves.regions(extents):
        groups: dict[object, list[int]] = {}
        if len(region.indices) > 1:
            for index in region.indices:
                groups.setdefault(extents[index].array.untyped_storage(), []).append(index)
        if len(groups) < 2:
            yield region
            continue
        for group in groups.values():
            for apart in leaves.regions([extents[index] for index in group]):
                yield apart._replace(indices=[group[index] for index in apart.indices])


@cache
def pickles_itself(kind: type) -> bool:
    """Whether a subclass of tensors or arrays says that its `__dict__` is not its state."""
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")
    return any(
        vars(base).get(name)
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("torch", "numpy", "builtins")
        for name in hooks
    )
