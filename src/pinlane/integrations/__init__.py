"""Helpers for training frameworks, and for torch's distributed checkpoints."""

__all__ = ["accelerate", "dcp", "lightning", "ray", "transformers"]
