"""The count of samples that `max_skipped_samples` leaves out."""

import traceback
from typing import Any

from pinlane.loader.collate.errors import note, short
from pinlane.loader.executors.base import Task
from pinlane.loader.fetch.fetcher import never_stop_iteration
from pinlane.loader.resume.position import Delivered
from pinlane.loader.stats import Recorder
from pinlane.system.warn import warn

Result = tuple[Any, BaseException | None, Delivered]
"""What one `next()` gives: a batch or the error in its place, and the position after it."""


def count_skipped(
    batch: Any, delivered: Delivered, task: Task, allowed: int, recorder: Recorder
) -> Result:
    """Return the result of a batch that left samples out: an error once there are too many."""
    assert task.skipped
    skipped = task.skipped.copy()
    task.skipped.clear()  # the errors' tracebacks refer to this list, and would keep the batch
    failed = delivered._replace(yielded=delivered.yielded - 1)
    if (left := max(allowed - delivered.skipped, 0)) < len(skipped):
        error = skipped[left][1]
        note(error, f"This epoch has used up max_skipped_samples={allowed}.")
        return None, never_stop_iteration(error), failed._replace(skipped=allowed)
    is_first = not recorder.skipped
    indices = list(task.batch.indices)
    recorder.skipped += [indices[place] for place, _ in skipped]
    if is_first:
        cause = "".join(traceback.format_exception_only(skipped[0][1])).strip()
        try:
            warn(
                f"The DataLoader left index {short(recorder.skipped[0])} out of its batch. "
                f"stats().skipped lists this one and any more. {cause}",
                RuntimeWarning,
            )
        except Warning as raised:  # the user's filter makes it an error
            return None, raised, failed
    return batch, None, delivered._replace(skipped=delivered.skipped + len(skipped))
