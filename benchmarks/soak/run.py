"""A long run of every mode, with random sizes, kept batches, early breaks and killed workers.

Checks the content of every batch, and fails unless memory, descriptors and threads end flat.
"""

import contextlib
import gc
import math
import random
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator

import click
import psutil
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import pinlane
from benchmarks import report
from benchmarks.soak.modes import (
    EPOCH_BATCHES,
    EPOCHS,
    LARGEST_BLOCK,
    MODES,
    Blocks,
    Expected,
    make_loader,
)
from pinlane.system.sizes import MIB, format_size

MAX_KEPT = 40
CHECKPOINTS = 5  # of each mode
WARM_UP = 2  # checkpoints
SETTLING_EPOCHS = 30
MOST_IN_FLIGHT = 32  # the deepest window of five workers, this batch and the last
MOST_PINNED = 2 * (MAX_KEPT + MOST_IN_FLIGHT) * 6 * MIB  # two loaders' slots of the largest size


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
    """Two loaders of one mode, with and without persistent workers, and what they went through."""

    def __init__(self, mode: str, seed: int, kill_every: int) -> None:
        self.mode = mode
        self.kill_every = kill_every
        self.random = random.Random(f"{mode} {seed}")
        self.sampler = Blocks()
        self.descriptors_before = usage()["descriptors"]
        self.counts = Counter(batches=0, breaks=0, kills=0)
        self.kept: deque[tuple[Expected, dict]] = deque()
        self.loaders = [make_loader(MODES[mode], self.sampler, keep) for keep in (True, False)]

    def _checked(self, loader: pinlane.DataLoader, order: list[int]) -> Iterator[tuple]:
        self.sampler.order = order
        epoch = self.random.randrange(EPOCHS)
        loader.set_epoch(epoch)
        for position, batch in enumerate(loader):
            expected = Expected(self.mode, epoch, position, order[position])
            expected.check(batch)
            yield expected, batch

    def _kill_a_worker(self, loader: pinlane.DataLoader) -> None:
        if workers := loader.stats().workers:
            with contextlib.suppress(psutil.NoSuchProcess):  # "auto" may have just given it back
                worker = psutil.Process(self.random.choice(workers).pid)
                if worker.ppid() == psutil.Process().pid:
                    worker.kill()
                    self.counts["kills"] += 1

    def epoch(self, at_most: int) -> None:
        """Go through at most that many batches, of an epoch that may be shorter or longer."""
        draw = self.random.random
        loader = self.random.choice(self.loaders)
        length = min(EPOCH_BATCHES, at_most + 10 * self.random.randrange(2))
        stop = min(at_most, self.random.randrange(1, 2 * length) if draw() < 0.7 else 3)
        seen = 0
        for delivered in self._checked(loader, self.random.sample(range(EPOCH_BATCHES), length)):
            seen += 1
            if draw() < 0.02:
                self.kept.append(delivered)
            while len(self.kept) > MAX_KEPT or (self.kept and draw() < 0.01):
                Expected.check(*self.kept.popleft())
            if draw() * self.kill_every < 1 and seen < min(stop, length) - 10:
                self._kill_a_worker(loader)
            if seen == stop < length:
                self.counts["breaks"] += 1
                break
        if seen != min(stop, length):
            raise click.ClickException(f"In {self.mode}, an epoch ended after {seen} batches.")
        self.counts["batches"] += seen

    def at_rest(self) -> dict[str, int]:
        """What is in use with no batch kept, once the cache has been checked and emptied.

        A loader caches as many slots as it has ever needed at once. Here that number is random,
        so the cache is held against the most that could be needed, not against earlier readings.
        """
        while self.kept:
            Expected.check(*self.kept.popleft())
        if (cached := pinlane.memory_stats().reserved_bytes) > MOST_PINNED:
            raise click.ClickException(f"In {self.mode}, {format_size(cached)} stay pinned.")
        self._short_epochs(1)  # takes back the slots of batches that a `break` left behind
        pinlane.empty_cache()
        self._short_epochs(SETTLING_EPOCHS)  # workers hear of retired slots with their next batch
        # The number of workers, or of slots that wrong guesses are using, is not meant to be flat.
        if self.mode in ("auto", "next-epoch"):
            self.loaders[0].close()
        for thread in threading.enumerate():  # without workers, they end soon after their epoch
            if thread.name == "pinlane-fetch":
                thread.join(5)
        return usage()

    def _short_epochs(self, count: int) -> None:
        for _ in range(count):
            deque(self._checked(self.loaders[0], [LARGEST_BLOCK] * 2), maxlen=0)

    def slack(self) -> dict[str, int]:
        """How far each figure may end above its warm-up, in this mode."""
        options = MODES[self.mode].options
        slack = dict(SLACK)
        if not options["num_workers"]:  # the trainer does the workers' job
            slack["trainer's heap"] = SLACK["workers' heaps"]
        return slack

    def close(self) -> None:
        """Raise unless closing the loaders leaves no pinned memory, no worker and no open file."""
        for loader in self.loaders:
            loader.close()
        gc.collect()
        pinlane.empty_cache()
        left = usage()
        files = self.descriptors_before + SLACK["descriptors"]
        if left["pinned"] or left["processes"] > 1 or left["descriptors"] > files:
            raise click.ClickException(f"In {self.mode}, closing left something behind: {left}")

    def totals(self) -> dict[str, int]:
        stats = [loader.stats() for loader in self.loaders]
        return {
            **self.counts,
            "restarts": sum(each.restarts for each in stats),
            "skipped samples": sum(len(each.skipped) for each in stats),
            "batches not pinned": sum(each.unpinned_batches for each in stats),
        }


