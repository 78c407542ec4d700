"""The `--log-level` option, and the handler that prints Berth's log on standard error."""

import logging
import os
from enum import StrEnum
from typing import Annotated

import typer

LOG_LEVEL_VARIABLE = "BERTH_LOG_LEVEL"


class LogLevel(StrEnum):
    """The levels that `--log-level` accepts."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


LogLevelOption = Annotated[
    LogLevel,
    typer.Option(
        metavar="LEVEL",
        envvar=LOG_LEVEL_VARIABLE,
        case_sensitive=False,
        help="The least severe messages to print: debug, info, warning or error.",
        rich_help_panel="Logging",
    ),
]


def configure_logging(level: LogLevel) -> None:
    """Print the records of Berth's loggers on standard error, as plain lines."""
    logging.raiseExceptions = False  # A closed log pipe must not disturb a running server.
    logger = logging.getLogger("berth")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(level.name)
    logger.propagate = False  # Libraries such as Ray may add handlers to the root logger.
    os.environ[LOG_LEVEL_VARIABLE] = level  # The built-in engine's processes inherit the level.
