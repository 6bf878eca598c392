"""Workloads that mostly wait inside `__getitem__`; run as `python -m benchmarks.waiting`."""
