"""A long run with random sizes, kept batches, early breaks and killed workers.

Checks the content of every batch, and fails unless memory, descriptors and threads end flat.
"""

import os
import random
import signal
import time
import warnings
from collections import deque

import click
import numpy as np
import psutil
import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import pinlane
from pinlane.system.sizes import MIB, format_size

BATCH_SIZE = 4
EPOCH_BATCHES = 5000
MAX_KEPT = 40
CHECKPOINTS = 10
WARM_UP = 3  # checkpoints: descriptors rise until every worker has been given every slot


def length(first: int) -> int:
    """Mostly small, now and then a hundred times larger; some too small to be lent."""
    draw = first * 2654435761 % 1000
    return 300_000 if draw < 3 else 16 if draw < 100 else 1000 + 9 * draw


def content(index: int, items: int) -> np.ndarray:
    return np.arange(index, index + items, dtype=np.int32)


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return BATCH_SIZE * EPOCH_BATCHES

    def __getitem__(self, index: int) -> dict:
        data = torch.from_numpy(content(index, length(index // BATCH_SIZE)))
        return {"data": data, "index": index, "name": str(index)}


class Blocks(torch.utils.data.Sampler):
    """Shuffles whole batches, whose samples have one size."""

    order: list[int]

    def __iter__(self):
        return ([block * BATCH_SIZE + n for n in range(BATCH_SIZE)] for block in self.order)


def check(batch: dict, block: int) -> None:
    indices = list(range(block * BATCH_SIZE, (block + 1) * BATCH_SIZE))
    expected = content(0, length(block)) + np.array(indices, np.int32)[:, None]
    if not (
        batch["index"].tolist() == indices
        and batch["name"] == list(map(str, indices))
        and np.array_equal(batch["data"].numpy(), expected)
    ):
        raise click.ClickException(f"Batch {block} has the wrong content.")


def usage() -> dict[str, int]:
    me = psutil.Process()
    family = [me, *me.children()]
    return {
        "trainer's heap": me.memory_info().rss - me.memory_info().shared,
        "pinned": pinlane.memory_stats().reserved_bytes,
        "workers' heaps": sum(p.memory_info().rss - p.memory_info().shared for p in family[1:]),
        "descriptors": sum(process.num_fds() for process in family),
        "threads": sum(process.num_threads() for process in family),
        "processes": len(family),
    }


class Soak:
    def __init__(self, seed: int, kill_every: int) -> None:
        self.random = random.Random(seed)
        self.kill_every = kill_every
        self.sampler = Blocks()
        self.batches = self.breaks = self.kills = 0
        self.kept: deque[tuple[dict, int]] = deque()
        options = {"num_workers": 2, "pin_memory": True, "max_worker_restarts": 1 << 30}
        self.loaders = [
            pinlane.DataLoader(
                Samples(), batch_sampler=self.sampler, persistent_workers=keep, **options
            )
            for keep in (True, False)
        ]

    def epoch(self, at_most: int) -> None:
        draw, loader = self.random.random, self.random.choice(self.loaders)
        self.sampler.order = self.random.sample(range(EPOCH_BATCHES), EPOCH_BATCHES)
        stop = min(at_most, self.random.randrange(1, 2 * EPOCH_BATCHES) if draw() < 0.7 else 3)
        seen = 0
        for batch in loader:
            block = self.sampler.order[seen]
            check(batch, block)
            seen += 1
            if draw() < 0.02:
                self.kept.append((batch, block))
            while len(self.kept) > MAX_KEPT or (self.kept and draw() < 0.01):
                check(*self.kept.popleft())
            if draw() * self.kill_every < 1 and seen < stop - 10:
                os.kill(self.random.choice(loader.stats().workers).pid, signal.SIGKILL)
                self.kills += 1
            if seen == stop:
                self.breaks += 1
                break
        if seen != min(stop, EPOCH_BATCHES):
            raise click.ClickException(f"An epoch ended after {seen} batches.")
        self.batches += seen

    def at_rest(self) -> dict[str, int]:
        """What is in use with no batch kept. Caches stay: a cache that only grows is a leak."""
        while self.kept:
            check(*self.kept.popleft())
        self.sampler.order = [1] * 1000
        for loader in reversed(self.loaders):
            for batch in loader:
                check(batch, 1)
        return usage()


SLACK = {
    "trainer's heap": 16 * MIB,
    "pinned": 8 * MIB,
    "workers' heaps": 48 * MIB,
    "descriptors": 4,
}


@click.command(help=__doc__)
@click.option("--batches", default=1_000_000, type=click.IntRange(CHECKPOINTS), show_default=True)
@click.option("--kill-every", default=5000, show_default=True, help="Batches, on average.")
@click.option("--seed", default=0)
def main(batches: int, kill_every: int, seed: int) -> None:
    warnings.filterwarnings("ignore", r"Restart \d+ of")
    soak, readings, began = Soak(seed, kill_every), [], time.monotonic()
    with Progress(transient=True, auto_refresh=False) as bar:
        task = bar.add_task("soak", total=batches)
        for checkpoint in range(1, CHECKPOINTS + 1):
            goal = batches * checkpoint // CHECKPOINTS
            while soak.batches < goal:
                soak.epoch(goal - soak.batches)
                bar.update(task, completed=soak.batches, refresh=True)
            readings.append((soak.batches, soak.at_rest()))
    table = Table("batches", *readings[0][1])
    for count, reading in readings:
        cells = [format_size(v) if SLACK.get(k, 0) >= MIB else str(v) for k, v in reading.items()]
        table.add_row(f"{count:,}", *cells)
    Console(width=100).print(table)
    restarts = sum(loader.stats().restarts for loader in soak.loaders)
    unpinned = sum(loader.stats().unpinned_batches for loader in soak.loaders)
    click.echo(
        f"{soak.batches:,} batches checked in {time.monotonic() - began:.0f} s: "
        f"{soak.breaks} early breaks, {soak.kills} kills, {restarts} restarts, "
        f"{unpinned} batches not pinned."
    )
    last = readings[-1][1]
    warm = {name: max(reading[name] for _, reading in readings[:WARM_UP]) for name in last}
    if grown := [name for name in last if last[name] > warm[name] + SLACK.get(name, 0)]:
        raise click.ClickException(f"Not flat: {', '.join(grown)}.")
    click.echo("Memory, descriptors and threads are flat.")


if __name__ == "__main__":
    main()
