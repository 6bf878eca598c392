"""Rewrite the tables and the chart of the manual from the results of `make bench`.

A page marks a table with `<!-- results: PART TABLE -->` before it and `<!-- end -->` after it.
PART.json holds the results, and TABLE is a function of tables.py or sentences.py.
A part that other programs disturbed, or that had only one round, is refused. The rest are written.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import click

from benchmarks.publish.results import Results
from benchmarks.publish.sentences import CAUSES, SENTENCES, unexplained
from benchmarks.publish.tables import TABLES, Table

PAGES = ("README.md", "docs/benchmarks.md")
CHART = "docs/benchmark.svg"
MARKED = re.compile(r"(<!-- results: (\w+) (\w+) -->\n).*?(<!-- end -->)", re.S)
FIGURE = re.compile(r"[-*\d][-*\d.,x()±% ]*")


def markdown(table: Table) -> str:
    """Columns of figures align right."""
    header, *rows = table
    rule = [
        "--:" if all(FIGURE.fullmatch(row[column]) for row in rows) else "---"
        for column in range(len(header))
    ]
    header_line, *lines = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([header_line, f"|{'|'.join(rule)}|", *lines])


def rewritten(text: str, results: dict[str, Results]) -> str:
    """The page with new tables. Those of a part that has no results stay as they are."""

    def replace(match: re.Match) -> str:
        start, part, table, end = match.groups()
        if part not in results:
            return match[0]
        if table in SENTENCES:
            body = SENTENCES[table](results[part])
        else:
            body = markdown(TABLES[table](results[part]))
        return f"{start}\n{body}\n\n{end}" if body else start + end

    return MARKED.sub(replace, text)


def _publishable(
    folder: Path, parts: Iterable[str], texts: Collection[str]
) -> tuple[dict[str, Results], list[str]]:
    """The results that may be published, and the reason for each part that may not."""
    results = {}
    refusals = []
    for part in sorted(parts):
        if (path := folder / f"{part}.json").exists():
            try:
                found = Results(path)
                for text in texts:
                    rewritten(text, {part: found})
                results[part] = found
            except click.ClickException as error:
                refusals.append(f"Refused {part}. {error.message}")
    return results, refusals


@click.command(help=__doc__)
@click.option("--results", "folder", type=click.Path(path_type=Path), default="build/bench")
@click.option("--root", type=click.Path(exists=True, path_type=Path), default=".")
def main(folder, root):
    from benchmarks.publish import chart  # needs Matplotlib, which the tables do not

    texts = {root / page: (root / page).read_text() for page in PAGES}
    wanted = {part for text in texts.values() for _, part, *_ in MARKED.findall(text)}
    results, refusals = _publishable(folder, wanted, texts.values())
    if not (results or refusals):
        raise click.ClickException(f"There are no results in {folder}. Run `make bench` first.")
    for page, text in {page: rewritten(text, results) for page, text in texts.items()}.items():
        page.write_text(text)
    click.echo(f"Rewrote the tables of: {' '.join(sorted(wanted & results.keys()))}")
    if missing := wanted - results.keys():
        click.echo(f"Left as they were, for want of results: {' '.join(sorted(missing))}")
    if chart.SECTIONS.keys() <= results.keys():
        sections = [section(results[part].readings) for part, section in chart.SECTIONS.items()]
        chart.draw(sections, results["loader"].machine, root / CHART)
        click.echo(f"Drew {CHART}.")
    else:
        click.echo(f"Left {CHART} as it was. It needs the results of: {' '.join(chart.SECTIONS)}")
    if keys := [key for part in results.values() for key in unexplained(part)]:
        click.echo(f"Give each of these misses a cause in {CAUSES.name}, and run this again:")
        click.echo("\n".join(f'"{key}" = ""' for key in dict.fromkeys(keys)))
    if refusals:
        raise click.ClickException("\n".join(refusals))
