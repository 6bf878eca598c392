"""Scopes over torch's precision settings.

A scope remembers the layers that it was asked for, and not only what torch holds: `torch.export`
and `torch.compile` write inherited values back as fixed ones, which would cut an inner scope off
from its parents.
"""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch

from pinlane.accelerator.facts import is_bf16_supported
from pinlane.compute.precision import legacy, state
from pinlane.compute.precision.layers import (
    CUDNN,
    DEFAULT,
    IMMEDIATE,
    OPERATORS,
    Explanation,
    Layers,
    check,
    check_key,
    cudnn_conflict,
    decide,
    lineage,
    resolve,
)
from pinlane.system import torch_private
from pinlane.system.warn import warn


@dataclass(eq=False)
class _Frame:
    """One open scope: what it stands for, and what torch held before and holds inside it."""

    layers: Layers
    changes: Layers
    before: state.State
    planned: state.State
    mkldnn_enabled: bool = field(default_factory=lambda: bool(torch.backends.mkldnn.enabled))
    nnpack_enabled: bool = field(default_factory=lambda: torch_private.get_nnpack_enabled())


_frames: list[_Frame] = []
_lock = threading.RLock()
_while_open = ExitStack()
_warned_of_emulation = False


@contextmanager
def scope(mapping: Mapping[str, str | bool]) -> Iterator[None]:
    """Apply settings such as `{"all": "ieee", "cuda.matmul": "tf32"}` until the block ends.

    Scopes nest, and also work as decorators. As torch's own settings do, they hold for the whole
    process. Nothing changes unless every key and value is good. It warns if a more specific setting
    that was made through torch keeps an operator at another value.

    Args:
        mapping: Keys such as "all", "cuda" or "mkldnn.conv", each with "ieee", "tf32", "bf16" or
            "none"; and "miopen.immediate" with a bool.

    Returns:
        A context manager.

    Raises:
        ValueError: A key or value is unknown. The message lists the good ones.
        PinlaneError: The block read a legacy flag that cannot express these settings.

    Example:
        >>> with precision.scope({"all": "ieee"}):
        ...     reference = model(batch)
    """
    if not isinstance(mapping, Mapping):
        raise TypeError(f"scope takes a mapping such as {{'all': 'ieee'}}, not {mapping!r}")
    for key, value in mapping.items():
        check(key, value)
    changes = {key: str(value) for key, value in mapping.items() if key != IMMEDIATE}
    if "bf16" in changes.values():
        _warn_if_emulated()
    with _lock:
        before = state.read()
        layers = {**_layers(), **changes}
        immediate = bool(mapping.get(IMMEDIATE, before.immediate))
        _warn_if_overridden(layers, changes)
        planned = replace(_plan(before, layers, changes), immediate=immediate)
        frame = _Frame(layers, changes, before, planned)
        state.write(frame.planned)
        if not _frames:
            _while_open.enter_context(legacy.corrected_set_flags(_repair))
        _frames.append(frame)
    try:
        with legacy.explaining(layers):
            yield
    finally:
        _leave(frame)


def get(key: str) -> str | bool:
    """Return the value of a setting after inheritance.

    Args:
        key: Any key that `scope` takes.

    Returns:
        "ieee", "tf32", "bf16", or "none" where no layer is set; a bool for "miopen.immediate".

    Raises:
        ValueError: The key is unknown.

    Example:
        >>> precision.get("cuda.conv")
        'tf32'
    """
    return explain(key).value


def explain(key: str) -> Explanation:
    """Return the value of a setting, and the layer that decided it.

    Args:
        key: Any key that `scope` takes.

    Returns:
        An Explanation, which prints as a sentence.

    Raises:
        ValueError: The key is unknown.

    Example:
        >>> print(precision.explain("cuda.conv"))
        cuda.conv is tf32, by default: cuDNN may use tf32 unless told not to
    """
    check_key(key)
    if key == IMMEDIATE:
        note = "it does not depend on cudnn.benchmark or cudnn.deterministic"
        return Explanation(key, torch.backends.miopen.immediate, "flag", key, note)
    with _lock:
        return decide(_layers(), key)


