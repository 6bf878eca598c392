"""Which batches are asked for, when, and in which order they are handed out."""
