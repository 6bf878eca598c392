"""Trace and export a model for an accelerator that this machine does not have."""

from pinlane.compute.fake.device import fake_device
from pinlane.compute.fake.export import export_for
from pinlane.compute.fake.verify import verify_on_cpu

__all__ = ["export_for", "fake_device", "verify_on_cpu"]
