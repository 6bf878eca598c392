"""Which rows the GPU benchmark has, and how they share its time."""

import pkgutil
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from benchmarks.gpu import driver
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.table import Result, Row

MODELS = ("ResNet-50", "transformer")
CONTENDERS = ("torch", "pinlane", "pinlane, device=")
IMAGE_CONTENDERS = ("torch", "pinlane", "pinlane, fused", "pinlane, fused and cached")
DRIVER = "driver"  # the name of the process that runs the driver's rows
LONGEST_ROW_S = 90  # the first row of a process also imports torch and loads cuDNN
USUAL_ROW_S = 8


def in_training(function: str, *arguments: Any) -> Result:
    """Call a function of `training`. By name, so that only the row's process imports torch."""
    return pkgutil.resolve_name(f"benchmarks.gpu.training:{function}")(*arguments)


def driver_rows(gpu: type[driver.Gpu]) -> Iterator[Row]:
    def rows(subject: str, unit: str, measure: Any, variants: dict[str, dict]) -> Iterator[Row]:
        baseline = next(iter(variants))
        for variant, options in variants.items():
            yield Row(subject, variant, unit, partial(measure, gpu, **options), DRIVER, baseline)

    claims = {
        "by default": {"claims": ("copy", "device_fence")},
        'fence="current_stream"': {"claims": ("copy", "stream_fence")},
        "device=": {"claims": ("copy",)},
    }
    yield from rows("Prove that a slot can be lent", "ms", driver.proof_cost, claims)
    sources = {
        "from cuMemHostAlloc": {"source": "driver"},
        "from a registered slot": {"source": "slot"},
        "from pageable memory": {"source": "pageable"},
    }
    yield from rows("Copy to the device", "GB/s", driver.copy_speed, sources)
    fences = {
        "one stream, idle": {"whole_context": False, "busy": False},
        "whole context, idle": {"whole_context": True, "busy": False},
        "whole context, behind a long kernel": {"whole_context": True, "busy": True},
    }
    yield from rows("Record and query a fence", "µs", driver.fence_cost, fences)
    states = {"idle": {"busy": False}, "behind a long kernel": {"busy": True}}
    for subject, unregister in (("Register a slot", False), ("Unregister a slot", True)):
        yield from rows(
            subject, "ms", partial(driver.registration_cost, unregister=unregister), states
        )
    ways = {
        "cuMemHostAlloc": {"touching_threads": None},
        "mmap with huge pages, register": {"touching_threads": 0},
        "mmap with huge pages, touch on 8 threads, register": {"touching_threads": 8},
    }
    yield from rows("Pin a pool", "ms", driver.allocation_cost, ways)


def training_rows(worker_counts: tuple[int, ...], tiny: bool) -> Iterator[Row]:
    for graphs in (False, True):
        for model in MODELS:
            job = f"{model}, {'CUDA graphs' if graphs else 'eager'}"
            alone = partial(in_training, "without_loader", model, graphs, tiny)
            yield Row(job, "no loader", "steps/s", alone, job)
            for workers in worker_counts:
                for name in CONTENDERS:
                    measure = partial(
                        in_training, "with_loader", model, graphs, tiny, name, workers
                    )
                    yield Row(f"{job}, {workers} workers", name, "steps/s", measure, job, "torch")
            if model == "ResNet-50" and not graphs:
                workers = min(worker_counts)  # few, so that decoding sets the speed
                for name in IMAGE_CONTENDERS:
                    measure = partial(in_training, "with_jpegs", tiny, name, workers)
                    subject = f"{model} on JPEGs, {workers} workers"
                    yield Row(subject, name, "steps/s", measure, job, "torch")


def run(
    rows: list[Row], deadline: float, environments: Mapping[str, Mapping[str, str]]
) -> Iterator[tuple[Row, Result]]:
    """Yield each row with its result, until the monotonic clock reaches `deadline`.

    A row may overrun only by the time that the later rows can spare, so that a few rows that hang
    do not use up the whole budget.
    """
    runner = None
    process = None
    try:
        for position, row in enumerate(rows):
            if (left := deadline - time.monotonic()) <= 0:
                return
            spare = left - USUAL_ROW_S * sum(r.process != DRIVER for r in rows[position + 1 :])
            timeout = min(left, LONGEST_ROW_S, max(spare, 4 * USUAL_ROW_S))
            if row.process != process:
                if runner:
                    runner.close()
                runner = Runner(environments.get(row.process, {}))
                process = row.process
            result = runner.run(row.measure, timeout)
            if result.value is None:
                process = None  # the next row gets a new one
            yield row, result
    finally:
        if runner:
            runner.close()
