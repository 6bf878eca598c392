"""`out=`: copies into the arrays of an existing nest. All is checked before anything is copied."""

import sys
from collections.abc import Callable, Hashable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pinlane.arrays import leaves, ndarrays, overlaps
from pinlane.arrays.layout import Extent, Region
from pinlane.arrays.nests import LEAF, Nest, children, step_to
from pinlane.pinning import dlpack
from pinlane.system import torch_private
from pinlane.transfers import coalesce, in_flight, links
from pinlane.transfers.download import download
from pinlane.transfers.in_flight import CopiedRange, Transfer
from pinlane.transfers.interface import DeviceLink, OnDevice, compact, readable
from pinlane.transfers.staging import Sender
from pinlane.transfers.upload import Upload


class _Side(NamedTuple):
    """The source or the target of a copy."""

    array: Any
    link: DeviceLink | None
    """The link to the array's device, or None if it is on the host."""
    on_device: OnDevice | None
    extent: Extent | None
    """The array's layout, or None if it is not dense, like a sparse tensor."""

    @classmethod
    def of(cls, array: Any) -> "_Side":
        if link := links.link_from(array):
            found = link.locate(array)
            return cls(array, link, found, found and found.extent)
        if isinstance(array, np.ndarray):
            dense = ndarrays.holds_bytes(array) and not isinstance(array, np.ma.MaskedArray)
        else:
            dense = leaves.adapter().is_strided(array) and not leaves.is_fake(array)
        return cls(array, None, None, leaves.extent(leaves.bare(array)) if dense else None)

    def describe(self) -> str:
        form = self.array if self.extent is None else self.extent.form
        return f"shape {tuple(form.shape)} and dtype {ndarrays.dtype_name(form.dtype)}"

    def identity(self) -> Hashable:
        """Return a key that is equal for arrays that are the same view of the same memory."""
        if self.extent is None or not self.extent.nbytes:
            return id(self.array)
        return self.memory(), self.extent.origin, self.extent.form

    def memory(self) -> Hashable:
        """Return a key for the device allocation that holds the array, or None on the host."""
        return self.on_device and self.on_device.link.key(self.on_device.memory)

    def overlaps(self, other: "_Side") -> bool:
        if self.extent is None or other.extent is None or self.memory() != other.memory():
            return False
        return overlaps.share_bytes(self.extent, other.extent)


class _Pair(NamedTuple):
    """One array to copy, and the one in `out` that receives it."""

    path: str
    source: _Side
    target: _Side


def copy_into(
    out: Any, obj: Any, link: DeviceLink | None, *, any_device: bool = False
) -> list[Transfer]:
    """Begin to copy `obj` into `out`, which must be on `link`'s device. Return the downloads."""
    matcher = _Matcher()
    matcher.match(obj, out, "out", None)
    pairs: dict[Hashable, _Pair] = {}
    for pair in matcher.pairs:
        _check(pair, link, any_device)
        first = pairs.setdefault(pair.target.identity(), pair)
        if first.source.identity() != pair.source.identity():
            _refuse(pair.path, f"is tied to {first.path}, but their sources are different arrays")
    _check_overlaps(list(pairs.values()))
    for used in {side.link for pair in pairs.values() for side in (pair.source, pair.target)}:
        if used is not None:
            in_flight.get_ready(used.hooks)
    senders: dict[Any, Sender] = {}
    begun = [_copy(pair.source, pair.target, senders) for pair in pairs.values()]
    for update in matcher.updates:
        update()
    return [transfer for transfer in begun if transfer is not None]


