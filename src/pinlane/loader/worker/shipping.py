"""A worker's job as bytes that hold no descriptor, so that another machine can load them."""

import io
import os
import pickle
import sys
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from pinlane.arrays import tensors
from pinlane.errors import WorkerError
from pinlane.loader.contents.walk import walk
from pinlane.loader.worker.maker import WorkerJob

_PROTOCOL = 4  # as multiprocessing's; protocol 5 would keep read-only arrays read-only
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def dump_job(job: WorkerJob, persistent: bool) -> bytes:
    """Pickle the job, with the settings of this process that a dataset may depend on.

    Raises:
        TypeError: If some attribute cannot be pickled. The message names it.
        WorkerError: If `persistent` workers would miss writes to a tensor in shared memory.
    """
    variables = {name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ}
    size, rank = job.world
    if size > 1:  # a stream that shards itself finds no process group on the node
        variables |= {"RANK": str(rank), "WORLD_SIZE": str(size)}
    parts = {
        "dataset": job.fetch.dataset,
        "collate_fn": job.fetch.collate_fn,
        "worker_init_fn": job.init_fn,
    }
    pickler = _ShippingPickler(file := io.BytesIO())
    try:
        pickler.dump((variables, torch.get_default_dtype()))
        pickler.dump(job)
        pickler.dump(dict(pickler.from_main))
    except Exception as error:
        raise TypeError(
            f"worker_method='ray' must pickle {_culprit(parts)}, and cannot ({error}). Open or "
            "make it on first use in the worker, or leave it out in __getstate__."
        ) from error
    if persistent and pickler.shared:
        finds = (f for name, part in parts.items() for f in walk(part, torch.Tensor, name=name))
        path = next((f.path for f in finds if id(f.value) in pickler.shared), "A tensor")
        raise WorkerError(
            f"{path} is in shared memory, but persistent workers on Ray would keep a copy and "
            "never see it change. Store its clone(), or leave out persistent_workers."
        )
    return file.getvalue()


def load_job(data: bytes) -> WorkerJob:
    """In the worker: apply the trainer's settings, and return the job."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    variables, dtype = unpickler.load()
    os.environ.update(variables)
    torch.set_default_dtype(dtype)
    job: WorkerJob = unpickler.load()
    # Under their own names, plain pickle can send their instances back to the trainer.
    vars(sys.modules["__main__"]).update(unpickler.load())
    return job


class _ShippingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends each storage once. torch would send all of it again with each of its views."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.from_main: dict[str, Any] = {}
        self.shared: set[int] = set()
        """The ids of the tensors that are in shared memory."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__":
            name = obj.__qualname__.partition(".")[0]
            if "<" not in obj.__qualname__ and hasattr(sys.modules["__main__"], name):
                self.from_main[name] = getattr(sys.modules["__main__"], name)
        elif (ray := sys.modules.get("ray")) and isinstance(obj, ray.ObjectRef):
            return pickle.loads, (ray.cloudpickle.dumps(obj),)  # only that one adds its owner
        elif type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            return _storage, (torch.empty(0, dtype=torch.uint8).set_(obj).numpy(),)
        elif tensors.is_dense(obj):
            if obj.is_shared():
                self.shared.add(id(obj))
            if not (obj.requires_grad or obj.is_conj() or obj.is_neg() or vars(obj)):
                place = (obj.storage_offset(), tuple(obj.shape), obj.stride())
                return _view, (obj.untyped_storage(), obj.dtype, *place)
        return super().reducer_override(obj)


def _storage(data: np.ndarray[Any, Any]) -> torch.UntypedStorage:
    return torch.tensor(data).untyped_storage()  # a copy, which is aligned as torch's are


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    view: torch.Tensor = torch.empty(0, dtype=dtype).set_(storage, *place)
    return view


def _culprit(parts: dict[str, Any]) -> str:
    """Return the path and type of the innermost value that cannot be pickled."""
    for name, part in parts.items():
        if _is_refused(part):
            finds = walk(part, _is_refused, name=name, enter=lambda f: _is_refused(f.value))
            own = (find for find in finds if not find.is_static)
            deepest = max(own, key=lambda find: len(list(find.chain())), default=None)
            path, value = (deepest.path, deepest.value) if deepest else (name, part)
            return f"{path}, a {type(value).__qualname__}"
    return "the loader's options"


def _is_refused(value: Any) -> bool:
    try:
        _ShippingPickler(io.BytesIO()).dump(value)
    except Exception:
        return True
    return False
