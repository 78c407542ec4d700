"""`berth serve` and `berth run`. Each imports the gateway late, so that --help answers at once."""

import contextlib
import sys

import typer

from berth.cli.shared import Models, Names, with_options, without_chatter
from berth.errors import InputError


@with_options
def serve(models: Models, names: Names = None, **options: object) -> None:
    """Plan, start the engines, and serve OpenAI's routes until stopped."""
    from berth.gateway.lifetimes import until_signal
    from berth.opening import opened
    from berth.settings.order import read_order

    with without_chatter():
        until_signal(opened(read_order(models, names or (), options), _report))


@with_options
def run(invocation: typer.Context, models: Models, names: Names = None, **options: object) -> None:
    """Serve for one command, which follows `--` and gets OPENAI_BASE_URL. Returns its status."""
    from berth.gateway.lifetimes import for_command
    from berth.opening import opened
    from berth.settings.order import read_order

    if not invocation.obj:
        raise InputError("Give the command after `--`, as in: berth run MODEL -- python client.py")
    order = read_order(models, names or (), options)
    with without_chatter():
        raise typer.Exit(for_command(opened(order, _report), order, invocation.obj))


def _report(line: str) -> None:
    with contextlib.suppress(OSError):  # a log that nobody reads any more must not stop the server
        sys.stderr.write(f"{line}\n")  # in one piece, as several threads report
        sys.stderr.flush()
