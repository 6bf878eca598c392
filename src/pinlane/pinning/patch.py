"""`patch_torch`: torch's own ways to pin, answered by the current accelerator."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from pinlane.arrays import leaves
from pinlane.pinning import pin, placing
from pinlane.system import forks, torch_private
from pinlane.system.warn import deprecated

_FACTORIES = """
    empty empty_like empty_strided empty_permuted zeros zeros_like ones ones_like full full_like
    rand rand_like randn randn_like randint randint_like randperm normal arange range linspace
    logspace eye tensor scalar_tensor tril_indices triu_indices bartlett_window blackman_window
    hamming_window hann_window kaiser_window sparse_coo_tensor sparse_compressed_tensor
    sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor
""".split()  # noqa: SIM905
_FACTORY_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")

_lock = threading.RLock()
_scopes = 0
_undo = ExitStack()


@contextmanager
def patch_torch() -> Iterator[None]:
    """Send torch's own ways to pin through the current accelerator, and so within the limit.

    Those are `Tensor.pin_memory()`, `Tensor.is_pinned()`, and `pin_memory=True` in factories such
    as `torch.empty` and `Tensor.new_zeros`. During a graph capture the memory comes from torch's
    own pool, which keeps it for the graph's replays.

    Returns:
        A context manager. The patch is the whole process's, and lasts until the last open scope
        has ended.

    Raises:
        OutOfPinnedMemoryError: From those calls, when the limit or the driver allows no more.

    Example:
        >>> with pinlane.patch_torch():
        ...     buffer = torch.empty(1024, pin_memory=True)
    """
    global _scopes
    with _lock:
        if not _scopes:
            _patch("pin_memory", pin.pin_memory)
            _patch("is_pinned", pin.is_pinned)
            for name in _FACTORIES:
                _replace(torch, name, _factory(name, getattr(torch, name)))
            for name in ("fftfreq", "rfftfreq"):
                _replace(torch.fft, name, _factory(f"fft_{name}", getattr(torch.fft, name)))
            for name in _FACTORY_METHODS:
                _replace(torch.Tensor, name, _factory_method(getattr(torch.Tensor, name)))
        _scopes += 1
    try:
        yield
    finally:
        with _lock:
            _scopes -= 1
            if not _scopes:
                _undo.close()


def _patch(name: str, ours: Callable[[torch.Tensor], Any]) -> None:
    original = getattr(torch.Tensor, name)
    ours = torch.compiler.disable(ours)  # or torch.compile would trace into the allocator

    @functools.wraps(original)
    def method(self: torch.Tensor, device: object = None) -> Any:
        given = () if device is None else (device,)
        if has_torch_function_unary(self):  # subclasses and modes see the call first, as before
            return handle_torch_function(method, (self,), self, *given)
        if not self.is_cpu or leaves.is_fake(self):
            return original(self, *given)
        if given:
            deprecated(f"The device argument of {name}()", "leave it out.")
        return ours(self)

    _replace(torch.Tensor, name, method)


def _replace(owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):  # a function of torch's, or somebody else's patch of a method
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


class _Factory:
    """Stands in for a function such as `torch.empty`.

    It equals the original, because torch keeps tables of these functions, for `with torch.device`
    and the compiler, and may build one inside the scope and use it outside, or the reverse.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("pin_memory") is True:
            return _make_pinned(self._original, args, kwargs)
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


@functools.cache  # TorchScript knows a function by its id, which must never be another object's
def _factory(name: str, original: Callable[..., Any]) -> _Factory:
    factory = _Factory(original)
    torch_private.register_script_builtin(factory, f"aten::{name}")
    return factory


def _factory_method(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("pin_memory") is True:
            return _make_pinned(original, args, kwargs)
        return original(*args, **kwargs)

    return method


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _make_pinned(factory: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Let torch make an ordinary tensor, which settles its layout and values, and pin that."""
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if not _scopes or kwargs.get("out") is not None or is_tracing:
        return factory(*args, **kwargs)
    made = factory(*args, **kwargs | {"pin_memory": False})
    if not made.is_cpu or leaves.is_fake(made):  # torch has its own answer to these
        return factory(*args, **kwargs)
    is_empty = "empty" in factory.__name__ and not torch.are_deterministic_algorithms_enabled()
    requires_grad = made.requires_grad
    if is_empty and leaves.is_plain(made.requires_grad_(False)):  # its pages are never touched
        pinned = pin.empty_like(placing.pinning_accelerator(), made)
    else:
        pinned = pin.pin_memory(made.detach())
    return pinned.requires_grad_() if requires_grad else pinned


@forks.in_child
def _unlock() -> None:
    global _lock
    _lock = threading.RLock()
