"""Joining samples into a batch, in the memory where the batch will stay."""
