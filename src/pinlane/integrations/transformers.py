"""The Transformers Trainer, which builds its own loaders."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pinlane.integrations._arguments import extra_arguments
from pinlane.integrations._swap import continue_epochs, swap_loader
from pinlane.loader.options import EXTRA_NAMES

__all__ = ["TrainerMixin"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Makes a Trainer load with pinlane: `class Mine(TrainerMixin, Trainer): ...`.

    The `dataloader_*` training arguments apply as before. `loader_options` holds any of the
    arguments that only pinlane's DataLoader has, such as `max_worker_restarts`.
    """

    loader_options: Mapping[str, Any] = MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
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
        rest = super().get_resumed_dataloader(dataloader, num_batches)
        swap_loader(rest, extra_arguments(whole), share_seed=False)
        continue_epochs(whole, rest.base_dataloader)
        return rest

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
