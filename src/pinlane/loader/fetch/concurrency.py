"""Many samples in flight in one process: on threads, or as tasks of an event loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import Any, cast

import torch

from pinlane.cache.scope import serving
from pinlane.errors import PinlaneError
from pinlane.loader.collate.errors import short
from pinlane.loader.fetch import event_loop, threads
from pinlane.loader.fetch.fusion import fusion_scope
from pinlane.loader.fetch.lanes import Lane, Lanes
from pinlane.loader.fetch.samples import Fetched, SampleReader
from pinlane.loader.sampling.seeds import Seeds, current_seed
from pinlane.system.warn import warn

_PLANNING_SECONDS = 5.0


class Reading:
    """Consecutive samples that are being fetched."""

    def __init__(self, calls: list[Any], seeds: Seeds) -> None:
        self.calls = calls
        """The indices of each call of the dataset: one, or all for `__getitems__`."""
        self.seeds = seeds
        self.parts: list[Fetched | BaseException | None] = [None] * len(calls)
        self.left = len(calls)
        self.lanes: Lanes | None = None

    def result(self) -> Fetched:
        """Take the samples, once none is left. Raises the error of the first that failed."""
        parts = self.parts
        self.parts = []
        if self.lanes is not None:
            self.lanes.check()  # first, since what it finds may have caused an error
        for part in parts:
            if isinstance(part, BaseException):
                raise part
        return Fetched.join(parts)  # type: ignore[arg-type]


class ConcurrentReader:
    """Runs up to `limit` calls of the dataset at once, oldest first, across batches."""

    def __init__(self, reader: SampleReader, limit: int, wake: Callable[[], object]) -> None:
        """`wake` is called, on any thread, when a reading is done."""
        self._reader = reader
        self._limit = limit
        self._wake = wake
        self._awaits = reader.is_async and not reader.whole_batches
        self._lanes: Lanes | None = None
        self._key = 0
        self._unfinished = 0
        self._lock = threading.Lock()
        self._calls: SimpleQueue[tuple[Reading, int] | None] = SimpleQueue()
        self._threads = 0
        self._semaphore = asyncio.Semaphore(limit)
        self._loop: event_loop.Loop | None = None
        self._loop_cpu: float | None = None
        self._running: dict[tuple[Reading, int], Any] = {}  # to a thread's id, or a coroutine

    def start(self, indices: Any, seeds: Seeds) -> Reading:
        """Queue these indices behind all earlier ones."""
        whole = self._reader.whole_batches
        reading = Reading([indices] if whole else [[index] for index in indices], seeds)
        lanes = self._lanes
        if lanes is None or not (seeds.key == self._key or lanes.outlast_an_epoch()):
            lanes = Lanes(self._reader, self._awaits)
        reading.lanes = lanes
        if self._awaits:
            self._loop = self._loop or event_loop.current()
        else:
            self._start_threads(self._unfinished + reading.left)
        with self._lock:
            self._unfinished += reading.left
        calls = [] if self._loop else [(reading, call) for call in range(reading.left)]
        if self._loop is not None:
            self._loop.start(self._run_tasks(reading))
        if lanes is not self._lanes and reading.calls:
            self._lanes, self._key = lanes, seeds.key  # one step, for Ctrl-C
            if calls:
                self._calls.put(calls.pop(0))  # so that this is the sample that may go first
            # The caller must not edit the dataset while the first fetch is looking through it.
            lanes.is_planned.wait(_PLANNING_SECONDS)
        for queued in calls:
            self._calls.put(queued)
        return reading

    def _start_threads(self, wanted: int) -> None:
        while self._threads < min(self._limit, wanted):
            # A new thread would lose what `worker_init_fn` set, such as NumPy's error state.
            serve = functools.partial(
                contextvars.copy_context().run, self._serve, torch.is_grad_enabled()
            )
            try:
                threads.start("pinlane-fetch", serve, self.close)
            except RuntimeError as error:
                problem = (
                    f"concurrency={self._limit} got {self._threads} of its threads. "
                    f"{threads.NONE_LEFT} Raise that limit, or lower concurrency or num_workers."
                )
                if not self._threads:
                    raise PinlaneError(problem) from error
                self._limit = self._threads
                warn(problem, RuntimeWarning)
            else:
                self._threads += 1

    def close(self) -> None:
        """Let each thread end after its current call. Safe in a finalizer."""
        self._limit = 0
        self._calls.put(None)

    def explain_timeout(self) -> str:
        """Which call has been running for the longest, and where it is stuck."""
        blocked = self._loop.retire_if_blocked() if self._loop else ""
        if blocked:
            blocked = f"\nA call that does not await blocks the event loop:\n{blocked}"
        return self._describe_oldest() + blocked

    def _describe_oldest(self) -> str:
        for (reading, call), runner in list(self._running.items()):
            frames = []
            if frame := sys._current_frames().get(runner):
                frames = traceback.format_stack(frame)
            while frame := getattr(runner, "cr_frame", None):
                frames += traceback.format_stack(frame, limit=1)
                runner = runner.cr_await
            indices = reading.calls[call]
            what = f"indices {short(indices)}" if len(indices) > 1 else f"index {short(indices[0])}"
            return f"The oldest fetch is of the dataset's {what}. Its stack:\n{''.join(frames)}"
        return "No fetch is running."

    def _serve(self, grad_enabled: bool) -> None:
        torch.set_grad_enabled(grad_enabled)
        own: dict[Lanes, Lane] = {}
        while (queued := self._calls.get()) is not None and self._limit:
            threads.begin_work()
            self._run(*queued, own)
            threads.end_work()
        self._calls.put(None)  # for the next thread

    def _run(self, reading: Reading, call: int, own: dict[Lanes, Lane]) -> None:
        self._running[reading, call] = threading.get_ident()
        try:
            reading.parts[call] = self._read(reading, call, own)
        except BaseException as error:
            reading.parts[call] = error
        self._finish(reading, call)

    def _read(self, reading: Reading, call: int, own: dict[Lanes, Lane]) -> Fetched:
        """`own` holds this thread's lane: some connections work only on their own thread."""
        lanes = cast(Lanes, reading.lanes)
        seeds = reading.seeds.from_place(call)
        if (lane := own.get(lanes)) is not None:
            return lane.finish(lane.reader.read(reading.calls[call], seeds), len(reading.calls))
        own.clear()
        lane = lanes.new(seeds)
        fetched = None
        try:
            fetched = lane.reader.read(reading.calls[call], seeds)
            return lane.finish(fetched, len(reading.calls))
        finally:
            if lanes.is_kept(lane, succeeded=fetched is not None and not fetched.failures):
                own[lanes] = lane

    async def _run_tasks(self, reading: Reading) -> None:
        await asyncio.gather(*(self._run_task(reading, call) for call in range(reading.left)))

    async def _run_task(self, reading: Reading, call: int) -> None:
        async with self._semaphore:
            if self._limit:
                lanes = cast(Lanes, reading.lanes)
                try:
                    lane = lanes.idle.pop() if lanes.idle else lanes.new(reading.seeds)
                    fetched = await self._await_sample(lane.reader, reading, call)
                    reading.parts[call] = lane.finish(fetched, len(reading.calls))
                    lanes.idle.append(lane)
                except BaseException as error:  # a SystemExit would be lost
                    reading.parts[call] = error
        self._finish(reading, call)

    async def _await_sample(self, reader: SampleReader, reading: Reading, call: int) -> Fetched:
        fetched = Fetched()
        (index,) = reading.calls[call]
        began = perf_counter()
        if self._loop_cpu is None:
            self._loop_cpu = thread_time()
        current_seed.set(functools.partial(reading.seeds.of, call))
        try:
            reader.before_task(reading.seeds.from_place(call), index)
            with serving(reader.cache), fusion_scope(reader.fused):
                sample = self._running[reading, call] = reader.dataset[index]
                fetched.samples.append(await _outcome(sample))
        except Exception as error:
            if not reader.failed(error, index, 0, fetched):
                raise
        fetched.seconds = fetched.slowest = perf_counter() - began
        # Tasks share a thread, so each is charged what that has used since the last one ended.
        before = self._loop_cpu
        self._loop_cpu = thread_time()
        fetched.cpu_seconds = self._loop_cpu - before
        return fetched

    def _finish(self, reading: Reading, call: int) -> None:
        self._running.pop((reading, call), None)
        with self._lock:
            self._unfinished -= 1
            reading.left -= 1
            is_done = not reading.left
        if is_done:
            self._wake()


async def _outcome(sample: Any) -> Any:
    """We never cancel a fetch, so a cancellation comes from the dataset and is an error of its."""
    try:
        return await sample if inspect.isawaitable(sample) else sample
    except asyncio.CancelledError as error:
        raise concurrent.futures.CancelledError(*error.args) from error


def warn_of_global_draws() -> None:
    """Tell a user who asked for repeatable batches that concurrent fetches make them vary."""
    warn(
        "The dataset draws from a global random generator while concurrency is above 1. Its "
        "fetches share that generator, so the draws differ from run to run. To repeat them, use "
        "a generator of the sample's own, such as np.random.default_rng(pinlane.sample_seed())."
    )
