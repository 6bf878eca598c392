"""The exceptions that pinlane raises on its own account."""


class PinlaneError(Exception):
    """The base class of every pinlane error."""


class AcceleratorUnavailableError(PinlaneError):
    """An accelerator, or a capability of one, was asked for but is not available."""


class OutOfPinnedMemoryError(PinlaneError, MemoryError):
    """The system, the driver or a pinlane limit refused to pin more memory."""


class WorkerError(PinlaneError, RuntimeError):
    """A DataLoader worker died, timed out or could not deliver its batch."""


class RaceError(PinlaneError):
    """The sanitizer found a race between the host and a copy, or between two copies."""
