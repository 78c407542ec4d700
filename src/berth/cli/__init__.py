"""The `berth` command. Commands parse and print; the rooms below them decide."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from berth.cli.bench import bench
from berth.cli.chat import chat
from berth.cli.devices import devices
from berth.cli.engines import engines
from berth.cli.load import load, unload
from berth.cli.plan import plan
from berth.cli.schema import schema
from berth.cli.serve import run, serve
from berth.cli.status import status
from berth.cli.transcribe import transcribe
from berth.errors import BerthError
from berth.utils.text import sanitize_line

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    serve,
    run,
    plan,
    devices,
    engines,
    status,
    load,
    unload,
    chat,
    transcribe,
    bench,
    schema,
):
    app.command()(command)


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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error has
    # The parser would drop the `--`, and mix run's command with its models.
    arguments, command = sys.argv[1:], []
    if arguments[:1] == ["run"] and "--" in arguments:
        end = arguments.index("--")
        arguments, command = arguments[:end], arguments[end + 1 :]
    try:
        app(arguments, prog_name="berth", obj=command)
    except BerthError as error:
        print("berth:", "\n".join(map(sanitize_line, str(error).split("\n"))), file=sys.stderr)
        sys.exit(error.exit_status)
