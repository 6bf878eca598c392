"""`pinlane run`: it is Python to the program, drives its loaders, and lists them."""

import dataclasses
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch
from click.testing import CliRunner

import pinlane
from pinlane.cli.main import main
from pinlane.cli.run import report, workers
from pinlane.cli.run.command import command
from pinlane.integrations import adoption
from pinlane.loader.options import EXTRA_NAMES
from tests.integrations.launch import free_port
from tests.loader.datasets import Table
from tests.support import ROOT

RUN = ["-m", "pinlane", "run"]
DESCRIBE = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
    print(sys.flags, sys.stdout.write_through, "torch" in sys.modules, "pinlane" in sys.modules)
"""


@pytest.fixture
def python(tmp_path):
    """Writes `program.py`, and runs Python with these arguments beside it."""

    def run(source, *arguments, env=None):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        result = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {}),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=250,
        )
        return result.returncode, result.stdout, result.stderr

    return run


def without_last_line(result):
    """That line must say that the program had no loader."""
    status, out, err = result
    *rest, last = err.splitlines(keepends=True)
    assert last.startswith("pinlane run saw no loader")
    return status, out, "".join(rest)


@pytest.mark.parametrize(
    ("flags", "program", "ending", "status"),
    [
        ([], ["program.py", "--seed", "x", "--help", "-m", "--", ""], "", 0),
        (["-u", "-O"], ["-m", "program", "--help", "--seed=x"], "sys.exit(3)", 3),
        ([], ["-mprogram", "--", "a"], "1 / 0", 1),
        ([], ["program.py"], "raise KeyboardInterrupt", -2),
        ([], ["program.py"], "def (", 1),
        ([], ["missing.py"], "", 2),
    ],
)
def test_the_program_sees_and_ends_as_under_python(python, flags, program, ending, status):
    source = f"{DESCRIBE}    {ending}"
    expected = python(source, *flags, *program)
    assert expected[0] == status
    ours = python(source, *flags, *RUN, "--track-rng", "--seed", "1", *program)
    assert without_last_line(ours) == expected


@pytest.mark.parametrize("program", [["program.py", "-I"], ["-Bm", "program"], ["-c", "print(1)"]])
def test_pythons_own_flags_may_stand_among_ours(python, program):
    source = f"{DESCRIBE}    print(sys.warnoptions, sys._xoptions)"
    expected = python(source, "-uO", "-W", "error", "-Xutf8", *program)
    assert expected[0] == 0
    ours = python(source, *RUN, "-uO", "--seed", "1", "-W", "error", "-Xutf8", *program)
    assert without_last_line(ours) == expected


def test_another_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    source, env = "import sitecustomize; print(sitecustomize.MARK)", {"PYTHONPATH": "site"}
    assert without_last_line(python(source, *RUN, "program.py", env=env)) == (0, "theirs\n", "")


def test_the_table_lists_every_loader_even_after_an_error(python):
    source = """\
        import inspect, weakref, pinlane
        from pinlane import DataLoader as Ours  # so that pinlane is the one to import torch
        from torch.utils.data import DataLoader, IterableDataset
        from tests.loader.datasets import Table
        from tests.loader.subclasses import Threads

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(range(5))

        class Mine(DataLoader):
            def __init__(this):
                super().__init__(range(7), num_workers=1, multiprocessing_context="fork")

        mine = Mine()
        list(mine)
        for _ in range(3):
            table = Table(2, int)
            list(DataLoader(table))
        table = weakref.ref(table)
        list(DataLoader(Stream()))
        list(DataLoader(range(3), num_workers=1, multiprocessing_context=Threads()))
        list(Ours(range(4), max_skipped_samples=2))
        print(pinlane.loader_stats(mine).batches, table())
        assert inspect.getfullargspec(DataLoader.__init__).args[1:3] == ["dataset", "batch_size"]
        raise OSError("the end")
    """
    status, out, err = python(source, "-Werror", *RUN, "--max-skipped-samples=2", "program.py")
    assert (status, out) == (1, "7 None\n"), err
    assert "saw no loader" not in err
    early, table = err.split("OSError: the end\n")
    assert "program.py:21 does not get max_skipped_samples=2" in early
    for row in [
        r"Mine +program.py:15 +7 +\d+%\nDataLoader",  # too few batches for advice
        r"DataLoader x3 +program.py:19 +6 ",
        r"DataLoader +program.py:21 +5 .*\n  It does not get max_skipped_samples=2",
        r"DataLoader +program.py:22 +- +-\n  It stays with torch, because .* threads",
        r"DataLoader +program.py:23 +4 ",
    ]:
        assert re.search(row, table), table


CHILDREN = """
    import multiprocessing, os, sys, torch

    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index**2

    def train(count):
        loader = torch.utils.data.DataLoader(Squares(), None, num_workers=count)
        assert type(iter(loader)).__module__.startswith("pinlane")
        assert list(loader) == [0, 1, 4]

    if __name__ == "__main__":
        for method in sys.argv[1:]:
            child = multiprocessing.get_context(method).Process(target=train, args=(0,))
            child.start()
            child.join()
            assert child.exitcode == 0
        multiprocessing.set_start_method("spawn" if sys.argv[1:] else "fork", force=True)
        train(1)