def _layers() -> Layers:
    """Return the innermost scope's layers, or torch's own if they have been changed since."""
    if _frames and all(
        _effect(resolve(_frames[-1].layers, key)) == _effect(state.in_force(key))
        for key in OPERATORS
    ):
        return _frames[-1].layers
    layers = dict(state.read().layers)
    # One export, or one write to the legacy flag, turns DEFAULT into a plain tf32 for good. Read it
    # as DEFAULT still, or {"all": "ieee"} would leave convolutions in tf32 from then on. It was
    # chosen on purpose if it overrides a parent, or if the other operator still has its DEFAULT.
    if DEFAULT not in layers.values():
        for key in CUDNN:
            if layers[key] == resolve({**layers, key: DEFAULT}, key) == "tf32":
                layers[key] = DEFAULT
    return layers


def _effect(value: str) -> str:
    """Return the precision that an operator really uses for this value: "none" means ieee."""
    return "ieee" if value == "none" else value


def _plan(before: state.State, layers: Layers, changes: Layers) -> state.State:
    """What torch must hold for `layers` to be in force, with its legacy flags in agreement."""
    touched = {key for key in layers if not changes.keys().isdisjoint(lineage(key))}
    held = {**before.layers, **{key: layers[key] for key in touched}}
    value = {key: resolve(layers, key) for key in OPERATORS}
    # Also for operators that the scope does not touch: whoever set those may have left the flags.
    cudnn_tf32 = before.cudnn_tf32 if cudnn_conflict(layers) else value["cuda.conv"] == "tf32"
    # Where no level fits both backends, take CUDA's: torch.compile reads its flag.
    lowered = "medium" if value["mkldnn.matmul"] == "bf16" else "high"
    level = lowered if value["cuda.matmul"] == "tf32" else "highest"
    for key in OPERATORS:
        if _effect(resolve(held, key)) != _effect(value[key]):
            held[key] = _effect(value[key])
    return state.State(held, cudnn_tf32, level, before.immediate)


def _leave(frame: _Frame) -> None:
    """Close a scope, and restore what torch held before it."""
    with _lock:
        position = _frames.index(frame)
        del _frames[position]
        if position < len(_frames):
            # Threads and generators can leave out of order. The last one out restores.
            _frames[position].before = frame.before
        else:
            state.write(frame.before)
        if not _frames:
            _while_open.close()


def _repair() -> None:
    """Undo what a refused export has changed: oneDNN's layer, and two backends switched off."""
    with _lock:
        frame = _frames[-1]
        state.write(frame.planned)
        torch.backends.mkldnn.enabled = frame.mkldnn_enabled  # type: ignore[assignment]
        torch.backends.nnpack.set_flags(frame.nnpack_enabled)


def _warn_if_overridden(layers: Layers, changes: Layers) -> None:
    """Say where a more specific setting that was made through torch defeats this scope."""
    by_scopes = set(changes).union(*(frame.changes for frame in _frames))
    ours = {key: layers[key] if key in by_scopes else "none" for key in layers}
    left = {}
    for key in OPERATORS:
        wanted = decide(ours, key)
        if wanted.source in changes and _effect(str(wanted.value)) != _effect(resolve(layers, key)):
            left[key] = _effect(str(wanted.value))
    if left:
        kept = ", ".join(f"{key} at {resolve(layers, key)}" for key in left)
        warn(
            f"This scope leaves {kept}: a more specific setting was made through torch, as "
            f"torch.set_float32_matmul_precision() does. To change that too, add {left} to it."
        )


def _warn_if_emulated() -> None:
    global _warned_of_emulation
    # Only oneDNN has a bf16 mode, so the device in question is the CPU.
    if not _warned_of_emulation and not is_bf16_supported("cpu", including_emulation=False):
        _warned_of_emulation = True
        warnings.warn(
            "bf16 was asked for, but this CPU only emulates it, so it will be no faster than ieee. "
            "precision.probe() shows what is really in force.",
            stacklevel=4,  # past scope and contextlib
        )
