"""The manual's tables. Each function yields a header and then rows, from one part's results."""

from collections.abc import Callable, Iterator

from benchmarks import loader, memory
from benchmarks.contenders import PEERS
from benchmarks.figure import Figure
from benchmarks.images import speeds as image_speeds
from benchmarks.images.workloads import RECIPES
from benchmarks.pipelines import speeds as pipeline_speeds
from benchmarks.pipelines.workloads import TITLES as PIPELINES
from benchmarks.publish.results import NAMES, Results, over, shown
from benchmarks.report import Row
from benchmarks.waiting import contenders as waiters
from benchmarks.waiting import shares
from benchmarks.waiting.workloads import TITLES as WAITING_TITLES
from benchmarks.waiting.workloads import WORKLOADS as WAITING
from benchmarks.workloads import MAIN, WORKLOADS

Table = Iterator[list[str]]
SPEED = loader.UNITS["batches_per_s"]


def _ratio(ours: float | None, theirs: float | None = 1) -> str:
    return shown(over(ours, theirs), "{:.2f}".format)


def _times(ours: float | None, theirs: float | None) -> str:
    return shown(over(ours, theirs), "{:.1f}x".format)


def _named(cell: str, peer: str) -> str:
    return f"{cell} {peer}".strip()


def target(row: Row) -> str:
    bounds = {"≥": row.at_least, "≤": row.at_most}
    return " ".join(f"{sign}{bound:.3g}" for sign, bound in bounds.items() if bound)


def any_rows(results: Results) -> Table:
    """A part's rows as it prints them."""
    yield ["", "pinlane", "Against", "Ratio", "Target"]
    for row in results.rows:
        ratio = f"**{_ratio(row.ratio)}**" if row.met is False else _ratio(row.ratio)
        against = f"{NAMES.get(row.against, row.against)}: {shown(row.theirs)}"
        yield [results.label(row), f"{shown(row.ours)} {row.unit}", against, ratio, target(row)]


def images(results: Results) -> Table:
    yield ["Over torch's loader", "Only the import", "Fused", "Cached too", "The best peer"]
    for name, recipe in RECIPES.items():
        stock, *ours = (results.figure(name, side, "images_per_s") for side in image_speeds.MAIN)
        peer, theirs = results.best_peer(name, image_speeds.PEERS, "images_per_s")
        cells = [_times(speed, stock) for speed in ours]
        yield [recipe.title, *cells, _named(_times(theirs, stock), peer)]


def cache_costs(results: Results) -> Table:
    yield ["Recipe", "torch, images/s", "First epoch with a cache, over fused", "Cache, MiB"]
    for name in RECIPES:
        stock, fused = (results.figure(name, side, "images_per_s") for side in ("stock", "fused"))
        filling = _ratio(results.figure(name, "both", "first_images_per_s"), fused)
        size = shown(results.figure(name, "both", "cache_mib"))
        yield [name, shown(stock), results.marked(filling, name, against="fused"), size]


def image_contenders(results: Results) -> Table:
    costs = {"start_s": "Seconds to start", "resident_mib": "Processes, MiB"}
    yield ["The training recipe", "Over torch", *costs.values()]
    stock = results.figure("training", "stock", "images_per_s")
    titles = image_speeds.CONTENDERS | {"compiling": "Both, compiling the kernel"}
    for side, title in titles.items():
        if f"training/{side}" in results.readings:
            ratio = _times(results.figure("training", side, "images_per_s"), stock)
            yield [title, ratio, *(shown(results.figure("training", side, c)) for c in costs)]


def pipelines(results: Results) -> Table:
    yield ["Only the import changed", "Over torch", "Over the best peer", "Share of the limit"]
    for name, title in PIPELINES.items():
        ours = results.figure(name, "pinlane")
        peer, theirs = results.best_peer(name, pipeline_speeds.PEERS)
        yield [
            title,
            _times(ours, results.figure(name, "stock")),
            _named(_times(ours, theirs), peer),
            _ratio(ours, results.figure(name, "limit")),
        ]


