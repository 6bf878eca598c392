"""`check_accelerator`: does a backend keep the contract of `pinlane.hooks`?"""

import math
from collections.abc import Callable

from pinlane import hooks as contract
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.testing import device_checks, memory_checks
from pinlane.testing.subject import StartCopy, Subject, require

Check = Callable[[Subject], None]


def capabilities(subject: Subject) -> None:
    """No capability is half implemented, which would be ignored in silence."""
    for capability in _CHECKS:
        if capability is not AcceleratorHooks:
            methods = [name for name in vars(capability) if not name.startswith("_")]
            missing = [name for name in methods if not hasattr(subject.hooks, name)]
            require(
                missing in ([], methods),
                f"It has only part of {capability.__name__}. Add: {', '.join(missing)}.",
            )


_CHECKS: dict[type, tuple[Check, ...]] = {
    AcceleratorHooks: (
        capabilities,
        memory_checks.allocation,
        memory_checks.pinned_pointers,
        memory_checks.ordinary_pointers,
        memory_checks.freeing,
        memory_checks.out_of_memory,
        memory_checks.other_threads,
    ),
    contract.SupportsRegister: (memory_checks.registering,),
    contract.SupportsCopies: (
        device_checks.copies,
        device_checks.stream_order,
        device_checks.arrays,
    ),
    contract.SupportsFences: (device_checks.fences,),
    contract.SupportsStreamFences: (device_checks.stream_fences,),
    contract.SupportsSynchronize: (device_checks.synchronizing,),
    contract.SupportsGraphCapture: (device_checks.graph_capture,),
    contract.SupportsDeviceInfo: (device_checks.device_facts,),
}


def check_accelerator(
    hooks: AcceleratorHooks, *, start_copy: StartCopy | None = None, timeout: float = 10
) -> list[str]:
    """Check the two hooks and every capability that `hooks` has.

    Args:
        hooks: The backend.
        start_copy: For a backend without `SupportsCopies`, whose fences could otherwise be tested
            only on an idle device. `start_copy(array, side_stream)` begins to copy a pinned array
            of bytes to the device, on the current stream or another, and returns a function that
            waits and gives what arrived.
        timeout: Seconds that one wait for the device may take. After a wait that hangs, the
            remaining checks are not run.

    Returns:
        The names of the checks that ran.

    Raises:
        AssertionError: A check failed. The one error lists every failure.
        TypeError: `hooks` is not an AcceleratorHooks.
        ValueError: `timeout` is not a positive number.

    Example:
        >>> assert "allocation" in check_accelerator(pinlane.current_accelerator())
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not isinstance(hooks, AcceleratorHooks):
        raise TypeError(
            "check_accelerator() takes an instance of a pinlane.AcceleratorHooks subclass, such as "
            f"pinlane.current_accelerator(); got {hooks!r}"
        )
    checks = [check for kind in _CHECKS if isinstance(hooks, kind) for check in _CHECKS[kind]]
    failures: dict[str, Exception] = {}
    for check in checks:
        subject = None
        try:
            with Subject(hooks, start_copy, timeout) as subject:
                check(subject)
        except Exception as error:
            failures[check.__name__] = error
        if subject is not None and subject.hung:
            break
    if failures:
        lines = [f"\n- {name}: {_text(error)}" for name, error in failures.items()]
        if not_run := [later.__name__ for later in checks[checks.index(check) + 1 :]]:
            lines.append(f"\nNot run, since the device hangs: {', '.join(not_run)}.")
        raise AssertionError(
            f"{hooks!r} fails {len(failures)} of {len(checks)} checks:{''.join(lines)}"
        ) from next(iter(failures.values()))
    return [check.__name__ for check in checks]


def _text(error: Exception) -> str:
    return str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"
