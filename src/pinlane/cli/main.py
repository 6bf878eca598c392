"""The command group. Sub-commands import torch only once they run."""

import importlib

import click

import pinlane
from pinlane.errors import PinlaneError

COMMANDS = ("run", "doctor", "bench", "snapshot", "tune")


class _Commands(click.Group):
    """Loads each command from `command.py` in its folder, and prints our errors plainly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"pinlane.cli.{cmd_name}.command").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except PinlaneError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise click.ClickException("This command needs torch: pip install torch") from error


@click.group(cls=_Commands)
@click.version_option(pinlane.__version__, prog_name="pinlane")
def main() -> None:
    """Device-agnostic pinned memory, and a DataLoader built on it."""
