"""`pinlane run`: a Python program with `install()` in force."""
