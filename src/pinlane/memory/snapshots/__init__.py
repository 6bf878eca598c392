"""Snapshots of pinned memory: the history of events, the data in torch's shape, and its files."""
