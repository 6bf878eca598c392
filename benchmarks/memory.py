"""The allocator against stock torch's: bytes locked, and the speed of pinning and allocating."""

from collections.abc import Iterator
from functools import partial

import click

from benchmarks import blocks, report
from benchmarks.harness import MIB, Readings, in_turns
from benchmarks.report import Row

LIVE_BLOCKS = 64
SIZES = {"4 KiB": 4096, "1 MiB": MIB, "8 MiB": 8 * MIB, "128 MiB": 128 * MIB}


def _plan(seconds: float) -> dict[str, dict[str, partial]]:
    """For each kind of row: its names, and the trial that takes a contender."""
    return {
        "gpt2": {"GPT-2's weights": partial(blocks.gpt2)},
        "churn": {
            f"{LIVE_BLOCKS} live blocks, seed {n}": partial(blocks.churn, count=LIVE_BLOCKS, seed=n)
            for n in range(3)
        },
        "pin": {
            f"pin_memory of {size}": partial(blocks.pin, nbytes=SIZES[size], seconds=seconds)
            for size in ("1 MiB", "8 MiB", "128 MiB")
        },
        "empty": {
            f"cached empty of {size}, and release": partial(
                blocks.cached_empty, nbytes=SIZES[size], seconds=seconds
            )
            for size in ("4 KiB", "8 MiB")
        },
    }


def _rows(readings: Readings, group: str, name: str) -> Iterator[Row]:
    ours, stock = (partial(readings.median, f"{name}/{side}") for side in ("pinlane", "stock"))

    def row(unit: str, figure: str, against: str, base: str, **target: float) -> Row:
        note = f"stock's ratio: {stock(figure) / stock(base):.2f}"
        return Row(name, unit, ours(figure), against, ours(base), note=note, **target)

    if group == "gpt2":
        yield row("locked MiB", "locked_mib", "asked for", "asked_mib", at_most=1.05)
    elif group == "churn":
        yield row("peak locked MiB", "locked_mib", "live peak", "asked_mib", at_most=1.35)
        calls = "calls_per_1000"
        yield Row(name, "driver allocations per 1,000, warm", ours(calls), "stock", stock(calls))
    elif group == "pin":
        yield row("GB/s", "gb_per_s", "memcpy", "copy_gb_per_s", at_least=0.9)
    else:
        yield Row(name, "microseconds", ours("us"), "stock", stock("us"), at_most=5)


@click.command(help=__doc__)
@report.choose("-g", "--rows", "groups", among=_plan(0))
@report.options(rounds=3, seconds=0.3)
def main(groups, rounds, seconds, fresh, json_path):
    readings, rows = Readings(), []
    for group in groups:
        named = _plan(seconds)[group]
        plan = {
            f"{name}/{contender}": partial(trial, contender)
            for name, trial in named.items()
            for contender in ("pinlane", "stock")
        }
        # Byte counts come out the same every time.
        readings.update(in_turns(plan, 1 if group in ("gpt2", "churn") else rounds, fresh))
        rows += [row for name in named for row in _rows(readings, group, name)]
    report.publish({"Memory": rows}, readings, json_path)


if __name__ == "__main__":
    main()
