"""Draw a loader run: one panel per workload, one bar per contender."""

import click
import matplotlib
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.harness import Readings
from benchmarks.workloads import MAIN

LABELS = {
    "pinlane": "pinlane",
    "stock": "torch",
    "stock-0": "torch, no workers",
    "nodes": "torchdata nodes",
    "spdl-threads": "SPDL threads",
    "spdl-processes": "SPDL processes",
}
OURS, OTHERS, INK = "#1a66c2", "#b4bcc6", "#57606a"
# Text stays text and ids are fixed, so the file is small and changes only with the figures.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pinlane", "font.size": 9}


def draw(readings: Readings, workers: int, path: str) -> None:
    """Write the chart in the format that the path's suffix names."""
    workloads = [name for name in MAIN if f"{name}/pinlane" in readings]
    if not workloads:
        raise click.UsageError(f"The chart needs pinlane's speed on one of {', '.join(MAIN)}.")
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.5, 2.8), layout="constrained")
        panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
        for panel, name in zip(panels, workloads, strict=True):
            speeds = [readings.median(f"{name}/{side}", "batches_per_s") for side in LABELS]
            colours = [OURS if side == "pinlane" else OTHERS for side in LABELS]
            bars = panel.barh(list(LABELS.values()), [s or 0 for s in speeds], 0.7, color=colours)
            panel.bar_label(bars, [report.number(speed) for speed in speeds], padding=3)
            panel.set_title(name, loc="left", fontweight="bold")
            panel.set(xticks=[], xmargin=0.45, ylim=(len(LABELS) - 0.4, -0.6))
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        title = f"Pinned batches per second, with {workers} workers (each panel has its own scale)"
        figure.suptitle(title, x=0.005, ha="left", fontsize=11)
        figure.supxlabel(f"Host side only: {report.machine()}", x=0.005, ha="left", size=8, c=INK)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
