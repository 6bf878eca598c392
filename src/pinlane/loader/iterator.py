"""The iterator that the user holds."""

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn, Self

from pinlane.accelerator.fences import own_streams_only
from pinlane.errors import PinlaneError
from pinlane.loader.collate.errors import clear_own_frames
from pinlane.loader.executors.handle import WorkerHandle
from pinlane.loader.profiling import in_span
from pinlane.loader.sampling.seeded import end_redirects
from pinlane.loader.scheduling.scheduler import Scheduler
from pinlane.loader.scheduling.skipping import Result
from pinlane.system import torch_private
from pinlane.system.warn import warn


class LoaderIterator(torch_private.BaseIterator):  # type: ignore[misc]
    """What `iter(loader)` returns. It has torch's base class because frameworks test for that."""

    def __init__(self, begin_epoch: Callable[[Any, Scheduler | None], Scheduler], loader: Any):
        self._begin_epoch = begin_epoch
        self._loader = weakref.ref(loader)
        self._left_at = 0.0
        """When the last `next()` returned."""
        self._use(begin_epoch(loader, None), loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        scheduler = self._scheduler
        progress = scheduler.progress
        recorder = scheduler.recorder
        if progress.finished:
            raise StopIteration
        if progress.overruled:
            return self._next_from_loaded_state()
        try:
            began = perf_counter()
            device_wait = recorder.device_wait
            if self._own_streams_only or torch_private.profiler_enabled():
                result = self._next_in_scope()
            else:
                result = scheduler.next()
            if result is not None:
                batch, error, delivered = result
                if error is not None:
                    if progress.begins_anew(error):
                        scheduler.close()
                        return self._next_from_loaded_state()
                    # one step, for Ctrl-C
                    progress.delivered, scheduler.handing_out = delivered, False
                    raise error
                now = perf_counter()
                if self._left_at:
                    recorder.train += began - self._left_at
                else:
                    recorder.epochs += 1
                    recorder.first_wait += now - began
                self._left_at = now
                recorder.wait += now - began - (recorder.device_wait - device_wait)
                if self._reported_length is not None and delivered.yielded > self._reported_length:
                    self._warn_of_length(delivered.yielded)
        except BaseException as raised:
            # A notebook keeps each traceback. It must not keep this iterator, and so its workers.
            self = scheduler = progress = result = batch = error = None  # type: ignore[assignment]
            end_redirects()
            clear_own_frames(raised)
            raise
        if result is None:
            # Not sooner: a signal handler that ran while the workers were ending would save the
            # next epoch's start beside this epoch's number.
            progress.end()
            raise StopIteration
        progress.previous = progress.delivered
        # Python runs signal handlers only at calls and loops. With none after this line, a handler
        # sees a position that counts exactly the batches that the user has.
        progress.delivered, scheduler.handing_out = delivered, False  # one step, for Ctrl-C
        return batch

    def __len__(self) -> int:
        return len(self._scheduler.options.index_sampler)

    def __getstate__(self) -> NoReturn:
        # The type of error that torch raises, which programs catch.
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled; use state_dict()")

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch's name for beginning another epoch with persistent workers."""
        self._use(self._begin_epoch(loader, self._scheduler), loader)

    @property
    def _workers(self) -> list[WorkerHandle]:
        """torch's name for the processes. Programs ask whether it exists before they end them."""
        if not self._scheduler.options.num_workers:
            raise AttributeError("_workers")
        executor = self._scheduler.executor
        # A pid on another machine must never get a signal here.
        return [WorkerHandle(each) if executor.is_local else each for each in executor.processes()]

    def _shutdown_workers(self) -> None:
        """torch's name, by which programs end persistent workers."""
        self._scheduler.close()

    def _use(self, scheduler: Scheduler, loader: Any) -> None:
        delivery = scheduler.delivery.options
        self._own_streams_only = delivery.uploads or delivery.current_stream
        self._reported_length = torch_private.reported_length(loader)
        self._left_at = 0.0
        self._scheduler = scheduler
        scheduler.progress.follow(self)

    def _next_from_loaded_state(self) -> Any:
        """Some programs make their one iterator first, and load a state afterwards."""
        if (loader := self._loader()) is None:
            raise PinlaneError(
                "This iterator's loader has loaded a state, and has since been deleted. Keep the "
                "loader, or call load_state_dict() before iter()."
            )
        self._reset(loader)
        return next(self)

    def _next_in_scope(self) -> Result | None:
        scheduler = self._scheduler
        before = own_streams_only.get()
        try:
            own_streams_only.set(before or self._own_streams_only)
            if not torch_private.profiler_enabled():
                return scheduler.next()
            name = f"enumerate(DataLoader)#{scheduler.executor.profiler_name}.__next__"
            return in_span(name, scheduler.next, True)
        finally:
            own_streams_only.set(before)

    def _warn_of_length(self, yielded: int) -> None:
        """Warn in torch's words, which programs filter on."""
        options = self._scheduler.options
        message = (
            f"Length of IterableDataset {options.fetch.dataset} was reported to be "
            f"{self._reported_length}(when accessing len(dataloader)), but {yielded} samples have "
            "been fetched. "
        )
        if options.num_workers:
            message += (
                "For multiprocessing data-loading, this could be caused by not properly "
                "configuring the IterableDataset replica at each worker. Please see "
                "https://pytorch.org/docs/stable/data.html#torch.utils.data.IterableDataset for "
                "examples."
            )
        warn(message)
