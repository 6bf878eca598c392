"""Device arrays on their way into fresh pinned memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pinlane.arrays import layout, leaves
from pinlane.arrays.layout import AddressRange, Contents
from pinlane.pinning import placing
from pinlane.pinning.pin import pin_for
from pinlane.transfers import in_flight, links
from pinlane.transfers.in_flight import Transfer
from pinlane.transfers.interface import OnDevice


class _Download(NamedTuple):
    """One copy: of an array, or of the bytes that several share."""

    source: OnDevice
    positions: list[int]
    """The index of each of its arrays among the nest's leaves."""
    contents: Contents
    shared: layout.Region | None


def download(
    found: Sequence[Any], place: placing.Place = placing.place, *, keep_storages: bool = False
) -> tuple[list[Any], list[Transfer]]:
    """Begin to copy the device arrays among these leaves. Returns all leaves, and the copies.

    Arrays that overlap are copied once. With `keep_storages`, neighbours stay together too.
    """
    results = list(found)
    begun = []
    by_memory: dict[Any, dict[int, OnDevice]] = defaultdict(dict)
    for position, leaf in enumerate(found):
        if link := links.link_from(leaf):
            in_flight.get_ready(link.hooks)
            if source := link.locate(leaf):
                by_memory[link.key(source.memory), source.stream][position] = source
            else:
                results[position] = pin_for(link.hooks, leaf.cpu())
    by_hooks = defaultdict(list)
    for sources in by_memory.values():
        for planned in _plan(sources, keep_storages):
            by_hooks[planned.source.link.hooks].append(planned)
    for hooks, downloads in by_hooks.items():
        placed = place(hooks, [planned.contents for planned in downloads])
        for planned, (address, arrays) in zip(downloads, placed, strict=True):
            if planned.contents.nbytes:
                begun.append(_begin(planned, address, arrays))
            for position, array in zip(planned.positions, arrays, strict=True):
                results[position] = leaves.stand_in(found[position], array)
    return results, begun


def _plan(sources: dict[int, OnDevice], keep_storages: bool) -> Iterator[_Download]:
    """Plan the copies for arrays that lie in one device allocation."""
    positions = list(sources)
    extents = [source.extent for source in sources.values()]
    for region in layout.regions(extents, (lambda _: None) if keep_storages else None):
        chosen = [positions[index] for index in region.indices]
        payload = sum([extents[index].form.nbytes for index in region.indices])
        # A few columns of a matrix span nearly all of it, and are cheaper to copy one by one.
        if len(chosen) > 1 and (keep_storages or 2 * payload >= region.nbytes):
            yield _Download(sources[chosen[0]], chosen, layout.contents(region, extents), region)
            continue
        for position in chosen:
            source = sources[position]
            yield _Download(source, [position], source.link.host_contents(source), None)


def _begin(planned: _Download, address: int, arrays: list[Any]) -> Transfer:
    source = planned.source
    region = planned.shared
    in_flight.before_filling(address, planned.contents.nbytes)
    if region is None:
        return in_flight.add(source.link.download(source, arrays[0]))
    host = AddressRange(address + region.lead, region.nbytes)
    return in_flight.add(source.download_bytes(region.start, host, arrays))
