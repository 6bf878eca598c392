"""Fused transforms and the cache against torch's loader and DALI, all of them really pinning."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks import report
from benchmarks.contenders import imports_of
from benchmarks.harness import Readings, Trial, in_turns
from benchmarks.images import trials
from benchmarks.images.workloads import RECIPES
from benchmarks.pipelines.speeds import is_installed
from benchmarks.pipelines.workloads import imagefolder
from benchmarks.report import Row

MAIN = ("stock", "plain", "fused", "both")
PEERS = ("dali", "grain-threads")
CONTENDERS = {
    "stock": "torch's loader",
    "list": "torch's loader, decoded images in a list",
    "dali": "DALI's CPU operators (other pixels)",
    "grain-threads": "Grain's threads",
    "plain": "pinlane, no option",
    "fused": "`fuse_transforms=True`",
    "cache": "`cache=`",
    "half": "Both, with a cache for half the files",
    "both": "Both",
}
FILLING = 0.9  # of the speed without a cache
WARM = "fused, warm cache"


def _runs(contender: str, name: str) -> bool:
    if contender == "dali":  # we have written only this pipeline in its operators
        return RECIPES[name].make is imagefolder
    if contender == "grain-threads":  # `pipelines` has it on the training recipe, far behind DALI
        return name != "training"
    return contender in MAIN or name == "training"


def require_torchs_batches(readings: Readings, name: str) -> None:
    """Raise unless every contender but the peers gave torch's batches, in every round."""
    expected = readings[f"{name}/stock"][0]["fingerprint"]
    for contender in CONTENDERS.keys() - set(PEERS):
        if any(r["fingerprint"] != expected for r in readings.get(f"{name}/{contender}", ())):
            raise click.ClickException(f"On {name}, the batches of {contender} are not torch's.")


def _rows(readings: Readings, name: str) -> Iterator[Row]:
    speed = {side: readings.median(f"{name}/{side}", "images_per_s") for side in CONTENDERS}
    recipe = RECIPES[name]
    row = functools.partial(Row, name, "images/s")
    yield row(speed["fused"], "stock", speed["stock"], recipe.fused, note="fused")
    peer = readings.best(name, PEERS, "images_per_s")
    yield row(speed["fused"], *peer, 1 if name == "training" else None, note="fused")
    yield row(speed["plain"], "stock", speed["stock"], note="only the import")
    yield row(speed["both"], "stock", speed["stock"], recipe.warm, note=WARM)
    yield row(speed["both"], "list", speed["list"], note=WARM)
    yield row(speed["half"], "stock", speed["stock"], note="fused, half in the cache")
    yield row(speed["cache"], "stock", speed["stock"], note="not fused, warm cache")
    filling = readings.median(f"{name}/both", "first_images_per_s")
    yield row(filling, "fused", speed["fused"], recipe.warm and FILLING, note="filling the cache")


def _trial(contender: str, *arguments: object) -> Trial:
    return functools.partial(
        trials.peer if contender in PEERS else trials.speed, contender, *arguments
    )


@click.command(help=f"{__doc__} torch's loader always runs, since its batches are the reference.")
@report.choose("-w", "--workload", "names", among=RECIPES)
@report.choose("-c", "--contender", "contenders", among=CONTENDERS)
@click.option("--workers", type=click.IntRange(min=1), default=2)
@click.option("--tiny", is_flag=True, help="Twenty files of each kind, to try the code.")
@report.options(rounds=2, seconds=1.0)
def main(names, contenders, workers, tiny, rounds, seconds, fresh, json_path):
    if not (is_installed("torchvision") and is_installed("numba")):
        raise click.ClickException("This needs torchvision and Numba: `make bench BENCH=images`.")
    sides = [side for side in CONTENDERS if side in (*contenders, "stock")]
    if "dali" in sides and not is_installed("nvidia.dali"):
        sides.remove("dali")
        click.echo("DALI is left out, as it is not installed. `make bench` installs it.", err=True)
    pairs = [(n, side) for n in names for side in sides if _runs(side, n)]
    files = {name: RECIPES[name].files.tiny() if tiny else RECIPES[name].files for name in names}
    preload = ["torchvision.transforms.v2", *["timm.data"] * ("randaugment" in names)]
    preload += imports_of(side for _, side in pairs)
    with tempfile.TemporaryDirectory(prefix="pinlane-bench-") as folder:
        root = Path(folder)
        for each in set(files.values()):
            each.write(root)
        first = functools.partial(trials.first_start, names[0], files[names[0]], root, workers)
        plan = {f"{n}/{c}": _trial(c, n, files[n], root, workers, seconds) for n, c in pairs}
        if not tiny:
            in_turns({"warm-up": first}, 1, fresh, preload=preload)  # fills Numba's usual cache
            plan[f"{names[0]}/compiling"] = functools.partial(first, compiles=True)
        readings = in_turns(plan, rounds, fresh, preload=preload)
    for name in names:
        require_torchs_batches(readings, name)
    rows = [row for name in names for row in _rows(readings, name)]
    report.publish({"Fused transforms and the cache": rows}, readings, json_path)
