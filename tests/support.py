"""What many tests share."""

import dataclasses
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

from pinlane.system import limits

ROOT = Path(__file__).parent.parent
_FORK = 'import multiprocessing; multiprocessing.set_start_method("fork", force=True)\n'

locks_much = pytest.mark.skipif(
    not limits.is_memlock_exempt() and (limits.memlock_limit() or 2**63) < 128 << 20,
    reason="locks more than an ordinary user may: raise `ulimit -l`",
)


def locked_bytes():
    """What the kernel says this process has locked."""
    return int(re.search(r"VmLck:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def example_with(page, text):
    """The one block of code on a page of the manual that contains this text."""
    blocks = (ROOT / "docs" / page).read_text().split("```")[1::2]
    [block] = (block for block in blocks if text in block)
    return block.partition("\n")[2]


def run_python(code, *, env=None, check=True, timeout=120):
    """Run `code` as a script in a fresh interpreter that can import `tests` and `benchmarks`."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(_FORK + textwrap.dedent(code))
        # The vision environment finds pinlane only through the inherited path.
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [str(ROOT), *map(os.path.abspath, inherited)]
        result = subprocess.run(
            [sys.executable, script],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {}),
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    if check:
        assert result.returncode == 0, result.stdout + result.stderr
    return result


def assert_same(ours, theirs):
    """The same types, structure, dtypes, shapes and values."""
    import torch

    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs


earlier_children = set()  # such as persistent workers that a framework's objects keep alive


def children():
    """The child processes that this test has started, and that are still alive."""
    return [child for child in multiprocessing.active_children() if child not in earlier_children]
