"""The results of one part of the benchmarks, read back from its JSON file."""

import json
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Readings


class Results:
    """A part's readings, its rows with their verdicts, and the machine that they came from."""

    def __init__(self, path: Path) -> None:
        content = json.loads(path.read_text())
        self.machine: str = content["machine"]
        self.readings = Readings(content["readings"])
        self.rows: list[dict] = [row for rows in content["tables"].values() for row in rows]

    def figure(self, name: str, contender: str, figure: str = "batches_per_s") -> float | None:
        return self.readings.median(f"{name}/{contender}", figure)

    def cell(self, name: str, contender: str, figure: str = "batches_per_s") -> str:
        return report.number(self.figure(name, contender, figure))

    def fastest(self, name: str, contenders: tuple[str, ...]) -> float | None:
        """The best speed among those of the contenders that ran."""
        return max(filter(None, (self.figure(name, c) for c in contenders)), default=None)

    def marked(self, text: str, name: str, **fields: str) -> str:
        """The text, in bold if a row with this name and these fields missed its target."""
        wanted = {"name": name, "met": False, **fields}.items()
        return f"**{text}**" if any(wanted <= row.items() for row in self.rows) else text
