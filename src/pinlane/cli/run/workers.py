"""The flags of `pinlane run` that replace torch's own arguments about workers."""

import multiprocessing
from typing import Any

from torch.utils.data import IterableDataset

from pinlane.loader.dataloader import DataLoader
from pinlane.loader.engine import Loader

NAMES = ("num_workers", "persistent_workers", "prefetch_factor")
_WITHOUT_WORKERS = {
    "persistent_workers": False,
    "prefetch_factor": None,
    "timeout": 0,
    "multiprocessing_context": None,
}


def flag(name: str, value: object) -> str:
    """A setting as it is written on the command line."""
    return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")


def for_install(options: dict[str, Any]) -> dict[str, Any]:
    """The options that `install` takes. The rest are for `apply`."""
    return {name: value for name, value in options.items() if name not in NAMES or value == "auto"}


def apply(loader: Loader, options: dict[str, Any]) -> None:
    """Set the attributes of a loader that torch's constructor has just made."""
    settings = _settings(options)
    # A worker is a daemon, and a daemon can start no workers.
    if not settings or isinstance(loader, DataLoader) or multiprocessing.current_process().daemon:
        return
    if isinstance(loader.dataset, IterableDataset):
        settings.pop("num_workers", None)
    elif options.get("num_workers") == "auto":  # torch keeps an iterator only if it has workers
        settings["num_workers"] = loader.num_workers or 1
    if settings.get("num_workers", loader.num_workers):
        settings.setdefault("prefetch_factor", loader.prefetch_factor or 2)
    else:
        settings = {"num_workers": 0} | (_WITHOUT_WORKERS if loader.num_workers else {})
    for name, value in settings.items():
        object.__setattr__(loader, name, value)  # torch's class forbids changing some of them


def problems(loader: Loader, options: dict[str, Any]) -> list[str]:
    """For each flag that the loader did not get, a sentence that follows the loader's name."""
    return [
        f"does not get {flag(name, value)}: {_reason(loader, name)}."
        for name, value in _settings(options).items()
        if getattr(loader, name) != value
    ]


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in NAMES if options.get(name, "auto") != "auto"}


def _reason(loader: Loader, name: str) -> str:
    if isinstance(loader, DataLoader):
        return "a pinlane.DataLoader takes options in its constructor"
    if name == "num_workers" and isinstance(loader.dataset, IterableDataset):
        return (
            "each worker repeats an iterable dataset that does not shard itself, so set "
            "num_workers in the program"
        )
    if name != "num_workers" and not loader.num_workers:
        return "it has no workers"
    return "the program has set that itself, or made the loader in a daemon process"
