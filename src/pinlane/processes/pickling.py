"""Sends a job to workers that are not forked: one pickle in shared memory, which all of them read.

multiprocessing would pickle the dataset for each worker and write it into a pipe, which blocks
until that worker has finished its imports.
"""

import ast
import collections
import functools
import io
import linecache
import mmap
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import context, reduction, spawn
from pathlib import Path
from typing import Any

import cloudpickle

from pinlane.system.mappings import shared_file

_PROTOCOL = 4  # as multiprocessing's; protocol 5 would keep read-only arrays read-only

# In a worker, while it unpickles:
_descriptors: dict[int, list[int]] = {}  # the trainer's number -> a descriptor for each use of it
_torch_objects: list[Any] = []


class SharedPickle:
    """A value pickled into a nameless file. Pickling this object sends only descriptors.

    Args:
        value: What to pickle. It may hold whatever multiprocessing can pass to a new process.
        many_readers: Leave tensors and storages out, in `torch_objects`, to be pickled for each
            reader. torch counts one reader per pickle of shared memory, and frees it by that count.
    """

    def __init__(self, value: Any, many_readers: bool = False) -> None:
        self.file = io.FileIO(shared_file(), "w")
        try:
            with open(self.file.fileno(), "wb", closefd=False) as buffered:
                pickler = _JobPickler(buffered, many_readers)
                pickler.dump_for_new_process(value)
        except BaseException:
            self.file.close()
            raise
        self.descriptors: list[int] = pickler.descriptors
        self.torch_objects: list[Any] = pickler.torch_objects


class PickledCall:
    """A job and one worker's argument, in the form in which that worker's process is given them."""

    def __init__(self, job: SharedPickle, argument: Any) -> None:
        self._job = job
        self.own = SharedPickle((job.torch_objects, argument))

    def __reduce__(self) -> tuple[Any, ...]:
        uses = collections.Counter(self._job.descriptors + self.own.descriptors)
        passed = [_Passed(number, reduction.DupFd(number), n) for number, n in uses.items()]
        files = [reduction.DupFd(part.file.fileno()) for part in (self._job, self.own)]
        return functools.partial, (_load_call, passed, *files)


@dataclass(frozen=True)
class _Passed:
    """A descriptor on its way to a worker: the trainer's number for it, and how many use it."""

    number: int
    handle: Any
    uses: int


@dataclass(frozen=True)
class _DescriptorInPickle:
    """What `multiprocessing.reduction.DupFd` gives while `_JobPickler` is at work."""

    number: int

    def detach(self) -> int:
        return _descriptors[self.number].pop()


def _load_call(passed: list[_Passed], job_file: Any, own_file: Any) -> tuple[Any, Any]:
    """Unpickle the job and its argument, in the worker."""
    for item in passed:
        descriptor = item.handle.detach()
        os.set_inheritable(descriptor, False)
        _descriptors[item.number] = [descriptor, *map(os.dup, [descriptor] * (item.uses - 1))]
    _torch_objects[:], argument = _load(own_file.detach())
    job = _load(job_file.detach())
    _torch_objects.clear()
    return job, argument


def _load(descriptor: int) -> Any:
    """Read a `SharedPickle`'s file, and close it."""
    # Mapped, because the workers share the file's offset.
    with io.FileIO(descriptor), mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        unpickler = pickle.Unpickler(data)
        value = unpickler.load()
        # Under their own names, plain pickle can send their instances back to the trainer.
        vars(sys.modules["__main__"]).update(unpickler.load())
    return value


def _torch_object(position: int) -> Any:
    return _torch_objects[position]


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """multiprocessing's pickler, plus cloudpickle for the code that a worker cannot import.

    It also stands in for the process being started, which reducers ask to pass on descriptors.
    """

    DupFd = _DescriptorInPickle

    def __init__(self, file: io.BufferedWriter, many_readers: bool) -> None:
        self.descriptors: list[int] = []
        self.torch_objects: list[Any] = []
        self._from_main: dict[str, Any] = {}
        self._many_readers = many_readers
        self._reducers = vars(reduction.ForkingPickler)["_extra_reducers"]
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **self._reducers}
        super().__init__(file, _PROTOCOL)

    def dump_for_new_process(self, value: Any) -> None:
        """Write the value, and then the definitions from `__main__` that went with it."""
        try:
            context.set_spawning_popen(self)
            self.dump(value)
            self.dump(dict(self._from_main))
        finally:
            context.set_spawning_popen(None)

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            if obj.__module__ == "__main__" and _is_found_by_name(obj):
                name = obj.__qualname__.partition(".")[0]
                if self._worker_defines(name):
                    return NotImplemented  # by name, so it sees the worker's own module state
                self._from_main[name] = getattr(sys.modules["__main__"], name)
            return super().reducer_override(obj)
        reducer = self._reducers.get(type(obj))
        if self._many_readers and reducer and _is_torchs(reducer):
            self.torch_objects.append(obj)
            return _torch_object, (len(self.torch_objects) - 1,)
        return NotImplemented

    @functools.cached_property
    def _worker_defines(self) -> Callable[[str], bool]:
        """A test of whether a worker gets a name of `__main__` by running the script itself."""
        plan = spawn.get_preparation_data("")
        module = plan.get("init_main_from_name", "__main__").rpartition(".")[2]
        script = Path(plan.get("init_main_from_path", "ipython")).stem
        if module == "__main__" and script == "ipython":  # multiprocessing runs neither again
            return lambda _: False
        guarded = _defined_only_under_main_guard(getattr(sys.modules["__main__"], "__file__", ""))
        return lambda name: name not in guarded


def _is_torchs(reducer: Any) -> bool:
    return getattr(reducer, "__module__", None) == "torch.multiprocessing.reductions"


def _is_found_by_name(obj: Any) -> bool:
    found: Any = sys.modules["__main__"]
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is obj


def _defined_only_under_main_guard(path: str) -> set[str]:
    """The classes and functions that a script defines under `if __name__ == "__main__":`."""
    guarded: set[str] = set()
    elsewhere: set[str] = set()

    def visit(node: ast.AST, names: set[str]) -> None:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
            return
        is_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        for child in ast.iter_child_nodes(node):
            visit(child, guarded if is_guard and child in node.body else names)  # type: ignore[attr-defined]

    visit(ast.parse("".join(linecache.getlines(path))), elsewhere)
    return guarded - elsewhere
