"""Read and write torch's whole precision state, the parts that its getters hide included.

torch's getters return values after inheritance, and its two legacy flags raise when they disagree
with those values. So reading what a key holds itself means changing its neighbours for a moment.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from pinlane.compute.precision import cudnn_default
from pinlane.compute.precision.layers import (
    CUDNN,
    DEFAULT,
    KEYS,
    ROOT,
    Layers,
    lineage,
)
from pinlane.system import torch_private

MATMULS = ("cuda.matmul", "mkldnn.matmul")


@dataclass(frozen=True)
class State:
    """All of torch's precision settings: the layers and the legacy flags."""

    layers: Layers
    cudnn_tf32: bool  # torch.backends.cudnn.allow_tf32
    matmul_level: str  # torch.get_float32_matmul_precision()
    immediate: bool


def in_force(key: str) -> str:
    """What torch says of the key, after inheritance."""
    return str(torch_private.get_fp32_precision(*_address(key)))


def read() -> State:
    """Return the settings now, before inheritance."""
    held = _read_torch()
    return replace(held, layers={**held.layers, **dict.fromkeys(cudnn_default.imitated, DEFAULT)})


def _read_torch() -> State:
    """Return what torch itself holds, where an imitated DEFAULT is a plain value."""
    layers: dict[str, str] = {}
    for key in KEYS:
        layers[key] = _own_value(key, layers)
    with _held(dict.fromkeys(MATMULS, "ieee"), layers):  # no level disagrees with these
        level = torch.get_float32_matmul_precision()
    return State(layers, _cudnn_flag(layers), level, torch.backends.miopen.immediate)


def write(state: State) -> None:
    """Write only what differs: a DEFAULT that is overwritten can only be imitated afterwards."""
    cudnn_default.imitate(())
    now = _read_torch()
    overwritten: list[str] = []  # each legacy setter also writes two operators
    if state.cudnn_tf32 != now.cudnn_tf32:
        cudnn_default.set_legacy_flag(state.cudnn_tf32)
        overwritten += CUDNN
    if state.matmul_level != now.matmul_level:
        torch.set_float32_matmul_precision(state.matmul_level)
        overwritten += MATMULS
    lost = []
    for key, value in state.layers.items():
        if key in overwritten or value != now.layers[key]:
            if value == DEFAULT:
                lost.append(key)
            else:
                _set(key, value)
    cudnn_default.imitate(lost)
    if state.immediate != now.immediate:
        torch.backends.miopen.immediate = state.immediate


def align_cudnn() -> None:
    """Make the cuDNN operators do what the legacy flag says."""
    allowed = read().cudnn_tf32
    for key in CUDNN:
        if (in_force(key) == "tf32") != allowed:
            cudnn_default.imitate(cudnn_default.imitated - {key})
            _set(key, "tf32" if allowed else "ieee")


def _address(key: str) -> tuple[str, str]:
    backend, _, operator = key.partition(".")
    return "generic" if key == ROOT else backend, operator or "all"


def _set(key: str, value: str) -> None:
    # Not the public attributes: `torch.backends.mkldnn.fp32_precision` writes the root.
    torch_private.set_fp32_precision(*_address(key), value)


@contextmanager
def _held(values: Layers, layers: Layers) -> Iterator[None]:
    """Set `values` for a block, then put those keys back as `layers` has them."""
    try:
        for key, value in values.items():
            _set(key, value)
        yield
    finally:
        for key in values:
            _set(key, layers[key])


def _own_value(key: str, above: Layers) -> str:
    """What the key holds itself, found by unsetting its parents for a moment."""
    parents = lineage(key)[1:]
    with _held(dict.fromkeys(parents, "none"), above):
        value = in_force(key)
    if key in CUDNN and value == "tf32":
        with _held({"cuda": "ieee"}, above):
            if in_force(key) == "ieee":
                return DEFAULT
    return value


def _cudnn_flag(layers: Layers) -> bool:
    """The legacy `cudnn.allow_tf32`, even in states where reading it raises."""
    # The getter answers only when the flag and both operators agree. Make the operators agree,
    # without writing to a DEFAULT; a refusal then means that the flag is the other way.
    aligned = {"cuda": "ieee"} | {key: "ieee" for key in CUDNN if layers[key] != DEFAULT}
    with _held(aligned, layers):
        try:
            return bool(torch.backends.cudnn.allow_tf32)
        except RuntimeError:
            return True
