"""The manual's generated text that is no table, from one part's results."""

import dataclasses
import tomllib
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.images.workloads import JPEGS, STARTING_BATCHES
from benchmarks.publish.results import NAMES, Results, over, shown
from benchmarks.publish.tables import target
from benchmarks.report import Row

CAUSES = Path(__file__).with_name("causes.toml")


def machine(results: Results) -> str:
    return f"Measured on {results.machine}."


def cache_cost(results: Results) -> str:
    files = JPEGS.batch_size * (STARTING_BATCHES + JPEGS.batches)
    size = results.figure("training", "both", "cache_mib") * 1000 / files
    first = results.figure("training", "both", "first_images_per_s")
    filling = over(first, results.figure("training", "fused", "images_per_s"))
    return (
        f"The cache costs memory, {shown(size)} MiB for 1,000 JPEGs of 500x375, and the epoch "
        f"that fills it runs at {shown(filling, '{:.2f}'.format)} of the fused speed."
    )


def one_core(results: Results) -> str:
    rows = [row for row in results.rows if row.name == "one core"]
    cores = [f"{shown(row.theirs / row.ours)} for {row.against}" for row in rows]
    return (
        f"By that measure, one core of the trainer's host receives {shown(rows[0].ours)} float "
        f"images a second. The cores that a full link would need are {' and '.join(cores)}."
    )


def _key(results: Results, row: Row) -> str:
    against = NAMES.get(row.against, row.against)
    return f"{results.part}, {results.label(row)}: {row.unit} over {against}"


def _causes(results: Results) -> list[tuple[Row, str]]:
    known = tomllib.loads(CAUSES.read_text())

    def cause(key: str) -> str:
        return next((known[pattern] for pattern in known if fnmatchcase(key, pattern)), "")

    return [(row, cause(_key(results, row))) for row in results.rows if row.met is False]


def _tie(row: Row) -> str:
    """A remark for a miss whose target lies within the spread of its rounds."""
    rounds = getattr(row.ratio, "rounds", ())
    met = sum(dataclasses.replace(row, ours=ratio, theirs=1).met for ratio in rounds)
    return f", though {met} of {len(rounds)} rounds met it" if met else ""


def unexplained(results: Results) -> list[str]:
    """The keys that causes.toml lacks for this part's misses."""
    return [_key(results, row) for row, cause in _causes(results) if not cause]


def misses(results: Results) -> str:
    return "\n".join(
        f"- {_key(results, row)} is {shown(row.ratio)}, not {target(row)}{_tie(row)}. "
        f"{cause}".rstrip()
        for row, cause in _causes(results)
    )


SENTENCES: dict[str, Callable[[Results], str]] = {
    text.__name__: text for text in (machine, cache_cost, one_core, misses)
}
