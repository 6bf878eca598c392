"""What is measured of an allocator, inside that contender's own process."""

import gc
import math
import os
import random
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import pinlane
from benchmarks import lockdev
from benchmarks.harness import MIB, Reading, locked_bytes

CHURN_BYTES = (4096, 48 * MIB)
REPLACEMENTS_PER_BLOCK = 64
# As PYTORCH_ALLOC_CONF: torch neither rounds a block above 1 MiB up, nor keeps it once it is free.
TUNED = "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:1"


def _install_torchs(contender: str) -> None:
    """Give torch's allocator a device, with its default settings ("stock") or "tuned"."""
    if contender == "tuned":
        torch._C._accelerator_setAllocatorSettings(TUNED)
    lockdev.install()


def _allocator(contender: str) -> Callable[[tuple[int, ...], torch.dtype], torch.Tensor]:
    if contender == "pinlane":
        return pinlane.empty
    _install_torchs(contender)
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, pin_memory=True)


def _require_locked(nbytes: int) -> None:
    if locked_bytes() < nbytes:
        raise RuntimeError(f"{nbytes} bytes should be pinned, but {locked_bytes()} are locked.")


def gpt2(contender: str) -> Reading:
    """Hold the 148 float32 weights of the smallest GPT-2."""
    empty = _allocator(contender)
    width = 768
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*linears, *(shape[1:] for shape in linears), *[(width,)] * 4]
    shapes = [(50257, width), (1024, width), *layer * 12, (width,), (width,)]
    weights = [empty(shape, torch.float32) for shape in shapes]
    asked = sum(weight.nbytes for weight in weights)
    _require_locked(asked)
    return {"locked_mib": locked_bytes() / MIB, "asked_mib": asked / MIB}


def churn(contender: str, count: int, seed: int) -> Reading:
    """Replace one of `count` live blocks at random, over and over. The second half is warm."""
    empty = _allocator(contender)
    rng = random.Random(seed)
    steps = REPLACEMENTS_PER_BLOCK * count
    blocks = [None] * count
    sizes = [0] * count
    locked_peak = live_peak = growths = 0
    times = []
    for step in range(-count, steps):
        place = step if step < 0 else rng.randrange(count)
        sizes[place] = round(math.exp(rng.uniform(*map(math.log, CHURN_BYTES))))
        began = time.perf_counter()
        blocks[place] = None
        freeing = time.perf_counter() - began
        before = locked_bytes()
        began = time.perf_counter()
        blocks[place] = empty((sizes[place],), torch.uint8)
        times.append(freeing + time.perf_counter() - began)
        locked = locked_bytes()
        growths += locked > before
        locked_peak = max(locked_peak, locked)
        live_peak = max(live_peak, sum(sizes))
        # In an allocation of torch's, the locked bytes grow exactly when it calls the driver.
        calls = pinlane.memory_stats().driver_allocations if contender == "pinlane" else growths
        if step == steps // 2 - 1:
            cold_calls = calls
    _require_locked(sum(sizes))
    if contender == "pinlane":  # its peak may fall inside a call, where the kernel is not asked
        locked_peak = max(locked_peak, pinlane.memory_stats().peak_reserved_bytes)
    return {
        "locked_mib": locked_peak / MIB,
        "asked_mib": live_peak / MIB,
        "calls_per_1000": 1000 * (calls - cold_calls) / (steps // 2),
        "replace_us": 1e6 * statistics.median(times[-steps // 2 :]),
        "mean_replace_us": 1e6 * statistics.fmean(times[-steps // 2 :]),
    }


def _median_seconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """Time each call, warm, in turns of half a millisecond, so that few are interrupted."""
    timers = [timeit.Timer(call, "gc.enable()", globals={"gc": gc}) for call in calls]
    number = math.ceil(0.0005 / min(timers[0].repeat(5, 1)))
    turns = []
    deadline = time.perf_counter() + seconds
    while len(turns) < 5 or time.perf_counter() < deadline:
        turns.append([timer.timeit(number) / number for timer in timers])
    return [statistics.median(column) for column in zip(*turns, strict=True)]


def _beside_torch(calls: list[Callable[[], object]], seconds: float) -> Reading:
    """Time a contender's call, which is the first, in turns with torch's, which is the last.

    A machine's speed drifts too much for a ratio of microseconds between two processes.
    """
    times = _median_seconds(calls, seconds)
    return {"us": 1e6 * times[0], "torch_us": 1e6 * times[-1]}


def pin(contender: str, nbytes: int, seconds: float) -> Reading:
    """Pin a tensor and drop the copy, in turns with a memcpy between two resident buffers."""
    if contender != "pinlane":
        _install_torchs(contender)
    pin_memory = pinlane.pin_memory if contender == "pinlane" else torch.Tensor.pin_memory
    tensor = torch.rand(nbytes // 4)
    source = tensor.numpy()
    target = torch.zeros_like(tensor).numpy()
    calls = [lambda: pin_memory(tensor), lambda: np.copyto(target, source)]
    pinning, copying = _median_seconds(calls, seconds)
    pinned = pin_memory(tensor)
    _require_locked(nbytes)
    if not torch.equal(pinned, tensor):
        raise RuntimeError("The pinned copy differs from its source.")
    return {"gb_per_s": nbytes / pinning / 1e9, "copy_gb_per_s": nbytes / copying / 1e9}


def cached_empty(contender: str, nbytes: int, seconds: float) -> Reading:
    """Take a block and release it, again and again, so that a cache can serve it."""
    _install_torchs(contender)
    shape = (nbytes // 4,)
    dtype = torch.float32
    calls = [lambda: torch.empty(shape, dtype=dtype, pin_memory=True)]
    if contender == "pinlane":
        calls.insert(0, lambda: pinlane.empty(shape, dtype))
    reading = _beside_torch(calls, seconds)
    held = [call() for call in calls]
    _require_locked(nbytes * len(held))
    return reading


def transfer(contender: str, kind: str, nbytes: int, seconds: float) -> Reading:
    """Copy one tensor on the fake device, and wait for it. Its copies are plain memcpy calls."""
    from tests.backends.rigs.lazydev import Lazydev

    if contender == "tuned":
        torch._C._accelerator_setAllocatorSettings(TUNED)
    Lazydev()
    os.environ["PINLANE_ACCELERATOR"] = "torch"
    device = torch.device("lazydev:0")
    stream = torch.accelerator.current_stream()
    source = torch.rand(nbytes // 4)
    pinned = source.pin_memory()
    moved = source.to(device)
    ours, stock = {
        "pinned": (lambda: pinlane.to_device(pinned), lambda: pinned.to(device, non_blocking=True)),
        "unpinned": (
            lambda: pinlane.to_device(source),
            lambda: source.pin_memory().to(device, non_blocking=True),
        ),
        "download": (lambda: pinlane.to_host(moved), lambda: moved.to("cpu", non_blocking=True)),
    }[kind]

    def finished(copy: Callable[[], torch.Tensor]) -> torch.Tensor:
        result = copy()
        stream.synchronize()
        return result

    copies = [ours, stock] if contender == "pinlane" else [stock]
    reading = _beside_torch([partial(finished, copy) for copy in copies], seconds)
    if not torch.equal(finished(copies[0]).cpu(), source):
        raise RuntimeError("The copy differs from its source.")
    return reading
