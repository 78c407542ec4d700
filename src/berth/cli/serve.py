"""`berth serve` and `berth run`."""

import typer

from berth import launch
from berth.cli.logs import LogLevel, LogLevelOption, configure_logging
from berth.cli.shared import Models, Names, add_options, suppress_stdout
from berth.config.options import OPTIONS
from berth.config.serve_config import read_serve_config
from berth.errors import InputError


@add_options(OPTIONS.values())
def serve(
    models: Models,
    names: Names = None,
    log_level: LogLevelOption = LogLevel.INFO,
    **options: object,
) -> None:
    """Serve models over an OpenAI-compatible API until stopped."""
    configure_logging(log_level)
    config = read_serve_config(models, names or (), options)
    with suppress_stdout():
        launch.serve_until_signal(config)


@add_options(OPTIONS.values())
def run(
    invocation: typer.Context,
    models: Models,
    names: Names = None,
    log_level: LogLevelOption = LogLevel.INFO,
    **options: object,
) -> None:
    """Serve models for as long as one command runs.

    Give the command after `--`. It finds the server in OPENAI_BASE_URL, and Berth exits with the
    command's status.
    """
    if not (command := invocation.obj):
        message = "Give the command after `--`, as in: berth run MODEL -- python client.py"
        raise InputError(message, code="no_command")
    configure_logging(log_level)
    config = read_serve_config(models, names or (), options)
    with suppress_stdout():
        raise typer.Exit(launch.run_command(config, command))
