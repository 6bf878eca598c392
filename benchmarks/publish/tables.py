"""The manual's tables. Each function yields a header and then rows, from one part's results."""

from collections.abc import Callable, Iterator

from benchmarks import loader, memory, scale
from benchmarks.contenders import GRAIN, PEERS
from benchmarks.images import speeds as image_speeds
from benchmarks.images.workloads import RECIPES
from benchmarks.pipelines.workloads import TITLES as PIPELINES
from benchmarks.publish.results import Results
from benchmarks.report import number
from benchmarks.waiting import contenders as waiters
from benchmarks.waiting.shares import share
from benchmarks.waiting.workloads import TITLES as WAITING_TITLES
from benchmarks.waiting.workloads import WORKLOADS as WAITING
from benchmarks.workloads import MAIN, WORKLOADS

Table = Iterator[list[str]]
SPEED = loader.UNITS["batches_per_s"]


def _ratio(ours: float | None, theirs: float | None = 1, form: str = "{:.2f}") -> str:
    return "-" if ours is None or not theirs else form.format(ours / theirs)


def _times(ours: float | None, theirs: float | None) -> str:
    return _ratio(ours, theirs, "{:.1f}x")


def any_rows(results: Results) -> Table:
    """A part's rows as it prints them."""
    yield ["", "Unit", "pinlane", "Against", "Its figure", "Ratio", "Target", "Note"]
    for row in results.rows:
        bounds = [f"at {end} {row[f'at_{end}']:g}" for end in ("least", "most") if row[f"at_{end}"]]
        ratio = _ratio(row["ratio"], form="**{:.2f}**" if row["met"] is False else "{:.2f}")
        figures = [number(row["ours"]), row["against"], number(row["theirs"]), ratio]
        yield [row["name"], row["unit"], *figures, " and ".join(bounds), row["note"]]


def pipelines_in_short(results: Results) -> Table:
    yield ["Real pipelines", "Over torch's loader", "Over Grain", "Share of the limit"]
    for name, title in PIPELINES.items():
        ours = results.figure(name, "pinlane")
        yield [
            title,
            _times(ours, results.figure(name, "stock")),
            _times(ours, results.fastest(name, GRAIN)),
            _ratio(ours, results.figure(name, "limit")),
        ]


def pipelines(results: Results) -> Table:
    peers = ["Grain threads", "Grain processes", "DALI"]
    yield ["Pipeline", "Batches/s", "torch", "Ratio", "Limit", "Share of it", *peers]
    for name in PIPELINES:
        cells = [name, results.cell(name, "pinlane")]
        for side in ("stock", "limit"):
            ratio = _ratio(results.figure(name, "pinlane"), results.figure(name, side))
            cells += [results.cell(name, side), results.marked(ratio, name, against=side)]
        yield [*cells, *(results.cell(name, peer) for peer in (*GRAIN, "dali"))]


def images(results: Results) -> Table:
    over = ["Fused, over torch", "Fused with a warm cache, over torch"]
    yield ["Recipe", "torch, images/s", *over, "Filling the cache, over fused"]
    for name, recipe in RECIPES.items():
        stock, fused, both = (results.figure(name, s, "images_per_s") for s in image_speeds.MAIN)
        filling = results.figure(name, "both", "first_images_per_s")
        yield [
            recipe.title,
            number(stock),
            results.marked(_times(fused, stock), name, note="fused", against="stock"),
            results.marked(_times(both, stock), name, note=image_speeds.WARM),
            results.marked(_ratio(filling, fused), name, against="fused"),
        ]


def images_in_short(results: Results) -> Table:
    yield ["Over torch's loader, with the same batches", "Fused", "Fused, with a warm cache"]
    for name, recipe in RECIPES.items():
        stock, *ours = (results.figure(name, s, "images_per_s") for s in image_speeds.MAIN)
        yield [recipe.title, *(_times(speed, stock) for speed in ours)]


