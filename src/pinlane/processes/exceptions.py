"""An exception on its way from a worker to the trainer, with its type and attributes."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Failure:
    """An exception raised in a worker, in a form that can always be pickled."""

    report: str
    attempts: list[bytes]
    """Pickles of the exception, the most faithful first."""

    @classmethod
    def of(cls, error: "BaseException | Failure", worker: int) -> "Failure":
        """Capture an exception from the given worker. One that is a `Failure` is passed on."""
        if isinstance(error, Failure):
            return error
        report = (
            f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
            f"Original {''.join(traceback.format_exception(error)).rstrip()}"
        )
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        base = next(kind for kind in kinds if kind.__module__ == "builtins")
        # A constructor of the user's may not take `args`, so it is bypassed, unless the class
        # says how to rebuild it.
        candidates: list[Any] = [error] if type(error).__reduce__ is not base.__reduce__ else []
        arguments, state = (*base.__reduce__(error)[1:], None)[:2]
        state = {**(state or {}), **_slots(error)}
        arguments = tuple(map(_picklable, arguments))  # type: ignore[arg-type]
        state = {name: _picklable(value) for name, value in state.items()}
        candidates += [(kind, base, arguments, state) for kind in kinds if issubclass(kind, base)]
        return cls(report, [data for data in map(_pickled, candidates) if data])

    def exception(self) -> BaseException:
        """Rebuild the exception in the trainer, as its own class or else the nearest base class."""
        error = next(filter(None, map(_rebuild, self.attempts)), None) or RuntimeError()
        vars(error).pop("__notes__", None)  # the report has them
        kind = type(error)
        plain = kind.__module__ == "builtins" and kind.__str__ is BaseException.__str__
        if plain and tuple(map(type, error.args)) in ((), (str,)):
            error.args = (self.report,)  # as torch's loader does, and programs match on it
        else:
            vars(error)["__notes__"] = [self.report]
        return error


def _slots(error: BaseException) -> dict[str, Any]:
    state: Any = object.__getstate__(error)
    return state[1] if isinstance(state, tuple) else {}


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _picklable(value: Any) -> Any:
    return value if _pickled(value) else repr(value)


def _rebuild(data: bytes) -> BaseException | None:
    """Unpickle an exception, or return None if it cannot be rebuilt in this process."""
    try:
        loaded = pickle.loads(data)
        if isinstance(loaded, BaseException):
            return loaded
        kind, base, arguments, state = loaded
        error: BaseException = base.__new__(kind, *arguments)
        base.__init__(error, *arguments)
        for name, value in state.items():
            object.__setattr__(error, name, value)
    except Exception:  # the next attempt is of a plainer class
        return None
    return error
