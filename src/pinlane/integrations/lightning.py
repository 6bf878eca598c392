"""The callback that makes a loader's state agree with Lightning's count of batches.

Lightning finds it through pinlane's entry points, so a program need not mention it. It changes
nothing in a program that has no pinlane loader.
"""

import functools
import importlib
import sys
from typing import Any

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
        """After a change of size, count the epoch's batches anew, as the loader has done.

        Lightning ends an epoch when its count reaches the loader's length, so the old count would
        cut this one short.
        """
        if "pinlane.loader.dataloader" not in sys.modules:
            return
        from pinlane.loader.dataloader import DataLoader, extra_options
        from pinlane.loader.engine import engine_of

        combined, count = (
            trainer.fit_loop._combined_loader,
            trainer.fit_loop.epoch_loop.batch_progress,
        )
        for loader in combined.flattened:
            if isinstance(loader, DataLoader):
                position = engine_of(loader, extra_options).tracker.position
                if position.offset and len(loader) == len(combined):
                    shift = position.delivered.yielded - count.current.ready
                    for name in ("ready", "started", "processed", "completed"):
                        setattr(count.current, name, getattr(count.current, name) + shift)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Ask the training loaders again, for the moment that Lightning will resume from."""
        if "pinlane.loader.resume.tracker" not in sys.modules:
            return
        from pinlane.loader.resume.tracker import Moment, states_of

        loop, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop.batch_progress
        if getattr(loop._data_fetcher, "batches", None):
            # Where a loader has no length, Lightning holds a batch that it has not trained on.
            moment = Moment(before_latest_batch=True)
        elif batches.is_last_batch and batches.total.completed < batches.total.processed:
            # From here it begins the next epoch with the resumed iterator, and sets the sampler's
            # epoch only after `iter()`, which is too late for workers.
            moment = Moment(start_of_epoch=int(loop.epoch_progress.current.processed) + 1)
        else:
            return
        with states_of(moment):
            checkpoint["loops"]["fit_loop"]["state_dict"] = loop.on_save_checkpoint()
