"""The options of `pinlane doctor`, and its printed report."""

import dataclasses
import json
import re

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pinlane.accelerator.proofs import CLAIMS, ProofResult
from pinlane.cli.doctor.advice import advice
from pinlane.cli.doctor.report import Backend, Limits, LoaderRoutes, Report, examine
from pinlane.cli.doctor.trial import SelfTest
from pinlane.system.sizes import format_size

_ROUTES = {
    "lend": "lends its pinned slots, with no copy",
    "copy_to_torch_pool": "copies once, into torch's pinned pool",
    "copy_to_allocator": "copies once, into pinlane's allocator",
    "torch_workers": "goes through torch's workers, since this is Windows",
}


def _backend(backend: Backend, current: str | None, verbose: bool) -> tuple[str, Text]:
    if backend.name == current:
        return backend.name, Text.assemble(("in use", "bold green"), f": {backend.detail}")
    if backend.usable:
        return backend.name, Text.assemble(("usable", "green"), f": {backend.detail}")
    reason = backend.detail if verbose else re.split(r"(?<=\.) |: pip ", backend.detail)[0]
    return backend.name, Text.assemble(("no", "yellow"), f": {reason}")


def _loader(loader: LoaderRoutes) -> str:
    others = {'fence="current_stream"': loader.current_stream, "device=": loader.device}
    lines = [f"pin_memory=True {_ROUTES[loader.pin_memory]}"]
    lines += [f"{o} {_ROUTES[r]}" for o, r in others.items() if r and r != loader.pin_memory]
    return "\n".join(lines)


def _proof(outcome: ProofResult) -> Text:
    style = {"passed": "bold green", "postponed": "yellow"}.get(outcome.status, "bold red")
    detail = outcome.problem or f"{1e3 * outcome.seconds:.1f} ms"
    claim = f"on device {outcome.device}, {CLAIMS[outcome.claim]}"
    return Text.assemble((outcome.status, style), f": {claim} ({detail})")


def _limits(limits: Limits) -> str:
    def size(nbytes: int | None) -> str:
        return "unlimited" if nbytes is None else format_size(nbytes)

    exempt = " (exempt)" if limits.memlock_exempt and limits.memlock is not None else ""
    return (
        f"memlock {size(limits.memlock)}{exempt}, cgroup {size(limits.cgroup)}, "
        f"pinlane {size(limits.pinlane)}, {'WSL' if limits.wsl else 'not WSL'}"
    )


def _self_test(test: SelfTest) -> Text:
    if not test.passed:
        return Text.assemble(("failed", "bold red"), f": {test.error}")
    size = format_size(test.nbytes)
    done = (
        f"pinned and verified {size}; nothing here copies to a device"
        if test.pinned_gb_per_s is None
        else f"{size} to the device and back; {test.pinned_gb_per_s:.1f} GB/s pinned, "
        f"{test.pageable_gb_per_s:.1f} GB/s pageable"
    )
    return Text.assemble(("passed", "bold green"), f": {done}")


def _show(report: Report, verbose: bool) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Versions", ", ".join(f"{k} {v or 'absent'}" for k, v in report.versions.items()))
    table.add_row()
    for backend in report.backends:
        table.add_row(*_backend(backend, report.accelerator, verbose))
    table.add_row()
    if report.loader:
        table.add_row("Loader", _loader(report.loader))
    if report.proofs:
        table.add_row("Proof", Text("\n").join(map(_proof, report.proofs)))
    table.add_row("Limits", _limits(report.limits))
    table.add_row("Self-test", _self_test(report.self_test))
    nothing = "nothing" if report.self_test.passed else "see the self-test"
    table.add_row("To change", "\n".join(advice(report)) or nothing)
    Console(markup=False, emoji=False, highlight=False).print(table)


@click.command("doctor")
@click.option("--verbose", "-v", is_flag=True, help="Say how to make each backend usable.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(verbose: bool, as_json: bool) -> None:
    """Check the backends, the loader's route and the limits, and test the driver and pinning.

    The exit status is 1 if the self-test fails. PINLANE_ACCELERATOR chooses what is tested.
    """
    report = examine()
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report) | {"advice": advice(report)}, indent=2))
    else:
        _show(report, verbose)
    if not report.self_test.passed:
        raise SystemExit(1)
