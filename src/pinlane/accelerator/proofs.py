"""What has been proved of each device. Nothing relies on a driver's version number alone."""

import _thread
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from pinlane.accelerator import trials
from pinlane.errors import PinlaneError
from pinlane.system import forks
from pinlane.system.locks import Guard
from pinlane.system.warn import warn

Claim = Literal["copy", "stream_fence", "device_fence"]
Status = Literal["passed", "failed", "refused", "postponed"]

CLAIMS: dict[Claim, str] = {
    "copy": "a copy from a registered slot arrives",
    "stream_fence": "a stream's fence waits for a copy on that stream",
    "device_fence": "the device's fence waits for a copy on another stream",
}
_TRIALS: dict[Claim, Callable[[Any], None]] = {
    "copy": trials.copy_arrives,
    "stream_fence": trials.stream_fence_waits,
    "device_fence": trials.device_fence_waits,
}
RETRY_SECONDS = 0.25  # doubled after each try, so that a device that is never idle costs little
_LOCK_SECONDS = 1.0
_FOREIGN = "a context other than the device's primary one is current, and no fence covers it"

_unclosed: set[trials.DeviceProbe] = (
    set()
)  # keeps registered pages mapped, even after Ctrl-C in `close`


@dataclass(frozen=True)
class ProofResult:
    """The result of trying one claim on one device. "refused" and "postponed" are tried again."""

    device: int
    claim: Claim
    status: Status
    problem: str | None = None
    seconds: float = 0.0

    def explain(self) -> str:
        """Return a clause that says what is not proved, and why."""
        verb = "could not" if self.status in ("failed", "refused") else "has yet to"
        return (
            f"pinlane {verb} prove on device {self.device} that {CLAIMS[self.claim]}: "
            f"{self.problem}"
        )


class Provable(Protocol):
    """A backend whose devices can be put to the trials."""

    name: str

    def devices_in_use(self) -> Collection[int]:
        """Return the devices on which this process may have copies under way."""

    def current_device(self) -> int:
        """Return the device that pinning would use now."""

    def foreign_context(self) -> object:
        """Return this thread's current context if fences do not cover it, and otherwise None."""

    def is_capturing(self) -> bool: ...
    def new_probe(self, device: int) -> trials.DeviceProbe: ...


def _always() -> bool:
    return True


