"""A worker's job as bytes that hold no descriptor, so that another machine can load them."""

import contextlib
import importlib
import io
import os
import pickle
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from pinlane.loader.collate.errors import note
from pinlane.loader.contents.walk import Find, walk
from pinlane.loader.worker.inherited import Place, import_root, named_by_code
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.pickler import ShippingPickler, dumps
from pinlane.loader.worker.rank import Rank
from pinlane.loader.worker.shared_memory import SharedArrays
from pinlane.system.mappings import shared_ranges
from pinlane.system.ranges import Ranges
from pinlane.system.sizes import GIB, format_size
from pinlane.system.warn import warn


class _Setting(NamedTuple):
    """The trainer's value of a global variable or a class attribute."""

    place: Place
    root: str
    """The folder from which the trainer imported its module."""
    pickled: bytes | None
    """Loaded only where it differs, so that other objects keep their identity."""
    value: Any = None
    """In place of `pickled`, for one that holds shared arrays."""


def dump_job(job: WorkerJob) -> tuple[bytes, SharedArrays]:
    """Pickle the job, with the settings of this process that a dataset may depend on.

    Returns:
        The bytes, and the job's arrays that are in shared memory.

    Raises:
        TypeError: If some attribute cannot be pickled. The message names it.
    """
    shared = SharedArrays()
    ranges = shared_ranges()
    values, variables = named_by_code(list(_parts(job).values()))
    pickler = ShippingPickler(file := io.BytesIO(), shared, ranges, names_files=True)
    try:
        pickler.dump((Rank.here(), variables, os.getcwd(), torch.get_default_dtype()))
        pickler.dump(_settings(values, ranges))
        pickler.dump(job)
        pickler.dump(dict(pickler.from_main))
        pickler.dump([value for values in shared.values for value in values])
    except Exception as error:
        raise TypeError(
            f"worker_method='ray' must pickle {_culprit(_parts(job))}, and cannot ({error}). Open "
            "or make it on first use in the worker, or leave it out in __getstate__."
        ) from error
    if file.tell() > GIB:
        warn(
            f"The pickled dataset has {format_size(file.tell())}, and each worker on Ray gets a "
            "copy. Open its data on first use in the worker, or as an np.memmap with mode='r'.",
            RuntimeWarning,
        )
    return file.getvalue(), shared


def load_job(
    data: bytes, own_variables: Collection[str] = (), has_own_folder: bool = False
) -> tuple[WorkerJob, SharedArrays]:
    """In the worker: apply the trainer's settings. Returns the job, and its shared arrays.

    The environment variables and the working directory that `runtime_env` has set are kept.
    """
    unpickler = pickle.Unpickler(io.BytesIO(data))
    rank, variables, folder, dtype = unpickler.load()
    rank.assume()  # these come first, since a module may read them when it is imported
    os.environ.update({name: variables[name] for name in variables if name not in own_variables})
    if not has_own_folder:
        with contextlib.suppress(OSError):  # a missing file's error says where the worker is
            os.chdir(folder)
    torch.set_default_dtype(dtype)
    _apply(unpickler.load())
    job: WorkerJob = unpickler.load()
    # Under their own names, plain pickle can send their instances back to the trainer.
    vars(sys.modules["__main__"]).update(unpickler.load())
    shared = SharedArrays()
    for value in unpickler.load():
        shared.add(value)
    return job, shared


def _settings(values: dict[Place, Any], ranges: Ranges) -> list[_Setting]:
    """Leave out what cannot be pickled, such as a lock: the node has its own from the import."""
    settings = []
    pickles: dict[int, bytes | None] = {}  # so that two names for one object stay that
    for place, value in values.items():
        with contextlib.suppress(Exception):
            if id(value) not in pickles:
                pickled = dumps(value, shared := SharedArrays(), ranges)
                pickles[id(value)] = None if shared.values else pickled
            data = pickles[id(value)]
            root = import_root(place.module)
            settings.append(_Setting(place, root, data, None if data else value))
    return settings


def _apply(settings: list[_Setting]) -> None:
    """Give this process's modules and classes the trainer's values, where those differ."""
    for setting in settings:  # all imports first, since one may set another module's variable
        with contextlib.suppress(ImportError):  # if the job needs it, loading that says so
            importlib.import_module(setting.place.module)
    loaded: dict[int, Any] = {}
    for place, root, pickled, value in settings:
        if (holder := place.holder()) is None:
            continue
        if pickled is not None:
            with contextlib.suppress(Exception):  # such as a variable that the import does not set
                own = vars(holder)[place.name]
                if dumps(own) == pickled or _only_moved(own, pickled, place, root):
                    continue
            try:
                if id(pickled) not in loaded:
                    loaded[id(pickled)] = pickle.loads(pickled)
            except Exception as error:
                note(error, f"While setting {'.'.join(filter(None, place))} as in the trainer.")
                raise
            value = loaded[id(pickled)]
        setattr(holder, place.name, value)


def _only_moved(own: Any, pickled: bytes, place: Place, root: str) -> bool:
    """Whether the values differ only in the module's folder, as paths made from `__file__` do."""
    here = import_root(place.module)
    if here == root or here not in repr(own):
        return False
    return repr(own).replace(here, root) == repr(pickle.loads(pickled))


def path_of(job: WorkerJob, values: list[Any]) -> str:
    """Return where the job keeps one of these, such as `dataset.epoch`."""
    ids = set(map(id, values))
    parts = _parts(job).items()
    finds = (f for name, part in parts for f in walk(part, lambda v: id(v) in ids, name=name))
    return next((find.path for find in finds), "an array")


def _parts(job: WorkerJob) -> dict[str, Any]:
    return {
        "dataset": job.fetch.dataset,
        "collate_fn": job.fetch.collate_fn,
        "worker_init_fn": job.init_fn,
    }


def _culprit(parts: dict[str, Any]) -> str:
    """Return the path and type of the innermost value that cannot be pickled."""

    def has_refused_parts(find: Find) -> bool:
        return not isinstance(find.value, io.IOBase | np.memmap) and _is_refused(find.value)

    for name, part in parts.items():
        if _is_refused(part):
            finds = walk(part, _is_refused, name=name, enter=has_refused_parts)
            own = (find for find in finds if not find.is_static)
            deepest = max(own, key=lambda find: len(list(find.chain())), default=None)
            path, value = (deepest.path, deepest.value) if deepest else (name, part)
            return f"{path}, a {type(value).__qualname__}"
    return "the loader's options"


def _is_refused(value: Any) -> bool:
    try:
        dumps(value)
    except Exception:
        return True
    return False
