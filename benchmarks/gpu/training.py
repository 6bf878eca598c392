"""Training steps of ResNet-50 and a small transformer, fed by each loader."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

import pinlane
from benchmarks.gpu.fake_cuda import FakeCuda
from benchmarks.gpu.table import Result

CLASSES = 1000  # and the size of the vocabulary
POOL = 61  # distinct samples in a dataset
SECONDS = 3.5  # of each timing
WARM_UP_SECONDS = 1.0


class Numbered(torch.utils.data.Dataset):
    """Random samples whose first and last values are their batch's number, modulo CLASSES."""

    def __init__(self, pool: np.ndarray, dtype: type, batch_size: int, per_token: bool) -> None:
        self.pool = pool
        self.dtype = dtype
        self.batch_size = batch_size
        self.per_token = per_token

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        sample = self.pool[index % POOL].astype(self.dtype)
        sample.flat[0] = sample.flat[-1] = index // self.batch_size % CLASSES
        target = torch.from_numpy(np.roll(sample, -1)) if self.per_token else index % CLASSES
        return torch.from_numpy(sample), target


@dataclasses.dataclass(frozen=True)
class Job:
    """A model and the data that it is trained on."""

    model: nn.Module
    dataset: Numbered


def resnet(tiny: bool) -> Job:
    import torchvision  # here, so that the other rows run without it

    batch_size, side = (2, 32) if tiny else (128, 224)
    pixels = np.random.default_rng(0).integers(256, size=(POOL, 3, side, side), dtype=np.uint8)
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    return Job(model, Numbered(pixels, np.float32, batch_size, per_token=False))


def transformer(tiny: bool) -> Job:
    """Its steps take a few milliseconds, so a loader's fixed costs show."""
    batch_size, length, width, depth = (2, 8, 16, 1) if tiny else (32, 512, 256, 4)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(CLASSES, width), *layers, nn.Linear(width, CLASSES))
    tokens = np.random.default_rng(0).integers(CLASSES, size=(POOL, length))
    return Job(model, Numbered(tokens, np.int64, batch_size, per_token=True))


MODELS: dict[str, Callable[[bool], Job]] = {"ResNet-50": resnet, "transformer": transformer}


