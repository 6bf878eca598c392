"""The callback that makes a loader's state agree with Lightning's count of batches.

Lightning finds it through pinlane's entry points, so a program need not mention it. It changes
nothing in a program that has no pinlane loader.
"""

import functools
import importlib
import math
import sys
from typing import Any

from pinlane.system.warn import warn

__all__ = ["callbacks"]


def callbacks(package: str = "lightning.pytorch") -> list[Any]:
    """pinlane's callbacks, for a Trainer of `lightning.pytorch` or of `pytorch_lightning`.

    Lightning adds them by itself wherever pinlane is installed. Pass them as
    `Trainer(callbacks=...)` only where pinlane is imported without being installed.

    Args:
        package: The package that the Trainer comes from.
    """
    return [_new_callback(package)]


def _standalone_callbacks() -> list[Any]:
    return callbacks("pytorch_lightning")


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    """Each of the two packages accepts only subclasses of its own Callback."""
    base = importlib.import_module(package).Callback
    return type("PinlaneResume", (_Hooks, base), {"package": package, "__module__": __name__})


class _Hooks:
    """The callback's methods."""

    package: str

    def __reduce__(self) -> tuple[Any, ...]:  # the "ddp_spawn" strategy pickles its Trainer
        return _new_callback, (self.package,)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Lightning has made its first iterator by now, and has trained on nothing."""
        if "pinlane.loader.dataloader" in sys.modules:
            _load_unused_states(trainer.fit_loop)
            _count_batches_anew(trainer.fit_loop)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Ask the training loaders again, for the moment that Lightning will resume from."""
        if "pinlane.loader.resume.tracker" not in sys.modules:
            return
        from pinlane.loader.resume.tracker import Moment, states_of

        loop, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop.batch_progress
        epochs = loop.epoch_progress.current
        has_ended = batches.is_last_batch or batches.current.ready == trainer.num_training_batches
        if has_ended and epochs.processed == epochs.started and trainer.max_steps == -1:
            # Lightning stops at the loader's length, so the loader has not seen the epoch end.
            # With `max_steps` it resumes inside the old epoch, and must find that one empty.
            moment = Moment(start_of_epoch=int(epochs.processed))
        elif getattr(loop._data_fetcher, "batches", None):
            # Where a loader has no length, Lightning holds a batch that it has not trained on.
            moment = Moment(before_latest_batch=True)
        elif batches.is_last_batch and batches.total.completed < batches.total.processed:
            # From here it begins the next epoch with the resumed iterator, and sets the sampler's
            # epoch only after `iter()`, which is too late for workers.
            moment = Moment(start_of_epoch=int(epochs.processed) + 1)
        else:
            return
        with states_of(moment):
            checkpoint["loops"]["fit_loop"]["state_dict"] = loop.on_save_checkpoint()


def _load_unused_states(loop: Any) -> None:
    """Lightning loads no state from the end of an epoch, so `seed=` would count from 0 again.

    A loader without `seed` or `track_rng` is left to do what torch's does.
    """
    from pinlane.loader.dataloader import DataLoader, extra_options
    from pinlane.loader.stateful import is_stateful

    states = loop._combined_loader_states_to_load
    loaders = [loader for loader in loop._combined_loader.flattened if is_stateful(loader)]
    if len(states) != len(loaders):
        return
    has_loaded = False
    for loader, state in zip(loaders, states, strict=True):
        if not isinstance(loader, DataLoader) or state.get("begun", True):
            continue
        extra = extra_options(loader)
        if extra.track_rng or extra.seed is not None:
            try:
                loader.load_state_dict(state)
                has_loaded = True
            except ValueError as error:  # between epochs no sample can be lost
                warn(
                    "Resuming without the loader's state, as Lightning does by itself, so the "
                    f"order and the augmentation may repeat those of earlier epochs. {error}"
                )
    if has_loaded:
        iter(loop._data_fetcher)


def _count_batches_anew(loop: Any) -> None:
    """After a change of size, count the epoch's batches as the loader does.

    Lightning ends an epoch when its count reaches the loader's length, so the old count would cut
    this one short.
    """
    from pinlane.loader.dataloader import DataLoader, extra_options
    from pinlane.loader.engine import engine_of

    combined, batches = loop._combined_loader, loop.epoch_loop.batch_progress
    for loader in combined.flattened:
        if isinstance(loader, DataLoader):
            progress = engine_of(loader, extra_options).tracker.progress
            if progress.start.offset and len(loader) == len(combined):
                ready = progress.delivered.yielded
            elif progress.loaded and batches.is_last_batch and loop.max_batches < math.inf:
                ready = loop.max_batches  # or it carries the old count into the next epoch
            else:
                continue
            shift = ready - batches.current.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(batches.current, name, getattr(batches.current, name) + shift)