def image_contenders(results: Results) -> Table:
    costs = {"first_images_per_s": "In the first epoch", "start_s": "Seconds to start"}
    costs |= {"resident_mib": "Processes, MiB"}
    costs |= {"cache_mib": "Cache, MiB", "hit_rate": "Hit rate"}
    yield ["The training recipe", "Images/s", "Over torch", *costs.values()]
    stock = results.figure("training", "stock", "images_per_s")
    titles = image_speeds.CONTENDERS | {"compiling": "Both, in the run that compiles the kernel"}
    for side, title in titles.items():
        speed = results.figure("training", side, "images_per_s")
        ratio = _times(speed, stock)
        if side == "fused":
            ratio = results.marked(ratio, "training", note="fused")
        yield [title, number(speed), ratio, *(results.cell("training", side, c) for c in costs)]


def waiting_in_short(results: Results) -> Table:
    yield ["Waiting workloads, as shares of the limit", "torch", "Grain", "pinlane", "With"]
    for name, title in WAITING_TITLES.items():
        shares = [share(results.readings, name, c) for c in ("torch", "grain", "pinlane-options")]
        yield [title, *map(_ratio, shares), f"`{WAITING[name].option}`"]


def waiting(results: Results) -> Table:
    peers = ["Grain", "SPDL", "torchdata"]
    yield ["Workload", "Option", "pinlane", "Target", "Without the option", "torch", *peers]
    for name, workload in WAITING.items():
        ours, *others = (
            _ratio(share(results.readings, name, contender))
            for contender in ("pinlane-options", "pinlane", "torch", *waiters.PEERS)
        )
        target = _ratio(workload.required)
        yield [name, f"`{workload.option}`", results.marked(ours, name), target, *others]


def transport_in_short(results: Results) -> Table:
    names = [name for name in MAIN if name != "jpegs"]

    def over(others: tuple[str, ...]) -> list[str]:
        return [_times(results.figure(n, "pinlane"), results.fastest(n, others)) for n in names]

    yield ["Transport-bound workloads, which decode nothing", *names]
    yield ["Over torch's loader", *over(("stock",))]
    yield ["Over the fastest peer", *over(PEERS)]


def against_torch(results: Results) -> Table:
    costs = ["Trainer's CPU, ms a batch", "torch", "Locked MiB", "torch"]
    yield ["Workload", "Batches/s", "torch", "Ratio", "Target", *costs]
    for name in WORKLOADS:
        ratio = _ratio(results.figure(name, "pinlane"), results.figure(name, "stock"), "{:.1f}")
        cells = [name, results.cell(name, "pinlane"), results.cell(name, "stock")]
        cells.append(results.marked(ratio, name, unit=SPEED, against="stock", note=""))
        cells.append(f"{loader.OVER_STOCK.get(name, 1):g}")
        for figure in ("cpu_ms", "locked_mib"):
            ours, theirs = (results.cell(name, side, figure) for side in ("pinlane", "stock"))
            cells += [results.marked(ours, name, unit=loader.UNITS[figure]), theirs]
        yield cells


def against_peers(results: Results) -> Table:
    columns = {
        "pinlane": "pinlane",
        "stock-0": "torch, no workers",
        "nodes": "torchdata nodes",
        "spdl-threads": "SPDL threads",
        "spdl-processes": "SPDL processes",
        "grain-threads": "Grain threads",
        "grain-processes": "Grain processes",
        "limit": "Limit",
    }
    yield ["Workload", *columns.values(), "Over the fastest peer", "Target"]
    for name in WORKLOADS:
        cells = {side: results.cell(name, side) for side in columns}
        cells["pinlane"] = results.marked(cells["pinlane"], name, against="limit")
        ratio = _ratio(results.figure(name, "pinlane"), results.fastest(name, PEERS), "{:.1f}")
        ratio = results.marked(ratio, name, note="the fastest peer")
        yield [name, *cells.values(), ratio, number(loader.OVER_PEERS.get(name))]


