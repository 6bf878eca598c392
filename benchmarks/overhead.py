"""What a batch costs the loader itself: Python calls, and speed against an earlier commit."""

import functools
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import click

import pinlane
from benchmarks import report, trials
from benchmarks.harness import Reading, in_turns
from benchmarks.report import Row
from benchmarks.workloads import WORKLOADS, Workload
from pinlane.cli.bench.measure import time_batches

SMALL = ("tokens", "features", "tabular", "single")
WORKERS = 2
COUNTED_BATCHES = 200


def _batches(loader_class: type, workload: Workload):
    options = {"num_workers": WORKERS, "pin_memory": True, "collate_fn": workload.collate_fn}
    return iter(loader_class(workload.dataset, workload.batch_size, **options))


def calls(name: str) -> Reading:
    """The mean number of Python functions that one `next()` enters, waiting included."""
    batches = _batches(pinlane.DataLoader, WORKLOADS[name]())
    for _ in range(COUNTED_BATCHES):
        batch = next(batches)
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    for _ in range(COUNTED_BATCHES):
        batch = next(batches)
    sys.setprofile(None)
    trials.require_pinned(batch)
    return {"calls": events.count("call") / COUNTED_BATCHES}


def speed(name: str, source: str | None, seconds: float) -> Reading:
    """Batches per second of the pinlane in the folder `source`, or of this one."""
    workload = WORKLOADS[name]()
    if source is not None:
        for module in [module for module in sys.modules if module.split(".")[0] == "pinlane"]:
            del sys.modules[module]
        sys.path.insert(0, source)
    package = importlib.import_module("pinlane")
    if source is not None and not package.__file__.startswith(source):
        raise RuntimeError(f"{package.__file__} was imported in place of the earlier commit.")
    batches = _batches(package.DataLoader, workload)
    timed = time_batches(batches, seconds, WORKERS)
    trials.check(workload, timed.consumed, next(batches))
    return {"batches_per_s": timed.batches_per_s, "cpu_ms": timed.cpu_ms}


def _export(commit: str, folder: str) -> str:
    command = ["git", "archive", commit, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        raise click.ClickException(f"This needs a clone that has {commit}: {archive.stderr!r}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return f"{folder}/src"


@click.command(help=__doc__)
@report.choose("-w", "--workload", "workloads", among=SMALL)
@click.option("--against", default="6324aed", show_default=True, help="The earlier commit.")
@report.options(rounds=3, seconds=0.6)
def main(workloads, against, rounds, seconds, fresh, json_path):
    with tempfile.TemporaryDirectory() as folder:
        sources = {"pinlane": None, against: _export(against, folder)}
        plan = {
            f"{name}/{side}": functools.partial(speed, name, source, seconds)
            for name in workloads
            for side, source in sources.items()
        }
        plan["calls"] = functools.partial(calls, "tokens")
        readings = in_turns(plan, rounds, fresh)
    counted = readings.median("calls", "calls")
    rows = [Row("a lent batch", "Python calls in next()", counted, "allowed", 50, at_most=1)]
    for name in workloads:
        ours, theirs = (readings.median(f"{name}/{side}", "batches_per_s") for side in sources)
        rows.append(Row(name, "batches/s", ours, against, theirs, at_least=1.15))
    report.publish({"The cost of a batch": rows}, readings, json_path)


if __name__ == "__main__":
    main()
