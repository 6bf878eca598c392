"""`python -m benchmarks.pipelines`."""

from benchmarks.pipelines.speeds import main

if __name__ == "__main__":
    main()