def without_workers(results: Results) -> Table:
    yield ["Workload", "Batches/s", "torch", "Ratio"]
    for name in WORKLOADS:
        ours, theirs = (results.figure(name, side) for side in ("pinlane-0", "stock-0"))
        ratio = results.marked(_ratio(ours, theirs), name, note="both without workers")
        yield [name, number(ours), number(theirs), ratio]


def starting(results: Results) -> Table:
    yield ["Workload", "To the first batch", "torch", "An epoch of 8 batches", "torch"]
    for name in MAIN:
        cells = [name]
        for figure in ("first_batch_ms", "epoch_ms"):
            ours, theirs = (results.cell(name, f"{s}/start", figure) for s in ("pinlane", "stock"))
            cells += [results.marked(ours, name, unit=loader.UNITS[figure]), theirs]
        yield cells


def allocator(results: Results) -> Table:
    plan = memory.plan(seconds=0)

    def row(title: str, names: list[str], key: str, base: str = "", target: str = "") -> list[str]:
        """One figure, or one ratio, of each contender. Several trials give a range."""
        cells = []
        for side in memory.CONTENDERS:
            values = [results.figure(name, side, key) for name in names]
            if None in values:
                cells.append("-")
                continue
            if base:
                values = [
                    results.figure(n, side, key) / results.figure(n, side, base) for n in names
                ]
            ends = map(_ratio if base else number, (min(values), max(values)))
            cells.append(" to ".join(dict.fromkeys(ends)))
        if target and any(results.marked("", name) for name in names):
            cells[0] = f"**{cells[0]}**"
        return [title, *cells, target]

    weights, churn, sizes = [*plan["gpt2"]], [*plan["churn"]], ("locked_mib", "asked_mib")
    yield ["", "pinlane", "torch", "torch, tuned", "Target"]
    yield row("GPT-2's weights: bytes locked over bytes asked for", weights, *sizes, "at most 1.05")
    yield row("Churn: peak locked over peak live", churn, *sizes, "at most 1.35")
    yield row("Churn: driver allocations in 1,000 steps, warm", churn, "calls_per_1000")
    yield row("Churn: mean µs for a release and an allocation, warm", churn, "mean_replace_us")
    for name in plan["pin"]:
        title = f"{name}: speed over a plain copy's"
        yield row(title, [name], "gb_per_s", "copy_gb_per_s", "at least 0.9")
    for name in plan["empty"]:
        yield row(f"A {name}, µs", [name], "us")
        yield row(f"A {name}: time over torch's", [name], "us", "torch_us", "at most 2.5")
    for name in plan["transfer"]:
        yield row(f"{name}, µs", [name], "us")
        yield row(f"{name}: time over torch's", [name], "us", "torch_us", "at most 5")


def growth(results: Results) -> Table:
    def grown(name: str, side: str, figure: str) -> str:
        axis = scale.AXES[name]
        sizes = (axis.large, axis.usual)
        return _ratio(*(results.figure(f"{name}/{size}", side, figure) for size in sizes), "{:.1f}")

    yield ["From, to", "Time a batch or step", "Trainer's CPU", "Locked", "Resident, all processes"]
    for name, axis in scale.AXES.items():
        cells = [f"{axis.usual} to {axis.large} {axis.what}"]
        figures = ("replace_us", "", "locked_mib", "") if name == "blocks" else scale.LOADER_FIGURES
        for figure in figures:
            if not figure:
                cells.append("-")
                continue
            row = f"{axis.large} {axis.what}"
            ours = results.marked(grown(name, "pinlane", figure), row, unit=scale.UNITS[figure])
            cells.append(f"{ours} ({grown(name, 'stock', figure)})")
        yield cells


TABLES: dict[str, Callable[[Results], Table]] = {
    table.__name__: table
    for table in (
        *(any_rows, pipelines_in_short, pipelines, waiting_in_short, waiting, transport_in_short),
        *(images, images_in_short, image_contenders),
        *(against_torch, against_peers, without_workers, starting, allocator, growth),
    )
}
