"""Asynchronous copies between pinned memory and a device."""
