"""The iterator that the user holds, and the base of the producers that make its batches."""

import contextlib
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, NoReturn, Self

import torch

from pinlane.accelerator.fences import own_streams_only
from pinlane.errors import PinlaneError
from pinlane.loader.collate.errors import clear_own_frames, note, short
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.fetch.fetcher import never_stop_iteration
from pinlane.loader.fetch.samples import check_awaitable
from pinlane.loader.options import Options
from pinlane.loader.resume.epoch import Epochs
from pinlane.loader.resume.position import Delivered, Progress
from pinlane.loader.sampling.order import IndexBatch
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.handle import WorkerHandle
from pinlane.system import forks, torch_private
from pinlane.system.warn import warn
from pinlane.transfers.upload import Uploader

_NOT_PROFILED = contextlib.nullcontext()
INTERRUPTED = "an exception interrupted it while it was handing out a batch"


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range for torch.profiler. It costs ten microseconds, so it is made only while that runs."""
    if torch_private.profiler_enabled():
        return torch.profiler.record_function(name)
    return _NOT_PROFILED


class Result(NamedTuple):
    """What one `next()` gives: a batch, or the error that takes its place."""

    batch: Any
    error: BaseException | None
    delivered: Delivered
    """The position once the user has it."""


class Producer(ABC):
    """Makes an iterator's batches, with or without workers.

    It has no reference to its loader and is in no cycle, so `break` ends its workers at once.
    """

    profiler_name: str

    def __init__(self, options: Options, delivery: Delivery, recorder: Recorder) -> None:
        check_awaitable(options.fetch)
        self.options = options
        self.delivery = delivery
        self.recorder = recorder
        self.epochs = Epochs(options)
        self.position: Progress
        self.reported_length: int | None = None
        self.failure: str | None = None
        """Why it can give no more batches. Ending quietly would look like a short epoch."""
        self.handing_out = False
        """True from the first step that cannot be repeated until the user has the batch. If a
        `next()` finds it set, Ctrl-C came in between, and the rest of the epoch is refused."""
        self._generation = forks.generation
        self._uploader: Uploader | None = None

    def begin(
        self, position: Progress, uploader: Uploader | None, reported_length: int | None
    ) -> None:
        """Begin an epoch at `position`."""
        self.handing_out = True
        self.position, self.reported_length = position, reported_length
        if self._uploader is not None:
            self._uploader.close()
        self._uploader = uploader
        self._begin()
        self.handing_out = False

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def next(self) -> Result | None:
        """The next result, or None at the end of the epoch."""

    def processes(self) -> list[Any]:
        """Those of its workers."""
        return []

    def can_begin_again(self) -> bool:
        return self.failure is None and self._generation == forks.generation

    def close(self, reason: str = "it was closed") -> None:
        self.failure = self.failure or reason
        if self._uploader is not None and self._generation == forks.generation:
            self._uploader.close()

    def _count_skipped(
        self, result: Result, draw: IndexBatch, skipped: list[tuple[int, Any]]
    ) -> Result:
        """The result of a batch that left samples out; an error once there are too many.

        It empties the list, which the errors' tracebacks refer to. That cycle would keep the batch.
        """
        skipped, given = skipped.copy(), skipped
        given.clear()
        batch, error, delivered = result
        allowed = self.options.extra.max_skipped_samples
        if error is not None:
            return result
        if (left := max(allowed - delivered.skipped, 0)) < len(skipped):
            error = skipped[left][1]
            note(error, f"This epoch has used up max_skipped_samples={allowed}.")
            delivered = delivered._replace(skipped=allowed, yielded=delivered.yielded - 1)
            return Result(None, never_stop_iteration(error), delivered)
        indices, is_first = list(draw.indices), not self.recorder.skipped
        self.recorder.skipped += [indices[place] for place, _ in skipped]
        if is_first:
            cause = "".join(traceback.format_exception_only(skipped[0][1])).strip()
            try:
                warn(
                    f"The DataLoader left index {short(self.recorder.skipped[0])} out of its "
                    f"batch. stats().skipped lists this one and any more. {cause}",
                    RuntimeWarning,
                )
            except Warning as raised:  # the user's filter makes it an error
                return Result(None, raised, delivered._replace(yielded=delivered.yielded - 1))
        return Result(batch, None, delivered._replace(skipped=delivered.skipped + len(skipped)))

    def _wait_for_device(self) -> None:
        """All waiting for the device is done here, where Ctrl-C loses nothing."""
        self.delivery.wait_for_device()
        if self._uploader is not None:
            began = perf_counter()
            stream = self._uploader.wait_for_room()
            self.recorder.device_wait += perf_counter() - began
            self.delivery.keep_pace(stream)


class LoaderIterator(torch_private.BaseIterator):  # type: ignore[misc]
    """What `iter(loader)` returns. It has torch's base class because frameworks test for that."""

    def __init__(self, begin_epoch: Callable[[Any, Producer | None], Producer], loader: Any):
        self._begin_epoch = begin_epoch
        self._loader = weakref.ref(loader)
        self._left_at = 0.0
        """When the last `next()` returned."""
        self._use(begin_epoch(loader, None))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        producer = self._producer
        position, recorder = producer.position, producer.recorder
        if position.finished:
            raise StopIteration
        if position.overruled:
            return self._next_from_loaded_state()
        began, device_wait = perf_counter(), recorder.device_wait
        if self._own_streams_only or torch_private.profiler_enabled():
            result = self._next_in_scope(producer)
        else:
            result = producer.next()
        if result is None:
            # Not sooner: a signal handler that ran while the workers were ending would save the
            # next epoch's start beside this epoch's number.
            position.finished = True
            raise StopIteration
        batch, error, delivered = result
        if error is not None:
            if position.begins_anew(error):
                producer.close()
                return self._next_from_loaded_state()
            position.delivered, producer.handing_out = delivered, False
            try:
                clear_own_frames(error)
                raise error
            finally:
                del error, result  # or the traceback would keep this frame, and the workers, alive
        if self._left_at:
            recorder.train += began - self._left_at
        else:
            recorder.epochs += 1
            recorder.first_wait += perf_counter() - began
        self._left_at = perf_counter()
        recorder.wait += self._left_at - began - (recorder.device_wait - device_wait)
        if producer.reported_length is not None and delivered.yielded > producer.reported_length:
            _warn_of_length(producer, delivered.yielded)
        position.previous = position.delivered
        # Python runs signal handlers only at calls and loops. With none after this line, a handler
        # sees a position that counts exactly the batches that the user has.
        position.delivered, producer.handing_out = delivered, False
        return batch

    def __len__(self) -> int:
        return len(self._producer.options.index_sampler)

    def __getstate__(self) -> NoReturn:
        # The type of error that torch raises, which programs catch.
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled; use state_dict()")

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch's name for beginning another epoch with persistent workers."""
        self._use(self._begin_epoch(loader, self._producer))

    @property
    def _workers(self) -> list[WorkerHandle]:
        """torch's name for the processes. Programs ask whether it exists before they end them."""
        if not self._producer.options.num_workers:
            raise AttributeError("_workers")
        return [WorkerHandle(process) for process in self._producer.processes()]

    def _shutdown_workers(self) -> None:
        """torch's name, by which programs end persistent workers."""
        self._producer.close()

    def _use(self, producer: Producer) -> None:
        delivery = producer.delivery.options
        self._own_streams_only = delivery.uploads or delivery.current_stream
        self._producer, self._left_at = producer, 0.0
        producer.position.follow(self)

    def _next_from_loaded_state(self) -> Any:
        """Some programs make their one iterator first, and load a state afterwards."""
        if (loader := self._loader()) is None:
            raise PinlaneError(
                "This iterator's loader has loaded a state, and has since been deleted. Keep the "
                "loader, or call load_state_dict() before iter()."
            )
        self._reset(loader)
        return next(self)

    def _next_in_scope(self, producer: Producer) -> Result | None:
        before = own_streams_only.get()
        try:
            own_streams_only.set(before or self._own_streams_only)
            with profiled(f"enumerate(DataLoader)#{producer.profiler_name}.__next__"):
                return producer.next()
        finally:
            own_streams_only.set(before)


def _warn_of_length(producer: Producer, yielded: int) -> None:
    """In torch's words, which programs filter on."""
    message = (
        f"Length of IterableDataset {producer.options.fetch.dataset} was reported to be "
        f"{producer.reported_length}(when accessing len(dataloader)), but {yielded} samples have "
        "been fetched. "
    )
    if producer.options.num_workers:
        message += (
            "For multiprocessing data-loading, this could be caused by not properly configuring "
            "the IterableDataset replica at each worker. Please see "
            "https://pytorch.org/docs/stable/data.html#torch.utils.data.IterableDataset for "
            "examples."
        )
    warn(message)
