"""Where in a batch something went wrong. Runs only after a failure."""

import contextlib
import inspect
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from pinlane.arrays.nests import children, step_to

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 64
_short.maxstring = _short.maxother = 200
_MAY_BE_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE  # clearing would close these


def short(value: object) -> str:
    """A repr that is short enough for an error message."""
    return _short.repr(value)


def note(error: BaseException, text: str) -> None:
    """`add_note`, which an exception that is a frozen dataclass refuses."""
    vars(error).setdefault("__notes__", []).append(text)


def clear_own_frames(error: BaseException) -> None:
    """Drop the variables of pinlane's finished calls in a traceback. The user's stay, for pdb.

    They refer to the error, and that cycle would keep threads and pinned memory until a collection.
    """
    of_cause = traceback.walk_tb(getattr(error.__cause__, "__traceback__", None))
    for innermost, _ in [*traceback.walk_tb(error.__traceback__), *of_cause]:
        frame: FrameType | None = innermost
        while frame is not None:
            is_ours = str(frame.f_globals.get("__name__")).startswith("pinlane.loader.")
            if is_ours and not frame.f_code.co_flags & _MAY_BE_SUSPENDED:
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
            frame = frame.f_back


def mismatch(samples: Any, names: Sequence[str]) -> str | None:
    """The first way in which a sample is unlike the first one."""
    if not isinstance(samples, list | tuple) or len(samples) != len(names):
        return None
    for sample, name in zip(samples[1:], names[1:], strict=True):
        for path, ours, theirs in _differences(samples[0], sample, "sample"):
            return (
                f"The samples do not match: {path} has {ours} at {names[0]} but {theirs} at "
                f"{name}. Make them alike, or pass a collate_fn that pads them."
            )
    return None


def _differences(first: Any, other: Any, path: str) -> Iterator[tuple[str, str, str]]:
    if (ours := _outline(first)) != (theirs := _outline(other)):
        yield path, ours, theirs
    elif isinstance(first, Mapping):
        for key in first:
            if key in other:
                yield from _differences(first[key], other[key], f"{path}[{key!r}]")
            else:
                yield path, f"the key {key!r}", "no such key"
    elif isinstance(first, list | tuple):
        for at, (one, two) in enumerate(zip(first, other, strict=True)):
            yield from _differences(one, two, path + step_to(first, at))


def _outline(value: Any) -> str:
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not value.is_nested):
        return f"shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"{len(value)} items"
    if isinstance(value, int | float | np.number):
        return "a number"
    return "a mapping" if isinstance(value, Mapping) else f"a value of type {type(value).__name__}"


def unpicklable(batch: Any, encode: Callable[[Any], object]) -> str:
    """The path to the innermost part that `encode` refuses, and its type."""
    path = "batch"
    seen = {id(batch)}
    while True:
        for key, child in children(batch).items():
            if id(child) not in seen and _refuses(encode, child):
                path += step_to(batch, key)
                batch = child
                seen.add(id(child))
                break
        else:
            return f"{path}, a {type(batch).__qualname__}"


def _refuses(encode: Callable[[Any], object], value: Any) -> bool:
    try:
        encode(value)
    except Exception:
        return True
    return False
