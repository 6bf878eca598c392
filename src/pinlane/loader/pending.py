"""A batch between its request and the user: its record, and the steps that follow the reply."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from pinlane.loader.delivery.deliver import Delivery, Unpacked
from pinlane.loader.delivery.unpacking import Layout, SlotBatch
from pinlane.loader.fetch.fetcher import never_stop_iteration
from pinlane.loader.resume.position import WorkerPosition
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.worker.messages import Reply
from pinlane.processes.schedule import Schedule
from pinlane.system.sizes import KIB
from pinlane.transfers.upload import Upload, Uploader
from pinlane.transport.slot import Grant

_BACKGROUND_BYTES = 256 * KIB  # a smaller copy takes less time than handing it to a thread


@dataclass(eq=False, slots=True)
class PendingBatch:
    """A batch that has been asked for and not yet handed out. Its fields fill from the top down."""

    draw: IndexBatch
    worker: int
    grant: Grant | None = None
    """Its slot, from the request until the reply."""
    reply: Reply | None = None
    position: WorkerPosition | None = None
    """Where its worker stood after making it."""
    in_slot: SlotBatch | None = None
    unpacked: Unpacked | None = None
    upload: Upload | None = None
    error: BaseException | None = None
    """From the worker or from any later step. It is raised when the batch's turn comes."""

    def take_reply(self, reply: Reply, layout: Layout) -> None:
        """The worker has answered, so the slot is no longer its."""
        grant, self.grant, self.reply = self.grant, None, reply
        if (packed := reply.batch) is not None:
            assert grant is not None
            self.in_slot = SlotBatch(grant, packed.used, packed.body, layout, packed.pins_itself)
        elif reply.failure is not None:
            self.error = never_stop_iteration(reply.failure.exception())


class Stager:
    """Takes pending batches from `in_slot` through `unpacked` to `upload`."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._copier: ThreadPoolExecutor | None = None

    def finish(self, pending: PendingBatch, uploader: Uploader | None, depth: int) -> Any:
        """The batch for the user; None if a step has set `pending.error`."""
        if torch.is_inference_mode_enabled():  # torch's workers give ordinary tensors
            with torch.inference_mode(False):
                return self.finish(pending, uploader, depth)
        try:
            self._unpack(pending, depth, None)
            if uploader is not None:
                self._upload(pending, uploader)
            if pending.upload is not None:
                return pending.upload.finish()
            return None if pending.unpacked is None else self._delivery.batch(pending.unpacked)
        except Exception as error:
            pending.error = error
            return None
        finally:
            pending.in_slot = pending.unpacked = pending.upload = None

    def work_ahead(
        self, schedule: Schedule[PendingBatch], uploader: Uploader | None, depth: int
    ) -> None:
        """Start the copies of batches that have arrived, to run while the trainer computes."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.work_ahead(schedule, uploader, depth)
        copies, upcoming = not self._delivery.lends(), schedule.ready()
        for pending in schedule.pending if copies else filter(None, [upcoming]):
            try:
                large = pending.in_slot is not None and pending.in_slot.used >= _BACKGROUND_BYTES
                if copies and large and self._copier is None:
                    self._copier = ThreadPoolExecutor(1, "pinlane-copy")
                self._unpack(pending, depth, self._copier if large else None)
                if uploader is not None and pending is upcoming and _is_filled(pending.unpacked):
                    self._upload(pending, uploader)
            except Exception as error:
                pending.error, pending.in_slot, pending.unpacked = error, None, None
        return None

    def close(self) -> None:
        if self._copier is not None:
            self._copier.shutdown()

    def _unpack(self, pending: PendingBatch, depth: int, copier: ThreadPoolExecutor | None) -> None:
        if (in_slot := pending.in_slot) is not None:
            pending.in_slot, pending.unpacked = None, self._delivery.unpack(in_slot, depth, copier)

    def _upload(self, pending: PendingBatch, uploader: Uploader) -> None:
        if (unpacked := pending.unpacked) is not None:
            pending.unpacked, pending.upload = None, uploader.start(self._delivery.batch(unpacked))


def _is_filled(unpacked: Unpacked | None) -> bool:
    return unpacked is not None and (unpacked.copying is None or unpacked.copying.done())