class _Matcher:
    """Walks two nests side by side."""

    def __init__(self) -> None:
        self.pairs: list[_Pair] = []
        self.updates: list[Callable[[], None]] = []
        """Calls that copy the values that are not arrays, such as a step count, into `out`."""
        self._seen: set[tuple[int, int]] = set()

    def match(self, source: Any, out: Any, path: str, store: Callable[[Any], None] | None) -> None:
        if _is_array(source) and _is_array(out):
            arrays = [
                a if links.open_array(a) is LEAF else dlpack.as_array(a) for a in (source, out)
            ]
            if links.open_array(out) is not LEAF and not isinstance(out, dlpack.PinnedArray):
                _refuse(path, f"is a {type(out).__name__}, which pinlane cannot write to")
            self.pairs.append(_Pair(path, *map(_Side.of, arrays)))
        elif not (_holds_arrays(source) or _holds_arrays(out)):
            if store is not None:
                self.updates.append(partial(store, source))
            elif source != out:
                _refuse(path, f"is {out!r} and cannot be changed, but its source is {source!r}")
        elif (id(source), id(out)) not in self._seen:
            self._seen.add((id(source), id(out)))
            sources = _children(source)
            targets = _children(out)
            if not (sources or targets) or _is_array(source) or _is_array(out):
                _refuse(path, f"is a {type(out).__name__}, its source a {type(source).__name__}")
            for key in [
                key for key in (*sources, *targets) if (key in sources) != (key in targets)
            ]:
                _refuse(
                    path + step_to(out, key), "is missing" if key in sources else "has no source"
                )
            for key, child in sources.items():
                self.match(child, targets[key], path + step_to(out, key), _storer(out, key))


def _is_array(obj: Any) -> bool:
    return links.open_array(obj) is LEAF or dlpack.is_producer(obj)


def _holds_arrays(obj: Any) -> bool:
    nest = Nest(obj, links.open_array)
    return bool(nest.leaves) or any(map(dlpack.is_producer, nest.objects))


def _children(obj: Any) -> dict[Any, Any]:
    """A Module's children are its weights alone, so that it keeps its own hooks and mode."""
    if isinstance(obj, Mapping | Sequence) or not hasattr(obj, "named_modules"):
        return children(obj)
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, module in obj.named_modules(remove_duplicate=False)
        for name, tensor in torch_private.own_tensors(module).items()
    }


def _storer(container: Any, key: Any) -> Callable[[Any], None] | None:
    if isinstance(container, MutableMapping | MutableSequence):
        return partial(container.__setitem__, key)
    if isinstance(container, Mapping | Sequence):
        return None
    return partial(object.__setattr__, container, key)


def _refuse(path: str, problem: str) -> NoReturn:
    raise ValueError(f"{path} {problem}. Nothing was copied: `out` must match what is copied.")


def _check(pair: _Pair, link: DeviceLink | None, any_device: bool) -> None:
    path, source, target = pair
    if source.describe() != target.describe():
        _refuse(path, f"has {target.describe()}, but its source has {source.describe()}")
    is_text = isinstance(target.array, np.ndarray) and not ndarrays.holds_numbers(target.array)
    if (target.link is None) != (link is None or is_text):
        _refuse(path, f"must be on the {'host' if target.link else 'device'}")
    if link is not None and target.link is not None and not any_device:
        stream = target.on_device.stream if target.on_device else target.link.current_stream()
        if (target.link.hooks, stream.device) != (link.hooks, link.current_stream().device):
            _refuse(path, "is on another device than the one named")
    if isinstance(target.array, np.ndarray) and not target.array.flags.writeable:
        _refuse(path, "is read-only")
    if target.extent and target.extent.form.nbytes > target.extent.nbytes:
        _refuse(path, "is expanded, so that its items share memory")
    if leaves.is_tensor(target.array) and (target.array.is_conj() or target.array.is_neg()):
        _refuse(path, "is conjugated or negated lazily")
    if _by_framework(source, target):
        return
    if source.extent is None or target.extent is None or (source.link and target.link):
        _refuse(path, f"is a {type(target.array).__name__} that cannot be filled from its source")
    if target.on_device and not hasattr(target.on_device.stream, "upload_into"):
        _refuse(path, "is on a device whose backend lacks Stream.upload_into")
    if target.link and not (target.extent.is_gapless or leaves.is_tensor(target.array)):
        _refuse(path, "has gaps between its items, which its device cannot skip")


