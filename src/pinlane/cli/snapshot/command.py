"""The options of `pinlane snapshot`, and its printed report."""

import dataclasses
import json
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from pinlane.cli.snapshot.page import (
    HOLDER_COLUMNS,
    NO_HISTORY,
    headline,
    holder_cells,
    refusal_notes,
    render,
)
from pinlane.cli.snapshot.summary import Summary, read
from pinlane.memory.snapshots import dumps
from pinlane.system.sizes import format_size, parse_limit

SITES_SHOWN = 10
_FILE = click.Path(dir_okay=False, path_type=Path)


def _size(_: click.Context, __: click.Parameter, text: str) -> int | None:
    try:
        return parse_limit(text, "it")
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


@click.command("snapshot")
@click.argument("file", type=_FILE)
@click.option("--html", type=_FILE, metavar="PAGE", help="Also write a self-contained web page.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--max-size",
    metavar="SIZE",
    default=f"{dumps.MAX_FILE_BYTES >> 20}MiB",
    show_default=True,
    callback=_size,
    help="Refuse a larger file.",
)
def command(file: Path, html: Path | None, as_json: bool, max_size: int | None) -> None:
    """Show who holds the pinned memory in FILE, which pinlane.dump_snapshot() wrote."""
    summary = read(file, max_size)
    if html is not None:
        if html.exists() and html.samefile(file):
            raise click.BadParameter("it would overwrite the snapshot", param_hint="--html")
        try:
            dumps.write_whole(html, render(summary, file.name).encode())
        except OSError as error:
            raise click.ClickException(f"Cannot write {html}: {error.strerror}.") from error
    if as_json:
        report = dataclasses.asdict(dataclasses.replace(summary, segments=[], timeline=[]))
        del report["segments"], report["timeline"]
        click.echo(json.dumps(report, indent=2))
        return
    _show(summary)
    if html is not None:
        click.echo(f"\nWrote {click.format_filename(html)}")


def _show(summary: Summary) -> None:
    click.echo(headline(summary))
    if summary.holders:
        table = Table(box=None, pad_edge=False)
        table.add_column(HOLDER_COLUMNS[0], overflow="fold")
        for title in HOLDER_COLUMNS[1:]:
            table.add_column(title, justify="right", no_wrap=True)
        for holding in summary.holders:
            table.add_row(*holder_cells(holding))
        Console(markup=False, highlight=False, emoji=False).print("", table)
    if summary.sites:
        click.echo("\nLargest live allocations:")
    for site in summary.sites[:SITES_SHOWN]:
        size = format_size(site.requested_bytes)
        click.echo(f"{size:>11} {site.blocks:>5}x  {site.stack[0]}")
    if summary.refusals:
        click.echo("\n".join(["\nRefused:", *refusal_notes(summary)]))
    for refusal in summary.refusals:
        where = refusal.stack[0] if refusal.stack else refusal.owner
        click.echo(
            f"{format_size(refusal.requested_bytes):>11} at {refusal.seconds:.3f} s  {where}"
        )
    if not summary.timeline:
        click.echo(f"\n{NO_HISTORY}")
