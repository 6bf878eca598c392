"""Workers that take turns as torch's do: each batch goes to the worker that it names."""

import dataclasses
from collections import deque

from pinlane.loader.collate.errors import short
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.options import Options
from pinlane.loader.pending import PendingBatch
from pinlane.loader.stats import Recorder
from pinlane.loader.worker import messages
from pinlane.loader.worker.messages import BeginEpoch, FetchBatch
from pinlane.loader.worker.pool import Worker, WorkerPool
from pinlane.processes.process import GRACE_SECONDS
from pinlane.system import descriptors, forks


class RoundRobinPool(WorkerPool):
    """Each worker has a queue of its own, and makes whole batches."""

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        # Each slot costs a descriptor, so a very deep prefetch waits here instead of failing.
        self._unsent: deque[PendingBatch] = deque()
        self._slots_left = _slot_allowance(options)

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        super().stop(grace)
        if self._generation == forks.generation:
            for worker in self.workers:
                while worker.owed:
                    worker.owed.pop().grant = None  # only now may its slot be reused

    def is_idle(self) -> bool:
        """Whether every request has been answered. Sends those that were waiting for a slot."""
        if any(worker.owed or worker.beginning for worker in self.workers):
            return False
        if not self._unsent:
            return True
        self._slots_left = max(self._slots_left, len(self.workers))
        self._send_unsent()
        return False

    def begin_epoch(self, request: BeginEpoch) -> None:
        self._changing = True
        self._slots_left = _slot_allowance(self._options)
        for worker in self.workers:
            worker.beginning = request
            self._send(worker, messages.encode_request(request))
        self._changing = False

    def submit(self, pending: PendingBatch) -> None:
        self._unsent.append(pending)
        self._send_unsent()

    def release(self, pending: PendingBatch) -> None:
        """The batch has left the prefetch queue, which makes room for another."""
        self._slots_left += 1
        if self._unsent:
            self._send_unsent()

    def holding_up(self, pending: PendingBatch | None) -> Worker:
        """The worker that this batch is waiting for; without a batch, any that is busy."""
        if pending is not None:
            return self.workers[pending.worker]
        return next(worker for worker in self.workers if worker.owed or worker.beginning)

    def _doing(self, worker: Worker) -> str:
        if worker.beginning:
            return "was starting an epoch"
        if not worker.owed:
            return "was idle"
        if self._job.fetch.iterable:
            return f"was on its batch {worker.log.position.batches} of the iterable dataset"
        return f"was on the dataset's indices {short(worker.owed[0].draw.indices)}"

    def _take_over(self, worker: Worker) -> None:
        worker.slots = set()
        self._launch([worker])
        if worker.beginning:
            self._send(worker, messages.encode_request(worker.beginning))
        for pending in worker.owed:
            self._send_batch(worker, pending)

    def _send_unsent(self) -> None:
        was_changing, self._changing = self._changing, True
        while self._unsent and self._slots_left > 0:
            pending = self._unsent.popleft()
            self._slots_left -= 1
            pending.grant = self._grant()
            worker = self.workers[pending.worker]
            worker.owed.append(pending)
            self._send_batch(worker, pending)
        self._changing = was_changing

    def _send_batch(self, worker: Worker, pending: PendingBatch) -> None:
        assert pending.grant is not None
        slot, slots, live = pending.grant.slot, self._delivery.pool, None
        if worker.slots_version != (version := slots.version):
            live = worker.slots = worker.slots & set(slots.reusable)
        is_new = slot.id not in worker.slots
        indices = messages.pack_indices(pending.draw.indices)
        request = FetchBatch(indices, tuple(pending.draw.seeds), slot.id, slot.nbytes, is_new, live)
        self._send(worker, messages.encode_request(request), slot.descriptor if is_new else None)
        worker.slots_version = version
        worker.slots.add(slot.id)

    def _take_message(self, worker: Worker, message: bytearray) -> PendingBatch | None:
        reply = messages.decode_reply(message)
        if worker.beginning:
            epoch, worker.beginning = worker.beginning, None
            worker.log.began_epoch(reply.dataset_state)
            self._job = dataclasses.replace(self._job, epoch=epoch)
            return None
        pending = worker.owed.popleft()
        pending.position = worker.log.after_reply(
            pending.draw, reply.dataset_state, reply.ended, reply.failure is not None
        )
        worker.note_layout(reply)
        pending.take_reply(reply, worker.layout)
        return pending


def _slot_allowance(options: Options) -> int:
    """How many batches may have a slot at once. Most descriptors are left to the program."""
    depth = options.prefetch_factor * options.num_workers
    return depth if depth <= 32 else max(descriptors.spare() // 3, options.num_workers)
