"""`pinlane run --check`: checks each loader at its first `iter()`, and watches for `set_epoch`."""

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DistributedSampler

from pinlane.checking import isolation
from pinlane.checking.api import SET_EPOCH_UNSEEN, check
from pinlane.checking.ranks import distributed_sampler
from pinlane.checking.report import CheckReport, Finding
from pinlane.integrations import adoption
from pinlane.loader.engine import Engine, Loader
from pinlane.system import torch_private
from pinlane.system.weak_map import WeakIdentityMap

_MOST_CHECKS = 20  # A program may make a loader in every step.
_PEEK = 2  # batches that a program or a framework may take only to look at them
_EPOCH_NOT_SET = Finding(
    "epoch_not_set",
    "sampler.epoch",
    "it is the same as in the last epoch, so the order is the same too.",
    "call sampler.set_epoch(epoch) before each epoch.",
)


@dataclass
class _SamplerUse:
    """How a DistributedSampler has been used since its epoch last changed."""

    epoch: int | None = None
    passes: int = 0
    was_told: bool = False
    """Whether `set_epoch` was called since the last `iter()`."""
    is_reported: bool = False
    stepped_at: set[int] = field(default_factory=set)
    """Up to two counts of its batches at which an optimizer took a step. Two mean training."""


class Checker:
    """Is told of each `iter()`, and writes the reports."""

    def __init__(self, place_of: Callable[[Loader], str], write: Callable[[str], None]) -> None:
        self._place_of = place_of
        self._write = write
        self._seen = WeakIdentityMap[bool]()
        self._kinds: set[tuple[object, ...]] = set()
        self._samplers = WeakIdentityMap[_SamplerUse]()
        self._watched = weakref.WeakKeyDictionary[Engine, _SamplerUse]()
        self._has_stepped = False

    def start(self) -> None:
        """Hook into torch. A loader with an `__iter__` of its own still makes an iterator."""
        _before(torch.utils.data.DataLoader, "__iter__", self.on_iter)
        _before(torch_private.BaseIterator, "__init__", self._on_iterator)
        _before(DistributedSampler, "set_epoch", self.on_set_epoch)
        register_optimizer_step_post_hook(self._on_step)

    def on_iter(self, loader: Loader) -> None:
        if _is_ours_to_check():
            self._check_once(loader)
            self._watch_epoch(loader)

    def on_set_epoch(self, sampler: Any, *arguments: Any, **named: Any) -> None:
        self._samplers.get_or_add(sampler, _SamplerUse).was_told = True

    def _on_step(self, *arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._has_stepped = True
        for engine, use in list(self._watched.items()):
            if len(use.stepped_at) < 2:
                use.stepped_at.add(engine.tracker.progress.delivered.yielded)

    def _on_iterator(self, iterator: Any, loader: Any, *arguments: Any, **named: Any) -> None:
        if _is_ours_to_check() and isinstance(loader, torch.utils.data.DataLoader):
            self._check_once(loader)

    def _check_once(self, loader: Loader) -> None:
        if self._seen.get(loader):
            return
        self._seen.add(loader, True)
        # A loader that is made anew for each epoch, from the same dataset, is checked once.
        order = (type(loader.sampler), bool(getattr(loader.sampler, "shuffle", False)))
        kind = (self._place_of(loader), id(loader.dataset), order, loader.batch_size)
        if kind in self._kinds or len(self._kinds) > _MOST_CHECKS:
            return
        self._kinds.add(kind)
        if len(self._kinds) > _MOST_CHECKS:
            self._write(f"pinlane run checks only the first {_MOST_CHECKS} loaders.\n")
            return
        report = check(loader)
        if adoption.engine_for(loader) is not None and SET_EPOCH_UNSEEN in report.not_judged:
            report.not_judged.remove(SET_EPOCH_UNSEEN)
        self._print(loader, report)

    def _watch_epoch(self, loader: Loader) -> None:
        sampler = distributed_sampler(loader)
        engine = adoption.engine_for(loader)
        # Without gradients this is validation, whose order does not matter.
        if sampler is None or engine is None or not (sampler.shuffle and torch.is_grad_enabled()):
            return
        use = self._samplers.get_or_add(sampler, _SamplerUse)
        self._watched[engine] = use
        # So is a loader that stands still while the optimizer steps.
        may_train = len(use.stepped_at) > 1 or not self._has_stepped
        last = engine.tracker.progress
        if sampler.epoch != use.epoch or engine.tracker.loaded is not None:
            use.passes = 0
        elif last.delivered.yielded > (0 if last.finished else _PEEK):
            use.passes += 1
        # One pass before a loop that begins with set_epoch(0), such as for statistics, is fine.
        if use.passes > use.was_told and may_train and not use.is_reported:
            use.is_reported = True
            self._print(loader, CheckReport([_EPOCH_NOT_SET]))
        if sampler.epoch == use.epoch and use.was_told:
            return
        use.epoch = sampler.epoch
        use.was_told = False

    def _print(self, loader: Loader, report: CheckReport) -> None:
        headline, _, rest = str(report).partition("\n")
        rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        where = f"{type(loader).__name__} at {self._place_of(loader)}{rank}"
        lines = "".join(f"  {line}\n" for line in rest.splitlines())
        self._write(f"{headline} in {where}\n{lines}")


def _is_ours_to_check() -> bool:
    return not isolation.in_child and torch.utils.data.get_worker_info() is None


def _before(owner: type, name: str, hook: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        hook(*arguments, **named)
        return original(*arguments, **named)

    setattr(owner, name, method)
