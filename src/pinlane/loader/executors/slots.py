"""How the batches of workers, local or remote, get from their slots to the user."""

import errno
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.delivery.unpacking import Layout, SlotBatch
from pinlane.loader.executors.base import Task
from pinlane.loader.executors.pool import Worker, WorkerPool
from pinlane.loader.options import Options
from pinlane.loader.stats import Recorder
from pinlane.system import descriptors, forks
from pinlane.system.sizes import KIB
from pinlane.transport.slot import Grant

_BACKGROUND_BYTES = 256 * KIB  # a smaller copy takes less time than handing it to a thread


class SlotWorkers(WorkerPool):
    """A pool in which a task's batch is in the slot of `task.grant` when its reply is taken in."""

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        if options.any_worker or options.prefetch_factor * options.num_workers > 32:
            # Each slot costs a descriptor, and most of those are left to the program.
            self.most_tasks = max(descriptors.spare() // 3, options.num_workers)
        self._generation = forks.generation
        self._grant = delivery.granter()
        self._copier: ThreadPoolExecutor | None = None

    def take(self, task: Task) -> Any:
        batch: SlotBatch = task.made
        task.made = None
        self._with_memory.discard(task)
        if batch.arrays is None:
            self._delivery.unpack(batch, len(self._with_memory) + 1)
        return self._delivery.assemble(batch)

    def prepare(self, tasks: Iterable[Task]) -> None:
        """On the one-copy route, copy batches out of their slots while the trainer computes."""
        for task in tasks:
            if (batch := task.made) is not None and batch.arrays is None:
                is_large = batch.used >= _BACKGROUND_BYTES
                if is_large and self._copier is None:
                    self._copier = ThreadPoolExecutor(1, "pinlane-copy")
                try:
                    copier = self._copier if is_large else None
                    self._delivery.unpack(batch, len(self._with_memory), copier)
                except Exception as error:
                    task.error = error
                    task.made = None
                    self._with_memory.discard(task)

    def is_at_hand(self, task: Task) -> bool:
        return task.made.copying is None or bool(task.made.copying.done())

    def close(self) -> None:
        self.stop()
        if self._copier is not None and self._generation == forks.generation:
            self._copier.shutdown()

    def _new_grant(self) -> Grant:
        try:
            return self._grant()
        except OSError as error:
            if error.errno == errno.EMFILE:
                error.add_note(
                    "Each prefetched batch needs an open file. Raise `ulimit -n`, or lower "
                    "prefetch_factor or num_workers."
                )
            raise

    def _receive_batch(self, worker: Worker, task: Task, batch: Any) -> None:
        grant = task.grant
        task.grant = None
        if batch is not None:
            assert grant is not None
            used, body, layout, pins_itself = batch
            if layout is not None:
                worker.layout = Layout(layout)
            task.made = SlotBatch(grant, used, body, worker.layout, pins_itself)
            nbytes = used + (len(body) if type(body) is bytes else body[1])
            if nbytes > self.batch_bytes:
                self.batch_bytes = nbytes
