"""Pinning the batches that are made in the trainer's own process."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from pinlane.arrays import layout, leaves, nests, tensors
from pinlane.arrays.nests import CLOSED, Nest, Reduction
from pinlane.arrays.ownership import find_ownership
from pinlane.loader.collate.default import Collator
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.delivery.separating import Separator, map_like_torch, pins_itself
from pinlane.loader.options import FetchOptions
from pinlane.loader.stats import Recorder
from pinlane.pinning import dlpack
from pinlane.system import torch_private
from pinlane.system.references import references_outside
from pinlane.transfers.upload import PartialBatch

_ARRAYS = (torch.Tensor, np.ndarray)
_FLAT = nests.ATOMS - {range} | {torch.Tensor}


class LocalBatches:
    """Does without workers what torch's pinning does, and pins the batch's new objects as well.

    The objects that torch leaves alone may be the dataset's own, to which the loop can write. So
    those that anything outside the batch refers to stay as they are.

    For each batch call `begin`, collate with `collator`, and call `finish`.
    """

    def __init__(self, delivery: Delivery, fetch: FetchOptions, recorder: Recorder) -> None:
        self._buffers = delivery.host_buffers
        self._fetch = fetch
        self._recorder = recorder
        self._uploads = delivery.options.uploads
        # With `device=`, the uploader itself packs what is not pinned.
        self._pins = delivery.options.pin and not self._uploads
        self.collator = Collator(self._buffers.allocate, self._buffers.sink if self._pins else None)
        self._bytes_before = 0
        self._has_objects = False
        self._unfilled: list[tuple[torch.Tensor, torch.Tensor]] = []  # copies, and their sources

    def begin(self) -> None:
        """Call before each batch is collated."""
        self._bytes_before = self._recorder.bytes
        self._buffers.next_batch()

    def finish(self, box: list[Any]) -> Any:
        """Return the pinned batch, or with `device=`, what to pass to `Uploader.start`.

        Args:
            box: A list of the batch alone. The caller must hold no other reference to the batch
                or its samples, or their objects would be taken for the dataset's own.
        """
        if self._pins:
            is_done = self.collator.all_sunk
        else:  # the default collation stacks everything anew
            is_default = self._fetch.collate_fn is default_collate
            is_done = not self._fetch.pinned or (is_default and self.collator.is_usual())
        if is_done:
            result = box.pop()
        elif self._uploads:
            result = self._for_upload(box)
        elif torch_private.profiler_enabled():
            with torch.profiler.record_function("pinlane.pin"):
                result = self._pin(box)
        else:
            result = self._pin(box)
        self._recorder.unpinned += self._buffers.refused
        return result

    def _pin(self, box: list[Any]) -> Any:
        self._recorder.bytes = self._bytes_before  # what collation pinned is counted again
        self._has_objects = False
        separator = Separator()
        meet = partial(self._meet, separator)
        try:
            if not self._buffers.torch_can_pin and _is_flat_and_pins_itself(box):
                attributes = vars(box[0])  # nothing else can see them change
                attributes.update(map_like_torch(attributes, self._pin_tensor, meet))
                return box.pop()
            box[0] = map_like_torch(box[0], self._pin_tensor, meet, self._fill)
            if not self._has_objects:
                return box.pop()
            self._fill()
            _, held, storages = find_ownership(box)
            nest = Nest(box.pop(), partial(self._open, separator), closed=held)
            return nest.replace(self._pin_leaves(nest.leaves, separator.marked, storages))
        finally:
            self._fill()

    def _pin_tensor(self, tensor: torch.Tensor) -> Any:
        """Give a tensor pinned memory of its own, unless it is pinned. `_fill` completes it."""
        if not tensors.is_plain(tensor):
            if leaves.locate(tensor) is not leaves.HOST:
                return tensor
            nest = Nest(tensor, leaves.open_leaf)
            self._recorder.bytes += sum([leaf.nbytes for leaf in nest.leaves])
            return nest.replace(self._buffers.pin_arrays(nest.leaves))
        nbytes = tensor.nbytes
        self._recorder.bytes += nbytes
        if self._buffers.is_pinned(tensor.data_ptr(), nbytes):
            return tensor
        copy = self._buffers.empty_like(tensor)
        self._unfilled.append((copy, tensor))
        return copy

    def _fill(self) -> None:
        """Make the copies together, since each pushes the interpreter's data out of the cache."""
        pairs = self._unfilled
        self._unfilled = []
        for copy, source in pairs:
            tensors.copy_plain(copy, source)

    def _pin_leaves(
        self, found: list[Any], marked: dict[int, Any], held: set[torch.UntypedStorage]
    ) -> list[Any]:
        """Pin each marked tensor by itself, and the others together, so that they keep ties."""
        tied = [leaf for leaf in found if id(leaf) not in marked and self._may_copy(leaf, held)]
        self._recorder.bytes += sum([leaf.nbytes for leaf in tied])
        copies = dict(zip(map(id, tied), self._buffers.pin_arrays(tied), strict=True))
        copies.update({id(leaf): self._pin_tensor(leaf) for leaf in found if id(leaf) in marked})
        self._fill()
        return [copies.get(id(leaf), leaf) for leaf in found]

    def _may_copy(self, leaf: Any, held: set[torch.UntypedStorage]) -> bool:
        """False if it is pinned, or is part of a wrapper tensor and lies in held memory."""
        if self._buffers.is_pinned(*leaves.extent(leaf).range):
            return False
        return type(leaf) is np.ndarray or leaf.untyped_storage() not in held

    def _for_upload(self, box: list[Any]) -> PartialBatch:
        """Clone each marked tensor that overlaps another, since an upload would keep the tie."""
        separator = Separator()
        self._has_objects = False
        box[0] = map_like_torch(box[0], separator.mark, partial(self._meet, separator))
        staying = _objects_that_stay(box) if self._has_objects else set()
        nest = Nest(box.pop(), partial(self._open, separator), closed=staying)
        arrays = list(nest.leaves)
        for region in layout.regions(list(map(leaves.extent, arrays))):
            for index in region.indices if len(region.indices) > 1 else ():
                if id(arrays[index]) in separator.marked:
                    arrays[index] = arrays[index].clone()
        return PartialBatch(nest.replace(arrays), staying)

    def _meet(self, separator: Separator, obj: Any) -> Any:
        """Handle an object that torch does not look into."""
        if self._buffers.torch_can_pin and pins_itself(obj):
            self._has_objects |= self._uploads  # without, the method's result is final
            self._fill()
            return obj.pin_memory()
        self._has_objects |= not isinstance(obj, np.number)
        return separator.meet(obj)

    def _open(self, separator: Separator, obj: Any) -> Reduction | None:
        """The opener of a batch. As with workers, a tensor on a device stays as it is."""
        if isinstance(obj, torch.Tensor) and leaves.locate(obj) is not leaves.HOST:
            return CLOSED
        if id(obj) in separator.self_pinning:
            reduction = nests.reduce(obj)
            return reduction and separator.mark_inside(reduction)
        return leaves.open_leaf(obj)