"""


@pytest.mark.full
def test_children_are_covered_and_spawned_workers_find_the_scripts_classes(python):
    status, _, err = python(CHILDREN, *RUN, "program.py", "fork", "spawn")
    assert status == 0, err
    assert len(re.findall(r"DataLoader +program.py:\d+ +3 ", err)) == 3


@pytest.mark.full
@pytest.mark.parametrize("outside", ["torchrun", "pinlane"])
def test_each_rank_of_torchrun_prints_its_table(python, outside):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}"]
    launcher = torchrun + RUN if outside == "torchrun" else RUN + torchrun
    status, _, err = python(CHILDREN, *launcher, "program.py")
    assert status == 0, err
    assert "saw no loader" not in err
    assert sorted(re.findall(r"pinlane run, rank (\d)\n.*\nDataLoader ", err)) == ["0", "1"]


def test_the_table_counts_what_was_lost(monkeypatch, capsys):
    def fetch(index):
        return 1 // (index % 3)

    listener = report.LoaderTable({})
    monkeypatch.setattr(adoption, "listener", listener)
    monkeypatch.setattr("multiprocessing.util.Finalize", lambda *_, **__: None)
    with pinlane.install(max_skipped_samples=2), pytest.warns(RuntimeWarning, match="left index"):
        assert len(list(torch.utils.data.DataLoader(Table(6, fetch), 3))) == 2
    listener._print()
    assert "\n  It left out 2 failing samples.\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("advice", "in_flags"),
    [
        (': pass concurrency=3, or seed="auto".', ": pass --concurrency 3, or --seed auto."),
        (": pass persistent_workers=True and seed=0.", ": pass --persistent-workers and --seed 0."),
        (": raise num_workers from 2 to 8.", ": pass --num-workers 8."),
        (": raise prefetch_factor to 4.", ": pass --prefetch-factor 4."),
    ],
)
def test_the_table_advises_in_flags_that_exist(advice, in_flags):
    stats = dataclasses.replace(pinlane.DataLoader(range(1)).stats(), batches=8, advice=advice)
    assert report.Row("DataLoader", "a.py:1", True, busiest=stats).remarks() == [in_flags]
    assert report.Row("DataLoader", "a.py:1", False, busiest=stats).remarks() == [advice]
    assert set(re.findall(r"--[\w-]+", in_flags)) <= {each.opts[0] for each in command.params}


def test_the_flags_about_workers_reach_the_loaders_that_they_can_serve(python):
    source = """\
        import os, pinlane
        from torch.utils.data import DataLoader
        from tests.loader.datasets import Stream, Table

        loader = DataLoader(Table(4, lambda _: os.getpid()), None)
        epochs = [set(loader), set(loader)]
        print(len(epochs[0] - {os.getpid()}), epochs[0] == epochs[1], loader.prefetch_factor)
        print(list(DataLoader(Stream(3, int), None)), len(list(pinlane.DataLoader(range(2)))))
    """
    source = f"        import multiprocessing; multiprocessing.set_start_method('fork')\n{source}"
    flags = ["--num-workers", "2", "--persistent-workers", "--prefetch-factor", "3"]
    status, out, err = python(source, *RUN, *flags, "program.py")
    assert (status, out) == (0, "2 True 3\n[0, 1, 2] 2\n"), err
    assert "It does not get --num-workers 2: each worker repeats an iterable dataset" in err
    assert "It does not get --persistent-workers: it has no workers." in err
    assert "It does not get --prefetch-factor 3: a pinlane.DataLoader takes" in err


def test_no_workers_takes_away_what_needs_workers():
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, timeout=9, prefetch_factor=4)
    workers.apply(loader, {"num_workers": 0, "persistent_workers": True})
    assert (loader.num_workers, loader.prefetch_factor, len(list(loader))) == (0, None, 2)


def test_a_long_table_keeps_both_kinds_of_row():
    rows = [report.Row("Left", f"a.py:{n}", True, notes={"stays.": None}) for n in range(23)]
    table = report._table([*rows, report.Row("Driven", "b.py:1", True)])
    assert (table.count("Left"), table.count("Driven")) == (20, 1)
    assert table.endswith("and 3 more places\n")


def test_each_extra_option_has_a_flag():
    names = {each.name for each in command.params}
    assert names == {*EXTRA_NAMES, *workers.NAMES, "check", "program"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a script"),
        (["-m"], "Name a script"),
        (["-u"], "Name a script"),
        (["-uI", "a.py"], "would not load pinlane"),
        (["--concurrency", "0", "a.py"], "--concurrency"),
        (["--num-workers", "many", "a.py"], "--num-workers"),
        (["--concurency", "2", "a.py"], "No such option"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    result = CliRunner().invoke(main, ["run", *arguments])
    assert result.exit_code == 2
    assert words in result.output
