"""A cheap fingerprint of a stream's items, to prove that a replay gives the same ones again.

Each field of the items has a checksum of its own. Augmentation may change some fields and leave the
order alone, so one field that tells items apart, such as a label or a key, is proof enough.
"""

import enum
import itertools
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from pinlane.loader.replay.columns import columns

Fingerprint = dict[str, Any]
"""The "sums" of each field over all items, and each field's "first" few checksums.

For a stream with a state, it covers the batches since the snapshot that was taken "after" so many.
"""

TRIED_ITEMS = 32
"""How many items the trial for random draws reads."""
_KEPT = 64
_SEARCHED = 20_000
"""Among how many items of a replay the first ones are looked for."""
_MOST_FIELDS = 32
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


class Likeness(enum.Enum):
    """What a replay's items say of its order."""

    SAME = enum.auto()
    DIFFERENT = enum.auto()
    UNKNOWN = enum.auto()
    """Some fields differ, and those that are the same would be so in any order."""
    UNREADABLE = enum.auto()
    """No field differs, but some cannot be read, and the others would agree in any order."""


class Fingerprinter:
    """Looks at every item that a stream gives."""

    def __init__(self, after: int = 0) -> None:
        self.items = 0
        self.is_new = False
        """Whether it has seen a batch since the last `take`."""
        self.evidence: Evidence | None = None
        """Set during a replay."""
        self._after = after
        self._sums: dict[str, int] = {}
        self._first: dict[str, str] = {}
        self._items_taken = 0

    def add(self, items: Sequence[Any]) -> None:
        """Take in the items of one batch."""
        sums = self._sums
        for name, values, data in columns(items):
            if name not in sums and len(sums) >= _MOST_FIELDS:
                sums["other fields"] = zlib.crc32(data, sums.get("other fields", 0))
                continue
            sums[name] = zlib.crc32(data, sums.get(name, 0))
            if self.items < _KEPT:
                kept = _checksums(data, len(values), _KEPT - self.items)
                self._first[name] = self._first.get(name, "") + kept.hex()
            if self.evidence is not None and self.items < _SEARCHED:
                self.evidence.add(name, values, _checksums(data, len(values), _SEARCHED))
        self.items += len(items)
        self.is_new = True

    def take(self) -> Fingerprint:
        """Return the keys of the fingerprint that have changed since the last call."""
        news: Fingerprint = {"sums": self._sums.copy()}
        if self._items_taken < _KEPT:
            news["first"] = self._first.copy()
            news["after"] = self._after
            self._items_taken = self.items
        self.is_new = False
        return news

    def begins_like(self, saved: Fingerprint) -> bool:
        """Whether its first items, as far as it has seen them, are those of that fingerprint."""
        first = saved.get("first", {})
        return all(first.get(name, "").startswith(text) for name, text in self._first.items())

    def so_far(self) -> Fingerprint:
        """Return the whole fingerprint."""
        return {"sums": self._sums.copy(), "first": self._first.copy()}


