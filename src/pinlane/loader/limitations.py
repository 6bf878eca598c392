"""The loaders that the engine cannot drive, which stay with torch's own iterator."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from pinlane.loader.options import ExtraOptions
from pinlane.system import installed

_KNOWN_ARGUMENTS = {
    *("batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    *("pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
}


def why_not_driven(loader: torch.utils.data.DataLoader[Any]) -> str | None:
    """Why the engine would not give this loader's batches as torch does. None if it would."""
    if loader.num_workers and not installed.POSIX:
        return "pinlane's workers do not run on Windows (num_workers=0 and WSL do)"
    if (context := loader.multiprocessing_context) is not None and loader.num_workers:
        kind = getattr(context, "Process", None)
        if not (isinstance(kind, type) and issubclass(kind, BaseProcess)):
            return f"the workers of its {type(context).__name__} are threads, not processes"
        if (method := context.get_start_method()) not in ("fork", "spawn", "forkserver"):
            return f"its workers have the start method {method!r}, which pinlane does not know"
    defaults = torch_defaults()
    for name in defaults.keys() - _KNOWN_ARGUMENTS:
        value = getattr(loader, name, defaults[name])
        if value != defaults[name] and (name, value) != ("worker_method", "ray"):
            return f"{name}={value!r} is an argument of torch's that is newer than this pinlane"
    return None


def unserved(extra: ExtraOptions) -> list[str]:
    """The options that are set, and that torch's iterator would ignore, as the user wrote them."""
    if extra.auto_workers:
        return ['num_workers="auto"']
    return [
        f"{option.name}={value!r}"
        for option in dataclasses.fields(extra)
        # `fence` is only a promise, so nothing is lost without it.
        if option.name != "fence" and (value := getattr(extra, option.name)) != option.default
    ]


def torch_defaults() -> dict[str, Any]:
    """The optional arguments of the installed torch's DataLoader, and their defaults."""
    return _defaults(torch.utils.data.DataLoader.__init__)


@functools.lru_cache(maxsize=1)
def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}
