"""The exceptions that pinlane raises on its own account."""


class PinlaneError(Exception):
    """Base of every pinlane error."""


class AcceleratorUnavailableError(PinlaneError):
    """An accelerator, or a capability of one, was asked for and is not there."""


class OutOfPinnedMemoryError(PinlaneError, MemoryError):
    """The system, the driver or a pinlane limit refused to pin more memory."""


class WorkerError(PinlaneError, RuntimeError):
    """A DataLoader worker died, timed out or could not deliver its batch."""


class RaceError(PinlaneError):
    """The sanitizer saw the host and a copy, or two copies, touch the same bytes unordered."""
