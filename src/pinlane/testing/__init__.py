"""Tools for testing programs and back ends without a device."""

from pinlane.testing.sim import Sim

__all__ = ["Sim"]
