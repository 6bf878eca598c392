"""How host arrays travel in as few copies as possible."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays.layout import ALIGNMENT_BYTES, Region
from pinlane.memory import in_place
from pinlane.memory.bounds import bounds
from pinlane.system.sizes import KIB, MIB
from pinlane.transfers import in_flight
from pinlane.transfers.in_flight import Span

SMALL_BYTES = 64 * KIB  # packing less than this costs less than a copy of its own
BIG_BATCH_BYTES = 4 * MIB
PACK_BYTES = 256 * MIB  # more is not packed at once, so that a whole model fits the budget

Stage = Callable[[int], tuple[int, Any]]
"""Gives the address of that many fresh bytes, and what keeps them alive."""


@dataclass(frozen=True)
class Parcel:
    """Host bytes that go in one copy."""

    address: int
    nbytes: int
    contents: list[tuple[Region, int]]
    """Each region, and its offset."""
    block: Any = None
    """What the regions were packed into, unless they travel from where they lie."""


def home(hooks: AcceleratorHooks, region: Region) -> Span | None:
    """The one pinned range that holds all of a region, as far as it is known."""
    start, nbytes = region.start - region.lead, region.lead + region.nbytes
    # What lies between two pins is registered, but its owner takes it for unpinned.
    if not region.nbytes or in_place.verdict(hooks, start, start + nbytes) is False:
        return None
    if found := bounds(hooks).find(start, nbytes):
        return found if found[0] <= start and start + nbytes <= sum(found) else None
    # Another allocator, such as torch's, pins each storage whole.
    pinned = hooks.is_pinned_ptr(start) and hooks.is_pinned_ptr(start + nbytes - 1)
    return (start, nbytes) if pinned else None


def parcels(hooks: AcceleratorHooks, regions: Sequence[Region], stage: Stage) -> Iterator[Parcel]:
    """Pack each parcel only when it is asked for, so that the one before is under way by then."""
    groups = [list(regions)]
    if sum(region.nbytes for region in regions) > BIG_BATCH_BYTES:
        # A parcel becomes one allocation on the device, and a kept label must not hold the images.
        small = [region for region in regions if region.nbytes < SMALL_BYTES]
        groups = [[region for region in regions if region.nbytes >= SMALL_BYTES], small]
    for group in groups:
        loose = []
        runs = _runs(hooks, group)
        for span, run in runs:
            if span and (len(runs) == 1 or sum(region.nbytes for region in run) >= SMALL_BYTES):
                yield _in_place(run)
            else:
                loose += run
        for batch in _batches(loose):
            yield _packed(batch, stage)


def _runs(hooks: AcceleratorHooks, regions: list[Region]) -> list[tuple[Span | None, list[Region]]]:
    """Regions that share a pinned range and fill at least half of what they span."""
    homes: dict[Span | None, list[Region]] = defaultdict(list)
    for region in regions:
        homes[home(hooks, region)].append(region)
    runs = []
    for span, run in homes.items():
        payload = sum(region.nbytes for region in run)
        spanned = run[-1].start + run[-1].nbytes - run[0].start
        # A registration may begin at any byte, and a copy may not begin before it.
        if span is None or (
            spanned <= 2 * payload + SMALL_BYTES and _aligned_start(run) >= span[0]
        ):
            runs.append((span, run))
        else:
            runs += [(span, [region]) for region in run]
    return runs


def _aligned_start(run: list[Region]) -> int:
    """Where a copy must begin to keep each array as well aligned on the device as it is here."""
    start = run[0].start - run[0].lead
    return start - start % ALIGNMENT_BYTES if len(run) > 1 else start


def _in_place(run: list[Region]) -> Parcel:
    start = _aligned_start(run)
    end = max(region.start + region.nbytes for region in run)
    return Parcel(start, end - start, [(region, region.start - start) for region in run])


def _batches(regions: list[Region]) -> Iterator[list[Region]]:
    batch: list[Region] = []
    total = 0
    for region in regions:
        if batch and total + region.nbytes > PACK_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(region)
        total += region.nbytes
    if batch:
        yield batch


def _packed(regions: list[Region], stage: Stage) -> Parcel:
    in_flight.before_reading([(region.start, region.nbytes) for region in regions])
    address, block = stage(sum([region.footprint for region in regions]))
    contents, offset = [], 0
    for region in regions:
        ctypes.memmove(address + offset + region.lead, region.start, region.nbytes)
        contents.append((region, offset + region.lead))
        offset += region.footprint
    return Parcel(address, offset, contents, block)