class Evidence:
    """The fields of a replay's items, as far as it takes to judge a fingerprint that differs."""

    def __init__(self) -> None:
        self._checksums: dict[str, list[int]] = {}
        self._numbers: dict[str, list[float]] = {}
        self._kinds: dict[str, str] = {}
        self._unread = set[str]()

    def add(self, name: str, values: Sequence[Any], checksums: bytes) -> None:
        new = array("q", checksums)
        self._checksums.setdefault(name, []).extend(new)
        numbers = self._numbers.setdefault(name, [])
        for value, checksum in zip(values[: 256 - len(numbers)], new, strict=False):
            self._kinds[name], number = _describe(value)
            is_empty = isinstance(value, str | bytes | list | tuple | dict) and not value
            if not checksum and number is None and not is_empty:
                self._unread.add(name)
            numbers.append(checksum if number is None else number)

    def judge(
        self, own: Fingerprint, saved: Fingerprint, may_draw_anew: bool, draws: Collection[str] = ()
    ) -> tuple[Likeness, list[str]]:
        """Compare this reading's `own` fingerprint with another, and name the fields that differ.

        `may_draw_anew` says that the two could not have had the same random draws. `draws` are
        fields that stayed the same when the generators did, so they are random draws if they vary.
        """
        names = saved["sums"].keys() | own["sums"].keys()
        draws = {
            name for name in draws if len(set(self._checksums.get(name, ())[1:TRIED_ITEMS])) > 1
        }
        if may_draw_anew:
            names -= draws
            saved = saved | {
                "first": {n: t for n, t in saved.get("first", {}).items() if n in names}
            }
        differing = sorted(n for n in names if saved["sums"].get(n) != own["sums"].get(n))
        same = [name for name in names if name not in differing and name not in draws]
        if not differing:
            if self._unread and not any(map(self.tells_items_apart, same)):
                return Likeness.UNREADABLE, sorted(self._unread)
            return Likeness.SAME, differing
        if keys := list(filter(self.tells_items_apart, same)):
            # Such a field can also be a seeded draw that has nothing to do with the item.
            return Likeness.DIFFERENT if self.has_moved(saved, keys) else Likeness.SAME, differing
        may_be_augmented = (
            any(map(self.varies, same))
            or any(len(self._checksums.get(name, ())) == 1 for name in same)
            or (may_draw_anew and all(map(self.is_real, differing)))
        )
        if not may_be_augmented or any(map(self.is_integer, differing)) or self.has_moved(saved):
            return Likeness.DIFFERENT, differing
        return Likeness.UNKNOWN, differing

    def constant_after_the_first(self) -> set[str]:
        """Return the fields in which all items but the first are the same."""
        return {
            n for n, sums in self._checksums.items() if len(sums) > 2 and len(set(sums[1:])) == 1
        }

    def varies(self, name: str) -> bool:
        return len(set(self._checksums.get(name, ()))) > 1

    def is_integer(self, name: str) -> bool:
        return self._kinds.get(name) == "integer"

    def is_real(self, name: str) -> bool:
        return self._kinds.get(name) == "real"

    def tells_items_apart(self, name: str) -> bool:
        """A counter does not, with its one or two steps, nor a name that seldom changes."""
        numbers = self._numbers.get(name, [])
        steps = [float(f"{b - a:.3g}") for a, b in itertools.pairwise(numbers)]
        return len(set(steps)) > 2 and 4 * sum(map(bool, steps)) >= len(steps)

    def has_moved(self, saved: Fingerprint, keys: Sequence[str] = ()) -> bool:
        """Whether a value of the first reading has come with another item, and not with its own.

        Items that agree in the fields `keys` may be the same item, twice.
        """
        identities = list(zip(*(self._checksums[key] for key in keys), strict=False))
        for name, text in saved.get("first", {}).items():
            first = array("q", bytes.fromhex(text))
            again = self._checksums.get(name, [])
            counts = Counter(first)
            places = {checksum: at for at, checksum in enumerate(again)}
            moved = sum(
                counts[old] == 1
                and old != new
                and old in places
                and (not keys or identities[at : at + 1] != identities[places[old] :][:1])
                for at, (old, new) in enumerate(zip(first, again, strict=False))
            )
            # Small random integers meet again by chance.
            if moved >= (max(len(first) // 2, 8) if self.is_integer(name) else 1):
                return True
        return False


def _checksums(data: bytes, items: int, most: int) -> bytes:
    """Return eight bytes for each of the first items, from a column's bytes."""
    width = len(data) // items
    if width == 8:
        return data[: 8 * most]
    rows = [data[at * width : (at + 1) * width] for at in range(min(items, most))]
    return array("q", map(zlib.crc32, rows)).tobytes()


def _describe(value: Any) -> tuple[str, float | None]:
    """Return whether it is one "integer", is "real" numbers or is "other", and a number in it."""
    if isinstance(value, str):
        found = _LAST_NUMBER.search(value[-64:])
        return "other", int(found[1]) if found else None
    if isinstance(value, int):
        return "integer", value % 2**63
    try:
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:  # the fingerprint does not read it
                return "other", None
            value = value.detach().flatten()[:64].tolist()
        values = np.asarray(value if isinstance(value, list | float) else value.flat[:64])
        number = float(np.nan_to_num(values.ravel()[:64]).sum(dtype=float))
    except Exception:
        return "other", None
    if values.dtype.kind == "f":
        return "real", number
    return "integer" if values.size == 1 else "other", number
