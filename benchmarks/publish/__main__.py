"""`python -m benchmarks.publish`."""

from benchmarks.publish.pages import main

if __name__ == "__main__":
    main()
