"""A batch as a small pickle and a list of arrays. pickle does the walking, so any class works."""

import copyreg
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

DIVERT: Any = object()
"""A classifier's answer for an array that travels outside the pickle."""

_NOTHING = bytearray(1)
_EXTRA_REDUCERS = vars(ForkingPickler)["_extra_reducers"]


class Encoder(pickle.Pickler):
    """Pickles a batch, and leaves a gap for each array.

    A gap is an out-of-band buffer, which is pickle's own way to let the reader fill something in.
    So `pickle.loads(payload, buffers=arrays)` gives the batch.
    """

    def __init__(self, classify: Callable[[Any], Any]) -> None:
        """`classify` gives DIVERT, a reduction as `__reduce__` does, or NotImplemented."""
        self._file = io.BytesIO()
        self._classify = classify
        self._gaps: dict[int, tuple[pickle.PickleBuffer, Any]] = {}
        self._met: list[Any] = []
        super().__init__(self._file, 5, buffer_callback=self._is_data)
        self._reducers = -1

    def gap(self, item: Any) -> object:
        """Something to put in the batch, once, for which `encode` lists `item`."""
        gap = pickle.PickleBuffer(_NOTHING)
        self._gaps[id(gap)] = gap, item
        return gap

    def reducer_override(self, obj: Any) -> Any:
        reduction = self._classify(obj)
        return (_same, (self.gap(obj),)) if reduction is DIVERT else reduction

    def encode(self, batch: Any) -> tuple[bytes, list[Any]]:
        """The batch's pickle, and what belongs in its gaps, in their order."""
        # copyreg's and multiprocessing's reducers, as under torch's loader. Imports add to them.
        if (reducers := len(copyreg.dispatch_table) + len(_EXTRA_REDUCERS)) != self._reducers:
            self._reducers = reducers
            self.dispatch_table = ForkingPickler(io.BytesIO()).dispatch_table
        try:
            self.dump(batch)
            return self._file.getvalue(), self._met
        finally:
            self._met = []
            self.memo = {}  # clear_memo() keeps a large table
            self._file.seek(0)
            self._file.truncate()

    def clear(self) -> None:
        """Let go of the last batch's arrays."""
        self._gaps.clear()

    def _is_data(self, buffer: pickle.PickleBuffer) -> bool:
        if (gap := self._gaps.get(id(buffer))) is not None:
            self._met.append(gap[1])
        return gap is None


def _same(array: Any) -> Any:
    return array
