"""The parts of torch that no function mode can reach, replaced while a block is open.

The replacements are shared by the whole process, so each passes a call straight on unless its own
thread is in a block.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from pinlane.compute.fake import autocast
from pinlane.compute.fake.methods import METHODS
from pinlane.compute.fake.mode import needs_no_grad, would_record
from pinlane.compute.fake.moves import Moves
from pinlane.compute.fake.redirect import CPU, Function, on_accelerator
from pinlane.system import torch_private
from pinlane.system.warn import warn


@dataclass
class _PatchedBlock:
    """One open `patched` block."""

    device: torch.device
    warns_of_fake_weights: bool
    moves: Moves = field(default_factory=Moves)


class _PatchState(threading.local):
    """The innermost block that this thread is in."""

    scope: _PatchedBlock | None = None


_thread = _PatchState()
_lock = threading.Lock()
_open_scopes = 0
_installed = ExitStack()


@contextmanager
def patched(device: torch.device, warns_of_fake_weights: bool = False) -> Iterator[None]:
    """Put the replacements in force for this thread. Modules moved meanwhile are moved back."""
    global _open_scopes
    with _lock:
        if not _open_scopes:
            _install()
        _open_scopes += 1
    outer = _thread.scope
    scope = _PatchedBlock(device, warns_of_fake_weights)
    _thread.scope = scope
    try:
        yield
    finally:
        _thread.scope = outer
        with _lock:
            _open_scopes -= 1
            if not _open_scopes:
                _installed.close()
        scope.moves.undo()


def _install() -> None:
    """Set every replacement, and remember how to undo it."""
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
    """Each attribute to replace: its owner, its name and the new value."""
    # On the class, so that they also serve torch's own Python: its layers and its decompositions.
    for name, method in METHODS.items():
        yield torch_private.FakeTensor, name, _tensor_method(name, method)
    apply = _module_apply(torch_private.module_apply)
    yield *torch_private.owner_and_attribute("module_apply"), apply
    yield torch.autocast, "__init__", _autocast_init(torch.autocast.__init__)
    yield torch.autocast, "__enter__", _autocast_enter(torch.autocast.__enter__)
    yield ExportedProgram, "__init__", _program_init(ExportedProgram.__init__)
    original = torch.accelerator.current_accelerator
    yield torch.accelerator, "current_accelerator", _current_accelerator(original)
    # These enter autograd without passing through function modes.
    yield _function_apply()
    for script in (torch.ScriptFunction, torch.ScriptMethod):
        yield script, "__call__", _guarded(script.__call__)
    mirror = _mirror(torch_private.mirror_autograd_meta)
    yield *torch_private.owner_and_attribute("mirror_autograd_meta"), mirror


def _autocast_init(original: Function) -> Function:
    @functools.wraps(original)  # torch.compile reads the signature
    def init(*args: Any, **kwargs: Any) -> None:
        if _thread.scope is None:
            original(*args, **kwargs)
        else:
            autocast.initialize(original, *args, **kwargs)

    return init


def _autocast_enter(original: Function) -> Function:
    def enter(block: torch.autocast) -> Any:
        if _thread.scope is not None:
            autocast.check_entry(block, sys._getframe(1))
        return original(block)

    return enter


def _program_init(original: Function) -> Function:
    """Warn, once in a block, of an exported program whose weights have no values."""

    def init(program: ExportedProgram, *args: Any, **kwargs: Any) -> None:
        original(program, *args, **kwargs)
        scope = _thread.scope
        weights = [*program.state_dict.values(), *program.constants.values()]
        fake = any(isinstance(weight, torch_private.FakeTensor) for weight in weights)
        if scope is not None and scope.warns_of_fake_weights and fake:
            scope.warns_of_fake_weights = False
            warn(
                "This program was exported inside fake_device, so its weights are fake, and "
                "torch.export.save would store no values for them. To save or run it, make it with "
                "pinlane.compute.fake.export_for.",
                through="torch",
            )

    return init


def _tensor_method(name: str, replacement: Function) -> Function:
    original = getattr(torch_private.FakeTensor, name)

    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # torch's `contiguous` leaves no trace when it has nothing to do. The real device may lay a
        # result out differently, and a later view would fail there, so CPU traces keep it too.
        replace = _thread.scope is not None and (name == "contiguous" or on_accelerator(tensor))
        return (replacement if replace else original)(tensor, *args, **kwargs)

    return method


def _module_apply(original: Function) -> Function:
    """The conversion behind `module.to`, in a form that the block can undo."""

    def apply(module: torch.nn.Module, fn: Function, recurse: bool = True) -> Any:
        if _thread.scope is None:
            return original(module, fn, recurse)
        for child in module.children() if recurse else ():
            torch_private.apply_to(child, fn)
        _thread.scope.moves.convert(module, fn)
        return module

    return apply


def _current_accelerator(original: Function) -> Function:
    def current_accelerator(check_available: bool = False) -> Any:
        # Whoever checks that it is available means to use a driver.
        if _thread.scope is None or _thread.scope.device == CPU or check_available:
            return original(check_available)
        return torch.device(_thread.scope.device.type)

    return current_accelerator


def _function_apply() -> tuple[Any, str, Any]:
    """The replacement that guards custom autograd functions."""
    function = torch.autograd.Function
    base: Any = function.__base__

    def native(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return super(base, cls).apply(*args, **kwargs)

    # Up to torch 2.13 `apply` is Python that calls its base's, so a guard there also covers an
    # `op = Op.apply` made earlier. Later it is native, and only a fresh lookup can be guarded.
    owner = base if isinstance(vars(function)["apply"], classmethod) else function
    return owner, "apply", classmethod(_guarded(native))


def _guarded(original: Function) -> Function:
    """`original`, but raising where it would record gradients on a fake device."""

    def call(callee: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.scope is not None and would_record(args, kwargs):
            raise needs_no_grad(getattr(callee, "__name__", "TorchScript"))
        return original(callee, *args, **kwargs)

    return call


def _mirror(original: Function) -> Function:
    """Wrap a torch function that makes an autograd node even under no_grad, as in compiling."""

    def mirror(source: torch.Tensor, target: torch.Tensor) -> None:
        if _thread.scope is None or not on_accelerator(source):
            original(source, target)
        elif would_record((source,), {}):
            raise needs_no_grad("tracing")

    return mirror
