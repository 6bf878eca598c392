"""Sums and products of CSR and CSC matrices that need no MKL, and batches of sparse samples."""

from pinlane.compute.sparse.batches import collate
from pinlane.compute.sparse.ops import add, addmm

__all__ = ["add", "addmm", "collate"]
