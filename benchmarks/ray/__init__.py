"""Workers on Ray, and the one way in which tests and benchmarks start Ray."""
