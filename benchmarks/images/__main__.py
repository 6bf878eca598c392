"""`python -m benchmarks.images`."""

from benchmarks.images.speeds import main

if __name__ == "__main__":
    main()
