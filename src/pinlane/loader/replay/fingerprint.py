"""A cheap fingerprint of a stream's items, to prove that a replay gives the same ones again.

Each field of the items has a checksum of its own. Augmentation may change some fields and leave the
order alone, so one field that tells items apart, such as a label or a key, is proof enough.
"""

import dataclasses
import enum
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pinlane.loader.fetch.stream import SampleStream

Fingerprint = dict[str, Any]
"""The "items" that it covers, the "sums" of each field, and each field's "first" checksums."""

_EVERY_ITEM = 128
"""After this many items, it looks at 32 for each doubling, and at least at one in 1024."""
_KEPT = 64
_SEARCHED = 20_000
"""Among how many items of a replay the first ones are looked for."""
_MOST_FIELDS = 16
_MOST_VALUES = 1024
_SCALARS = (int, float, str, bool, type(None))
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


class Likeness(enum.Enum):
    """What a replay's items say of its order."""

    SAME = enum.auto()
    DIFFERENT = enum.auto()
    UNKNOWN = enum.auto()
    """Some fields differ, and those that are the same would be so in any order."""


class Fingerprinter:
    """Looks at items as a stream gives them."""

    def __init__(self) -> None:
        self.is_new = False
        """Whether it has seen an item since the last `take`."""
        self._items = 0
        self._sums: dict[str, int] = {}
        self._first: dict[str, str] = {}
        self._first_is_new = False
        self.evidence: Evidence | None = None
        """Set during a replay."""

    def __call__(self, stream: SampleStream) -> Any:
        number = stream.taken
        searches = self.evidence is not None and number <= _SEARCHED
        stride = 1 if number < _EVERY_ITEM else 1 << min(number.bit_length() - 6, 10)
        stream.watch_at = number + 1 if searches else number + stride - number % stride
        item = stream.next_item()
        counts = number % stride == 0
        if not (counts or searches):
            return item
        for name, value in itertools.islice(_fields(item, "item", 4), _MOST_FIELDS):
            checksum = _checksum(value)
            if self.evidence is not None and searches:
                self.evidence.add(name, value, checksum)
            if counts and (name in self._sums or len(self._sums) < _MOST_FIELDS):
                self._sums[name] = zlib.crc32(b"%d" % checksum, self._sums.get(name, 0))
                if number <= _KEPT:
                    self._first[name] = f"{self._first.get(name, '')}{checksum:08x}"
                    self._first_is_new = True
        if counts:
            self._items = number
            self.is_new = True
        return item

    def take(self) -> Fingerprint:
        """Return the keys of the fingerprint that have changed since the last call."""
        news: Fingerprint = {"items": self._items, "sums": self._sums.copy()}
        if self._first_is_new:
            news["first"] = self._first.copy()
        self.is_new = self._first_is_new = False
        return news

    def judge(self, saved: Fingerprint, may_draw_anew: bool) -> tuple[Likeness, list[str]]:
        """Compare a replay with the first reading, and name the fields that differ.

        `may_draw_anew` says that the replay could not have had the same random draws.
        """
        assert self.evidence is not None
        evidence = self.evidence
        names = saved["sums"].keys() | self._sums.keys()
        differing = sorted(n for n in names if saved["sums"].get(n) != self._sums.get(n))
        if self._items != saved["items"]:
            return Likeness.DIFFERENT, differing
        same = [name for name in names if name not in differing]
        if not differing:
            return Likeness.SAME, differing
        if keys := list(filter(evidence.tells_items_apart, same)):
            # Such a field can also be a seeded draw that has nothing to do with the item.
            return Likeness.DIFFERENT if evidence.has_moved(
                saved, keys
            ) else Likeness.SAME, differing
        may_be_augmented = (
            any(map(evidence.varies, same))
            or (bool(same) and self._items == 1)
            or (may_draw_anew and all(map(evidence.is_real, differing)))
        )
        if (
            not may_be_augmented
            or any(map(evidence.is_integer, differing))
            or evidence.has_moved(saved)
        ):
            return Likeness.DIFFERENT, differing
        return Likeness.UNKNOWN, differing


class Evidence:
    """The fields of a replay's items, as far as it takes to judge a fingerprint that differs."""

    def __init__(self) -> None:
        self._checksums: dict[str, list[int]] = {}
        self._numbers: dict[str, list[float]] = {}
        self._kinds: dict[str, str] = {}

    def add(self, name: str, value: Any, checksum: int) -> None:
        if name not in self._checksums and len(self._checksums) >= _MOST_FIELDS:
            return
        checksums = self._checksums.setdefault(name, [])
        checksums.append(checksum)
        if len(checksums) <= 256:
            self._kinds[name], number = _describe(value)
            self._numbers.setdefault(name, []).append(checksum if number is None else number)

    def wants_more(self) -> bool:
        return max(map(len, self._checksums.values()), default=_SEARCHED) < _SEARCHED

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
            first = [int(text[at : at + 8], 16) for at in range(0, len(text), 8)]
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


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of an item with their names. A long list of plain values is one leaf."""
    kind = type(value)
    if kind in _SCALARS or kind is torch.Tensor or kind is np.ndarray or not depth:
        yield name, value
    elif isinstance(value, list | tuple):
        if isinstance(value, list) and len(value) > 4 and type(value[0]) in _SCALARS:
            yield name, value
        else:
            for place, part in enumerate(value):
                yield from _fields(part, f"{name}[{place}]", depth - 1)
    elif kind is dict or isinstance(value, Mapping):
        for key, part in value.items():
            label = repr(key) if type(key) in _SCALARS else "..."
            yield from _fields(part, f"{name}[{label}]", depth - 1)
    elif dataclasses.is_dataclass(value) or kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        for key, part in getattr(value, "__dict__", {}).items():
            yield from _fields(part, f"{name}.{key}", depth - 1)
    else:
        yield name, value


def _checksum(value: Any) -> int:
    """Of a large value, only some evenly spread parts count."""
    try:
        if type(value) is int:
            return zlib.crc32(b"%x" % value)
        if isinstance(value, str | bytes | list):
            value = value[:: len(value) // _MOST_VALUES + 1]
            if type(value) is list:
                value = [part for part in value[:128] if type(part) in _SCALARS]
            return zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode())
        if isinstance(value, _SCALARS):
            return zlib.crc32(repr(value).encode())
        if isinstance(value, torch.Tensor) and value.is_cpu:
            is_brain_float = value.dtype is torch.bfloat16
            value = (value.detach().view(torch.int16) if is_brain_float else value).numpy(
                force=True
            )
        elif hasattr(value, "getpixel"):  # a Pillow image
            value = np.asarray(value.resize((16, 16), 0))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            if value.size > _MOST_VALUES:
                value = value.flat[:: value.size // _MOST_VALUES + 1]
            return zlib.crc32(value.tobytes())
    except Exception:  # such as a sparse tensor; the stream itself must not fail for it
        pass
    return 0


def _describe(value: Any) -> tuple[str, float | None]:
    """Return whether it is one "integer", is "real" numbers or is "other", and a number in it."""
    if isinstance(value, str):
        found = _LAST_NUMBER.search(value[-64:])
        return "other", int(found[1]) if found else None
    if isinstance(value, int):
        return "integer", value % 2**63
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach().flatten()[:64].tolist()
        values = np.asarray(value if isinstance(value, list | float) else value.flat[:64])
        number = float(np.nan_to_num(values.ravel()[:64]).sum(dtype=float))
    except Exception:
        return "other", None
    if values.dtype.kind == "f":
        return "real", number
    return "integer" if values.size == 1 else "other", number
