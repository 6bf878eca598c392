"""What the doctor finds out about this machine."""

import contextvars
import importlib
import sys
import warnings
from dataclasses import dataclass

import pinlane
from pinlane.accelerator import registry
from pinlane.accelerator.facts import SupportsDeviceInfo
from pinlane.accelerator.fences import own_streams_only
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsRegister
from pinlane.accelerator.proofs import ProofResult, proofs_of
from pinlane.cli.doctor.trial import SelfTest, can_copy, describe, refusal_to_register, self_test
from pinlane.loader.delivery.policy import LendingPolicy
from pinlane.memory.budget import budget
from pinlane.pinning.placing import uses_torch_pool
from pinlane.system import installed, limits


@dataclass(frozen=True)
class Backend:
    """Whether one backend can be used on this machine."""

    name: str
    usable: bool
    detail: str
    """Its device, or why it is not usable."""


@dataclass(frozen=True)
class LoaderRoutes:
    """How a loader with workers delivers batches on the main thread.

    Each is "lend", "copy_to_torch_pool", "copy_to_allocator" or, on Windows, "torch_workers".
    """

    pin_memory: str
    current_stream: str
    device: str | None
    """None where there is no device to copy to."""
    refusal: str | None
    """What the driver said, if it refused to register shared memory."""


@dataclass(frozen=True)
class Limits:
    """Bytes, or None for no limit."""

    memlock: int | None
    memlock_exempt: bool
    cgroup: int | None
    pinlane: int | None
    wsl: bool


@dataclass(frozen=True)
class Report:
    """All of the doctor's findings, as `--json` prints them."""

    versions: dict[str, str | None]
    torch_error: str | None
    accelerator: str | None
    backends: list[Backend]
    loader: LoaderRoutes | None
    proofs: list[ProofResult]
    """The trials that come before lending. Empty for a backend that has none."""
    limits: Limits
    self_test: SelfTest


def examine() -> Report:
    """Look at every backend and the limits, and run the self-test."""
    torch_error = _load_torch()
    versions = {
        "pinlane": pinlane.__version__,
        "python": sys.version.split()[0],
        "torch": None if torch_error else str(sys.modules["torch"].__version__),
    }
    name = loader = limit = None
    outcomes: list[ProofResult] = []
    try:
        limit = budget.limit
        hooks = pinlane.current_accelerator()
    except (pinlane.PinlaneError, ValueError) as error:  # a variable names something wrong
        trial = SelfTest(False, error=str(error))
    else:
        name = hooks.name
        if proofs := proofs_of(hooks):
            outcomes = proofs.run_all()
        with warnings.catch_warnings():  # the report says the same
            warnings.filterwarnings("ignore", ".*could not prove", RuntimeWarning)
            loader = _routes(hooks)
            trial = self_test(hooks)
    backends = [_backend(other) for other in registry.names()]
    return Report(versions, torch_error, name, backends, loader, outcomes, _limits(limit), trial)


def _load_torch() -> str | None:
    """Import torch, as a training script would before detection. Return the error, if any."""
    try:
        importlib.import_module("torch")
    except Exception as error:
        return describe(error)
    return None


def _backend(name: str) -> Backend:
    try:
        hooks = registry.get(name)
        info = hooks.device_info(None) if isinstance(hooks, SupportsDeviceInfo) else None
    except Exception as error:
        return Backend(name, False, describe(error))
    return Backend(name, True, (info and info.name) or "does not name its device")


def _routes(hooks: AcceleratorHooks) -> LoaderRoutes:
    """Return how the loader would deliver batches on this accelerator."""
    refusal = refusal_to_register(hooks) if isinstance(hooks, SupportsRegister) else None

    def route(**options: bool) -> str:
        if not installed.POSIX:
            return "torch_workers"
        if LendingPolicy(hooks, **options).allowed() and not refusal:
            return "lend"
        as_in_next = contextvars.copy_context()
        as_in_next.run(own_streams_only.set, bool(options))
        by_torch = as_in_next.run(uses_torch_pool, hooks)
        return "copy_to_torch_pool" if by_torch else "copy_to_allocator"

    device = route(uploads=True) if can_copy(hooks) else None
    return LoaderRoutes(route(), route(current_stream=True), device, refusal)


def _limits(own: int | None) -> Limits:
    cgroup = limits.cgroup_memory()
    return Limits(
        memlock=limits.memlock_limit(),
        memlock_exempt=limits.is_memlock_exempt(),
        cgroup=cgroup[0] if cgroup else None,
        pinlane=own,
        wsl=limits.is_wsl(),
    )
