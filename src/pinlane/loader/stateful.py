"""torchdata's convention for samplers and datasets that save their own position."""

import inspect
from functools import lru_cache
from typing import Any

from pinlane.errors import PinlaneError


class ReplayError(PinlaneError, ValueError):
    """A sampler or a stream did not repeat what it had given before the state was saved."""


def is_stateful(obj: object) -> bool:
    """Whether it saves its position by torchdata's convention."""
    if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
        return False
    function = getattr(obj.state_dict, "__func__", None)
    return function is None or _saves_a_position(function)


@lru_cache
def _saves_a_position(function: Any) -> bool:
    """False for a `state_dict` that takes arguments, or is a module's or a TensorDict's."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return not str(function.__module__).startswith(("torch.nn.", "tensordict."))


def unsaved(part: str, error: Exception) -> dict[str, Any]:
    """Return a stand-in for a state that failed, which raises only when it is needed."""
    return {"error": f"The {part}'s state_dict() could not be saved: {error!r}."}
