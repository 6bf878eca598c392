"""What runs inside the program: `install()`, and the table of its loaders at exit."""

import contextlib
import functools
import inspect
import json
import multiprocessing.util
import os
import re
import sys
import sysconfig
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from pinlane.cli.run import workers
from pinlane.cli.run.checks import Checker
from pinlane.integrations import adoption
from pinlane.loader.advice import FEWEST_BATCHES
from pinlane.loader.dataloader import DataLoader
from pinlane.loader.engine import Engine, Loader
from pinlane.loader.options import EXTRA_NAMES
from pinlane.loader.stats import LoaderStats
from pinlane.system.weak_map import WeakIdentityMap

_STANDARD_LIBRARY = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_MOST_ROWS = 20
_SETTING = re.compile(rf'\b({"|".join((*EXTRA_NAMES, *workers.NAMES))})=(?:True|"?(\w+)"?)')
_RAISE = re.compile(r"(?<=: )raise (num_workers|prefetch_factor)(?: from \d+)? to (\d+)")


@dataclass
class Row:
    """The loaders of one class that were made at one place."""

    name: str
    place: str
    takes_flags: bool
    """False for a `pinlane.DataLoader`, which takes its options in its constructor."""
    loaders: int = 0
    batches: int = 0
    skipped: int = 0
    restarts: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    wait: float = 0.0
    total: float = 0.0
    """Seconds of waiting and of training."""
    busiest: LoaderStats | None = None
    notes: dict[str, None] = field(default_factory=dict)
    live: dict[Any, Callable[[], LoaderStats]] = field(default_factory=dict)
    """For a weak reference to each engine, its stats. They are not yet in the sums."""

    def add_up(self, everything: bool = False) -> None:
        """Move the stats of loaders that are gone into the sums."""
        for engine in [engine for engine in self.live if everything or engine() is None]:
            stats = self.live.pop(engine)()
            self.batches += stats.batches
            self.skipped += len(stats.skipped)
            self.restarts += stats.restarts
            self.cache_hits += stats.cache_hits
            self.cache_misses += stats.cache_misses
            self.wait += stats.wait_seconds
            self.total += stats.wait_seconds + stats.train_seconds + stats.device_wait_seconds
            if self.busiest is None or stats.batches >= self.busiest.batches:
                self.busiest = stats

    def remarks(self) -> list[str]:
        """The sentences under the row."""
        remarks = [f"It {note}" for note in self.notes]
        if self.skipped:
            remarks.append(f"It left out {self.skipped} failing sample{'s' * (self.skipped > 1)}.")
        if self.restarts:
            remarks.append(f"It replaced {self.restarts} worker{'s' * (self.restarts > 1)}.")
        if self.cache_hits or self.cache_misses:
            remarks.append(f"It had {self.cache_hits} cache hits and {self.cache_misses} misses.")
        if self.busiest is not None and self.busiest.fused:
            remarks.append(self.busiest.fused)
        if self.busiest is not None and (
            self.busiest.batches >= FEWEST_BATCHES or self.busiest.unpinned_batches
        ):
            advice = self.busiest.advice
            remarks.append(_with_flags(advice) if self.takes_flags else advice)
        return remarks


def _with_flags(advice: str) -> str:
    """torch's loader does not take pinlane's options, so name the flags that set them."""
    advice = _RAISE.sub(r"pass \1=\2", advice)
    return _SETTING.sub(lambda found: workers.flag(found[1], found[2] or True), advice)


class LoaderTable(adoption.Listener):
    """Collects a row for each place. It keeps no loader, dataset or slot alive."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._places = WeakIdentityMap[str]()
        self._rows: dict[tuple[str, str], Row] = {}
        self._pid = 0

    def on_made(self, loader: Loader) -> str:
        """Return the line of the program where the loader was made, or was first seen."""
        return self._places.get_or_add(loader, _place)

    def on_drive(self, loader: Loader, engine: Engine) -> None:
        row = self._row(loader)
        if weakref.ref(engine) not in row.live:
            row.add_up()
            row.loaders += 1
        for problem in workers.problems(loader, self._options):
            self.on_shortfall(loader, problem)
        row.live[weakref.ref(engine)] = engine.stats_reader(loader)

    def on_shortfall(self, loader: Loader, message: str) -> None:
        """Not a warning, which the program's filters might hide or turn into an error."""
        row = self._row(loader)
        if self._options and message not in row.notes:
            _write(f"pinlane run: {row.name} at {row.place} {message}\n")
        row.notes[message] = None

    def _row(self, loader: Loader) -> Row:
        if self._pid != os.getpid():
            self._rows = {}
            self._pid = os.getpid()
            with contextlib.suppress(KeyError, OSError):
                os.unlink(os.environ["PINLANE_RUN_MARKER"])  # a loader has been seen
            # Unlike `atexit`, this also runs in a process that multiprocessing has forked.
            multiprocessing.util.Finalize(None, self._print, exitpriority=0)
        key = type(loader).__name__, self.on_made(loader)
        return self._rows.setdefault(key, Row(*key, not isinstance(loader, DataLoader)))

    def _print(self) -> None:
        for row in self._rows.values():
            row.add_up(everything=True)
        _write(_table(list(self._rows.values())))


