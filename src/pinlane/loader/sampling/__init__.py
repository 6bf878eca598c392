"""The order of an epoch, and the seeds of its samples."""
