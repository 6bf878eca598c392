"""The DataLoader: options, seeding, fetching, collation, delivery, resuming and statistics."""
