"""What happens when a worker dies, or a batch does not come: a restart, an error or a warning."""

from pinlane.errors import WorkerError
from pinlane.loader.executors.base import Executor, Suspect, Task
from pinlane.loader.options import Options
from pinlane.loader.stats import Recorder
from pinlane.system.warn import warn

STALL_SECONDS = 120.0


class Recovery:
    """Spends one iterator's `max_worker_restarts`, and applies its `timeout`."""

    def __init__(self, options: Options, executor: Executor, recorder: Recorder) -> None:
        self.patience = options.timeout or STALL_SECONDS
        """For how long nothing may arrive before `on_stall` is due."""
        self._timeout = options.timeout
        self._allowed = options.extra.max_worker_restarts
        self._executor = executor
        self._recorder = recorder
        self._restarts = 0
        self._has_warned = False

    def replace_lost(self) -> None:
        """Restart the workers that have died. Raises WorkerError if that is not allowed."""
        while self._executor.lost:
            self._restart(self._executor.lost.pop(0))

    def on_stall(self, task: Task | None) -> str | None:
        """Restart the worker that holds up this task, or warn of it.

        Returns the report of a timeout that no restart mends. The user may wait on after it.
        """
        if self._executor.is_replaying(task, self.patience):
            return None
        if not self._timeout:
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"The DataLoader has waited {self.patience:g} seconds for a batch, and waits "
                    f"on; timeout= would make this an error. {self._executor.blame(task).report}",
                    RuntimeWarning,
                )
            return None
        worker, evidence = self._executor.blame(task)
        report = f"DataLoader timed out after {self._timeout} seconds. {evidence}"
        if worker is None or self._restarts >= self._allowed:
            return report
        self._restart(Suspect(worker, report))
        return None

    def _restart(self, suspect: Suspect) -> None:
        if self._restarts >= self._allowed:
            used_up = f"\nAll max_worker_restarts={self._allowed} are used up."
            raise WorkerError(suspect.report + (used_up if self._allowed else ""))
        self._executor.restart(suspect)
        self._restarts += 1
        self._recorder.restarts += 1
        warn(
            f"Restart {self._restarts} of {self._allowed}: replaying the batches of worker "
            f"{suspect.worker.id}. {suspect.report}",
            RuntimeWarning,
        )
