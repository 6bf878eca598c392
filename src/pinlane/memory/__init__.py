"""Pinned bytes and who holds them: the budget, the caching allocator, leases and pools."""
