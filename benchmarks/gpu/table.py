"""The rows of the GPU benchmark, their results, and the Markdown table of both."""

import dataclasses
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Result:
    """What one row measured. Without a `value`, the `note` says why there is none."""

    value: float | None = None
    peak_mib: float | None = None
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Row:
    """One measurement. `measure` must be picklable, since it runs in another process."""

    subject: str
    variant: str
    unit: str
    measure: Callable[[], Result]
    process: str
    """Neighbouring rows with the same name here share a process."""
    baseline: str | None = None
    """The variant of the same subject that the ratio is taken against."""

    @property
    def name(self) -> str:
        return f"{self.subject}: {self.variant}"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(heading: str, rows: list[Row], results: Mapping[str, Result]) -> str:
    """The table of all rows. Those that have no result yet are marked as not run."""
    lines = [
        heading,
        "",
        "| Measurement | Variant | Figure | Unit | Ratio | Peak device MiB | Note |",
        "|---|---|--:|---|--:|--:|---|",
    ]
    for row in rows:
        result = results.get(row.name, Result(note="NOT RUN"))
        baseline = results.get(f"{row.subject}: {row.baseline}", Result()).value
        ratio = f"{result.value / baseline:.2f}" if result.value and baseline else ""
        note = " ".join(result.note.split()).replace("|", "\\|")
        figures = [_number(result.value), row.unit, ratio, _number(result.peak_mib)]
        lines.append(f"| {' | '.join([row.subject, row.variant, *figures, note])} |")
    return "\n".join(lines) + "\n"
