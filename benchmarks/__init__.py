"""Measurements against stock torch and its peers; run each as `python -m benchmarks.NAME`."""