def start(options: str) -> None:
    """Call `install` with the options, which are JSON, and have the table printed at exit."""
    given = json.loads(options)
    checks_loaders = given.pop("check", False)
    adoption.listener = report = LoaderTable(given)
    adoption.install(**workers.for_install(given))
    if checks_loaders:
        Checker(report.on_made, _write).start()
    original = torch.utils.data.DataLoader.__init__

    @functools.wraps(original)
    def __init__(self: Loader, *arguments: Any, **named: Any) -> None:
        report.on_made(self)
        original(self, *arguments, **named)
        workers.apply(self, given)

    # Libraries rebuild loaders from `getfullargspec`, which does not look through `wraps`.
    __init__.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    torch.utils.data.DataLoader.__init__ = __init__  # type: ignore[method-assign]


def _place() -> str:
    """The nearest line of the program's own code, or else of a library's."""
    frame: FrameType | None = sys._getframe()
    in_library = None
    while frame is not None:
        file = frame.f_code.co_filename
        module = f"{frame.f_globals.get('__name__')}."
        if not (module.startswith(("pinlane.", "torch.")) or _is_constructor(frame)):
            if not _is_library(file):
                inside = file.removeprefix(os.path.join(_directory(), ""))
                return f"{inside}:{frame.f_lineno}" + (
                    f" via {in_library[0]}" if in_library else ""
                )
            in_library = in_library or (module.partition(".")[0], f"{module[:-1]}:{frame.f_lineno}")
        frame = frame.f_back
    return in_library[1] if in_library else "?"


def _is_library(file: str) -> bool:
    """By the folder's name, since packages may also be the user's or another environment's."""
    return file.startswith(_STANDARD_LIBRARY) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))


def _directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""


def _is_constructor(frame: FrameType) -> bool:
    """Whether this is the `__init__` of a loader's subclass, whose caller says more."""
    code = frame.f_code
    if code.co_name != "__init__" or not code.co_argcount:
        return False
    return issubclass(type(frame.f_locals.get(code.co_varnames[0])), torch.utils.data.DataLoader)


def _table(rows: list[Row]) -> str:
    """Plain text, with each sentence on one line, so that a log can be searched."""
    # Each kind has a limit of its own, so that neither crowds the other out.
    by_wait = sorted(rows, key=lambda row: -row.wait)
    shown = [row for row in by_wait if row.notes][:_MOST_ROWS]
    shown += [row for row in by_wait if not row.notes][:_MOST_ROWS]
    lines: list[tuple[tuple[str, ...], list[str]]] = [
        (("loader", "made at", "batches", "waited"), [])
    ]
    for row in (row for row in rows if any(row is each for each in shown)):
        name = row.name if row.loaders < 2 else f"{row.name} x{row.loaders}"
        figures = ("-", "-")
        if row.busiest is not None:
            figures = (str(row.batches), f"{row.wait / (row.total or 1.0):.0%}")
        lines.append(((name, row.place, *figures), row.remarks()))
    widths = [max(len(cells[column]) for cells, _ in lines) for column in range(4)]
    rank = os.environ.get("RANK")
    text = ["", "pinlane run" + (f", rank {rank}" if rank else "")]
    for cells, remarks in lines:
        text.append("  ".join(map("{:{}{}}".format, cells, "<<>>", widths)))
        text += [f"  {remark}" for remark in remarks]
    if len(rows) > len(shown):
        text.append(f"and {len(rows) - len(shown)} more places")
    return "\n".join(text) + "\n"


def _write(text: str) -> None:
    """In one piece, since ranks share a terminal. The program may have closed its stderr."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()
