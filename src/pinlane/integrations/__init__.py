"""Helpers for frameworks that would swap pinlane's DataLoader for torch's own."""

__all__ = ["accelerate", "dcp", "lightning", "ray", "transformers"]
