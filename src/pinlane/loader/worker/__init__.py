"""Worker processes: their loop, the trainer's handle on them, and the messages between."""
