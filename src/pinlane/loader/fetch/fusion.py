"""`fuse_transforms=True`: fusing what a fetch calls, and letting the kernel write rows itself."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from pinlane.loader.collate.default import LARGE_BYTES, Collator, StackedRows
from pinlane.vision.report import FusionReport
from pinlane.vision.scope import fusing
from pinlane.vision.steps import kind_of

Store = Callable[[Any], Any]

# These return what their `transform` returns as the sample's first part, without looking at it.
_HAND_ON = {
    ("torchvision.datasets.folder", "DatasetFolder.__getitem__"),
    ("timm.data.dataset", "ImageDataset.__getitem__"),
}
_UNFUSED = contextlib.nullcontext()


def fusion_scope(notes: FusionReport | None, store: Store | None = None) -> Any:
    """A context manager for a call of the user's code. `notes` is None without the option."""
    if notes is None:
        return _UNFUSED
    if isinstance(store, FusedRows):
        return _with_rows(notes, store)
    return fusing(notes)


@contextlib.contextmanager
def _with_rows(notes: FusionReport, rows: "FusedRows") -> Any:
    try:
        with fusing(notes, rows.place_for):
            yield
    finally:
        rows.close()


class FusedRows:
    """Gives the kernel each sample's row of one batch, and is that batch's `store`.

    It does so only for datasets whose code is known. Any other might keep the pipeline's result
    or compute with it, so it gets the usual tensor, which `store` then copies to its row.
    """

    def __init__(self, dataset: Any, count: int, collator: Collator, store: Store) -> None:
        self._pipelines = _final_pipelines(dataset) or set()
        self._count = count
        self._collator = collator
        self._store = store
        self._free: list[torch.Tensor] = []
        self._rows: list[torch.Tensor] = []
        self._example: Any = None
        self._is_lent = False

    def __call__(self, sample: Any) -> Any:
        self._is_lent = False
        if self._rows:
            return sample  # if its image is not its row, collation stacks the batch anew
        self._pipelines = set()
        return self._store(sample)

    def place_for(self, pipeline: Any) -> Any:
        return self._next_row if id(pipeline) in self._pipelines else None

    def close(self) -> None:
        """Let go of the batch, since a copy of the fetch's context may keep this object."""
        vars(self).clear()
        self._pipelines = set()

    def _next_row(self, shape: tuple[int, int, int], example: Any) -> torch.Tensor | None:
        if not self._rows:
            self._begin(shape, example)
        if self._is_lent or example is not self._example:
            return None
        if not self._free or self._free[-1].shape != shape:
            return None
        self._is_lent = True
        self._rows.append(self._free.pop())
        if len(self._rows) == 1:
            self._collator.stacked[id(self._rows[0])] = StackedRows(self._rows, self._batch)
        return self._rows[-1]

    def _begin(self, shape: tuple[int, int, int], example: Any) -> None:
        """Set the batch aside, if stacking such results would give a plain, contiguous tensor."""
        if not isinstance(example, torch.Tensor) or type(example[:]) is not torch.Tensor:
            return
        is_large = shape[0] * shape[1] * shape[2] * example.itemsize >= LARGE_BYTES
        if is_large and self._collator.allocate is not None and self._collator.fits(example[:]):
            self._batch = self._collator.allocate((self._count, *shape), example.dtype)
            self._free = list(reversed(self._batch.unbind()))
            self._example = example


def _final_pipelines(dataset: Any) -> set[int] | None:
    """The ids of the pipelines whose results go straight to collation. None if any may not."""
    if type(dataset) is Subset:
        return _final_pipelines(dataset.dataset)
    if type(dataset) is ConcatDataset:
        found: set[int] = set()
        for part in map(_final_pipelines, dataset.datasets):
            if part is None:
                return None
            found |= part
        return found
    method = getattr(type(dataset), "__getitem__", None)
    name = getattr(method, "__module__", ""), getattr(method, "__qualname__", "")
    if name not in _HAND_ON or hasattr(method, "__wrapped__"):
        return None
    return {id(dataset.transform)} if kind_of(dataset.transform).role == "pipeline" else None
