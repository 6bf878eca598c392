"""Draw results: a row of panels for each kind of workload, and a bar for each contender."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import matplotlib
from matplotlib.figure import Figure, SubFigure

from benchmarks import report
from benchmarks.contenders import PEERS
from benchmarks.harness import Readings
from benchmarks.images import speeds as image_speeds
from benchmarks.images.workloads import RECIPES
from benchmarks.waiting import contenders as waiters
from benchmarks.waiting.shares import best
from benchmarks.waiting.workloads import TITLES as WAITING
from benchmarks.workloads import MAIN

OURS = "#1a66c2"
OTHERS = "#b4bcc6"
INK = "#57606a"
# Text stays text and ids are fixed, so the file is small and changes only with the figures.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pinlane", "font.size": 9}


@dataclasses.dataclass(frozen=True)
class Section:
    """A row of panels. Each maps the same labels to figures, or to None if not measured."""

    title: str
    panels: dict[str, dict[str, float | None]]
    label: Callable[[float], str] = report.number


def _speeds(
    readings: Readings, names: Iterable[str], bars: dict[str, Iterable[str]], figure: str
) -> dict:
    """Each bar shows the fastest of its setups. A workload that the first bar lacks is left out."""
    panels = {
        name: {label: readings.best(name, setups, figure)[1] for label, setups in bars.items()}
        for name in names
    }
    return {name: panel for name, panel in panels.items() if next(iter(panel.values()))}


def images(readings: Readings) -> Section:
    bars = {"pinlane": ["plain"], "pinlane, fused": ["fused"], "pinlane, cached too": ["both"]}
    bars |= {"torch": ["stock"], "best peer": image_speeds.PEERS}
    panels = _speeds(readings, RECIPES, bars, "images_per_s")
    return Section("Real pipelines: pinned images per second", panels)


def waiting(readings: Readings) -> Section:
    bars = {"pinlane": ["pinlane-options"], "torch": ["torch"], "best peer": waiters.PEERS}
    panels = {
        name: {label: best(readings, name, contenders)[1] for label, contenders in bars.items()}
        for name in WAITING
    }
    title = "Waiting workloads: share of the limit, with pinlane's concurrency= or seed="
    return Section(title, panels, "{:.2f}".format)


def transport(readings: Readings) -> Section:
    bars = {"pinlane": ["pinlane"], "torch": ["stock"], "best peer": PEERS}
    panels = _speeds(readings, [name for name in MAIN if name != "jpegs"], bars, "batches_per_s")
    title = "Transport-bound workloads, which decode nothing: pinned batches per second"
    return Section(title, panels)


SECTIONS = {"images": images, "waiting": waiting, "loader": transport}


def _draw_section(row: SubFigure, section: Section) -> None:
    if not section.panels:
        raise click.UsageError(f"pinlane ran no workload of the chart's row '{section.title}'.")
    row.suptitle(section.title, x=0.005, ha="left", fontsize=11)
    panels = row.subplots(1, len(section.panels), sharey=True, squeeze=False)[0]
    for panel, (name, figures) in zip(panels, section.panels.items(), strict=True):
        colours = [OURS if label.startswith("pinlane") else OTHERS for label in figures]
        bars = panel.barh(list(figures), [f or 0 for f in figures.values()], 0.7, color=colours)
        panel.bar_label(bars, [section.label(f) if f else "-" for f in figures.values()], padding=3)
        panel.set_title(name, loc="left", fontweight="bold", fontsize=10)
        panel.set(xticks=[], xmargin=0.45, ylim=(len(figures) - 0.4, -0.6))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)


def draw(sections: list[Section], machine: str, path: str | Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.5, 0.3 + 1.6 * len(sections)), layout="constrained")
        rows = figure.subfigures(len(sections), squeeze=False, hspace=0.08)[:, 0]
        for row, section in zip(rows, sections, strict=True):
            _draw_section(row, section)
        note = f"Each panel has its own scale. Host side only, on {machine.partition(',')[0]}."
        figure.supxlabel(note, x=0.005, ha="left", size=8, c=INK)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
