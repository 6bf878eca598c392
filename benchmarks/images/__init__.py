"""Fused transforms and the cache on distinct files; run as `python -m benchmarks.images`."""
