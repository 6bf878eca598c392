"""The callback that saves each rank's loader state, as of the batch that Lightning has reached.

Lightning finds it through pinlane's entry points, so a program need not mention it. It changes
nothing in a program that has no pinlane loader.
"""

import functools
import importlib
import sys
from typing import Any

from pinlane.integrations import _versions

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
    _next_epoch: list[Any] | None = None
    """The states to load when the epoch that Lightning has resumed in is over."""

    def __reduce__(self) -> tuple[Any, ...]:  # the "ddp_spawn" strategy pickles its Trainer
        return _new_callback, (self.package,)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint and self._serves(trainer.fit_loop):
            _states().save(trainer, checkpoint, self._next_epoch)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning has no hook between making the loaders and its first `iter()`, so add one."""
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = trainer.fit_loop
        next_epoch = (
            _states().take_own_states(trainer, checkpoint) if "pinlane" in checkpoint else None
        )

        def load() -> None:
            del loop._load_combined_loader_states
            if "pinlane.loader.dataloader" in sys.modules and _states().our_loaders(loop):
                _versions.require(self._distribution())
                self._next_epoch = next_epoch
                _states().load_before_first_iter(loop)
            else:
                loop._load_combined_loader_states()

        if hasattr(loop, "_load_combined_loader_states"):
            loop._load_combined_loader_states = load

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Lightning has made its first iterator by now, and has trained on nothing."""
        if self._serves(trainer.fit_loop):
            _states().count_batches_anew(trainer.fit_loop)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        loop = trainer.fit_loop
        # While it is restarting, Lightning keeps the iterator that it has.
        if self._next_epoch is not None and not (loop.restarting or loop.is_resuming):
            _states().load_epoch_start(loop, self._next_epoch)
            self._next_epoch = None

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._next_epoch = None
            vars(trainer.fit_loop).pop("_load_combined_loader_states", None)

    def _serves(self, loop: Any) -> bool:
        """Whether a pinlane loader trains. An old Lightning is refused only when it resumes."""
        return (
            "pinlane.loader.dataloader" in sys.modules
            and _versions.is_supported(self._distribution())
            and bool(_states().our_loaders(loop))
        )

    def _distribution(self) -> str:
        return self.package.partition(".")[0]


def _states() -> Any:
    """Imported late, so that a program without a pinlane loader does not import the loader."""
    return importlib.import_module("pinlane.integrations._lightning_states")
