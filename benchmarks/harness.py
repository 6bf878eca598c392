"""Run trials in processes of their own, in turns, and keep every reading."""

import contextlib
import multiprocessing
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from benchmarks.figure import Figure

Reading = dict[str, float]
Trial = Callable[[], Reading]
MIB = 2**20
TRIAL_TIMEOUT_S = 300
STEADY_SPREAD = 1.5
QUALIFYING = 0.8  # of the fastest rival's speed in the first round


class Readings(dict[str, list[Reading]]):
    """Each trial's readings, one per round, under a name such as `images/stock`."""

    def median(self, trial: str, figure: str) -> Figure | None:
        """None if that trial was not run, or has no such figure."""
        values = [reading[figure] for reading in self.get(trial, ()) if figure in reading]
        return Figure.median(values) if values else None

    def best(self, name: str, sides: Iterable[str], figure: str) -> tuple[str, Figure | None]:
        """The side with the highest figure on a workload, among those that ran in every round."""
        ran = {side: found for side in sides if (found := self.median(f"{name}/{side}", figure))}
        best = max(ran, key=lambda side: (len(ran[side].rounds), ran[side]), default="")
        return best, ran.get(best)

    def unsteady(self) -> list[str]:
        """The trials whose main figure, which is their first, varies too much to be trusted."""
        main = {name: [next(iter(r.values())) for r in rounds] for name, rounds in self.items()}
        return [name for name, values in main.items() if max(values) > STEADY_SPREAD * min(values)]


def locked_bytes() -> int:
    """What the kernel has locked for this process."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmLck:")[2].split()[0])


def locked_ranges() -> list[range]:
    """The addresses that the kernel has locked, with neighbouring mappings joined."""
    ranges: list[range] = []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line[0].isupper():
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        elif line.startswith("VmFlags:") and " lo" in line:
            joined = ranges and ranges[-1].stop == start
            ranges.append(range(ranges.pop().start if joined else start, stop))
    return ranges


def _child(trial: Trial, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that its workers can be stopped with it
    multiprocessing.set_start_method("fork", force=True)
    os.environ["PINLANE_ACCELERATOR"] = "host"
    warnings.filterwarnings("ignore", "This DataLoader will create")
    try:
        pipe.send(trial())
    except Exception:
        pipe.send(traceback.format_exc())


def isolated(name: str, trial: Trial, fresh: bool = False) -> Reading:
    """Run a trial in a new process, and leave nothing of it running.

    Importing torch takes longer than a trial, so unless `fresh` is set the process is forked
    from one that has imported torch and done nothing else.
    """
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(trial, sender))
    process.start()
    sender.close()
    try:
        wait([receiver, process.sentinel], TRIAL_TIMEOUT_S)
        result = receiver.recv() if receiver.poll() else f"It died or ran past {TRIAL_TIMEOUT_S} s."
        process.join(5)
    except EOFError:
        result = "Its process died."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        receiver.close()
    if isinstance(result, str):
        raise click.ClickException(f"Trial {name} failed.\n{result}")
    return result


def _outrun(readings: Readings, rivals: Collection[str]) -> set[str]:
    """The rivals whose main figure, which is their first, was far behind in the first round."""
    speeds = {name: next(iter(readings[name][0].values())) for name in rivals if name in readings}
    return {name for name, speed in speeds.items() if speed < QUALIFYING * max(speeds.values())}


def in_turns(
    trials: Mapping[str, Trial],
    rounds: int,
    fresh: bool = False,
    rivals: Iterable[Collection[str]] = (),
    preload: Collection[str] = (),
) -> Readings:
    """Run every trial once per round. Every other round runs backwards, to cancel drift.

    Each group of `rivals` names trials of which only the fastest is reported, so those far behind
    it stop after the first round. The modules in `preload` are imported once for all trials.
    """
    multiprocessing.set_forkserver_preload(["benchmarks.trials", *preload])
    readings = Readings({name: [] for name in trials})
    outrun: set[str] = set()
    console = Console(stderr=True)
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=rounds * len(trials))
        for number in range(rounds):
            for name in reversed(list(trials)) if number % 2 else trials:
                bar.update(task, description=f"round {number + 1}: {name:<28}", refresh=True)
                if name not in outrun:
                    readings[name].append(isolated(name, trials[name], fresh))
                bar.advance(task)
            if number == 0:
                outrun.update(*(_outrun(readings, group) for group in rivals))
    return readings
