"""The arguments and options that several commands take."""

import contextlib
import inspect
import io
from collections.abc import Callable
from typing import Annotated, Any

import typer

from berth.settings.options import OPTIONS, SERVICE_OPTIONS

Models = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL...", help="A hub id, org/repo:QUANT, folder, GGUF, recipe or deployment."
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option("--name", help="What clients call it, MODEL by default. Repeatable."),
]
EnginePaths = Annotated[
    list[str] | None,
    typer.Option("--engine-path", metavar="PATH", help="An engine, or its folder. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def without_chatter() -> contextlib.AbstractContextManager[object]:
    """Ray prints its cluster's events on standard output, which is for a command's result."""
    return contextlib.redirect_stdout(_Discarding())


class _Discarding(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Declares every option to Typer, which hands them to the command's `**options`."""
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    for option in (*OPTIONS, *SERVICE_OPTIONS):
        panel = "Lemonade's spellings" if option.name.startswith(("llama", "ctx")) else "Placement"
        panel = "Service" if option in SERVICE_OPTIONS else panel
        declared = typer.Option(
            f"--{option.name}",
            metavar=option.metavar or None,
            help=option.help,
            rich_help_panel=panel,
        )
        kind: Any = list[str] if option.repeatable else str if option.metavar else bool
        parameters.append(
            inspect.Parameter(
                option.key,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, declared],
            )
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
