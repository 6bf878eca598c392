"""Tuned against untuned GEMMs on the CPU: whole training steps, and the cost of an untuned call."""

import contextlib
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import click
import torch
from torch import nn

from benchmarks.harness import Readings
from benchmarks.report import Row, publish
from pinlane.compute import tunable

NEVER_SLOWER = 0.97
ADDED_US = 2
MIN_TURNS = 9
# name: width, tokens in each of 8 sequences, and the least speed-up
LAYERS = {
    "width 512": (512, 128, 1.5),
    "width 256": (256, 64, NEVER_SLOWER),
    "width 192": (192, 16, NEVER_SLOWER),
    "width 64": (64, 16, NEVER_SLOWER),
    "width 16": (16, 4, NEVER_SLOWER),
}


def training_step(width: int, tokens: int) -> Callable[[], None]:
    """Forward, backward and SGD, without dropout: drawing its masks is no work of a GEMM's."""
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0, batch_first=True)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    batch, target = torch.randn(2, 8, tokens, width)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(batch), target).backward()
        optimizer.step()

    return step


def tune(run: Callable[[], object], folder: Path) -> tuple[Path, list[tunable.TunedGemm]]:
    folder.mkdir()
    with tunable.record(folder / "untuned.csv", device="cpu"):
        run()
    results = folder / "results.csv"
    return results, tunable.tune_gemm_in_file(folder / "untuned.csv", results, device="cpu")


def race(run, results: Path, seconds: float, calls: int) -> list[dict[str, float]]:
    """Seconds per call with and without the results. Short turns keep drift out of the ratio."""
    readings = []
    deadline = time.perf_counter() + seconds
    while len(readings) < MIN_TURNS or time.perf_counter() < deadline:
        reading = {}
        for side in ("stock", "tuned")[:: -1 if len(readings) % 2 else 1]:
            with contextlib.ExitStack() as block:
                # Entering cools the caches, once in a real run. Both sides start from that state.
                block.enter_context(tunable.apply(results))
                if side == "stock":
                    block.close()
                run()
                reading[side] = timeit.timeit(run, number=calls) / calls
        readings.append(reading)
    return readings


def untuned_calls() -> dict[str, Callable[[], object]]:
    """Tiny products, so that the routing is most of their time."""
    a = torch.randn(4, 4)
    bias = torch.randn(4)
    batch = torch.randn(2, 4, 4)
    # Routing first counts the elements of `a`, then of `b`. A tuned GEMM has 64 in each.
    alike = torch.randn(8, 8)
    column = torch.randn(8, 1)
    return {
        "mm": lambda: torch.mm(a, a),
        "addmm": lambda: torch.addmm(bias, a, a),
        "bmm": lambda: torch.bmm(batch, batch),
        "mm, one operand sized as if tuned": lambda: torch.mm(alike, column),
        "mm, both sized as if tuned": lambda: torch.mm(alike, alike),
    }


def override_everything(folder: Path) -> Path:
    """Results that move one GEMM of each operator off the default, whether or not that pays."""
    a = torch.randn(1, 4, 16)
    b = torch.randn(1, 16, 4)
    results, _ = tune(lambda: (a @ b, a[0] @ b[0], torch.addmm(b[0, 0], a[0], b[0])), folder)
    results.write_text(results.read_text().replace(",Default,", ",Gemm_OneDNN,"))
    return results


@click.command(help=__doc__)
@click.option("-s", "--seconds", type=click.FloatRange(min=0), default=4.0, help="Of each row.")
@click.option("--json", "json_path", is_flag=False, flag_value="-", metavar="[FILE]")
def main(seconds: float, json_path: str | None) -> None:
    torch.manual_seed(0)
    readings = Readings()
    steps = []
    calls = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, (width, tokens, at_least) in LAYERS.items():
            step = training_step(width, tokens)
            results, report = tune(step, Path(scratch, name))
            readings[name] = race(step, results, seconds, calls=1 if width > 64 else 4)
            stock = 1 / readings.median(name, "stock")
            ours = stock * statistics.median(r["stock"] / r["tuned"] for r in readings[name])
            moved = sum(entry.solution != "Default" for entry in report)
            note = f"{moved} of {len(report)} GEMMs left the default"
            steps.append(Row(name, "steps/s", ours, "untuned", stock, at_least, note=note))
        results = override_everything(Path(scratch, "calls"))
        for name, call in untuned_calls().items():
            readings[name] = race(call, results, seconds / 4, calls=500)
            added = statistics.median(r["tuned"] - r["stock"] for r in readings[name]) * 1e6
            note = f"a stock call takes {readings.median(name, 'stock') * 1e6:.2f} us"
            calls.append(Row(name, "us added", added, "budget", ADDED_US, at_most=1, note=note))
    tables = {"Training step of a transformer layer": steps, "Untuned calls inside apply": calls}
    publish(tables, readings, json_path)


if __name__ == "__main__":
    main()
