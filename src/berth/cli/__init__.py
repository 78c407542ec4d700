"""The `berth` command. Commands parse and print; the rooms below them decide."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from berth.cli.serve import serve
from berth.errors import BerthError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"berth {version('berth')}")
        raise typer.Exit


@app.callback()
def _berth(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A model server that fits itself to the hardware it finds."""


def run() -> None:
    try:
        app(prog_name="berth")
    except BerthError as error:
        print(f"berth: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
