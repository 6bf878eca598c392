"""The parts of torch that no function mode can reach, replaced while a block is open.

The replacements are shared by the whole process, so each passes a call straight on unless its own
thread is in a block.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from pinlane.compute.fake.methods import METHODS
from pinlane.compute.fake.mode import needs_no_grad, would_record
from pinlane.compute.fake.moves import Moves
from pinlane.compute.fake.redirect import Function, on_accelerator
from pinlane.system import torch_private


@dataclass(frozen=True)
class _Block:
    device: torch.device
    moves: Moves = field(default_factory=Moves)


class _Thread(threading.local):
    block: _Block | None = None


_thread = _Thread()
_lock = threading.Lock()
_open_blocks = 0
_installed = ExitStack()


@contextmanager
def patched(device: torch.device) -> Iterator[None]:
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _install()
        _open_blocks += 1
    outer, block = _thread.block, _Block(device)
    _thread.block = block
    try:
        yield
    finally:
        _thread.block = outer
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _installed.close()
        block.moves.undo()


def _install() -> None:
    global _installed
    with ExitStack() as undo:
        for owner, name, value in list(_replacements()):
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        # cuDNN would be asked about tensors that have no memory. torch.export turns it off too.
        undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        _installed = undo.pop_all()


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    # On the class, so that they also serve torch's own Python: its layers and its decompositions.
    for name, method in METHODS.items():
        yield torch_private.FakeTensor, name, _tensor_method(name, method)
    yield torch.nn.Module, "_apply", _module_apply(torch_private.module_apply)
    original = torch.accelerator.current_accelerator
    yield torch.accelerator, "current_accelerator", _current_accelerator(original)
    # These enter autograd without passing through function modes.
    yield _function_apply()
    for script in (torch.ScriptFunction, torch.ScriptMethod):
        yield script, "__call__", _guarded(script.__call__)
    yield torch, "_mirror_autograd_meta_to", _mirror(torch_private.mirror_autograd_meta)


def _tensor_method(name: str, mended: Function) -> Function:
    original = getattr(torch_private.FakeTensor, name)

    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # torch's `contiguous` leaves no trace when it has nothing to do. The real device may lay a
        # result out differently, and a later view would fail there, so CPU traces keep it too.
        mend = _thread.block is not None and (name == "contiguous" or on_accelerator(tensor))
        return (mended if mend else original)(tensor, *args, **kwargs)

    return method


def _module_apply(original: Function) -> Function:
    def apply(module: torch.nn.Module, fn: Function, recurse: bool = True) -> Any:
        if _thread.block is None:
            return original(module, fn, recurse)
        for child in module.children() if recurse else ():
            torch_private.apply_to(child, fn)
        _thread.block.moves.convert(module, fn)
        return module

    return apply


def _current_accelerator(original: Function) -> Function:
    def current_accelerator(check_available: bool = False) -> Any:
        if _thread.block is None or check_available:  # whoever checks means to use a driver
            return original(check_available)
        return torch.device(_thread.block.device.type)

    return current_accelerator


def _function_apply() -> tuple[Any, str, Any]:
    function = torch.autograd.Function
    base: Any = function.__base__

    def native(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return super(base, cls).apply(*args, **kwargs)

    # Up to torch 2.13 `apply` is Python that calls its base's, so a guard there also covers an
    # `op = Op.apply` made earlier. Later it is native, and only a fresh lookup can be guarded.
    owner = base if isinstance(vars(function)["apply"], classmethod) else function
    return owner, "apply", classmethod(_guarded(native))


def _guarded(original: Function) -> Function:
    def call(callee: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.block is not None and would_record(args, kwargs):
            raise needs_no_grad(getattr(callee, "__name__", "TorchScript"))
        return original(callee, *args, **kwargs)

    return call


def _mirror(original: Function) -> Function:
    """`run_decompositions` and `torch.compile` make an autograd node here, even under no_grad."""

    def mirror(source: torch.Tensor, target: torch.Tensor) -> None:
        if _thread.block is None or not on_accelerator(source):
            original(source, target)
        elif would_record((source,), {}):
            raise needs_no_grad("tracing")

    return mirror
