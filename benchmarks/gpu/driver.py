"""What the CUDA driver's calls cost, made through pinlane's own cuda backend."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import pinlane
from benchmarks.gpu.table import Result
from pinlane.accelerator.proofs import Claim, Proofs
from pinlane.system.mappings import PAGE_BYTES, Mapping, bytes_at, grow_file, shared_file

MIB = 2**20
ROUNDS = 5
FENCES = 200
KERNEL_CYCLES = 500_000_000  # a quarter of a second at 2 GHz


def call(function: Callable[..., tuple], *arguments: Any) -> Any:
    """Call a function of cuda-bindings, and return its one result, if any, or raise its error."""
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


class Gpu:
    """Device 0, with its context current and a side stream for the work that we time."""

    slot_bytes = 64 * MIB
    pool_bytes = 1024 * MIB

    def __init__(self) -> None:
        self.hooks = pinlane.current_accelerator()
        if self.hooks.name != "cuda":
            raise RuntimeError(
                f"This row needs the cuda backend, and {self.hooks.name} is in use. "
                "Run `pinlane doctor` to see why."
            )
        self.api = api = self.hooks.runtime
        call(api.cuCtxSetCurrent, call(api.cuDevicePrimaryCtxRetain, call(api.cuDeviceGet, 0)))
        self.stream = int(call(api.cuStreamCreate, int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def device_memory(self, nbytes: int) -> int:
        """The address of new device memory, which lives until the next call."""
        raise NotImplementedError

    def read_back(self) -> np.ndarray:
        """The content of that memory."""
        raise NotImplementedError

    def launch_long_kernel(self) -> None:
        """Keep the side stream busy for far longer than any call that we time."""
        raise NotImplementedError

    def copy(self, target: int, source: int, nbytes: int) -> None:
        call(self.api.cuMemcpyHtoDAsync, target, source, nbytes, self.stream)

    def synchronize(self) -> None:
        call(self.api.cuCtxSynchronize)

    @contextlib.contextmanager
    def long_kernel(self) -> Iterator[Callable[[], bool]]:
        """Launch a long kernel, and yield a function that says whether it is still running."""
        api = self.api
        event = call(api.cuEventCreate, int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.launch_long_kernel()
        call(api.cuEventRecord, event, self.stream)

        def is_running() -> bool:
            return api.cuEventQuery(event)[0] == api.CUresult.CUDA_ERROR_NOT_READY

        if not is_running():
            raise RuntimeError("The long kernel had ended before the timing began.")
        yield is_running
        self.synchronize()


class RealGpu(Gpu):
    """Takes its device memory and its kernel from torch."""

    def __init__(self) -> None:
        import torch  # not at the top: a CUDA build of torch cannot run on the stand-in driver

        self._torch = torch
        super().__init__()
        torch.cuda.init()

    def device_memory(self, nbytes: int) -> int:
        self._memory = self._torch.zeros(nbytes, dtype=self._torch.uint8, device="cuda")
        self.synchronize()
        return self._memory.data_ptr()

    def read_back(self) -> np.ndarray:
        return self._memory.cpu().numpy()

    def launch_long_kernel(self) -> None:
        cuda = self._torch.cuda
        with cuda.stream(cuda.ExternalStream(self.stream)):
            cuda._sleep(KERNEL_CYCLES)


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _slot(nbytes: int) -> Mapping:
    """A shared file, mapped as the loader maps its slots."""
    descriptor = shared_file()
    try:
        grow_file(descriptor, nbytes)
        return Mapping(nbytes, descriptor)
    finally:
        os.close(descriptor)


def copy_speed(make_gpu: type[Gpu], source: str) -> Result:
    """GB/s to the device from a "slot", from memory that the "driver" allocated, or "pageable"."""
    gpu = make_gpu()
    hooks = gpu.hooks
    nbytes = gpu.slot_bytes
    with contextlib.ExitStack() as cleanup:
        if source == "driver":
            address = hooks.allocate(nbytes)
            cleanup.callback(hooks.free, address, nbytes)
        else:
            mapping = _slot(nbytes) if source == "slot" else Mapping(nbytes)
            address = mapping.address
        if source == "slot":
            hooks.register(address, nbytes)
            cleanup.callback(hooks.unregister, address, nbytes)
        content = bytes_at(address, nbytes)
        content[:] = np.random.default_rng().integers(256, size=nbytes, dtype=np.uint8)
        target = gpu.device_memory(nbytes)

        def copy() -> None:
            gpu.copy(target, address, nbytes)
            gpu.synchronize()

        seconds = statistics.median(_seconds(copy) for _ in range(2 * ROUNDS))
        if not np.array_equal(gpu.read_back(), content):
            raise RuntimeError("The bytes on the device differ from those sent.")
    return Result(nbytes / seconds / 1e9, note=f"{nbytes // MIB} MiB")


def fence_cost(make_gpu: type[Gpu], whole_context: bool, busy: bool) -> Result:
    """Microseconds to record a fence and ask once whether it is done."""
    gpu = make_gpu()
    record = gpu.hooks.record_fence if whole_context else gpu.hooks.record_stream_fence

    def median_us() -> float:
        return 1e6 * statistics.median(_seconds(lambda: record().done()) for _ in range(FENCES))

    if not busy:
        return Result(median_us())
    with gpu.long_kernel() as is_running:
        if record().done() and is_running():
            raise RuntimeError("The fence passed while a kernel on a side stream was running.")
        cost = median_us()
        return Result(cost, note="did not wait" if is_running() else "the kernel ended meanwhile")


def proof_cost(make_gpu: type[Gpu], claims: tuple[Claim, ...]) -> Result:
    """Milliseconds to prove these claims from scratch, as before a process first lends a slot."""
    gpu = make_gpu()
    times = []
    for _ in range(ROUNDS):
        proofs = Proofs(gpu.hooks, claims)
        start = time.perf_counter()
        outcomes = proofs.run_all()
        times.append(time.perf_counter() - start)
        proofs.free_probe(0)
        for outcome in outcomes:
            if outcome.status != "passed":
                raise RuntimeError(outcome.explain())
    return Result(1e3 * statistics.median(times), note=f"the first took {1e3 * times[0]:.1f} ms")


def registration_cost(make_gpu: type[Gpu], unregister: bool, busy: bool) -> Result:
    """Milliseconds to register or unregister a slot, on an idle device or behind a long kernel."""
    gpu = make_gpu()
    times = []
    waits = []
    hooks = gpu.hooks
    for _ in range(ROUNDS):
        slot = _slot(gpu.slot_bytes)
        where = slot.address, slot.nbytes
        if unregister:
            hooks.register(*where)
        with gpu.long_kernel() if busy else contextlib.nullcontext(bool) as is_running:
            times.append(_seconds(hooks.unregister if unregister else hooks.register, *where))
            waits.append(not is_running())
        if not unregister:
            hooks.unregister(*where)
    note = f"{gpu.slot_bytes // MIB} MiB"
    if busy:
        note += f"; waited for the kernel in {sum(waits)} of {ROUNDS} rounds"
    return Result(1e3 * statistics.median(times), note=note)


def allocation_cost(make_gpu: type[Gpu], touching_threads: int | None) -> Result:
    """Milliseconds to get a large pinned pool: from the driver (None), or by mmap and registering.

    A private `Mapping` asks for huge pages. With 0 threads, the driver faults the pages in.
    """
    gpu = make_gpu()
    times = []
    hooks = gpu.hooks
    nbytes = gpu.pool_bytes
    for _ in range(3):
        start = time.perf_counter()
        if touching_threads is None:
            address = hooks.allocate(nbytes)
            release = hooks.free
        else:
            mapping = Mapping(nbytes)
            address = mapping.address
            release = hooks.unregister
            if touching_threads:
                pages = np.array_split(np.asarray(mapping)[::PAGE_BYTES], touching_threads)
                with ThreadPoolExecutor(touching_threads) as threads:
                    list(threads.map(lambda part: np.copyto(part, 0), pages))
            hooks.register(address, nbytes)
        times.append(time.perf_counter() - start)
        release(address, nbytes)
        mapping = None  # unmapped here, outside the next round's time
    note = f"{nbytes // MIB} MiB"
    if touching_threads is not None:
        note += f"; transparent huge pages: {_huge_page_setting()}"
    return Result(1e3 * statistics.median(times), note=note)


def _huge_page_setting() -> str:
    with contextlib.suppress(OSError), open("/sys/kernel/mm/transparent_hugepage/enabled") as file:
        return file.read().partition("[")[2].partition("]")[0]
    return "not available"
