"""Finds races between the host and a device's copies."""

from pinlane.sanitizer.switch import sanitize

__all__ = ["sanitize"]
