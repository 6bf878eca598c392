"""What all executors with workers share: who holds which task, and who takes over from whom."""

import itertools
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Any

from pinlane.loader.collate.errors import short
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.delivery.unpacking import Layout
from pinlane.loader.executors.base import Executor, Suspect, Task
from pinlane.loader.options import Options
from pinlane.loader.replay.worker_position import WorkerPosition
from pinlane.loader.resume.epoch import Epochs, WorkerEpoch
from pinlane.loader.resume.position import Progress
from pinlane.loader.resume.worker_log import WorkerLog
from pinlane.loader.stats import Recorder, Timing
from pinlane.loader.worker.maker import WorkerJob, WorkerStart
from pinlane.loader.worker.messages import EPOCH_BEGUN, STARTED, Reply
from pinlane.system.warn import warn


class Worker:
    """What the trainer knows of one worker. It outlasts the process, when that is replaced."""

    def __init__(self, start: WorkerStart, log: WorkerLog) -> None:
        self.id = start.id
        self.start = start
        """How its latest process began."""
        self.log = log
        self.process: Any = None
        """The executor's handle on the process."""
        self.tasks: dict[int, Task] = {}
        """The tasks that it has not answered, oldest first, by serial number."""
        self.last_serial = -1
        self.epoch = start.epoch
        """The epoch that it was last told of."""
        self.is_starting = True
        self.launched_at = 0.0
        self.is_entering = False
        """Whether it has yet to report where it stands at the start of `epoch`."""
        self.is_optional = False
        """Whether it was added to a running pool, and has not started yet."""
        self.is_leaving = False
        self.heard_at = 0.0
        """While it holds a cancelled task: when that began, or when it last answered. Else 0."""
        self.layout = Layout([])
        """The layout of its last batch. A reply carries one only when that changes."""


