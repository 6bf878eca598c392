"""In the worker: a batch becomes bytes in its slot, a small pickle and a layout."""

import ctypes
import pickle
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from pinlane.arrays import leaves, ndarrays, overlaps, tensor_parts, tensors
from pinlane.arrays.layout import Extent, Form, Region, contents
from pinlane.errors import WorkerError
from pinlane.loader.collate.errors import unpicklable
from pinlane.loader.delivery.batch_format import PackedBatch, PackedRegion
from pinlane.loader.delivery.separating import Separator, map_like_torch
from pinlane.loader.delivery.shared_tensors import InheritedFiles
from pinlane.memory.lease import Bytes, address_of
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import KIB, MIB
from pinlane.transport.codec import DIVERT, Encoder
from pinlane.transport.writer import SlotWriter

_INLINE_BYTES = 32 * KIB  # a larger pickle goes in the slot, so that the pipe never fills
_MOST_GAPS = 8  # times its own size that a view may span and still be copied with its gaps
# Under torch's loader NumPy arrays arrive in native byte order, unless pickle uses protocol 5.
_PICKLE_SWAPS_BYTES = pickle.DEFAULT_PROTOCOL < 5


class Packer:
    """Puts the arrays of a worker's batches into their slots, and pickles the rest."""

    def __init__(self, writer: SlotWriter, pinned: bool, on_trainers_host: bool = True) -> None:
        """If batches will be `pinned`, each tensor that torch would pin gets bytes of its own."""
        self.copied_bytes = self.placed_bytes = 0
        """How many bytes of the last batch had to be copied, and how many were in the slot."""
        self._writer = writer
        self._pinned = pinned
        self._separator = Separator()
        self._inherited = InheritedFiles() if on_trainers_host else None
        self._encoder = Encoder(self._classify)
        self._layout: list[PackedRegion] | None = None
        self._sunk: list[Any] | None = None
        self._taken = Ranges()  # bytes of the slot serve one region only, or two would alias
        self._pins_itself = self._has_arrays = False

    def sink(self, shape: Any, dtype: torch.dtype, nbytes: int) -> tuple[Any, Bytes, int, int]:
        """Reserve room in the slot for a collator, with a placeholder that stands for the leaf."""
        buffer, offset, address = self._writer.reserve(nbytes)
        return self._encoder.gap((offset, nbytes, shape, dtype)), buffer, offset, address

    def pack(self, batch: Any, all_sunk: bool = False) -> PackedBatch:
        """Copy into the open slot what does not lie there yet, and describe the batch.

        `all_sunk` says that every array went to `sink`, so that none can be an alias of another.
        """
        self._pins_itself = self._has_arrays = False
        if self._pinned and not all_sunk:
            batch = map_like_torch(batch, self._separator.mark, self._separator.meet)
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
            layout = self._place(items)
            self._sunk = None if self._has_arrays else items
            changed = None if layout == self._layout else layout
            self._layout = layout
        used = self._writer.used
        large = len(payload) > _INLINE_BYTES
        body = (self._writer.append(payload), len(payload)) if large else payload
        return PackedBatch(used, body, changed, self._pins_itself)

    def clear(self, *, sent: bool) -> None:
        """Let go of the batch. If it was not `sent`, the next one must bring its own layout."""
        self._encoder.clear()
        self._separator = Separator()
        if not sent:
            self._layout = self._sunk = None

    def _classify(self, obj: Any) -> Any:
        """Return DIVERT for an array, else a reduction, or NotImplemented for the usual one."""
        kind: Any = type(obj)
        if isinstance(obj, torch.Tensor):
            if tensors.is_dense(obj):
                inherited = None if id(obj) in self._separator.marked else self._inherited
                if inherited is not None and (reference := inherited.reduce(obj)):
                    return reference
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
        if id(obj) in self._separator.self_pinning:
            self._pins_itself = True
            reducer = self._encoder.dispatch_table.get(kind)
            own = reducer(obj) if reducer else obj.__reduce_ex__(5)
            if not isinstance(own, str):
                return self._separator.mark_inside(own)
        return NotImplemented

    def _place(self, arrays: list[Any]) -> list[PackedRegion]:
        """Give each array its bytes in the slot. A `place` is an index of the pickle's gaps."""
        self.copied_bytes = self.placed_bytes = 0
        self._taken = Ranges()
        layout: list[PackedRegion] = []
        apart: dict[int, Extent] = {}
        tied: dict[int, Extent] = {}
        for place, array in enumerate(arrays):
            if type(array) is tuple:  # from the sink
                offset, nbytes, shape, dtype = array
                form = tuple(tensors.contiguous_form(tuple(shape), dtype))
                layout.append((offset, nbytes, [(0, form)], [place]))
            elif type(array) is np.ndarray:
                layout.append(self._place_array(array, place))
            else:
                group = apart if id(array) in self._separator.marked else tied
                group[place] = tensors.extent(array)
        places = list(tied)
        extents = list(tied.values())
        for region in _regions(extents):
            if _is_mostly_gaps(region, extents):
                apart.update({places[index]: extents[index] for index in region.indices})
                continue
            offset = self._place_bytes(region.start, region.nbytes, region.lead)
            nbytes, found = contents(region, extents)
            members = [(at, tuple(form)) for at, form in found]
            layout.append((offset, nbytes, members, [places[i] for i in region.indices]))
        layout += self._place_apart(apart)
        return layout

    def _place_apart(self, extents: dict[int, Extent]) -> Iterator[PackedRegion]:
        """Give each of these tensors, listed by its place, a region of its own."""
        sparse = [at for at, e in extents.items() if e.nbytes > _MOST_GAPS * e.array.nbytes]
        if sum([extents[place].nbytes for place in sparse]) > MIB:  # columns of a large table
            for place in sparse:
                extents[place] = tensors.extent(tensors.without_wide_gaps(extents[place].array))
        for place, extent in extents.items():
            offset = self._place_bytes(extent.start, extent.nbytes, 0)
            yield offset, extent.nbytes, [(0, tuple(extent.form))], [place]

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
            offset = self._place_bytes(address_of(array), array.nbytes, 0)
            strides = array.strides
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


def _is_mostly_gaps(region: Region, extents: list[Extent]) -> bool:
    """Whether a region is large, and its tensors use little of it and share no bytes."""
    members = [extents[index] for index in region.indices]
    if region.nbytes <= max(MIB, _MOST_GAPS * sum([member.array.nbytes for member in members])):
        return False
    pairs = overlaps.neighbours(members)
    return not any(overlaps.share_bytes(members[one], members[other]) for one, other in pairs)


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
