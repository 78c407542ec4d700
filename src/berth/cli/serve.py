"""`berth serve` and `berth run`. Each imports the gateway late, so that --help answers at once."""

import contextlib
import sys

import typer

from berth.cli.logs import LogLevel, LogLevelOption, configure_logging
from berth.cli.shared import Models, Names, suppress_stdout, with_options
from berth.errors import InputError


@with_options
def serve(
    models: Models,
    names: Names = None,
    log_level: LogLevelOption = LogLevel.INFO,
    **options: object,
) -> None:
    """Plan, start the engines, and serve OpenAI's routes until stopped."""
    from berth.config.serve_config import read_serve_config
    from berth.launch import open_server
    from berth.server.runners import run_until_signal

    configure_logging(log_level)
    with suppress_stdout():
        run_until_signal(open_server(read_serve_config(models, names or (), options), _report))


@with_options
def run(
    invocation: typer.Context,
    models: Models,
    names: Names = None,
    log_level: LogLevelOption = LogLevel.INFO,
    **options: object,
) -> None:
    """Serve for one command, which follows `--` and gets OPENAI_BASE_URL. Returns its status."""
    from berth.config.serve_config import read_serve_config
    from berth.launch import open_server
    from berth.server.runners import run_for_command

    if not invocation.obj:
        raise InputError("Give the command after `--`, as in: berth run MODEL -- python client.py")
    configure_logging(log_level)
    order = read_serve_config(models, names or (), options)
    with suppress_stdout():
        raise typer.Exit(run_for_command(open_server(order, _report), order, invocation.obj))


def _report(line: str) -> None:
    with contextlib.suppress(OSError):  # a log that nobody reads any more must not stop the server
        sys.stderr.write(f"{line}\n")  # in one piece, as several threads report
        sys.stderr.flush()
