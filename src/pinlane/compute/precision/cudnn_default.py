"""Bring back the way cuDNN's operators start, which torch refuses to write.

In a new process `cuda.conv` and `cuda.rnn` use tf32, yet follow any layer above them. A scope that
turns tf32 off has to overwrite that state, and `torch.backends.fp32_precision = "ieee"` would no
longer reach them afterwards. So from then on torch's setters are wrapped to give the same
behaviour. The wrappers go once the user sets the operators, which ends that state in torch too.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pinlane.compute.precision.layers import CUDNN
from pinlane.system import torch_private

imitated: frozenset[str] = frozenset()
"""The keys that are to behave as in a new process, although torch holds a plain value for them."""

# Resolved now, so that `torch_private` keeps torch's own functions and not our wrappers.
_set_precision = torch_private.set_fp32_precision
set_legacy_flag = torch_private.set_cudnn_allow_tf32

_wrapped: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original and its replacement


def imitate(keys: Iterable[str]) -> None:
    """From now on, make exactly these keys behave as in a new process."""
    global imitated
    imitated = frozenset(keys)
    if not imitated:
        _unwrap()
        return
    _follow_parents()
    _wrap(*torch_private.owner_and_attribute("set_fp32_precision"), _after_setting)
    _wrap(*torch_private.owner_and_attribute("set_cudnn_allow_tf32"), _after_legacy_flag)
    # The attribute `cudnn.allow_tf32` has a reference of its own to that last function.
    _wrap(vars(type(torch.backends.cudnn))["allow_tf32"], "setter", _after_legacy_flag)


def _follow_parents() -> None:
    get = torch_private.get_fp32_precision
    inherits = get("cuda", "all") != "none" or get("generic", "all") != "none"
    for key in imitated:
        _set_precision(*key.split("."), "none" if inherits else "tf32")


def _after_setting(backend: str, operator: str, value: str) -> None:
    if (key := f"{backend}.{operator}") in CUDNN:
        imitate(imitated - {key})
    elif operator == "all":
        _follow_parents()


def _after_legacy_flag(allowed: bool) -> None:
    imitate(())


def _wrap(owner: Any, name: str, after: Callable[..., None]) -> None:
    if (owner, name) in _wrapped:
        return
    original = getattr(owner, name)

    @functools.wraps(original)
    def setter(*arguments: Any) -> None:
        original(*arguments)
        after(*arguments)

    _wrapped[owner, name] = original, setter
    setattr(owner, name, setter)


def _unwrap() -> None:
    """Put torch's setters back, except where another library has wrapped ours since."""
    for (owner, name), (original, setter) in list(_wrapped.items()):
        if getattr(owner, name) is setter:
            setattr(owner, name, original)
            del _wrapped[owner, name]
