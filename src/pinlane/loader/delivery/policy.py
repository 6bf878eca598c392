"""Whether a loader may lend its slots, or must copy out of them."""

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsRegister


class Lending:
    def __init__(
        self,
        hooks: AcceleratorHooks | None,
        pin: bool = True,
        uploads: bool = False,
        current_stream: bool = False,
    ) -> None:
        # With `device=` the uploader keeps the lease until its own copy has ended.
        self.fenced = hooks is not None and not uploads and (pin or hooks.reads_pageable_late)
        """Whether a device may read a slot after its lease has died."""
        waits = None if hooks is None else fencing(hooks)
        self.record = waits.record_stream if waits and current_stream else None
        """What stands in for the device-wide fence."""
        self.can_register = not pin or isinstance(hooks, SupportsRegister)
        """Cleared once the driver has refused."""
        self._device_wide = waits if self.fenced and self.record is None else None

    def allowed(self) -> bool:
        """On this thread."""
        return self.can_register and (self._device_wide is None or self._device_wide.can_fence())
