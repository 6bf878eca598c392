"""The options of one call of `install` or `adopt`, and which of them can serve a given loader."""

import re
from collections.abc import Mapping
from typing import Any

from pinlane.integrations._streams import Streams
from pinlane.loader.dataloader import DataLoader, extra_options
from pinlane.loader.engine import Loader
from pinlane.loader.options import EXTRA_NAMES, ExtraOptions, can_share


class Choice:
    """Checked options, for loaders that may not exist yet."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._given = dict(options)
        if unknown := sorted(options.keys() - {*EXTRA_NAMES, "num_workers"}):
            raise TypeError(
                f"The options are {', '.join(EXTRA_NAMES)} and num_workers='auto'; "
                f"got {', '.join(unknown)}. torch's own arguments stay each loader's."
            )
        if "num_workers" in options:
            if self._given.pop("num_workers") != "auto":
                raise ValueError(
                    f"num_workers can only be 'auto' here; got {options['num_workers']!r}. "
                    "Give a number to the loader itself."
                )
            self._given["auto_workers"] = True
        seed = ExtraOptions(**self._given).seed  # checks the values
        self._streams = None if seed is None or isinstance(seed, str) else Streams(int(seed))

    def problems(self, loader: Loader) -> list[str]:
        """For each option that cannot serve the loader, a sentence that follows its name."""
        return [problem for name in self._given if (problem := self._problem(name, loader))]

    def still_serves(self, loader: Loader) -> bool:
        """Whether what `options_for` gave for the loader also holds for its next epoch."""
        return self._streams is None or self._streams.has_seed(loader)

    def options_for(self, loader: Loader) -> ExtraOptions:
        """The options that can serve the loader. Call it as an epoch begins."""
        served = {n: value for n, value in self._given.items() if not self._problem(n, loader)}
        if self._streams is not None:
            served["seed"] = self._streams.seed_for(loader)
        return ExtraOptions(**served)

    def _problem(self, name: str, loader: Loader) -> str | None:
        value = self._given[name]
        option = "num_workers='auto'" if name == "auto_workers" else f"{name}={value!r}"
        if isinstance(loader, DataLoader):
            if getattr(extra_options(loader), name) == value:
                return None
            return f"does not get {option}: a pinlane.DataLoader takes options in its constructor."
        if name == "auto_workers" and not can_share(loader.dataset):
            return (
                f"does not get {option}: each worker's copy of its dataset has a position, so the "
                f"batches depend on num_workers={loader.num_workers}."
            )
        if name in ("cache_dir", "ray_options"):  # these suit any dataset, and are not valid alone
            return None
        try:
            alone = ExtraOptions(**{"seed": self._given.get("seed"), name: value})
            alone.check_dataset(loader.dataset)
            alone.check_workers(loader.dataset, loader.persistent_workers)
        except ValueError as error:
            reason = re.sub(rf"^{name}\S*", "that", str(error))
            return f"does not get {option}: {reason}"
        return None
