"""`python -m benchmarks.waiting`."""

from benchmarks.waiting.shares import main

if __name__ == "__main__":
    main()
