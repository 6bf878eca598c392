"""The options of `pinlane run`, and how it becomes the program's own Python."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import click

from pinlane.cache.settings import CacheSettings
from pinlane.system import installed

_STARTUP = str(Path(__file__).with_name("startup"))
_PYTHON_FLAG = re.compile(r"-(?P<plain>[bBdEiIOPqRsSuvx]*)((?P<valued>[cmWX])(?P<value>.*))?", re.S)
_NOT_LOADED = "With -E, -I or -S, Python would not load pinlane. Call pinlane.install() instead."


class _Run(click.Command):
    """A command that also takes the flags of `python`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Python's own flags may stand among ours, and all that follows them is the program's."""
        flags = {name for each in self.params if getattr(each, "is_flag", 0) for name in each.opts}
        ours: list[str] = []
        pythons: list[str] = []
        while args and args[0].startswith("-") and args[0] not in ("-", "--"):
            if (flag := _PYTHON_FLAG.fullmatch(args[0])) is None:
                count = 1 if args[0] in flags or "=" in args[0] else 2
                ours += args[:count]
            else:
                if set(flag["plain"]) & set("EIS"):
                    raise click.UsageError(_NOT_LOADED, ctx)
                if flag["valued"] in ("c", "m"):
                    break
                count = 2 if flag["valued"] and not flag["value"] else 1
                pythons += args[:count]
            args = args[count:]
        program = args[1:] if args[:1] == ["--"] else args
        return super().parse_args(ctx, [*ours, "--", *pythons, *program] if program else ours)


class _OrAuto(click.ParamType):  # type: ignore[type-arg]
    """A number, or the word "auto"."""

    name = "integer or auto"

    def __init__(self, number: Any) -> None:
        self._number = number

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else self._number.convert(value, param, ctx)


@click.command("run", cls=_Run, context_settings={"allow_interspersed_args": False})
@click.option(
    "--check",
    is_flag=True,
    help="Try each loader for repeated random draws, duplicate samples and other silent mistakes.",
)
@click.option(
    "--seed",
    type=_OrAuto(click.INT),
    metavar="N|auto",
    help="Seed each sample, so that any worker may make any batch. auto follows the program's own "
    "seeding; with N the batches depend only on N and the epoch.",
)
@click.option(
    "--num-workers",
    type=_OrAuto(click.IntRange(min=0)),
    metavar="N|auto",
    help="Workers for each loader. auto finds the number, and implies --seed auto.",
)
@click.option(
    "--prefetch-next-epoch",
    is_flag=True,
    help="Let persistent workers begin the next epoch early. It needs --seed N, and is your "
    "promise that the data does not change between epochs.",
)
@click.option("--persistent-workers", is_flag=True, help="Keep the workers between epochs.")
@click.option(
    "--prefetch-factor",
    type=click.IntRange(min=1),
    metavar="N",
    help="Batches that each worker may make ahead.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    metavar="N",
    help="Samples that each worker fetches at once.",
)
@click.option(
    "--max-skipped-samples",
    type=click.IntRange(min=0),
    metavar="N",
    help="Failing samples that an epoch may leave out.",
)
@click.option(
    "--max-worker-restarts",
    type=click.IntRange(min=0),
    metavar="N",
    help="Dead or timed-out workers that an iterator may replace.",
)
@click.option("--track-rng", is_flag=True, help="Keep augmentation the same after a restart.")
@click.option(
    "--snapshot-every-n-steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="How often a dataset's own state is taken, for restarts.",
)
@click.option(
    "--cache",
    metavar="SIZE",
    help="Keep this much of decoded images and pinlane.cached results, such as 32GiB.",
)
@click.option(
    "--cache-dir",
    type=click.Path(exists=True, file_okay=False, writable=True, resolve_path=True),
    help="Keep the cache in a nameless file in this folder, instead of in memory.",
)
@click.option(
    "--fuse-transforms",
    is_flag=True,
    default=None,
    help="Run known image transforms as one kernel, with the same bits.",
)
@click.option(
    "--worker-method",
    type=click.Choice(["multiprocessing", "ray"]),
    help="ray runs the workers on a Ray cluster, and implies --seed auto.",
)
@click.option(
    "--ray-options",
    type=json.loads,
    metavar="JSON",
    help="""Ray's options for each worker, such as '{"num_cpus": 2}'.""",
)
@click.option("--device", help="Deliver batches on this device, such as cuda.")
@click.option(
    "--fence",
    type=click.Choice(["all_streams", "current_stream"]),
    help="current_stream promises that batches are copied only on the stream current in next().",
)
@click.argument("program", nargs=-1, metavar="(SCRIPT | -m MODULE) [ARGS]...")
def command(program: tuple[str, ...], **options: Any) -> None:
    """Run a Python program, and iterate each of its torch DataLoaders with pinlane.

    It behaves as `python SCRIPT ARGS` or `python -m MODULE ARGS` would, and covers the Python
    processes that it starts. At exit each prints a table of its loaders on stderr. Python's own
    flags, such as -u, may come before the script.
    """
    if not program or program == ("-m",):
        raise click.UsageError("Name a script, or a module after -m: pinlane run train.py")
    installed.require_torch("pinlane run")
    try:
        cache = CacheSettings.parse(options["cache"], options["cache_dir"])
        if cache and options["worker_method"] != "ray":  # there it takes the nodes' memory
            cache.check_memory()
        if options["worker_method"] == "ray" or options["ray_options"] is not None:
            from pinlane.loader.options import ExtraOptions  # it imports torch

            method = options["worker_method"] or "multiprocessing"
            ExtraOptions(worker_method=method, ray_options=options["ray_options"])
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if options["fuse_transforms"]:
        installed.require_vision()
    given = {name: value for name, value in options.items() if value is not None}
    given = {name: value for name, value in given.items() if value is not False}
    # The real interpreter runs the program, so nothing about it needs imitating. It imports
    # `sitecustomize` from our folder as it starts, and so does every Python that it starts.
    paths = [_STARTUP, *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(paths), "PINLANE_RUN": json.dumps(given)}
    arguments = [sys.executable, *_interpreter_flags(), *program]
    # Any process that sees a loader deletes this file. The first one looks for it at exit.
    with contextlib.suppress(OSError):
        descriptor, marker = tempfile.mkstemp(prefix="pinlane-run-")
        os.close(descriptor)
        added |= {"PINLANE_RUN_MARKER": marker, "PINLANE_RUN_FIRST": marker}
    _become(arguments, os.environ | added)


def _interpreter_flags() -> list[str]:
    """Those before `-m pinlane`, such as the `-u` that torchrun passes."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if not flags or not flags[-1].endswith("m"):
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise click.UsageError(_NOT_LOADED)
    return flags[:-1] + ([] if flags[-1] == "-m" else [flags[-1][:-1]])


def _become(arguments: list[str], environment: dict[str, str]) -> NoReturn:
    if installed.POSIX:
        os.execve(arguments[0], arguments, environment)
    child = subprocess.Popen(arguments, env=environment)  # Windows cannot replace a process
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child gets it too
    sys.exit(child.wait())
