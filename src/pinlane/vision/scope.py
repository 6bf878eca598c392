"""Fusing every pipeline that is called within a block of code, wherever it is kept.

While any thread is in such a block, the pipeline classes' own method is wrapped. The wrapper only
acts in the block's context. So a pipeline is found in a closure or a global, or when it is built
on first use, and no object of the user's is replaced or changed.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from pinlane.system import forks
from pinlane.vision.report import FusionReport
from pinlane.vision.steps import PIPELINES, is_pipeline, kind_of, steps_of

SEVERAL_INPUTS = "it was not called with exactly one positional input"


class _Scope(NamedTuple):
    """The innermost `fusing` block of a context."""

    notes: FusionReport
    place_for: Callable[[Any], Any] | None


_current = ContextVar[_Scope | None]("pinlane_fusing", default=None)
_lock = threading.RLock()
_blocks: set[object] = set()
_originals: dict[tuple[type, str], Any] = {}


@functools.cache
def load_kernel() -> Any:
    """Compile the kernel or load it from disk, and prove it. Returns the class `Run`.

    Nothing imports Numba or Pillow before this.
    """
    pipeline = importlib.import_module("pinlane.vision.pipeline")
    pipeline.proof.prove()
    return pipeline.Run


@contextlib.contextmanager
def fusing(notes: FusionReport, place_for: Callable[[Any], Any] | None = None) -> Iterator[None]:
    """Fuse the pipelines that this thread or task calls in the block.

    Args:
        notes: Is told what became of each step.
        place_for: Given an outermost pipeline, returns the `Place` for its result, or None.
    """
    token = _current.set(_Scope(notes, place_for))
    block = object()
    try:
        with _lock:
            _blocks.add(block)
            _wrap_classes()
        yield
    finally:
        _current.reset(token)
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                _unwrap_classes()


def tell_scope(notes: FusionReport) -> None:
    """Add the notes of a pipeline that fuses itself to those of the block that it is called in."""
    if (scope := _current.get()) is not None:
        for note in notes.notes():
            scope.notes.add(*note)


def _wrap_classes() -> None:
    for (module, name), method in PIPELINES.items():
        cls = getattr(sys.modules.get(module), name, None)
        # In the trainer, another thread may be compiling a model that is a Sequential.
        if cls is None or (cls is torch.nn.Sequential and not forks.is_worker):
            continue
        if (cls, method) not in _originals:
            original = _originals[cls, method] = vars(cls)[method]
            setattr(cls, method, _wrapper(original, module))


def _unwrap_classes() -> None:
    for (cls, method), original in list(_originals.items()):
        if getattr(vars(cls)[method], "__wrapped__", None) is original:
            setattr(cls, method, original)
        del _originals[cls, method]


@functools.cache
def _wrapper(original: Any, module: str) -> Callable[..., Any]:
    is_genuine = getattr(original, "__globals__", {}).get("__name__") == module

    @functools.wraps(original)
    def call(pipeline: Any, /, *inputs: Any, **named: Any) -> Any:
        scope = _current.get()
        if scope is None or (
            isinstance(pipeline, torch.nn.Sequential) and not is_pipeline(pipeline)
        ):
            return original(pipeline, *inputs, **named)
        reason = kind_of(pipeline).reason if is_genuine else "its class has been patched"
        if reason or len(inputs) != 1 or named:
            scope.notes.add(type(pipeline).__name__, reason or SEVERAL_INPUTS)
            return original(pipeline, *inputs, **named)
        run = load_kernel()(scope.notes, quietly=forks.is_worker)
        place = scope.place_for(pipeline) if scope.place_for else None
        # What a step gets from a pipeline inside it is not the sample yet.
        token = _current.set(_Scope(scope.notes, None))
        try:
            return run.through(steps_of(pipeline), inputs[0], place)
        finally:
            _current.reset(token)

    return call


@forks.in_child
def _leave_blocks() -> None:
    """The threads that were in a block do not exist in a forked child."""
    global _lock
    _lock = threading.RLock()
    _blocks.clear()
    _current.set(None)
    _unwrap_classes()
