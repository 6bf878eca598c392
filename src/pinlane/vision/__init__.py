"""Image pipelines of torchvision and timm as one kernel, with the same bits."""

from pinlane.vision.fused import Fused, fuse

__all__ = ["Fused", "fuse"]
