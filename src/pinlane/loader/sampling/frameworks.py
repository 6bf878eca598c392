"""The epoch that Accelerate or Lightning is in, which neither tells a loader.

A loader that counted from 0 whenever it is rebuilt would repeat one epoch for ever. The framework's
own loop is on the stack during `iter()`, so nothing has to be patched or registered to ask it.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pinlane.system.weak_map import WeakIdentityMap

_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_LIGHTNING_EPOCH = tuple(name.replace("fit_loop", "training_epoch_loop") for name in _LIGHTNING)
_seen = WeakIdentityMap[list[int]]()
"""The epoch in which an Accelerate wrapper last began, or a Lightning loop last reloaded."""


def accelerate_wrapper(dataset: Any) -> Any:
    """Return the loader of Accelerate's that is beginning an epoch of this dataset, or None."""
    for caller in _callers((_ACCELERATE,)):
        base = vars(caller).get("base_dataloader")
        if base is not None and base.dataset is dataset and "iteration" in vars(caller):
            return caller
    return None


def current_epoch(dataset: Any) -> int | None:
    """Return the epoch of the framework that is calling `iter()`, or None."""
    if (wrapper := accelerate_wrapper(dataset)) is not None and wrapper.iteration:
        return int(wrapper.iteration)
    for loop in _callers(_LIGHTNING):
        return int(loop.epoch_progress.current.processed)
    return None


def epoch_to_begin(dataset: Any, is_first: bool) -> int | None:
    """Return the number for the epoch that begins now, or None to count on from the last one."""
    if (wrapper := accelerate_wrapper(dataset)) is None:
        return _lightning_epoch(is_first)
    # Accelerate counts on by itself only after a whole epoch. Any other change is a `set_epoch`.
    seen = _seen.get_or_add(wrapper, lambda: [-1])
    before = seen[0]
    seen[0] = now = int(wrapper.iteration)
    return None if now in (before, before + 1) else now


def _lightning_epoch(is_first: bool) -> int | None:
    """Lightning calls `iter()` on a loader that it reloads, and again as the same epoch starts."""
    for loop in _callers(_LIGHTNING):
        epoch = int(loop.epoch_progress.current.processed)
        if is_first:
            if any(_callers(_LIGHTNING, "setup_data")):
                _seen.add(loop, [epoch])
            return epoch
        starts = any(_callers(_LIGHTNING_EPOCH, "on_run_start"))
        return epoch if starts and _seen.get(loop) == [epoch] else None
    return None


def _callers(modules: tuple[str, ...], method: str | None = None) -> Iterator[Any]:
    """The objects whose methods, from these modules, are running on this thread."""
    frame: FrameType | None = sys._getframe() if any(m in sys.modules for m in modules) else None
    while frame is not None:
        is_wanted = frame.f_globals.get("__name__") in modules
        if is_wanted and method in (None, frame.f_code.co_name) and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back
