"""`python -m benchmarks.ray`."""

from benchmarks.ray.speeds import main

if __name__ == "__main__":
    main()
