"""`berth plan`."""

import json
from typing import Annotated

from berth import launch
from berth.cli.logs import LogLevel, LogLevelOption, configure_logging
from berth.cli.shared import AsJson, Models, Names, add_options, cli_option, suppress_stdout
from berth.config.options import OPTIONS
from berth.config.serve_config import read_serve_config


@add_options(OPTIONS.values())
def plan(
    models: Models,
    names: Names = None,
    as_json: AsJson = False,
    hardware: Annotated[
        str | None,
        cli_option(
            "SPEC|FILE",
            "Plan for another machine, such as 4xRTX-6000-Ada or 2x24GiB, or for a file written "
            "by `berth devices --json`.",
            envvar="BERTH_HARDWARE",
        ),
    ] = None,
    engine_version: Annotated[
        str | None,
        cli_option("X.Y.Z", "The version of vLLM to plan for.", envvar="BERTH_ENGINE_VERSION"),
    ] = None,
    log_level: LogLevelOption = LogLevel.INFO,
    **options: object,
) -> None:
    """Show where the models would run, and why.

    It starts nothing and downloads no weights.
    """
    configure_logging(log_level)
    config = read_serve_config(models, names or (), options)
    with suppress_stdout():
        result = launch.make_plan(config, hardware, engine_version)
    print(json.dumps(result.to_json(), indent=2) if as_json else result)