class Trainer:
    """Runs SGD steps in bfloat16, eagerly or as one CUDA graph, and never waits for the device."""

    def __init__(self, model: str, graphs: bool, tiny: bool) -> None:
        self.tiny = tiny
        self.cuda: Any = FakeCuda() if tiny else torch.cuda
        self.device = torch.device("cpu") if tiny else torch.device("cuda", 0)
        job = MODELS[model](tiny)
        self.dataset = job.dataset
        self.model = job.model.to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)
        first = [self.dataset[index] for index in range(self.dataset.batch_size)]
        self.first_batch = [
            leaf.to(self.device) for leaf in torch.utils.data.default_collate(first)
        ]
        self.checks_targets = False  # in place of the inputs, where those are not numbered
        self._static = [leaf.clone() for leaf in self.first_batch]
        self._wrong = torch.zeros((), dtype=torch.int64, device=self.device)
        self._graph = self._capture() if graphs else None
        self.run(self.resident(), 3)  # loads the kernels
        self.step_seconds = self.run(self.resident(), 1 if tiny else 10)

    def _train(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self.optimizer.zero_grad(set_to_none=True)
        # A CPU may have to emulate bfloat16, which would make the rehearsal slow.
        with torch.autocast(self.device.type, torch.bfloat16, not self.tiny, cache_enabled=False):
            loss = nn.functional.cross_entropy(self.model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        self.optimizer.step()

    def _capture(self) -> Any:
        """Capture a whole step, after the warm-up on a side stream that torch asks for."""
        cuda = self.cuda
        side = cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            for _ in range(3):
                self._train(*self._static)
        cuda.current_stream().wait_stream(side)
        self.optimizer.zero_grad(set_to_none=True)
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            self._train(*self._static)
        return graph

    def _step(self, number: int, batch: list[torch.Tensor]) -> None:
        if self._graph is None:
            inputs, targets = (leaf.to(self.device, non_blocking=True) for leaf in batch)
            self._train(inputs, targets)
        else:
            for static, leaf in zip(self._static, batch, strict=True):
                static.copy_(leaf, non_blocking=True)
            self._graph.replay()
            inputs, targets = self._static
        rows = targets[None] if self.checks_targets else inputs.flatten(1)
        self._wrong += (rows[:, :: rows.shape[1] - 1] != number % CLASSES).sum()

    def resident(self) -> Iterator[tuple[int, Any]]:
        """One batch that is on the device already, again and again, with its number."""
        return itertools.repeat((0, self.first_batch))

    def run(
        self, numbered: Iterator[tuple[int, Any]], steps: int, limit: float = math.inf
    ) -> float:
        """Train for `steps` steps or `limit` seconds, and return the seconds that a step took."""
        start = time.perf_counter()
        taken = 0
        while not taken or (taken < steps and time.perf_counter() - start < limit):
            self._step(*next(numbered))
            taken += 1
        self.cuda.synchronize()
        seconds = time.perf_counter() - start
        if wrong := self._wrong.item():
            raise RuntimeError(f"{wrong} values on the device belonged to another batch.")
        return seconds / taken

    def steps_in(self, seconds: float) -> int:
        """Time alone cannot end a run: with graphs, the CPU queues many seconds of work at once."""
        return 2 if self.tiny else math.ceil(seconds / self.step_seconds)


_trainer = functools.lru_cache(maxsize=1)(Trainer)  # every loader feeds the same model and graph


@contextlib.contextmanager
def _loader(contender: str, trainer: Trainer, workers: int, dataset: Any) -> Iterator[Any]:
    options = {
        "batch_size": dataset.batch_size,
        "num_workers": workers,
        "pin_memory": True,
        "multiprocessing_context": "fork",
    }
    if contender == "torch":
        yield torch.utils.data.DataLoader(dataset, **options)
    else:
        options |= {
            "pinlane": {},
            "pinlane, device=": {"device": trainer.device},
            "pinlane, fused": {"fuse_transforms": True},
            "pinlane, fused and cached": {"fuse_transforms": True, "cache": "1GiB"},
        }[contender]
        with pinlane.DataLoader(dataset, **options) as loader:
            yield loader


def _start_row(model: str, graphs: bool, tiny: bool) -> Trainer:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if tiny:
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
    trainer = _trainer(model, graphs, tiny)
    trainer.checks_targets = False
    gc.collect()
    pinlane.empty_cache()
    if not tiny:
        torch._C._host_emptyCache()  # or a row would inherit an earlier one's pinned pool
    trainer.cuda.empty_cache()
    trainer.cuda.reset_peak_memory_stats()
    return trainer


def _result(trainer: Trainer, step_seconds: float, note: str = "") -> Result:
    # Reserved, not allocated: a dropped batch that waits for compute is no longer "allocated".
    return Result(1 / step_seconds, trainer.cuda.max_memory_reserved() / 2**20, note)


def without_loader(model: str, graphs: bool, tiny: bool) -> Result:
    """Steps per second on a batch that stays on the device: the most that any loader can reach."""
    trainer = _start_row(model, graphs, tiny)
    seconds = trainer.run(trainer.resident(), trainer.steps_in(SECONDS))
    return _result(trainer, seconds, f"batches of {trainer.dataset.batch_size}")


def with_loader(model: str, graphs: bool, tiny: bool, contender: str, workers: int) -> Result:
    """Steps per second with this loader, and for pinlane's, where its time went."""
    trainer = _start_row(model, graphs, tiny)
    return _fed(trainer, contender, workers, trainer.dataset)


def with_jpegs(tiny: bool, contender: str, workers: int) -> Result:
    """The same for ResNet-50 on JPEGs, with torchvision's transforms for ImageNet."""
    from benchmarks.gpu.jpegs import Jpegs  # here, so that the other rows run without torchvision

    trainer = _start_row("ResNet-50", False, tiny)
    trainer.checks_targets = True
    side = trainer.dataset.pool.shape[-1]
    dataset = Jpegs(2 if tiny else 512, side, trainer.dataset.batch_size, CLASSES)
    return _fed(trainer, contender, workers, dataset)


def _fed(trainer: Trainer, contender: str, workers: int, dataset: Any) -> Result:
    with _loader(contender, trainer, workers, dataset) as loader:
        numbered = enumerate(loader)
        # The warm-up outlasts the prefetch queue, so that every slot is pinned before the timing.
        trainer.run(numbered, 1 if trainer.tiny else 2 * workers + 4)
        trainer.run(numbered, trainer.steps_in(WARM_UP_SECONDS), WARM_UP_SECONDS)
        before = None if contender == "torch" else loader.stats()
        seconds = trainer.run(numbered, trainer.steps_in(SECONDS), SECONDS)
        return _result(trainer, seconds, "" if before is None else _waits(before, loader.stats()))


def _waits(before: pinlane.LoaderStats, after: pinlane.LoaderStats) -> str:
    steps = after.batches - before.batches
    data_ms = 1e3 * (after.wait_seconds - before.wait_seconds) / steps
    device_ms = 1e3 * (after.device_wait_seconds - before.device_wait_seconds) / steps
    hits = after.cache_hits - before.cache_hits
    savings = [after.fused, hits and f"{hits / steps:.0f} cache hits a batch"]
    return "".join(f"{saving.rstrip('.')}; " for saving in savings if saving) + (
        f"a step waits {data_ms:.2f} ms for data and {device_ms:.2f} ms for the device; "
        f"{after.unpinned_batches} batches unpinned; {after.route}"
    )


def machine(tiny: bool) -> Result:
    """A result whose note names the hardware and the versions. Its value is the number of GPUs."""
    if not tiny and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds no GPU. `pinlane doctor` says why.")
    parts = [
        "REHEARSAL without a GPU: the figures mean nothing" if tiny else pinlane.device_info().name,
        f"{pinlane.current_accelerator().name} backend",
        f"{len(os.sched_getaffinity(0))} cores",
        f"Linux {platform.release()}",
        f"Python {platform.python_version()}",
        f"torch {torch.__version__}",
    ]
    return Result(torch.cuda.device_count(), note=", ".join(map(str, parts)))