class WorkerPool(Executor):
    """Gives each task to the worker that it names, or else to the one that holds the fewest.

    A subclass starts the workers, carries the messages, and calls `_take_reply` and `_note_exit`.
    """

    profiler_name = "ParallelIterator"

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(options, delivery, recorder)
        self.count = options.num_workers
        if options.extra.auto_workers and options.any_worker:
            self.count = recorder.chosen_workers or self.count
        self.workers: list[Worker] = []
        self._takes_turns = not options.any_worker
        self._epoch: WorkerEpoch
        self._serials = itertools.count()
        self._backlog: deque[Task] = deque()
        self._with_memory: set[Task] = set()  # sent, and not yet taken
        self._can_grow = True

    @abstractmethod
    def _launch(self, workers: list[Worker], job: WorkerJob) -> None:
        """Start a process for each worker, and set its `process`. If it fails, none is left."""

    @abstractmethod
    def _send_epoch(self, worker: Worker, epoch: WorkerEpoch) -> None:
        """Send the request to begin an epoch."""

    @abstractmethod
    def _send_task(self, worker: Worker, serial: int, task: Task) -> None:
        """Send the request for a batch."""

    @abstractmethod
    def _receive_batch(self, worker: Worker, task: Task, batch: Any) -> None:
        """Keep in `task.made` what `take` needs of a reply's batch, which may be None."""

    @abstractmethod
    def _dismiss(self, worker: Worker) -> None:
        """Let an idle worker end. `_note_exit` follows."""

    @abstractmethod
    def _kill(self, worker: Worker) -> None:
        """End a worker now, if it has not ended. Afterwards it can write to no batch."""

    @abstractmethod
    def _name(self, worker: Worker) -> str:
        """Return where the worker runs, such as "pid 12"."""

    @abstractmethod
    def _stack(self, worker: Worker) -> str:
        """Return the stack of a worker that seems to be stuck."""

    def begin(self, epochs: Epochs, progress: Progress) -> None:
        epoch = epochs.for_workers(progress)
        if self.workers:
            self.enter(epoch)
        else:
            self._epoch = epoch
            self._add_workers([progress.worker_start(number) for number in range(self.count)])

    def is_drained(self) -> bool:
        """Workers that take turns first finish what a `break` left queued, as torch's do."""
        busy = (worker.tasks or worker.is_entering for worker in self.workers)
        return not (self._takes_turns and (self._backlog or any(busy)))

    def positions(self) -> list[WorkerPosition]:
        return [worker.log.position for worker in self.workers]

    def enter(self, epoch: WorkerEpoch) -> None:
        self._epoch = epoch
        for worker in self.workers:
            if self._takes_turns or not (worker.epoch == epoch or worker.is_leaving):
                self._tell_epoch(worker, epoch)

    def submit(self, *tasks: Task) -> None:
        """Send the waiting tasks and then these, for as long as there is a worker and memory."""
        backlog = self._backlog
        backlog += tasks
        while backlog and len(self._with_memory) < self.most_tasks and not self.lost:
            task = backlog[0]
            worker = self._free_worker() if task.worker is None else self.workers[task.worker]
            if worker is None:
                break
            if task.worker is None and task.epoch is not None and worker.epoch != task.epoch:
                self._tell_epoch(worker, task.epoch)
            serial = worker.last_serial = next(self._serials)
            self._with_memory.add(task)
            worker.tasks[serial] = backlog.popleft()
            self._send_task(worker, serial, task)
        self.has_backlog = bool(backlog)

    def cancel(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            task.cancelled = True
            if task.done:
                self._with_memory.discard(task)
        if not self._takes_turns:
            self._backlog = deque(task for task in self._backlog if not task.cancelled)
        for worker in self.workers:
            if not worker.heard_at and any(task.cancelled for task in worker.tasks.values()):
                worker.heard_at = monotonic()
        self.submit()

    def blame(self, task: Task | None) -> Suspect:
        holders = [worker for worker in self.workers if task in worker.tasks.values()]
        busy = [worker for worker in self.workers if worker.tasks or worker.is_entering]
        worker = (holders or busy or self.workers)[0]
        worker.heard_at = worker.heard_at and monotonic()
        return Suspect(worker, f"{self._describe(worker)} Its stack:\n{self._stack(worker)}")

    def is_replaying(self, task: Task | None, seconds: float) -> bool:
        for worker in self.workers:
            if worker.is_starting and (task is None or task in worker.tasks.values()):
                batches = worker.start.position.batches_to_replay(self._options.fetch.iterable)
                if batches and monotonic() - worker.launched_at < seconds * (batches + 1):
                    return True
        return False

    def overdue(self, seconds: float) -> Task | None:
        for worker in self.workers:
            if worker.heard_at and monotonic() - worker.heard_at > seconds:
                return next((task for task in worker.tasks.values() if task.cancelled), None)
        return None

    def restart(self, suspect: Suspect) -> None:
        worker: Worker = suspect.worker
        position = worker.log.restart(suspect.report)
        self._kill(worker)
        worker.heard_at = 0.0
        worker.is_starting = True
        if self._takes_turns:
            epoch = worker.start.epoch  # the latest that it has reported on
            worker.start = WorkerStart(worker.id, position, epoch)
            self._start([worker])
            if worker.is_entering:
                self._send_epoch(worker, worker.epoch)
            for serial, task in worker.tasks.items():
                self._send_task(worker, serial, task)
            return
        unanswered = list(worker.tasks.values())
        worker.tasks.clear()
        for task in reversed(unanswered):
            self._with_memory.discard(task)
            task.grant = None
            if not task.cancelled:
                self._backlog.appendleft(task)
        if worker.is_leaving:
            self._remove(worker)
        else:
            worker.epoch = self._epoch
            worker.start = WorkerStart(worker.id, position, self._epoch)
            self._start([worker])
        self.submit()

    def vacancies(self, each: int) -> int:
        return sum(max(each - len(worker.tasks), 0) for worker in self.workers)

    def is_settled(self) -> bool:
        return not any(worker.is_starting or worker.is_leaving for worker in self.workers)

    def resize(self, count: int) -> None:
        if count < self.count:
            self.count = count
            for worker in self.workers[count:]:
                worker.is_leaving = True
                if not worker.tasks:
                    self._dismiss(worker)
        elif self._can_grow:
            before = self.count
            self.count = count
            try:
                self._add_workers([self.workers[0].start.position] * (count - before))
            except Exception as error:  # such as a dataset that can no longer be pickled
                self.count = before
                self._stop_growing(repr(error))
            for worker in self.workers[before:]:
                worker.is_optional = True

    def _add_workers(self, positions: list[WorkerPosition]) -> None:
        added = [
            Worker(WorkerStart(number, at, self._epoch), WorkerLog(self._options.fetch, at))
            for number, at in enumerate(positions, len(self.workers))
        ]
        self._start(added)

    def _start(self, workers: list[Worker]) -> None:
        self._launch(workers, WorkerJob.of(self._options, self.count))
        for worker in workers:
            worker.launched_at = monotonic()
        self._recorder.processes = self.processes()

    def processes(self) -> list[Any]:
        return [worker.process for worker in self.workers]

    def _tell_epoch(self, worker: Worker, epoch: WorkerEpoch) -> None:
        worker.epoch = epoch
        worker.is_entering = self._takes_turns
        self._send_epoch(worker, epoch)

    def _free_worker(self) -> Worker | None:
        """Of those with the fewest tasks, return the one that was given a task longest ago."""
        best = None
        least = (self.queue_depth, -2)
        for worker in self.workers:
            # One that is still on a cancelled task may be stuck in it for good.
            if not (worker.is_leaving or worker.is_optional or worker.heard_at):
                load = (len(worker.tasks), worker.last_serial)
                if load < least:
                    best = worker
                    least = load
        return best

    def _take_reply(self, worker: Worker, reply: Reply, done: list[Task]) -> None:
        """Take in a worker's message. A task that it completes is added to `done`."""
        serial, batch, timing, failure, report, skipped, drew_globally = reply
        if serial in (STARTED, EPOCH_BEGUN):
            self._take_notice(worker, Reply(*reply))
            return
        task = worker.tasks.pop(serial)
        task.ended = batch is None and failure is None
        if self._takes_turns:
            failed = failure is not None
            task.position = worker.log.after_reply(task.batch, report, task.ended, failed)
        self._receive_batch(worker, task, batch)
        self.drew_globally |= drew_globally
        if batch is None or task.cancelled:
            self._with_memory.discard(task)
        if worker.is_leaving and not worker.tasks:
            self._dismiss(worker)
        if worker.heard_at:
            has_cancelled = any(other.cancelled for other in worker.tasks.values())
            worker.heard_at = monotonic() if has_cancelled else 0.0
        if task.cancelled:
            task.made = None
            return
        if batch is not None:
            task.timing = tuple.__new__(Timing, timing)  # the class itself is a Python call
        if failure is not None:
            task.error = failure.exception()
        if skipped:
            task.skipped = [(place, cause.exception()) for place, cause in skipped]
        task.done = True
        done.append(task)

    def _take_notice(self, worker: Worker, reply: Reply) -> None:
        if reply.serial == EPOCH_BEGUN:
            if worker.is_entering:
                worker.is_entering = False
                worker.start = worker.start._replace(epoch=worker.epoch)
                worker.log.began_epoch(reply.report)
        elif worker.is_optional and reply.failure is not None:
            self._give_up(worker, reply.failure.report)
            self._dismiss(worker)
        else:
            worker.is_starting = worker.is_optional = False

    def _note_exit(self, worker: Worker, headline: str, evidence: str) -> None:
        """A worker has ended, and all its messages have been taken in."""
        report = f"{headline} {self._describe(worker)}\n{evidence}".strip()
        if worker.is_optional and not worker.is_leaving:
            self._give_up(worker, report)
        if worker.is_leaving and not worker.tasks:
            self._remove(worker)
        else:
            self.lost.append(Suspect(worker, report))

    def _give_up(self, worker: Worker, reason: str) -> None:
        worker.is_leaving = True
        self.count -= 1
        self._stop_growing(reason)

    def _stop_growing(self, reason: str) -> None:
        if self._can_grow:
            self._can_grow = False
            warn(
                "num_workers='auto' could not start another worker, and goes on with those that "
                f"it has. {reason}",
                RuntimeWarning,
            )

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._recorder.processes = self.processes()

    def _describe(self, worker: Worker) -> str:
        doing = "was starting" if worker.is_starting else "was idle"
        if worker.is_entering:
            doing = "was starting an epoch"
        elif worker.tasks and self._options.fetch.iterable:
            doing = f"was on its batch {worker.log.position.batches} of the iterable dataset"
        elif worker.tasks:
            oldest = next(iter(worker.tasks.values()))
            doing = f"was on the dataset's indices {short(oldest.batch.indices)}"
        return f"Worker {worker.id} ({self._name(worker)}) {doing}."
