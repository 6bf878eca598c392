"""Worker processes: pipes, scheduling, and reports of what went wrong in them."""
