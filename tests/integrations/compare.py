"""Comparing a library's batches with and without `install()`."""

import contextlib
import os
import re
import subprocess
import sys

import pinlane
from pinlane.integrations._wrappers import inner_loader
from pinlane.loader.sampling.seeds import seed_globals
from tests.integrations.launch import LOCAL_AND_QUIET
from tests.support import assert_same


def assert_driven_alike(make, plain=lambda batch: batch):
    """Two epochs of `make()` are the same under both, and the engine gave every batch.

    `plain` turns a batch into something that `assert_same` can compare. Returns the epochs.
    """
    runs = []
    for scope in (contextlib.nullcontext, pinlane.install):
        with scope():
            seed_globals(0)
            loader = make()
            runs.append([[(type(each), plain(each)) for each in loader] for _ in range(2)])
        if scope is contextlib.nullcontext:
            # Left to the garbage collector, each of torch's workers takes five seconds to end.
            inner_loader(loader, "the test")._iterator = None
    assert_same(*runs)
    assert pinlane.loader_stats(loader).batches == sum(map(len, runs[1])) > 0
    return runs[1]


def losses_under_both(script, folder, *arguments, flags=()):
    """What a script prints as "loss ..." under Python and `pinlane run`, and the latter's table."""
    assert "pinlane" not in script.read_text()
    losses = []
    for launcher in ([], ["-m", "pinlane", "run", *flags]):
        result = subprocess.run(
            [sys.executable, *launcher, script, *arguments],
            env=os.environ | LOCAL_AND_QUIET,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=140,
        )
        assert result.returncode == 0, result.stderr
        losses.append(re.findall(r"^loss (.+)$", result.stdout, re.M))
    return *losses, result.stderr.partition("\npinlane run\n")[2]
