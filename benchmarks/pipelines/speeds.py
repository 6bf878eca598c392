"""Real pipelines against torch's loader, their limit and the peers, all of them really pinning."""

import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks import report
from benchmarks.contenders import imports_of
from benchmarks.harness import Readings, Trial, in_turns
from benchmarks.pipelines import files, trials
from benchmarks.pipelines.workloads import LIBRARIES, PIPELINES
from benchmarks.report import Row

PEERS = ("grain-threads", "grain-processes", "dali")
CONTENDERS = ("stock", "pinlane", "limit", *PEERS)
OF_LIMIT = 0.95


def _can_run(contender: str, name: str) -> bool:
    if contender == "dali":  # it has operators of its own, and so runs none of the user's code
        return name == "imagefolder"
    return name != "webdataset" or contender not in PEERS  # Grain needs random access


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package
        return False


def _trial(contender: str, *arguments: object) -> Trial:
    if contender == "limit":
        return functools.partial(trials.limit, *arguments)
    return functools.partial(trials.speed, contender, *arguments)


def require_same_batches(readings: Readings, name: str) -> None:
    """Raise unless torch's loader and pinlane's gave the same batch, in every round."""
    rounds = [*readings.get(f"{name}/stock", ()), *readings.get(f"{name}/pinlane", ())]
    if len({reading["fingerprint"] for reading in rounds}) > 1:
        raise click.ClickException(f"On {name}, the loaders' batches differ under one seed.")


def _rows(readings: Readings, name: str) -> Iterator[Row]:
    speeds = {side: readings.median(f"{name}/{side}", "batches_per_s") for side in CONTENDERS}
    row = functools.partial(Row, name, "batches/s", speeds["pinlane"])
    yield row("stock", speeds["stock"], at_least=1)
    yield row("limit", speeds["limit"], at_least=OF_LIMIT, note="the user's code alone")
    yield row(*readings.best(name, PEERS, "batches_per_s"), note="the fastest peer")


@click.command(help=__doc__)
@report.choose("-w", "--workload", "names", among=PIPELINES)
@report.choose("-c", "--contender", "contenders", among=CONTENDERS)
@click.option("--workers", type=click.IntRange(min=1, max=files.SHARDS), default=2)
@report.options(rounds=2, seconds=2.0)
def main(names, contenders, workers, rounds, seconds, fresh, json_path):
    pairs = [(name, side) for name in names for side in contenders if _can_run(side, name)]
    if ("imagefolder", "dali") in pairs and not is_installed("nvidia.dali"):
        pairs.remove(("imagefolder", "dali"))
        click.echo("DALI is left out, as it is not installed. `make bench` installs it.", err=True)
    if not pairs:
        raise click.UsageError("None of those contenders can run those workloads.")
    if not is_installed("torchvision"):
        raise click.ClickException("This needs torchvision. Run `make bench BENCH=pipelines`.")
    with tempfile.TemporaryDirectory(prefix="pinlane-bench-") as folder:
        files.write(root := Path(folder))
        plan = {f"{n}/{side}": _trial(side, n, root, workers, seconds) for n, side in pairs}
        libraries = [library for name in names for library in LIBRARIES[name]]
        libraries += imports_of(contenders)
        rivals = [[f"{name}/{peer}" for peer in PEERS] for name in names]
        readings = in_turns(plan, rounds, fresh, rivals, libraries)
    for name in names:
        require_same_batches(readings, name)
    if json_path != "-":
        medians = [
            [n, *(report.number(readings.median(f"{n}/{c}", "batches_per_s")) for c in contenders)]
            for n in names
        ]
        report.show("Medians: batches/s", ["", *contenders], medians, left={0})
    rows = [row for name in names for row in _rows(readings, name)]
    report.publish({"Real pipelines": rows}, readings, json_path)
