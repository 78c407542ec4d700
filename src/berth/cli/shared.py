"""The arguments and options that several commands take."""

import contextlib
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.config.options import MODEL_OPTIONS, SERVER_OPTIONS, Option
from berth.utils.text import sanitize_line

if TYPE_CHECKING:
    from berth.client.connection import Connection

Command = Callable[..., None]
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
Url = Annotated[str | None, typer.Option(envvar="BERTH_URL", help="In place of --host and --port.")]
Host = Annotated[str | None, typer.Option(help="127.0.0.1 by default.")]
Port = Annotated[str | None, typer.Option(help="8000 by default.")]
ApiKey = Annotated[str | None, typer.Option(metavar="KEY", help="The server's, if it has one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def suppress_stdout() -> contextlib.AbstractContextManager[object]:
    """Ray prints its cluster's events on standard output, which is for a command's result."""
    return contextlib.redirect_stdout(_Discarding())


class _Discarding(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


@contextlib.contextmanager
def private_server(model: str) -> "Iterator[Connection]":
    """For one command's own use."""
    import secrets

    import berth
    from berth.client.connection import Connection

    key = secrets.token_urlsafe()
    print(f"Loading {sanitize_line(model)}", file=sys.stderr)
    with berth.serve(
        model, host="127.0.0.1", port=0, grpc_port="off", api_key=key, drain_seconds=0.1
    ) as server:
        yield Connection(server.url, key)


def add_options(options: Sequence[Option]) -> Callable[[Command], Command]:
    """Declares them to Typer, which hands them to the command's `**options`."""
    return partial(_declare, options)


def with_options(command: Command) -> Command:
    return _declare((*MODEL_OPTIONS, *SERVER_OPTIONS), command)


def _declare(options: Sequence[Option], command: Command) -> Command:
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    for option in options:
        declared = typer.Option(
            f"--{option.name}",
            metavar=option.metavar or None,
            help=option.help,
            rich_help_panel=option.subject,
            autocompletion=_completer(option) if "|" in option.metavar else None,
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


def _completer(option: Option) -> Callable[[], list[str]]:
    return lambda: [word for word in option.metavar.split("|") if word.islower()]
