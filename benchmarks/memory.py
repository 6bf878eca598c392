"""The allocator against torch's, default and tuned: bytes locked, and speed."""

from collections.abc import Iterator
from functools import partial

import click

from benchmarks import blocks, report
from benchmarks.harness import MIB, Readings, in_turns
from benchmarks.report import Row

LIVE_BLOCKS = 64
CONTENDERS = ("pinlane", "stock", "tuned")
TRANSFERS = {
    "pinned": "to_device of 16 KiB, pinned",
    "unpinned": "to_device of 16 KiB, unpinned",
    "download": "to_host of 16 KiB",
}
SIZES = {"4 KiB": 4096, "1 MiB": MIB, "8 MiB": 8 * MIB, "128 MiB": 128 * MIB}


def plan(seconds: float) -> dict[str, dict[str, partial]]:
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
        "transfer": {
            name: partial(blocks.transfer, kind=kind, nbytes=16 << 10, seconds=seconds)
            for kind, name in TRANSFERS.items()
        },
        "empty": {
            f"cached empty of {size}, and release": partial(
                blocks.cached_empty, nbytes=SIZES[size], seconds=seconds
            )
            for size in ("4 KiB", "8 MiB")
        },
    }


def _rows(readings: Readings, group: str, name: str) -> Iterator[Row]:
    def figure(side: str, key: str) -> float | None:
        return readings.median(f"{name}/{side}", key)

    def row(unit: str, key: str, against: str, base: str, **target: float) -> Row:
        ran = [side for side in CONTENDERS[1:] if f"{name}/{side}" in readings]
        note = "; ".join(f"{side}: {figure(side, key) / figure(side, base):.2f}" for side in ran)
        ours = figure("pinlane", key)
        theirs = figure("pinlane", base)
        return Row(name, unit, ours, against, theirs, note=note, **target)

    def against_torch(unit: str, key: str) -> Iterator[Row]:
        ours = figure("pinlane", key)
        yield Row(name, unit, ours, "stock", figure("stock", key))
        yield Row(name, unit, ours, "tuned", figure("tuned", key))

    if group == "gpt2":
        yield row("locked MiB", "locked_mib", "asked for", "asked_mib", at_most=1.05)
    elif group == "churn":
        yield row("peak locked MiB", "locked_mib", "live peak", "asked_mib", at_most=1.35)
        yield from against_torch("driver allocations per 1,000, warm", "calls_per_1000")
        yield from against_torch("mean microseconds per allocation, warm", "mean_replace_us")
    elif group == "pin":
        yield row("GB/s", "gb_per_s", "memcpy", "copy_gb_per_s", at_least=0.9)
    else:
        ours = figure("pinlane", "us")
        most = 5 if group == "transfer" else 2.5
        yield Row(name, "microseconds", ours, "stock", figure("pinlane", "torch_us"), at_most=most)


@click.command(help=__doc__)
@report.choose("-g", "--rows", "groups", among=plan(0))
@report.choose("-c", "--contender", "contenders", among=CONTENDERS)
@report.options(rounds=2, seconds=0.3)
def main(groups, contenders, rounds, seconds, fresh, json_path):
    readings = Readings()
    rows = []
    for group in groups:
        named = plan(seconds)[group]
        trials = {
            f"{name}/{contender}": partial(trial, contender)
            for name, trial in named.items()
            for contender in contenders
            if contender != "tuned" or group in ("gpt2", "churn")  # it is tuned to lock less
        }
        # torch's churn is slow, and its three seeds give the spread.
        slow = {n: t for n, t in trials.items() if group == "churn" and not n.endswith("/pinlane")}
        readings.update(in_turns(slow, 1, fresh))
        readings.update(in_turns({n: t for n, t in trials.items() if n not in slow}, rounds, fresh))
        rows += [row for name in named for row in _rows(readings, group, name)]
    report.publish({"Memory": rows}, readings, json_path)


if __name__ == "__main__":
    main()
