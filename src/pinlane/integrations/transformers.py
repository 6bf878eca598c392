"""The Transformers Trainer, which builds its own loaders."""

import functools
import importlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import accelerate
import torch
from torch.utils.data import IterableDataset

from pinlane.integrations import _versions
from pinlane.integrations._arguments import extra_arguments
from pinlane.integrations._swap import _DispatchedLoader, continue_epochs, swap_loader
from pinlane.loader.dataloader import DataLoader, extra_options
from pinlane.loader.engine import engine_of
from pinlane.loader.options import EXTRA_NAMES
from pinlane.loader.resume.tracker import Moment, states_of
from pinlane.system.warn import warn

__all__ = ["TrainerMixin"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Makes a Trainer load with pinlane: `class Mine(TrainerMixin, Trainer): ...`.

    The `dataloader_*` training arguments apply as before. With `seed`, `track_rng` or
    `num_workers="auto"` among the options, each checkpoint also holds each rank's loader state,
    so that `resume_from_checkpoint` goes on with the same augmentation.

    Attributes:
        loader_options: Any of the arguments that only pinlane's DataLoader has.

    Example:
        >>> class PinnedTrainer(TrainerMixin, transformers.Trainer):
        ...     loader_options = {"seed": 0, "max_worker_restarts": 2}
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})
    _pinlane_checkpoint: str | None = None
    """The checkpoint that is being resumed."""
    _pinlane_rng_is_loaded = False
    _pinlane_in_mid_epoch = False
    """Whether the Trainer resumes in the middle of an epoch."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _versions.require("transformers")
        for base in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            if "get_train_dataloader" in vars(base) and not issubclass(base, TrainerMixin):
                raise TypeError(
                    f"TrainerMixin has no effect after {base.__name__}. "
                    f"Write `class {cls.__name__}(TrainerMixin, {base.__name__})`."
                )

    def get_train_dataloader(self) -> Any:
        return self._with_pinlane(super().get_train_dataloader())

    def get_eval_dataloader(self, *arguments: Any, **options: Any) -> Any:
        return self._with_pinlane(super().get_eval_dataloader(*arguments, **options))

    def get_test_dataloader(self, *arguments: Any, **options: Any) -> Any:
        return self._with_pinlane(super().get_test_dataloader(*arguments, **options))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        whole = self._with_pinlane(dataloader).base_dataloader
        self._pinlane_in_mid_epoch = True
        if self._load_loader_state(dataloader, num_batches):
            load = functools.partial(self._load_rng_state, self._pinlane_checkpoint)
            if whole.state_dict()["begun"]:
                # The unbroken run had read one round ahead when it saved its generators.
                whole.after_first_round = load
            else:  # a stream had just ended, and its next pass had drawn nothing
                load()
            return dataloader
        skip = getattr(super(), "get_resumed_dataloader", accelerate.skip_first_batches)
        rest = skip(dataloader, num_batches)
        swap_loader(rest, extra_arguments(whole))
        continue_epochs(whole, rest.base_dataloader)
        dataloader.dl_state_dict = {}  # it has no position to save until it is iterated itself
        return rest

    def _run_epoch(self, *given: Any, **arguments: Any) -> Any:
        """An older Trainer has no `get_resumed_dataloader`, and calls Accelerate's function."""
        module: Any = importlib.import_module("transformers.trainer")
        if hasattr(module.Trainer, "get_resumed_dataloader"):
            return super()._run_epoch(*given, **arguments)
        original = module.skip_first_batches

        def skip(dataloader: Any, num_batches: int) -> Any:
            if dataloader is not self.callback_handler.train_dataloader:  # of another Trainer
                return original(dataloader, num_batches)
            return self.get_resumed_dataloader(dataloader, num_batches)

        module.skip_first_batches = skip
        try:
            return super()._run_epoch(*given, **arguments)
        finally:
            module.skip_first_batches = original

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The Trainer's first step of resuming that is told the checkpoint's folder."""
        super()._load_optimizer_and_scheduler(checkpoint)
        self._pinlane_checkpoint = checkpoint
        self._pinlane_rng_is_loaded = self._pinlane_in_mid_epoch = False

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._pinlane_rng_is_loaded:
            return
        super()._load_rng_state(checkpoint)
        self._pinlane_rng_is_loaded = True
        if not (self._pinlane_in_mid_epoch or self.args.ignore_data_skip):
            self._load_loader_state(self.callback_handler.train_dataloader, 0)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank runs this for every checkpoint that can be resumed."""
        super()._save_rng_state(output_dir)
        loader = self.callback_handler.train_dataloader
        if _keeps_state(loader) and loader.state_dict():
            torch.save(self._loader_state(loader), self._loader_state_file(output_dir))

    def _loader_state(self, loader: Any) -> Any:
        base = loader.base_dataloader
        has_ended = loader.end_of_dataloader
        if isinstance(base, _DispatchedLoader) and self.args.process_index:
            # This rank reads nothing, so only the wrapper knows whether the pass has ended.
            with states_of(Moment(start_of_epoch=loader.iteration + 1 if has_ended else None)):
                return base.state_dict()
        # The wrapper's copy is from before its read-ahead, which an ended epoch does not have.
        return (base if has_ended else loader).state_dict()

    def _load_loader_state(self, loader: Any, num_batches: int) -> bool:
        """Load this rank's state, if there is one that fits. Returns whether it was loaded."""
        if self._pinlane_checkpoint is None or not _keeps_state(loader):
            return False
        file = self._loader_state_file(self._pinlane_checkpoint)
        base = loader.base_dataloader
        engine_of(base, extra_options).tracker.is_lenient = True
        try:
            base.load_state_dict(torch.load(file, weights_only=True))
            saved = base.state_dict()["yielded"]
            # Of a stream, the Trainer does not count which batches belong to the latest pass.
            if saved != num_batches and not isinstance(base.dataset, IterableDataset):
                raise ValueError(
                    f"It is after {saved} batches, and the Trainer after {num_batches}."
                )
        except (FileNotFoundError, pickle.UnpicklingError, ValueError) as error:
            base.load_state_dict({})
            warn(
                f"Resuming without the loader's state in {file}, as the Trainer does by itself, so "
                f"random augmentation may differ from an unbroken run's. {error}"
            )
            return False
        return True

    def _loader_state_file(self, folder: str) -> Path:
        return Path(folder, f"pinlane_loader_{self.args.process_index}.pth")

    def _with_pinlane(self, prepared: Any) -> Any:
        options = self.loader_options
        known = (
            (*EXTRA_NAMES, "num_workers") if options.get("num_workers") == "auto" else EXTRA_NAMES
        )
        if unknown := sorted(options.keys() - known):
            raise ValueError(
                f"loader_options takes {', '.join(EXTRA_NAMES)} and num_workers='auto'; "
                f"got {', '.join(unknown)}. "
                "Set torch's arguments in TrainingArguments, as dataloader_num_workers and so on."
            )
        return swap_loader(prepared, options)


def _keeps_state(loader: Any) -> bool:
    """Without these options, the Trainer resumes exactly as it does with torch's loader."""
    base = getattr(loader, "base_dataloader", None)
    if not isinstance(base, DataLoader):
        return False
    extra = extra_options(base)
    return extra.track_rng or extra.seed is not None
