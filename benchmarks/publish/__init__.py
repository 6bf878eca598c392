"""Write a run's figures into the manual; run as `python -m benchmarks.publish`."""
