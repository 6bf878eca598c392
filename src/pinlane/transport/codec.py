"""A batch as a small pickle and a list of arrays. pickle does the walking, so any class works."""

import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

DIVERT: Any = object()
"""A classifier's answer for an array that travels outside the pickle."""

_MARK = bytearray(1)


class Encoder(pickle.Pickler):
    def __init__(self, classify: Callable[[Any], Any]) -> None:
        """`classify` gives DIVERT, a recipe as `__reduce__` does, or NotImplemented."""
        self._file = io.BytesIO()
        self._classify = classify
        self._arrays: list[Any] = []
        self._mark = pickle.PickleBuffer(_MARK)
        super().__init__(self._file, 5, buffer_callback=self._mark.__ne__)
        # multiprocessing's reducers, which stock applies too: connections, device tensors.
        self.dispatch_table = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, obj: Any) -> Any:
        recipe = self._classify(obj)
        if recipe is not DIVERT:
            return recipe
        # An out-of-band buffer is pickle's own way to leave a gap that the reader fills.
        self._arrays.append(obj)
        return _same, (self._mark,)

    def encode(self, batch: Any) -> tuple[bytes, list[Any]]:
        try:
            self.dump(batch)
            return self._file.getvalue(), self._arrays
        finally:
            self._arrays = []
            self.memo = {}  # clear_memo() keeps a large table
            self._file.seek(0)
            self._file.truncate()


def decode(payload: bytes, arrays: Sequence[Any]) -> Any:
    return pickle.loads(payload, buffers=arrays)


def _same(array: Any) -> Any:
    return array
