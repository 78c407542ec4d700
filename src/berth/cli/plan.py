"""`berth plan`."""

import json
from typing import Annotated

import typer

import berth
from berth.cli.shared import AsJson, Models, Names, suppress_stdout, with_options


@with_options
def plan(
    models: Models,
    names: Names = None,
    as_json: AsJson = False,
    hardware: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC|FILE",
            envvar="BERTH_HARDWARE",
            help="Another machine: 4xRTX-6000-Ada, 2x24GiB, or the output of `devices --json`.",
        ),
    ] = None,
    engine_version: Annotated[
        str | None,
        typer.Option(metavar="X.Y.Z", envvar="BERTH_ENGINE_VERSION", help="The vLLM to plan for."),
    ] = None,
    **options: object,
) -> None:
    """Show where the models would run, and why. Starts nothing, and downloads no weights."""
    with suppress_stdout():
        placement = berth.plan(
            *models, name=names or (), hardware=hardware, engine_version=engine_version, **options
        )
    print(json.dumps(placement.to_json(), indent=2) if as_json else placement)
