"""A long run of every mode of the loader; run as `python -m benchmarks.soak`."""