SLACK = {
    "trainer's heap": 16 * MIB,
    "pinned": 8 * MIB,
    "workers' heaps": 48 * MIB,
    "descriptors": 4,
}


def grown(readings: list[dict[str, int]], slack: dict[str, int] = SLACK) -> list[str]:
    """What ends higher than it ever was during the warm-up."""
    last = readings[-1]
    warm = {name: max(reading[name] for reading in readings[:WARM_UP]) for name in last}
    return [name for name in last if last[name] > warm[name] + slack.get(name, 0)]


def _cells(reading: dict[str, int]) -> list[str]:
    return [format_size(v) if SLACK.get(k, 0) >= MIB else str(v) for k, v in reading.items()]


@click.command(help=__doc__)
@click.option("--batches", default=180_000, type=click.IntRange(CHECKPOINTS), show_default=True)
@click.option("--kill-every", default=1000, show_default=True, help="Batches, on average.")
@click.option("--seed", default=0)
@report.choose("-m", "--mode", "modes", among=MODES)
def main(batches: int, kill_every: int, seed: int, modes: tuple[str, ...]) -> None:
    for expected in (r"Restart \d+ of", "The DataLoader left index", "This DataLoader will create"):
        warnings.filterwarnings("ignore", expected)
    growth = Table("mode", "batches", *usage())
    totals = {}
    failures = []
    began = time.monotonic()
    with Progress(transient=True, auto_refresh=False) as bar:
        for mode in modes:
            soak = Soak(mode, seed, kill_every)
            readings = []
            task = bar.add_task(mode, total=batches / len(modes))
            for checkpoint in range(1, CHECKPOINTS + 1):
                goal = math.ceil(batches * checkpoint / CHECKPOINTS / len(modes))
                while soak.counts["batches"] < goal:
                    soak.epoch(goal - soak.counts["batches"])
                    bar.update(task, completed=soak.counts["batches"], refresh=True)
                readings.append(soak.at_rest())
                cells = _cells(readings[-1])
                growth.add_row(mode, f"{goal:,}", *cells, end_section=checkpoint == CHECKPOINTS)
            failures += [f"{name} in {mode}" for name in grown(readings, soak.slack())]
            totals[mode] = soak.totals()
            soak.close()
    events = Table("mode", *totals[mode])
    for mode, counts in totals.items():
        events.add_row(mode, *(f"{count:,}" for count in counts.values()))
    Console(width=120).print(growth, events)
    done = sum(counts["batches"] for counts in totals.values())
    click.echo(f"{done:,} batches checked in {time.monotonic() - began:.0f} s.")
    if failures:
        raise click.ClickException(f"Not flat: {', '.join(failures)}.")
    click.echo("Memory, descriptors and threads are flat.")