class Proofs:
    """Runs each trial once on each device in use, when its claim is first needed."""

    def __init__(self, backend: Provable, claims: tuple[Claim, ...]) -> None:
        """`claims` are those that the backend's probes can test. Others are taken on trust."""
        self.claims = claims
        self._backend = backend
        self._generation = forks.generation
        self._lock = Guard()
        self._devices: frozenset[int] = frozenset()
        self._proved_on: dict[Claim, frozenset[int]] = {}
        self._outcomes: dict[tuple[int, Claim], ProofResult] = {}
        self._retries: dict[tuple[int, Claim], tuple[float, float]] = {}
        """The time of the next try, and the delay after that one."""
        self._overdue: dict[tuple[int, Claim], _thread.LockType] = {}
        self._probes: dict[int, trials.DeviceProbe] = {}
        self._warned = False

    def find_devices(self, *, about_to_pin: bool = False) -> None:
        """Ask the backend for new devices. With `about_to_pin`, include the one that it will use.

        This is separate from `obstacle` because it costs a driver call for each unused device.
        """
        if forks.generation != self._generation:
            return
        found = self._backend.devices_in_use()
        if about_to_pin and not found:
            found = [self._backend.current_device()]
        self.add_devices(found)

    def add_devices(self, devices: Collection[int]) -> None:
        """Note devices that are in use. A claim holds only once it is proved on all of them."""
        if not self._devices.issuperset(devices):
            self._devices = self._devices.union(devices)

    def obstacle(
        self, claims: tuple[Claim, ...], may_try: Callable[[], bool] = _always
    ) -> str | None:
        """Return why these claims cannot be relied on now, or None. Cheap once they are proved.

        A trial that is due runs here, outside a capture, if `may_try()` allows it.
        """
        if forks.generation != self._generation:
            return "the driver cannot be used in a forked process"
        if self._backend.foreign_context() is not None:
            return _FOREIGN
        devices = self._devices
        for claim in claims:
            if self._proved_on.get(claim) is not devices and claim in self.claims:
                for device in sorted(devices):
                    if (outcome := self._outcome(device, claim, may_try)).problem is not None:
                        self._warn_once(outcome)
                        return outcome.explain()
                self._proved_on[claim] = devices
        return None

    def run_all(self) -> list[ProofResult]:
        """Try every claim on every device in use, without a warning, and return the outcomes."""
        self.find_devices(about_to_pin=True)
        self._retries.clear()
        return [
            self._outcome(device, claim, _always)
            for device in sorted(self._devices)
            for claim in self.claims
        ]

    def free_probe(self, device: int) -> None:
        """Free what the trials used. Freeing drains a device, so call this after another free."""
        if device in self._probes:
            self._lock.run_if_free(partial(self._close, device))

    def _close(self, device: int) -> None:
        if (probe := self._probes.get(device)) is not None and not probe.is_copying:
            del self._probes[device]
            probe.close()
            _unclosed.discard(probe)

    def _outcome(self, device: int, claim: Claim, may_try: Callable[[], bool]) -> ProofResult:
        key = device, claim
        if self._is_due(key) and may_try() and not self._backend.is_capturing():
            self._lock.run_if_free(partial(self._try, device, claim), _LOCK_SECONDS)
        return self._outcomes.get(key) or ProofResult(
            device, claim, "postponed", "a trial now could break a graph capture"
        )

    def _is_due(self, key: tuple[int, Claim]) -> bool:
        if (outcome := self._outcomes.get(key)) is None:
            return True
        if outcome.status in ("passed", "failed"):
            return False
        if key in self._overdue and self._overdue[key].locked():
            return False
        return key not in self._retries or time.monotonic() >= self._retries[key][0]

    def _try(self, device: int, claim: Claim) -> None:
        key = device, claim
        if not self._is_due(key):  # another thread was faster
            return
        began = time.perf_counter()
        status, problem = self._run_trial(device, claim)
        self._outcomes[key] = ProofResult(
            device, claim, status, problem, time.perf_counter() - began
        )
        delay = self._retries[key][1] if key in self._retries else RETRY_SECONDS
        self._retries[key] = time.monotonic() + delay, 2 * delay

    def _run_trial(self, device: int, claim: Claim) -> tuple[Status, str | None]:
        try:
            if device not in self._probes:
                _unclosed.add(probe := self._backend.new_probe(device))
                self._probes[device] = probe
            _TRIALS[claim](self._probes[device])
        except trials.PostponedError as error:
            if error.overdue is not None:
                self._overdue[device, claim] = error.overdue
            return "postponed", str(error)
        except trials.RefusedError as error:
            return "refused", str(error)
        except (MemoryError, OSError) as error:  # no memory or descriptor: not the driver's fault
            return "postponed", str(error)
        except (PinlaneError, RuntimeError, AttributeError) as error:  # the last two: no such call
            no_thread = "new thread" in str(error)  # at the limit on threads, or at exit
            return "postponed" if no_thread else "failed", str(error)
        return "passed", None

    def _warn_once(self, outcome: ProofResult) -> None:
        if outcome.status != "postponed" and not self._warned:
            self._warned = True
            warn(
                f"With the {self._backend.name} driver, {outcome.explain()}. Data stays correct, "
                "at the cost of one copy of each batch. Run `pinlane doctor` for details.",
                RuntimeWarning,
            )


def proofs_of(hooks: object) -> Proofs | None:
    """Return a backend's proofs, or None if it has no trials."""
    proofs = getattr(hooks, "proofs", None)
    return proofs if isinstance(proofs, Proofs) else None
