"""`install`, `adopt` and `loader_stats`: pinlane's engine under loaders that others have made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch

from pinlane.integrations._choice import Choice
from pinlane.integrations._wrappers import inner_loader
from pinlane.loader.dataloader import DataLoader, extra_options
from pinlane.loader.engine import Engine, Loader, after_epoch_begins, before_epoch, engine_of
from pinlane.loader.iterator import LoaderIterator
from pinlane.loader.limitations import why_not_driven
from pinlane.loader.options import ExtraOptions
from pinlane.loader.stats import LoaderStats
from pinlane.system import torch_private
from pinlane.system.patches import Patches
from pinlane.system.warn import warn
from pinlane.system.weak_map import WeakIdentityMap

T = TypeVar("T")

_OWN_ITERATOR = "its class makes its own iterator"
_STARTED_BEFORE = "torch had already started its persistent workers; adopt() would replace them"
_KEPT_ITERATOR = "it keeps an iterator that torch made earlier; call install() before making it"


class Listener:
    """Is told what happens to each loader. This base class warns; `pinlane run` makes a table."""

    def on_drive(self, loader: Loader, engine: Engine) -> None:
        """The engine has begun an epoch of the loader."""

    def on_shortfall(self, loader: Loader, message: str) -> None:
        """Report that the loader stays with torch, or lacks an option. Each message comes once."""
        warn(f"{type(loader).__name__} {message}", RuntimeWarning, through="torch")


@dataclass
class _Adoption:
    """The adoption state of one loader. It is kept apart from the loader's own attributes."""

    adopted: Choice | None = None
    fitted: Choice | None = None
    """The choice that `extra` was made from."""
    extra: ExtraOptions = field(default_factory=ExtraOptions)
    reason: str | None = None
    """Why torch made its latest iterator."""
    said: set[str] = field(default_factory=set)


