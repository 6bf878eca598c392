"""Memory that the user owns, registered where it lies.

A pin keeps its memory allocated and polls for other users, so the pin ends before the memory does.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence

from pinlane.accelerator.fences import bounded_waits, fencing
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsRegister
from pinlane.errors import AcceleratorUnavailableError, OutOfPinnedMemoryError, PinlaneError
from pinlane.memory import pools
from pinlane.memory.bounds import bounds
from pinlane.memory.budget import Account, budget
from pinlane.memory.registrations import Memory, Payer, Pin, Range, Registration, cluster
from pinlane.memory.snapshots import history
from pinlane.memory.snapshots.block_info import BlockInfo
from pinlane.system import forks
from pinlane.system.locks import Guard
from pinlane.system.mappings import private_file_ranges, shared_ranges
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import KIB, format_size
from pinlane.system.warn import warn

_WARN_BYTES = 64 * KIB  # a smaller copy is not worth reading the list of mappings

Claim = tuple[Memory, Range]
"""A request to pin an array: the whole buffer that it is a view of, and its own address range."""


class InPlace(Payer):
    """The in-place pins of one accelerator that are charged to one pool."""

    kind = "in_place"

    def __init__(self, table: "RegistrationTable", account: Account) -> None:
        super().__init__()
        self.label = f"pinned in place ({table.hooks.name})"
        self.account = account
        self._table = table

    def segments(self) -> list[list[BlockInfo]]:
        return [r.blocks() for r in self._table.registrations if r.holder is self]

    def collect(self) -> None:
        self._table.collect()

    def reclaim(self) -> None:
        self._table.reclaim()


class RegistrationTable:
    """One accelerator's registrations. Writers hold the lock across their driver calls, which
    must not interleave; readers need none, since the list is replaced and never changed.
    """

    def __init__(self, hooks: AcceleratorHooks, driver: SupportsRegister) -> None:
        self.hooks = hooks
        self.registrations: list[Registration] = []
        self._driver = driver
        self._fencing = fencing(hooks)
        self._lock = Guard()

    def near(self, start: int, end: int) -> list[Registration]:
        """Return the registrations that share a page with the bytes from `start` to `end`."""
        known = self.registrations
        first = bisect.bisect_right(known, start, key=lambda r: r.first_page + r.nbytes)
        return known[first : bisect.bisect_left(known, end, key=lambda r: r.first_page)]

    def pin(self, claims: Sequence[Claim]) -> None:
        """Pin all of these arrays, or none of them."""
        if self._lock.is_mine():
            raise PinlaneError(
                "pin_in_place() was called from a __del__ or signal handler that interrupted "
                "another change of the pins. Call it from ordinary code."
            )
        account = pools.account()
        holder = account.holder(self, lambda: InPlace(self, account))
        self.collect()
        _warn_of_copies({m for m, _ in claims if not verdict(self.hooks, m.start, m.end)})
        try:
            return self._try_pin(claims, holder)
        except OutOfPinnedMemoryError:
            pass
        nbytes = sum(memory.end - memory.start for memory in {memory for memory, _ in claims})
        budget.last_try(holder, nbytes, lambda: self._try_pin(claims, holder))

    def unpin(self, ranges: Iterable[Range]) -> None:
        """Drop the claims within `ranges`, and unregister what nobody wants any more."""
        interrupted = self._lock.is_mine()
        with self._lock:
            touched: dict[Registration, None] = {}
            for start, end in ranges:
                for registration in self.near(start, end):
                    touched[registration] = None
                    for pin in registration.pins:
                        if pin.memory.start < end and start < pin.memory.end:
                            pin.claims = {c for c in pin.claims if c[0] < start or c[1] > end}
            if not interrupted and not self._fencing.is_capturing():  # else a later call does it
                self._shrink(touched)

    def collect(self) -> None:
        """Drop each registration that has no live pin, once the device has finished with it."""
        if bounded_waits.get() is None and self._fencing.may_wait():
            self._lock.run_if_free(self._end_unwanted)

    def reclaim(self) -> None:
        if not self._lock.is_mine() and self._fencing.prepare_to_free():
            with self._lock:
                self._shrink(self.registrations)

    def _end_unwanted(self) -> None:
        dead = [r for r in self.registrations if not r.wanted()]
        if record := self._fencing.record:
            if unfenced := [r for r in dead if r.fence is None]:
                fence = record()
                for registration in unfenced:
                    registration.fence = fence
            dead = [r for r in dead if r.fence is not None and r.fence.done()]
        elif dead:
            self._fencing.synchronize()
        if dead:
            self._replace(dead, [])

    def _try_pin(self, claims: Sequence[Claim], holder: InPlace) -> None:
        with self._lock:
            asked: dict[Memory, set[Range]] = {}
            for memory, view in claims:
                if not self._pinned_elsewhere(memory):
                    asked.setdefault(memory, set()).add(view)
            near = {r: None for memory in asked for r in self.near(memory.start, memory.end)}
            known = {pin.memory: pin for registration in near for pin in registration.pins}
            fresh = [Pin(m, holder, views) for m, views in asked.items() if m not in known]
            old = {r: None for p in fresh for r in self.near(p.memory.start, p.memory.end)}
            kept = [p for r in old for p in r.pins if p.memory in asked or p.wanted()]
            if fresh:
                self._change(list(old), cluster(fresh + kept))
            for pin in fresh:
                pin.memory.guard()
            for memory in asked.keys() & known.keys():
                known[memory].claims = known[memory].claims | asked[memory]
            for registration in near:
                registration.fence = None

    def _pinned_elsewhere(self, memory: Memory) -> bool:
        return not self.near(memory.start, memory.end) and _is_pinned(self.hooks, memory)

    def _shrink(self, registrations: Iterable[Registration]) -> None:
        """Cut these registrations down to the pins that are still wanted."""
        old = []
        new = []
        for registration in registrations:
            if len(wanted := registration.wanted()) < len(registration.pins):
                old.append(registration)
                for smaller in cluster(wanted):
                    smaller.holder = registration.holder  # so that no limit can refuse it
                    new.append(smaller)
        self._change(old, new)

    def _change(self, old: list[Registration], new: list[Registration]) -> None:
        if old:
            if self._fencing.is_capturing():
                raise PinlaneError(
                    "This memory shares a page with memory that is pinned in place, so pinning it "
                    "must wait for the device, which would break the graph capture. Pin it first."
                )
            self._fencing.synchronize()
        self._replace(old, new)

    def _replace(self, old: list[Registration], new: list[Registration]) -> None:
        """Register `new` in place of `old`. Room for both is held, so `old` can be put back."""
        held = _sizes(old)
        needed = _sizes(new)
        now = set(old)
        try:
            for holder, nbytes in (needed - held).items():
                budget.charge(holder.charge, nbytes)
            self._swap(now, old, new)
            self._commit({*old, *new}, now)
        except BaseException as error:
            try:
                self._swap(now, new, old)
            finally:
                self._commit({*old, *new}, now)
            budget.explain(error, needed.total() - held.total())
            raise

    def _commit(self, touched: set[Registration], now: set[Registration]) -> None:
        """Update the table and the budget: of the `touched` registrations, those in `now` exist."""
        others = [r for r in self.registrations if r not in touched]
        self.registrations = sorted([*others, *now], key=lambda r: r.start)
        used = _sizes(self.registrations)
        for holder in _sizes(touched):
            budget.correct(holder.charge, used[holder])

    def _swap(
        self, now: set[Registration], old: list[Registration], new: list[Registration]
    ) -> None:
        """Unregister `old` and register `new`, skipping ranges that are in both.

        `now` is the set of existing registrations. It is right after every step, for a rollback.
        """
        same = {(r.start, r.end) for r in old} & {(r.start, r.end) for r in new}
        for gone in [r for r in old if r in now]:
            if (gone.start, gone.end) not in same:
                self._tell_driver(now, gone, pinned=False)
                budget.count_free(gone.holder)
            now.discard(gone)
            if history.on:
                for run in gone.runs():
                    history.note("free_completed", gone.holder, run.address, run.nbytes)
                history.note("segment_free", gone.holder, gone.first_page, gone.nbytes)
        for made in [r for r in new if r not in now]:
            if (made.start, made.end) not in same:
                self._tell_driver(now, made, pinned=True)
                budget.count_allocation(made.holder.charge)
            now.add(made)
            if history.on:
                history.note("segment_alloc", made.holder, made.first_page, made.nbytes)
                for run in made.runs():
                    history.note("alloc", made.holder, run.address, run.nbytes)

    def _tell_driver(self, now: set[Registration], one: Registration, pinned: bool) -> None:
        """Register or unregister `one`, and update the set `now` even if Ctrl-C interrupts."""
        start = one.start
        nbytes = one.end - one.start

        def note(is_pinned: bool) -> None:
            bounds(self.hooks).discard(start, nbytes)
            now.discard(one)
            if is_pinned:
                bounds(self.hooks).add(start, nbytes)
                now.add(one)

        try:
            (self._driver.register if pinned else self._driver.unregister)(start, nbytes)
            note(pinned)
        except (KeyboardInterrupt, SystemExit):  # before or after the driver's call
            note(self.hooks.is_pinned_ptr(start))
            raise


def _sizes(registrations: Iterable[Registration]) -> Counter[Payer]:
    sizes: Counter[Payer] = Counter()
    for registration in registrations:
        sizes[registration.holder] += registration.nbytes
    return sizes


tables: dict[AcceleratorHooks, RegistrationTable] = {}
forks.in_child(tables.clear)


def pin(hooks: AcceleratorHooks, claims: Sequence[Claim]) -> None:
    """Pin arrays where they lie. Memory that something else has pinned is left to it."""
    if isinstance(hooks, SupportsRegister):
        (tables.get(hooks) or tables.setdefault(hooks, RegistrationTable(hooks, hooks))).pin(claims)
    elif not all(_is_pinned(hooks, memory) for memory, _ in claims):
        raise AcceleratorUnavailableError(
            f"The {hooks.name} accelerator cannot register memory that exists already, so it "
            "cannot pin in place. Use pin_memory() for a pinned copy, or fill a pinlane.empty()."
        )


def unpin(ranges: Sequence[Range]) -> None:
    """Drop the claims that lie within `ranges`, whichever accelerator they were made for."""
    for table in list(tables.values()):
        table.unpin(ranges)


def verdict(hooks: AcceleratorHooks, start: int, end: int) -> bool | None:
    """Whether these bytes are pinned in place; None if they share no page with a pin.

    The driver cannot tell: it reports unrelated bytes between two pins as pinned.
    """
    table = tables.get(hooks)
    if table is None or not (near := table.near(start, end)):
        return None
    for pin in near[0].pins:
        if pin.claims and pin.memory.start <= start < pin.memory.end:
            start = pin.memory.end
    return start >= end


def _warn_of_copies(memories: set[Memory]) -> None:
    """Warn of private file mappings: pinning asks for write access, which copies each page."""
    if sum([memory.end - memory.start for memory in memories]) < _WARN_BYTES:
        return
    private = private_file_ranges()
    nbytes = sum([memory.end - memory.start for memory in memories if private.find(memory.start)])
    if nbytes >= _WARN_BYTES:
        warn(
            f"pin_in_place() copies {format_size(nbytes)} into RAM, because it is a private "
            "mapping of a file, as from torch.load(mmap=True). To avoid the copy, keep the file in "
            "memory, such as in /dev/shm, and map it shared; writes then change the file. GPU "
            "drivers cannot pin a shared mapping of a file on disk.",
            RuntimeWarning,
        )


def private_bytes() -> int:
    """Return the bytes pinned in place that a forked child would copy instead of share."""
    pins = [
        pin.memory
        for table in list(tables.values())
        for registration in table.registrations
        for pin in registration.wanted()
    ]
    shared = shared_ranges() if pins else Ranges()
    return sum([memory.end - memory.start for memory in pins if not shared.find(memory.start)])


def _is_pinned(hooks: AcceleratorHooks, memory: Memory) -> bool:
    return hooks.is_pinned_ptr(memory.start) and hooks.is_pinned_ptr(memory.end - 1)