def waiting(results: Results) -> Table:
    yield ["Share of the limit", "torch", "The best peer", "pinlane", "With"]
    for name, title in WAITING_TITLES.items():
        torch, ours = (
            shares.share(results.readings, name, c) for c in ("torch", "pinlane-options")
        )
        peer, theirs = shares.best(results.readings, name, waiters.PEERS)
        best = _named(_ratio(theirs), NAMES.get(peer, peer))
        yield [title, _ratio(torch), best, _ratio(ours), f"`{WAITING[name].option}`"]


def transport(results: Results) -> Table:
    yield ["Workload", "Over torch", "Over the best peer", "Without workers, over torch's"]
    for name in WORKLOADS:
        ours = results.figure(name, "pinlane")
        stock = _times(ours, results.figure(name, "stock"))
        peer, theirs = results.best_peer(name, PEERS)
        alone = _ratio(*(results.figure(name, side) for side in ("pinlane-0", "stock-0")))
        yield [
            name,
            results.marked(stock, name, unit=SPEED, against="stock", note=""),
            _named(results.marked(_times(ours, theirs), name, note="the fastest peer"), peer),
            results.marked(alone, name, note="both without workers"),
        ]


def costs(results: Results) -> Table:
    """Each cost of the main workloads, beside torch's."""
    columns = {"batches_per_s": "", "cpu_ms": "", "locked_mib": ""}
    columns |= {"first_batch_ms": "/start", "epoch_ms": "/start"}
    yield ["pinlane (torch)", *(loader.UNITS[figure] for figure in columns)]
    for name in MAIN:
        cells = [name]
        for figure, trial in columns.items():
            ours, theirs = (results.figure(name, s + trial, figure) for s in ("pinlane", "stock"))
            cells.append(f"{shown(ours)} ({shown(theirs)})")
        yield cells


def on_ray(results: Results) -> Table:
    yield ["", "Batches/s", "Share of the limit", "Over Ray Data", "Host, ms", "Loop, ms"]
    for row in results.rows:
        if row.against in ("limit", "linear"):
            peer = _times(row.ours, results.figure(row.name, "ray_data"))
            cpu = [results.figure(row.name, "pinlane", each) for each in ("host_ms", "thread_ms")]
            yield [row.name, shown(row.ours), _ratio(row.ratio), peer, *map(shown, cpu)]


def allocator(results: Results) -> Table:
    plan = memory.plan(seconds=0)

    def row(title: str, names: list[str], key: str, base: str = "", target: str = "") -> list[str]:
        """One figure, or one ratio, of each contender, over all rounds of these trials."""
        cells = []
        for side in memory.CONTENDERS:
            rounds = [each for name in names for each in results.readings.get(f"{name}/{side}", ())]
            values = [each[key] / (each[base] if base else 1) for each in rounds]
            cells.append(shown(Figure.median(values) if values else None))
        if target and any(results.marked("", name) for name in names):
            cells[0] = f"**{cells[0]}**"
        return [title, *cells, target]

    churn = [*plan["churn"]]
    sizes = ("locked_mib", "asked_mib")
    yield ["", "pinlane", "torch", "torch, tuned", "Target"]
    yield row("GPT-2's weights: locked over asked for", [*plan["gpt2"]], *sizes, "≤1.05")
    yield row("Churn: peak locked over peak live", churn, *sizes, "≤1.35")
    yield row("Churn: driver allocations in 1,000 steps", churn, "calls_per_1000")
    yield row("Churn: µs a step", churn, "mean_replace_us")
    for name in plan["pin"]:
        yield row(f"{name}: speed over a copy's", [name], "gb_per_s", "copy_gb_per_s", "≥0.9")
    for name in plan["empty"]:
        yield row(f"{name}, µs", [name], "us", target="≤2.5x")
    for name in plan["transfer"]:
        yield row(f"{name}, µs", [name], "us", target="≤5x")


TABLES: dict[str, Callable[[Results], Table]] = {
    table.__name__: table
    for table in (
        *(any_rows, images, cache_costs, image_contenders, pipelines, waiting),
        *(transport, costs, on_ray, allocator),
    )
}