class Installation:
    """What `install` returns. Leaving it as a context manager undoes the call."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._choice in _installed:
            _installed.remove(self._choice)
        if not (_installed or any(record.adopted for record in _records.values())):
            _hooks.restore()


listener = Listener()
_installed: list[Choice] = []
_records = WeakIdentityMap[_Adoption]()
_hooks = Patches()


def install(**options: Any) -> Installation:
    """From now on, iterate every torch DataLoader in this process with pinlane's engine.

    That covers subclasses, and loaders that exist already. Their classes, attributes and batches
    stay the same. A loader that the engine cannot drive, or that an option cannot serve, gives a
    RuntimeWarning and goes on without. Running iterators and persistent workers are not touched.

    Args:
        options: Any of the extra arguments of `pinlane.DataLoader`, and `num_workers="auto"`.
            If there are several calls, the latest that has not been undone counts.

    Returns:
        A context manager that undoes the call. It need not be used.

    Raises:
        TypeError: For an unknown option.
        ValueError: If an option is out of range.

    Example:
        >>> loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2)
        >>> with install(max_worker_restarts=2):
        ...     [batch.tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    """
    choice = Choice(options)
    _place_hooks()
    _installed.append(choice)
    return Installation(choice)


def adopt(loader: T, **options: Any) -> T:
    """Iterate one existing loader with pinlane's engine, in place.

    Persistent workers that torch has started are replaced at the next `iter()`. A copy of the
    loader is not adopted, so call this after a framework's `prepare` or `setup_dataloaders`.
    A loader that turns out to stay with torch gives a RuntimeWarning.

    Args:
        loader: A torch DataLoader of any class, or a framework's wrapper around one.
        options: As for `install`, whose options they replace for this loader.

    Returns:
        `loader`.

    Raises:
        TypeError: If `loader` is no DataLoader and wraps none, or for an unknown option.
        ValueError: If an option is out of range, or cannot serve this loader.
    """
    choice = Choice(options)
    inner = inner_loader(loader, "adopt")
    if problems := choice.problems(inner):
        raise ValueError(f"This {type(inner).__name__} {problems[0]}")
    if not isinstance(inner, DataLoader):
        kept = _kept_iterator(inner)
        reason = why_not_driven(inner) or (kept if kept == _OWN_ITERATOR else None)
        if options and reason:
            raise ValueError(
                f"This {type(inner).__name__} can have none of pinlane's options, because {reason}."
            )
        _place_hooks()
        record = _record(inner)
        if not reason and (record.fitted is None or record.reason is not None):
            torch_private.forget_persistent_iterator(inner)
        record.adopted = choice
        record.reason = None
        if kept:
            _leave_to_torch(inner, kept)
    return loader


def loader_stats(loader: object) -> LoaderStats:
    """Where the time and memory of a loader that pinlane drives have gone.

    Args:
        loader: A `pinlane.DataLoader`, a loader under `install` or `adopt`, or the wrapper that
            Accelerate, Fabric, Ray, timm, PyG or WebDataset has put around one.

    Raises:
        TypeError: If `loader` is no DataLoader and wraps none.
        ValueError: If pinlane does not drive it. The message says why.
    """
    inner = inner_loader(loader, "loader_stats")
    record = _records.get(inner)
    reason = why_not_driven(inner) or (record and record.reason)
    if not (reason or isinstance(inner, DataLoader) or (record and record.fitted)):
        reason = _kept_iterator(inner) if _choice_for(inner) else None
    if not reason and isinstance(inner, DataLoader):
        return engine_of(inner, extra_options).stats(inner)
    if not reason and (_choice_for(inner) or (record and record.fitted)):
        return engine_of(inner, _last_options).stats(inner)
    reason = reason or "neither install() nor adopt() covers it"
    raise ValueError(f"pinlane does not drive this {type(inner).__name__}, because {reason}.")


def engine_for(loader: Loader) -> Engine | None:
    """Return the engine that the loader's next `iter()` would ask, or None if that is torch's."""
    if why_not_driven(loader) is not None:
        return None
    if isinstance(loader, DataLoader):
        return engine_of(loader, extra_options)
    return None if _choice_for(loader) is None else engine_of(loader, _last_options)


def _record(loader: Loader) -> _Adoption:
    return _records.get_or_add(loader, _Adoption)


def _choice_for(loader: Loader) -> Choice | None:
    if (record := _records.get(loader)) is not None and record.adopted is not None:
        return record.adopted
    # A loader that a dataset uses inside a worker is part of that dataset's own work.
    return _installed[-1] if _installed and torch.utils.data.get_worker_info() is None else None


def _kept_iterator(loader: Loader) -> str | None:
    """Why an iterator that the loader holds, and that is not ours to replace, keeps us out.

    torchdata's loader keeps its position in one, and timm's multi-epoch loader never makes another.
    """
    for name, value in vars(loader).items():
        kind = type(value)
        if issubclass(kind, torch_private.BaseIterator) and not issubclass(kind, LoaderIterator):
            if kind.__module__ != torch_private.BaseIterator.__module__:
                return _OWN_ITERATOR
            if name != "_iterator":
                return _KEPT_ITERATOR
    return None


def _last_options(loader: Loader) -> ExtraOptions:
    return _record(loader).extra


def _fit_options(loader: Loader) -> None:
    """Give the loader those of the chosen options that can serve it, and report the others."""
    if (choice := _choice_for(loader)) is None:
        return
    record = _record(loader)
    if record.fitted is choice and choice.still_serves(loader):
        return
    for problem in choice.problems(loader):
        _say(loader, problem)
    if not isinstance(loader, DataLoader):  # which has options of its own
        record.extra = choice.options_for(loader)
        record.fitted = choice


def _tell_listener(loader: Loader, engine: Engine) -> None:
    if _choice_for(loader) is not None:
        listener.on_drive(loader, engine)


def _say(loader: Loader, message: str) -> None:
    if message not in (said := _record(loader).said):
        listener.on_shortfall(loader, message)
        said.add(message)


def _leave_to_torch(loader: Any, reason: str) -> None:
    if isinstance(loader, torch.utils.data.DataLoader) and _choice_for(loader):
        record = _record(loader)
        record.reason = record.reason or reason
        _say(loader, f"stays with torch, because {record.reason}.")


def _get_iterator(original: Callable[..., Any], loader: Loader) -> Any:
    """Replaces torch's `DataLoader._get_iterator`, which subclasses reach through `super()`."""
    if _choice_for(loader) is None or isinstance(loader, DataLoader):
        return original(loader)
    _record(loader).reason = why_not_driven(loader)
    if _record(loader).reason is not None:
        return original(loader)
    return engine_of(loader, _last_options).new_iterator(loader)


def _noticing(reason: str) -> Callable[..., Any]:
    """Return a hook for a method of torch's iterators, which reports that torch runs the loader."""

    def hook(
        original: Callable[..., Any], iterator: Any, loader: Any, *more: Any, **named: Any
    ) -> Any:
        if not type(iterator).__module__.startswith("pinlane."):
            _leave_to_torch(loader, why_not_driven(loader) or reason)
        return original(iterator, loader, *more, **named)

    return hook


def _place_hooks() -> None:
    _hooks.wrap(torch.utils.data.DataLoader, "_get_iterator", _get_iterator)
    _hooks.wrap(torch_private.BaseIterator, "__init__", _noticing(_OWN_ITERATOR))
    _hooks.wrap(torch_private.BaseIterator, "_reset", _noticing(_STARTED_BEFORE))


before_epoch.append(_fit_options)
after_epoch_begins.append(_tell_listener)
