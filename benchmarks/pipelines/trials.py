"""What is measured of a real pipeline, inside that contender's own process."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import RandomSampler, default_collate

from benchmarks import contenders, trials
from benchmarks.harness import Reading
from benchmarks.pipelines.workloads import MEAN, PIPELINES, SIDE, STD, Pipeline
from benchmarks.workloads import build
from pinlane.cli.bench.measure import digest, time_batches

FINGERPRINTED = 7  # the batch that is compared: by then some memory has been reused


@contextlib.contextmanager
def _loader(contender: str, pipeline: Pipeline, workers: int) -> contenders.Batches:
    loader_class = contenders.drop_in(contender)
    dataset = pipeline.dataset
    torch.manual_seed(0)
    yield iter(
        loader_class(
            dataset,
            pipeline.batch_size,
            sampler=None if pipeline.iterable else RandomSampler(dataset, num_samples=10**9),
            num_workers=workers,
            collate_fn=pipeline.collate_fn,
            pin_memory=True,
        )
    )


@contextlib.contextmanager
def dali_batches(pipeline: Pipeline, workers: int) -> contenders.Batches:
    """The steps of `imagefolder` in DALI's own CPU operators, which decode only the crop."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import feed_ndarray

    contenders.prepare_peer()

    @pipeline_def(batch_size=pipeline.batch_size, num_threads=workers, device_id=None)
    def steps() -> Any:
        jpegs, labels = fn.readers.file(file_root=str(pipeline.dataset.root), random_shuffle=True)
        crops = fn.decoders.image_random_crop(jpegs, device="cpu", random_area=[0.08, 1.0])
        images = fn.crop_mirror_normalize(
            fn.resize(crops, size=[SIDE, SIDE]),
            dtype=types.FLOAT,
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(),
        )
        return images, fn.cast(labels, dtype=types.INT64)

    def pinned(output: Any, dtype: torch.dtype) -> torch.Tensor:
        tensor = output.as_tensor()
        return feed_ndarray(tensor, torch.empty(tensor.shape(), dtype=dtype, pin_memory=True))

    built = steps()
    built.build()
    yield (list(map(pinned, built.run(), (torch.float32, torch.int64))) for _ in itertools.count())


def speed(contender: str, name: str, root: Path, workers: int, seconds: float) -> Reading:
    """Batches per second, and a fingerprint by which torch's and pinlane's can be compared."""
    pipeline = build(functools.partial(PIPELINES[name], root))
    reading = {}
    if drop_in := contender in ("pinlane", "stock"):
        setup = _loader(contender, pipeline, workers)
    else:
        setup = (contenders.CONTENDERS | {"dali": dali_batches})[contender](pipeline, workers)
    with setup as batches:
        if drop_in:
            batch = next(itertools.islice(batches, FINGERPRINTED, None))
            reading["fingerprint"] = int(digest(batch)[:12], 16)
            del batch
        timed = time_batches(batches, seconds, workers)
        trials.require_pinned(next(batches))
    return {"batches_per_s": timed.batches_per_s, "cpu_ms": timed.cpu_ms, **reading}


def _own_work(pipeline: Pipeline) -> Iterator[None]:
    """Run the user's code for one batch after another. Default collation is the loader's work."""
    if pipeline.iterable:
        samples = iter(pipeline.dataset)
    else:
        samples = (pipeline.dataset[pipeline.index(number)] for number in itertools.count())
    while True:
        batch = itertools.islice(samples, pipeline.batch_size)
        if pipeline.collate_fn is default_collate:
            for _ in batch:
                pass
        else:
            pipeline.collate_fn(list(batch))
        yield


def limit(name: str, root: Path, workers: int, seconds: float) -> Reading:
    """The rate at which the workers could run the user's own code if they did nothing else."""
    return trials.rate_on_all(_own_work(PIPELINES[name](root)), workers, seconds)
