"""Tensors, NumPy arrays and nests of them, placed on pinned blocks."""
