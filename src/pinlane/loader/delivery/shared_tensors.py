"""Tensors that were in shared memory before a worker started arrive as that memory, as in torch.

So a write in the training loop reaches the dataset. torch would ask the worker for the descriptor,
but the trainer has one already, and needs no worker to be alive.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.multiprocessing.reductions import reduce_storage

from pinlane.arrays import tensors
from pinlane.arrays.layout import Form
from pinlane.arrays.nests import Reduction
from pinlane.errors import WorkerError
from pinlane.system import torch_private

_mapped = WeakValueDictionary[str, torch.UntypedStorage]()  # each holds a descriptor


class InheritedFiles:
    """In a worker: the files of shared memory that it got from the trainer."""

    def __init__(self) -> None:
        self._names = set(_open_files(os.getpid()))

    def reduce(self, tensor: torch.Tensor) -> Reduction | None:
        """Return how to send a dense tensor by reference, or None if it has to be copied."""
        storage = tensor.untyped_storage()
        if not storage.is_shared() or (source := self._source(storage)) is None:
            return None
        offset = tensor.storage_offset() * tensor.itemsize
        return _view, (*source, offset, tensors.extent(tensor).form)

    def _source(self, storage: torch.UntypedStorage) -> Reduction | None:
        """Return a function and its arguments, which give this storage in the trainer."""
        try:
            descriptor = torch_private.shared_descriptor(storage)
        except RuntimeError:  # the sharing strategy is "file_system", whose names hold a pid
            is_own = b"_%d_" % os.getpid() in torch_private.share_by_name(storage)[1]
            return None if is_own else reduce_storage(storage)
        name = _file_name(f"/proc/self/fd/{descriptor}")
        if name not in self._names:
            return None
        return _map, (name, storage.nbytes(), descriptor, os.getpid())


def _view(
    open_storage: Callable[..., torch.UntypedStorage], arguments: Any, offset: int, form: Form
) -> torch.Tensor:
    return tensors.view_of_storage(open_storage(*arguments), offset, form)


def _map(name: str, nbytes: int, descriptor: int, worker: int) -> torch.UntypedStorage:
    """In the trainer: map a file that it, or else the worker, has open."""
    if (storage := _mapped.get(name)) is None:
        path: str | None = f"/proc/self/fd/{descriptor}"  # a forked worker has the same numbers
        if _file_name(path) != name:
            path = _open_files(os.getpid()).get(name) or _open_files(worker).get(name)
        if path is None:
            raise WorkerError(
                "The batch holds a tensor in shared memory that the training process has freed "
                "since its worker started. Keep the tensor in the dataset, or return its clone()."
            )
        with open(path, "r+b", buffering=0) as file:
            storage = _mapped[name] = torch_private.map_shared(file.fileno(), nbytes)
    return storage


def _open_files(pid: int) -> dict[str, str]:
    """The path in /proc of each of torch's shared files that a process has open, by its name."""
    files = {}
    with contextlib.suppress(OSError):  # the process has ended, or there is no /proc
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            if "/torch_" in (name := _file_name(path := f"/proc/{pid}/fd/{descriptor}")):
                files[name] = path
    return files


def _file_name(path: Any) -> str:
    try:
        return str(os.readlink(path))
    except OSError:
        return ""
