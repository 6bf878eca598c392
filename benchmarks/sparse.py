"""Sparse `add` and `addmm` against SciPy on the same arrays, both with sorted output."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable

import click
import numpy as np
import scipy.sparse
import torch

from benchmarks.harness import Readings
from benchmarks.report import Row, publish
from pinlane.compute import sparse

AT_MOST = 1.2
ENTRIES_PER_ROW = 10


def matrix(size: int, layout: str, index_dtype: type, seed: int):
    """One random matrix, as a SciPy array and as a tensor over the same memory."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(size), ENTRIES_PER_ROW)
    entries = rng.standard_normal(len(rows), np.float32), (rows, rng.integers(size, size=len(rows)))
    array = scipy.sparse.coo_array(entries, shape=(size, size)).asformat(layout)
    array.indptr, array.indices = (x.astype(index_dtype) for x in (array.indptr, array.indices))
    parts = map(torch.from_numpy, (array.indptr, array.indices, array.data))
    return array, torch.sparse_compressed_tensor(
        *parts, array.shape, layout=getattr(torch, f"sparse_{layout}"), check_invariants=True
    )


def with_scipy(c, a, b=None):
    """Sorting the product first lets SciPy add by merging, which is its fastest way."""
    if b is not None:
        a = a @ b
        if a.format == c.format:  # otherwise the conversion sorts it
            a.sort_indices()
    total = c + a
    total.sort_indices()
    return total


def race(sides: dict[str, Callable[[], object]], rounds: int) -> list[dict[str, float]]:
    """Milliseconds per call, in alternating order."""
    readings = []
    for number in range(rounds):
        reading = {}
        for side in list(sides)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            sides[side]()
            reading[side] = (time.perf_counter() - start) * 1e3
        readings.append(reading)
    return readings


def contenders(size: int, layouts: tuple[str, ...], index_dtype: type):
    pairs = [matrix(size, layout, index_dtype, seed) for seed, layout in enumerate(layouts)]
    arrays, tensors = zip(*pairs, strict=True)
    ours = functools.partial(sparse.add if len(layouts) == 2 else sparse.addmm, *tensors)
    theirs = functools.partial(with_scipy, *arrays)
    np.testing.assert_allclose(ours().values(), theirs().data, rtol=1e-4, atol=1e-5)
    return {"pinlane": ours, "SciPy": theirs}


@click.command(help=__doc__)
@click.option("-r", "--rounds", type=click.IntRange(min=1), default=9)
@click.option("--size", type=click.IntRange(min=1), default=20_000, help="Rows and columns.")
@click.option("--json", "json_path", is_flag=False, flag_value="-", metavar="[FILE]")
def main(rounds: int, size: int, json_path: str | None) -> None:
    warnings.filterwarnings("ignore", "Sparse .* (beta state|implicitly disabled)")
    readings = Readings()
    tables = {}
    for index_dtype in (np.int64, np.int32):
        rows = tables[f"{size:,} rows of {ENTRIES_PER_ROW}, {index_dtype.__name__} indices"] = []
        for function, count, repeats in (("add", 2, 15), ("addmm", 3, 1)):
            for layouts in itertools.product(("csr", "csc"), repeat=count):
                name = f"{function}({', '.join(layouts)})"
                key = f"{name}/{index_dtype.__name__}"
                readings[key] = race(contenders(size, layouts, index_dtype), rounds * repeats)
                ours, theirs = (readings.median(key, side) for side in ("pinlane", "SciPy"))
                rows.append(Row(name, "ms", ours, "SciPy", theirs, at_most=AT_MOST))
    publish(tables, readings, json_path)


if __name__ == "__main__":
    main()
