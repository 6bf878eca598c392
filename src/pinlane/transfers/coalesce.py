"""Plans how host arrays travel in as few copies as possible."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.arrays import layout
from pinlane.arrays.layout import AddressRange, Region
from pinlane.memory import in_place
from pinlane.memory.bounds import bounds
from pinlane.system.sizes import ALIGNMENT_BYTES, KIB, MIB

SMALL_BYTES = 64 * KIB  # packing less than this costs less than a copy of its own
BIG_BATCH_BYTES = 4 * MIB
PACK_BYTES = 256 * MIB  # more is not packed into one allocation on the device


class Bundle(NamedTuple):
    """Regions that become one allocation on the device."""

    address: int | None
    """The pinned address where the regions lie together, or None if they need packing first."""
    nbytes: int
    regions: list[Region]
    offsets: list[int]
    """The offset of each region's first byte within the bundle."""


def pinned_range(hooks: AcceleratorHooks, start: int, nbytes: int) -> AddressRange | None:
    """Return the single pinned range that holds all of these bytes, or None if none is known."""
    # What lies between two pins is registered, but its owner takes it for unpinned.
    if not nbytes or in_place.verdict(hooks, start, start + nbytes) is False:
        return None
    if found := bounds(hooks).find(start, nbytes):
        return AddressRange(*found) if found[0] <= start and start + nbytes <= sum(found) else None
    # Another allocator, such as torch's, pins each storage whole.
    pinned = hooks.is_pinned_ptr(start) and hooks.is_pinned_ptr(start + nbytes - 1)
    return AddressRange(start, nbytes) if pinned else None


def home(hooks: AcceleratorHooks, region: Region) -> AddressRange | None:
    """Return the pinned range from which a region can be copied without staging, or None."""
    if region.misaligned:
        return None
    return pinned_range(hooks, region.start - region.lead, region.lead + region.nbytes)


def alone(hooks: AcceleratorHooks, region: Region) -> Bundle:
    """A bundle of just this region."""
    address = region.start - region.lead if home(hooks, region) else None
    return Bundle(address, region.lead + region.nbytes or ALIGNMENT_BYTES, [region], [region.lead])


def bundles(hooks: AcceleratorHooks, regions: Sequence[Region]) -> Iterator[Bundle]:
    """Group regions into few copies, packing them together only where that is cheaper."""
    groups = [list(regions)]
    if sum(region.nbytes for region in regions) > BIG_BATCH_BYTES:
        # Small arrays go apart, or a kept label would keep the images on the device.
        small = [region for region in regions if region.nbytes < SMALL_BYTES]
        groups = [[region for region in regions if region.nbytes >= SMALL_BYTES], small]
    for group in groups:
        loose = []
        runs = _runs(hooks, group)
        for pinned, run in runs:
            if pinned and (len(runs) == 1 or sum(region.nbytes for region in run) >= SMALL_BYTES):
                start = _aligned_start(run)
                end = max(r.start + r.nbytes for r in run)
                yield Bundle(start, end - start, run, [region.start - start for region in run])
            else:
                loose += run
        if loose:
            yield from _packed(loose)


def _runs(hooks: AcceleratorHooks, regions: list[Region]) -> list[tuple[bool, list[Region]]]:
    """Split regions into groups that can each be one copy, and say whether each is pinned.

    A pinned group lies in one pinned range and fills about half of its span or more. All the
    unpinned regions form one group.
    """
    homes: dict[AddressRange | None, list[Region]] = defaultdict(list)
    for region in regions:
        homes[home(hooks, region)].append(region)
    runs = []
    for pinned, run in homes.items():
        payload = sum(region.nbytes for region in run)
        spanned = run[-1].start + run[-1].nbytes - run[0].start
        # A registration may begin at any byte, and a copy may not begin before it.
        if pinned is None or (
            spanned <= 2 * payload + SMALL_BYTES and _aligned_start(run) >= pinned.start
        ):
            runs.append((pinned is not None, run))
        else:
            runs += [(True, [region]) for region in run]
    return runs


def _aligned_start(run: list[Region]) -> int:
    """Where a copy must begin to keep each array as well aligned on the device as it is here."""
    start = run[0].start - run[0].lead
    return start - start % ALIGNMENT_BYTES if len(run) > 1 else start


def _packed(regions: list[Region]) -> Iterator[Bundle]:
    for indices in layout.batches([region.nbytes for region in regions], PACK_BYTES):
        batch = [regions[index] for index in indices]
        *starts, nbytes = layout.offsets([region.lead + region.nbytes for region in batch])
        leads = [start + region.lead for start, region in zip(starts, batch, strict=True)]
        yield Bundle(None, nbytes, batch, leads)