def _check_overlaps(pairs: list[_Pair]) -> None:
    """Refuse targets that overlap a source or each other: one copy would overwrite another."""
    by_memory: dict[Hashable, list[tuple[Extent, _Pair, bool]]] = {}
    for pair in pairs:
        written = pair.source.identity() != pair.target.identity()
        for side, is_target in [(pair.source, False), (pair.target, True)][: 1 + written]:
            if side.extent is not None:
                by_memory.setdefault(side.memory(), []).append((side.extent, pair, is_target))
    for arrays in by_memory.values():
        for indices in overlaps.neighbours([extent for extent, _, _ in arrays]):
            ordered = sorted((arrays[index] for index in indices), key=lambda array: not array[2])
            (extent, pair, is_target), (other_extent, other, other_is_target) = ordered
            if not (is_target and overlaps.share_bytes(extent, other_extent)):
                continue
            if not other_is_target:
                _refuse(pair.path, f"shares memory with the source of {other.path}")
            if not pair.source.overlaps(other.source):
                _refuse(pair.path, f"shares memory with {other.path}, but their sources do not")


def _by_framework(source: _Side, target: _Side) -> bool:
    """Whether torch or NumPy does the copy, since it is not one of bytes across the bus."""
    if source.extent and target.extent and (source.link is None) != (target.link is None):
        return False
    arrays = source.array, target.array
    return all(map(leaves.is_tensor, arrays)) or all(isinstance(a, np.ndarray) for a in arrays)


def _copy(source: _Side, target: _Side, senders: dict[Any, Sender]) -> Transfer | None:
    if source.identity() == target.identity() or (target.extent and not target.extent.nbytes):
        return None
    if leaves.is_tensor(target.array):  # as after any write in place, autograd must notice
        sys.modules["torch"].autograd.graph.increment_version(target.array)
    if _by_framework(source, target) or not (source.link or target.link):
        _assign(target, source)
    elif place := target.on_device:
        sender = senders.setdefault(place.stream, Sender(place.link, place.stream))
        _upload(sender, place, place.link.dense(leaves.bare(source.array)))
    elif (place := source.on_device) and target.extent:
        strides = place.link.host_contents(place).members[0].form.byte_strides
        if target.extent.is_gapless and target.extent.form.has_strides(strides):
            return in_flight.add(place.link.download(place, leaves.bare(target.array)))
        [array], begun = download([source.array])
        in_flight.wait(begun)
        _assign(target, _Side.of(array))
    return None


def _assign(target: _Side, source: _Side) -> None:
    """Copy with torch or NumPy. It blocks if either side is on the host."""
    for side in (source, target):
        if side.link is None:
            for leaf in Nest(side.array, leaves.open_leaf).leaves:
                if leaves.locate(leaf) is leaves.HOST:
                    in_flight.before_reading([leaves.extent(leaf).range], writing=side is target)
    if leaves.is_tensor(target.array) and leaves.is_tensor(source.array):
        leaves.adapter().assign(target.array, source.array)
    elif source.extent is None or target.extent is None:
        target.array[...] = source.array
    else:
        values = compact(leaves.bare(source.array))
        ndarrays.items(target.extent)[...] = ndarrays.items(leaves.extent(values))


def _upload(sender: Sender, target: OnDevice, source: Any) -> None:
    form = target.extent.form
    extent = leaves.extent(source)
    if not target.extent.is_gapless:  # only torch gets here, and can scatter on the device
        moved = Upload(sender, Nest(source, links.open_array)).finish()
        leaves.adapter().assign(target.extent.array, moved)
        return
    below = target.extent.origin - target.extent.start
    if not form.has_strides(extent.form.byte_strides):
        items = ndarrays.items(leaves.extent(readable(source)))
        source = np.ndarray(
            form.shape, items.dtype, bytearray(form.nbytes), below, form.byte_strides
        )
        source[...] = items
        extent = leaves.extent(source)
    bundle = coalesce.alone(sender.link.hooks, Region(extent.start, extent.nbytes, 0, [0]))
    ranges = [CopiedRange(extent.range, target.extent.start)] if bundle.address else []
    sender.send(bundle, ranges, (source, target.memory), target.memory, target.extent.start)
