"""`pinlane snapshot`: who holds the pinned memory in a dump."""
