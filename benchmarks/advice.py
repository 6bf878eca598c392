"""Whether following the advice of `stats()` cuts the wait for data."""

import ast
import re
import time
from collections.abc import Callable

import click
import torch

import pinlane
from benchmarks import report
from benchmarks.harness import Readings
from benchmarks.report import Row


class Slow(torch.utils.data.Dataset):
    """Each sample takes the time that `seconds` gives for its index."""

    def __init__(self, length: int, seconds: Callable[[int], float], computes: bool = False):
        self.length = length
        self.seconds = seconds
        self.computes = computes

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        until = time.thread_time() + self.seconds(index)
        while self.computes and time.thread_time() < until:
            pass
        time.sleep(0 if self.computes else self.seconds(index))
        return index


class Sharded(torch.utils.data.IterableDataset):
    """A slow stream of which each worker reads its own part."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(Slow(48, lambda _: 0.04).__getitem__, range(worker.id, 48, worker.num_workers))


_REMOTE = Slow(96, lambda _: 0.02)
_KEPT = {"persistent_workers": True}
# The dataset, the seconds of a training step, the epochs, and the loader's arguments.
CASES = {
    "remote": (_REMOTE, 0.01, 1, {"batch_size": 4, "num_workers": 2}),
    "remote-no-workers": (_REMOTE, 0.01, 1, {"batch_size": 4}),
    "remote-short": (
        Slow(32, lambda _: 0.04),
        0.12,
        3,
        {"batch_size": 8, "num_workers": 4} | _KEPT,
    ),
    "stream": (Sharded(), 0.01, 1, {"batch_size": 4, "num_workers": 1}),
    "slow-start": (
        range(2),
        0.01,
        4,
        {"num_workers": 1, "worker_init_fn": lambda _: time.sleep(0.4)},
    ),
    "uneven": (Slow(48, lambda index: 0.05 * (index % 2), True), 0.001, 1, {"num_workers": 2}),
    "short": (Slow(3, lambda _: 0.05, True), 0.06, 8, {"num_workers": 1} | _KEPT),
}


def _stats(name: str, changes: dict) -> pinlane.LoaderStats:
    dataset, step, epochs, options = CASES[name]
    with pinlane.DataLoader(dataset, **options | changes) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step)
        return loader.stats()


def settings(advice: str) -> dict:
    """The arguments that the advice names."""
    found = re.findall(r'(\w+)=("?\w+"?)', advice) + re.findall(r"raise (\w+) .*?to (\d+)", advice)
    return {name: ast.literal_eval(value) for name, value in found}


@click.command(help=__doc__)
@report.choose("-w", "--workload", "names", among=CASES)
@report.options(rounds=1, seconds=0)
def main(names, rounds, json_path, **_):
    rows = []
    for name in names:
        before = min((_stats(name, {}) for _ in range(rounds)), key=lambda s: s.wait_seconds)
        changes = settings(before.advice)
        after = min(_stats(name, changes).wait_seconds for _ in range(rounds))
        note = str(changes or before.advice)
        unit = "seconds of waiting"
        rows.append(Row(name, unit, after, "before", before.wait_seconds, at_most=0.85, note=note))
    report.publish({"After following the advice": rows}, Readings(), json_path)


if __name__ == "__main__":
    main()
