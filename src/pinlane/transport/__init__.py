"""Shared slots that workers fill and the trainer views, and the codec of a batch."""
