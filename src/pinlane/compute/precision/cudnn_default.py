"""Bring back the way cuDNN's operators start, which torch refuses to write.

In a new process `cuda.conv` and `cuda.rnn` use tf32, yet follow any layer above them. A scope that
turns tf32 off has to overwrite that state, and `torch.backends.fp32_precision = "ieee"` would no
longer reach them afterwards. So from then on torch's setters are wrapped to give the same
behaviour. The wrappers go once the user sets the operators, which ends that state in torch too.
"""

from collections.abc import Callable, Iterable

import torch

from pinlane.compute.precision.layers import CUDNN
from pinlane.system import torch_private
from pinlane.system.patches import Patches

imitated: frozenset[str] = frozenset()
"""The keys that are to behave as in a new process, although torch holds a plain value for them."""

# Resolved now, so that `torch_private` keeps torch's own functions and not our wrappers.
_set_precision = torch_private.set_fp32_precision
set_legacy_flag = torch_private.set_cudnn_allow_tf32

_setters = Patches()


def imitate(keys: Iterable[str]) -> None:
    """From now on, make exactly these keys behave as in a new process."""
    global imitated
    imitated = frozenset(keys)
    if not imitated:
        _setters.restore()
        return
    _follow_parents()
    _setters.wrap(*torch_private.owner_and_attribute("set_fp32_precision"), _set_and_follow)
    _setters.wrap(*torch_private.owner_and_attribute("set_cudnn_allow_tf32"), _set_and_stop)
    # The attribute `cudnn.allow_tf32` has a reference of its own to that last function.
    _setters.wrap(vars(type(torch.backends.cudnn))["allow_tf32"], "setter", _set_and_stop)


def _follow_parents() -> None:
    get = torch_private.get_fp32_precision
    inherits = get("cuda", "all") != "none" or get("generic", "all") != "none"
    for key in imitated:
        _set_precision(*key.split("."), "none" if inherits else "tf32")


def _set_and_follow(original: Callable[..., None], backend: str, operator: str, value: str) -> None:
    original(backend, operator, value)
    if (key := f"{backend}.{operator}") in CUDNN:
        imitate(imitated - {key})
    elif operator == "all":
        _follow_parents()


def _set_and_stop(original: Callable[..., None], allowed: bool) -> None:
    original(allowed)
    imitate(())