def _is_flat_and_pins_itself(box: list[Any]) -> bool:
    """Whether the batch is a new object with `pin_memory()`, and only tensors and plain values."""
    if not pins_itself(box[0]) or references_outside(box) or isinstance(box[0], Collection):
        return False
    kinds = set(map(type, getattr(box[0], "__dict__", {}).values()))
    return torch.Tensor in kinds and kinds <= _FLAT and not hasattr(box[0], "__slots__")


def _objects_that_stay(box: list[Any]) -> set[int]:
    """The ids of the objects in a batch that `device=` does not replace by copies.

    They are those that the dataset keeps, unless the batch holds no arrays but theirs.
    """
    private, held, _ = find_ownership(box)
    kept = {key: type(obj) for key, obj in held.items() if _is_object(obj)}
    if any(isinstance(obj, _ARRAYS) for obj in (*private.values(), *held.values())):
        # A generator still refers to the last sample that it gave. That goes with the others.
        new = Counter(map(type, private.values()))
        old = Counter(kept.values())
        moving = {key for key, kind in kept.items() if new[kind] >= old[kind]}
    else:
        moving = {key for key in kept if not isinstance(held[key], torch.utils.data.Dataset)}
    moving |= {key for key in kept if pins_itself(held[key])}
    if not moving:
        return set(kept)
    del private, held  # their references would be counted
    return {key for key, obj in find_ownership(box, moving).held.items() if _is_object(obj)}


def _is_object(obj: Any) -> bool:
    """False for classes, plain containers and arrays of any library."""
    kind = type(obj)
    is_array = issubclass(kind, _ARRAYS) or dlpack.is_producer(obj)
    return not (is_array or kind in (dict, list, tuple) or issubclass(kind, type))
