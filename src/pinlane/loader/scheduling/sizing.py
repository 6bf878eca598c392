"""The measurements from which an adaptive window and `num_workers="auto"` choose their sizes."""

from time import monotonic

from pinlane.loader.executors.base import Executor, Task
from pinlane.loader.fetch.samples import fetches_whole_batches
from pinlane.loader.options import Options
from pinlane.loader.scheduling.scaling import Interval, Scaler
from pinlane.loader.scheduling.window import AdaptiveWindow
from pinlane.loader.stats import Recorder
from pinlane.system import cores

LOOK_SECONDS = 0.01  # how often a waiting trainer looks whether the window is too small
INTERVAL_SECONDS = 0.15
_LONG_WAIT_SECONDS = 1.0  # after this, idle workers get more to do even on a busy host
_ROUND_TRIP_SECONDS = 2e-4


class Sizing:
    """Adapts the window, the workers' queues and their number, where any worker may take a batch.

    None of these changes a batch.
    """

    def __init__(self, options: Options, executor: Executor, recorder: Recorder) -> None:
        fetch = options.fetch
        factor = options.prefetch_factor if options.prefetch_was_given else None
        self.window = AdaptiveWindow(
            executor.count,
            fetch.concurrency,
            fetches_whole_batches(fetch),
            factor,
            executor.most_tasks,
            in_transit=0 if executor.is_local else 1,
        )
        self.blocked = 0.0
        """For how long the trainer has waited for workers."""
        self._executor = executor
        self._recorder = recorder
        self._concurrency = fetch.concurrency
        self._is_local = executor.is_local
        self._spare = cores.SpareCores(lambda: recorder.fetch_cpu + recorder.collate)
        self._scaler = None
        if options.extra.auto_workers and options.num_workers:
            self._scaler = Scaler(executor.cores())
            recorder.chosen_workers = executor.count
        self._since: tuple[float, ...] | None = None
        self._handed_out = 0
        self._batch_seconds = self._batch_cpu = 0.0  # running averages

    def begin_epoch(self) -> None:
        self._since = None
        self._handed_out = 0

    def note_first(self, task: Task) -> None:
        """Learn from the first task how many samples a batch has."""
        self.window.note_samples(task.batch.samples)
        self._choose_queue_depth()

    def note_arrival(self, task: Task) -> None:
        """Learn how long a batch takes."""
        timing = task.timing
        weight = 0.1 if self._batch_seconds else 1.0
        seconds = timing.fetch + timing.collate
        self._batch_seconds += weight * (seconds - self._batch_seconds)
        self._batch_cpu += weight * (timing.fetch_cpu + timing.collate - self._batch_cpu)

    def after_batch(self) -> None:
        """Called when a batch is handed out, before more are asked for."""
        self._handed_out += 1
        if self._executor.batch_bytes > self.window.batch_bytes:
            self.window.note_bytes(self._executor.batch_bytes)
        if self._scaler is not None:
            self._scale(self._scaler)
        self._choose_queue_depth()

    def on_waiting(self, seconds: float) -> None:
        """The trainer has waited this long for one batch. Grow the window if that would help."""
        window = self.window
        if self._executor.batch_bytes > window.batch_bytes:
            window.note_bytes(self._executor.batch_bytes)
        usual = self._batch_seconds / self._concurrency
        if seconds > max(_LONG_WAIT_SECONDS, 4 * usual):
            helps = True
        else:
            # Even samples arrive a little out of order too, which a deeper window would not mend.
            is_late = bool(window.batch_bytes) and seconds > usual / 4
            sleeps = self._batch_cpu <= 0.2 * self._batch_seconds
            helps = is_late and (sleeps or self._spare_cores() > 0.3)
        if helps and self._executor.is_settled():
            window.grow(self._executor.vacancies(window.each))

    def _spare_cores(self) -> float:
        return self._spare.read() if self._is_local else self._executor.cores()

    def _choose_queue_depth(self) -> None:
        """A queued task lets its worker go on while the trainer is away, but may be stuck behind
        a slow sample. So none is queued while the trainer is hardly ever away.
        """
        recorder = self._recorder
        away = recorder.train / (recorder.batches or 1) + _ROUND_TRIP_SECONDS
        is_present = self._concurrency == 1 and self._batch_seconds > 50 * away
        self._executor.queue_depth = self.window.each + (not is_present)

    def _scale(self, scaler: Scaler) -> None:
        executor = self._executor
        recorder = self._recorder
        since = self._since
        # An epoch's first wait says nothing of the number of workers.
        if self._handed_out < 2 or not executor.is_settled():
            self._since = None
            return
        if since is not None and (
            monotonic() - since[0] < INTERVAL_SECONDS or recorder.batches - since[1] < 4
        ):
            return
        self._since = now = (
            monotonic(),
            recorder.batches,
            self.blocked,
            recorder.fetch / self._concurrency + recorder.collate,
            recorder.fetch_cpu + recorder.collate,
            recorder.fetch_queued / self._concurrency,
        )
        spare = self._spare_cores()
        if since is not None:
            measured = [new - old for new, old in zip(now, since, strict=True)]
            count = scaler.choose(executor.count, Interval._make([*measured, spare]))
            if count > executor.count:
                count = min(count, executor.count + executor.room_for_workers())
            if count != executor.count:
                executor.resize(count)
                self._since = None
        recorder.chosen_workers = executor.count
        self.window.note_workers(executor.count)
