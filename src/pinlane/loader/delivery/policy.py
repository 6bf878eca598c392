"""Whether a loader lends its slots to the user or copies batches out of them, and why."""

from pinlane.accelerator.fences import fencing
from pinlane.accelerator.hooks import AcceleratorHooks, SupportsRegister
from pinlane.accelerator.proofs import Claim
from pinlane.system import mappings

RETRY_BATCHES = 64  # a refusal empties every cache, so the next try waits
MAX_MAPPINGS = 8192  # each lent slot is one, and Linux allows a process 65,530

_LENT = "lent: batches stay in the shared slots that the workers wrote them to."
_WAYS_OUT = "; device= or fence='current_stream' needs no such fence"


class LendingPolicy:
    """The one place that chooses between lending and copying.

    Lending takes a driver that pins shared memory, and a way to learn when the device has read it.
    A GPU's driver has to prove both first.
    """

    def __init__(
        self,
        hooks: AcceleratorHooks | None,
        pin: bool = True,
        uploads: bool = False,
        current_stream: bool = False,
    ) -> None:
        waits = None if hooks is None else fencing(hooks)
        # With `device=` the uploader keeps the lease until its own copy has ended.
        self.fenced = hooks is not None and not uploads and (pin or hooks.reads_pageable_late)
        """Whether a device may read a slot after its lease has died."""
        self.fences_one_stream = bool(current_stream and waits and waits.record_stream)
        kind = hooks.torch_device_type if hooks and pin and self.fenced else None
        self.has_torch_pool = kind not in (None, "mps")  # most versions of torch cannot pin for MPS
        """Whether torch's pinned pool can take over while the device is behind."""
        self.has_workers = False
        """Set once there are workers to give slots to."""
        self.is_blocked = False
        """Whether the latest batch could not have been lent, whatever its size."""
        self.device_is_behind = False
        """Set while fences pile up, and batches can go to torch's pool instead."""
        self._hooks = hooks
        self._uploads = uploads
        self._device_wide = waits if self.fenced and not self.fences_one_stream else None
        self._can_register = not pin or isinstance(hooks, SupportsRegister)
        self._has_decided = False
        self._latest: str | None = None
        self._refusal = ""
        self._retry_in = 0
        self._proofs = waits.proofs if waits and pin else None
        self._has_found_devices = False
        self._claims: tuple[Claim, ...] = ("copy",)
        if self.fenced:
            self._claims += ("stream_fence" if self.fences_one_stream else "device_fence",)
        if self._proofs and self._device_wide and self._device_wide.has_device_fence:
            # This trial needs an idle device, which is likeliest before the first step.
            self._proofs.find_devices()
            self._device_wide.can_fence()

    def allowed(self) -> bool:
        """Whether batches are lent, on this thread and at this moment."""
        return self._obstacle() is None

    def explain(self) -> str:
        """Return a sentence that says whether the latest batch was "lent" or "copied", and why."""
        if not self.has_workers:
            return "copied: without workers, samples are collated straight into the batch's memory."
        reason = self._latest if self._has_decided else self._obstacle()
        return _LENT if reason is None else f"copied: {reason}."

    def lends(self, nbytes: int, has_large_arrays: bool) -> bool:
        """Whether to lend a batch. Called once for each batch."""
        reason = self._obstacle()
        self.is_blocked = reason is not None
        if self.is_blocked:
            self._retry_in -= 1
        # An upload gives the slot back by itself, so there a tiny batch is worth one too.
        elif not (has_large_arrays or (self._uploads and nbytes)):
            reason = "the batches are too small to be worth a slot each"
        elif mappings.live.count() >= MAX_MAPPINGS:
            reason = f"the program keeps {MAX_MAPPINGS} batches, and each lent one is a mapping"
        self._has_decided = True
        self._latest = reason
        return reason is None

    def note_refusal(self, error: Exception) -> None:
        """Note that the driver refused a slot. Batches are copied for a while before a new try."""
        self._refusal = self._latest = f"the driver refused to register shared memory ({error})"
        self._retry_in = RETRY_BATCHES

    def _obstacle(self) -> str | None:
        if not self._can_register:
            return f"{self._hooks} cannot pin memory that workers share"
        if self._retry_in > 0:
            return self._refusal
        if self.device_is_behind:
            return "the device is behind, so batches go to torch's pool, which tracks each stream"
        if (waits := self._device_wide) is not None:
            if not waits.has_device_fence:
                return f"{self._hooks} cannot fence the whole device{_WAYS_OUT}"
            if waits.has_capture and not waits.thread_may_wait():
                return f"a device-wide fence on this thread could break a graph capture{_WAYS_OUT}"
        if (proofs := self._proofs) is None:
            return None
        if not self._has_found_devices:  # later ones are found when a fence is recorded
            proofs.find_devices(about_to_pin=True)
            self._has_found_devices = True
        return proofs.obstacle(self._claims)
