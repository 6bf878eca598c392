"""What the workflow asks of a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from pinlane.compute.tunable.files import KernelChoice, Results
from pinlane.compute.tunable.gemm import Gemm


class NotTunableError(Exception):
    """This GEMM cannot be tuned here, though the others may be. The message is the reason."""


@dataclass(frozen=True)
class Outcome:
    """The result of tuning one GEMM: the winner, the default's time, and the rejected kernels."""

    choice: KernelChoice
    default_ms: float | None = None
    rejected: tuple[str, ...] = ()


class Tuner(Protocol):
    """Records, times and applies GEMM kernels on one device."""

    def validators(self) -> dict[str, str]:
        """The hardware and versions that results depend on."""

    def free_bytes(self) -> int:
        """The device's free memory."""

    def recording(self, on_untuned: Callable[[Gemm], None]) -> AbstractContextManager[None]:
        """Reports each untuned GEMM of the block at least once, at the latest when it ends."""

    def applying(self, results: Results) -> AbstractContextManager[None]:
        """The block in which the results' kernels are used."""

    def tuning(self) -> AbstractContextManager[None]:
        """The block in which `tune` may be called."""

    def tune(self, gemm: Gemm, duration_ms: float) -> Outcome:
        """Time each candidate for about `duration_ms`, or raise NotTunableError."""
