"""Short hashes of a batch's values, so that batches from different processes can be compared."""

import hashlib
import inspect
import numbers
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents.walk import attributes

Fingerprint = dict[str, str]
"""A hash for each field of a batch, under a path such as `batch['image']`."""

LENGTH = "the number of batches"
_DEPTH = 12
_MOST_NAMED_ITEMS = 8


def short_hash(value: object) -> str:
    """Hash the `repr` of a value."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def fingerprint(batch: Any) -> Fingerprint:
    """Hash each field. Containers count only by their keys and lengths, not by their types."""
    hashes = defaultdict[str, Any](lambda: hashlib.blake2b(digest_size=8))
    for path, content in _fields(batch, "batch", ()):
        hashes[path].update(content)
    return {path: each.hexdigest() for path, each in hashes.items()}


def whole(value: Any) -> str:
    """Return one hash for all the fields of a value."""
    return short_hash(sorted(fingerprint(value).items()))


def differing(
    ours: list[Fingerprint], theirs: list[Fingerprint], ignored: Iterable[str] = ()
) -> list[str]:
    """Return the fields in which two runs of batches differ."""
    paths = {LENGTH} if len(ours) != len(theirs) else set()
    for one, other in zip(ours, theirs, strict=False):
        paths |= {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}
    return sorted(paths.difference(ignored))


def _fields(value: Any, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        dense = dense.dequantize() if dense.is_quantized else dense.as_subclass(torch.Tensor)
        flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
        yield path, f"{value.dtype}{tuple(value.shape)}".encode()
        yield path, flat.view(torch.uint8).numpy().data if flat.numel() else b""
    elif isinstance(value, str | bytes | bytearray | numbers.Number | os.PathLike | range):
        yield path, repr(value).encode()
    elif hasattr(type(value), "__array_interface__") and not np.asarray(value).dtype.hasobject:
        array = np.asarray(value)  # also of an image
        yield path, f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif id(value) not in above and len(above) < _DEPTH:
        parts = _parts(value)
        if not parts:
            yield path, b"empty"
        for name, part in parts:
            yield from _fields(part, path + name, (*above, id(value)))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{k!r}]" if isinstance(k, str | int) else "[...]", v) for k, v in value.items()]
    if isinstance(value, torch.Tensor):
        value = value.unbind()
    elif isinstance(value, np.ndarray):
        value = list(value.flat)
    elif isinstance(value, set | frozenset):
        value = sorted(map(whole, value))
    if isinstance(value, list | tuple):
        is_short = len(value) <= _MOST_NAMED_ITEMS
        return [(f"[{place}]" if is_short else "[...]", item) for place, item in enumerate(value)]
    if inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value):
        # Code is not data, and leads to the whole program.
        return []
    return [(f".{name}", part) for name, part in attributes(value).items()]
