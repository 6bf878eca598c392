"""Tools for testing programs and backends without a device."""

from pinlane.testing.conformance import check_accelerator
from pinlane.testing.sim import Sim

__all__ = ["Sim", "check_accelerator"]
