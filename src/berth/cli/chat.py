"""`berth chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.shared import ApiKey, Host, Port, Url, private_server
from berth.config.options import parse_count
from berth.errors import BerthError, InputError
from berth.utils.text import sanitize_line, sanitize_text

if TYPE_CHECKING:
    from berth.client.chat import ChatSession
    from berth.client.connection import Connection

_HELP = """/beams N     search with N beams; /beams alone lists the last answer's
/model NAME  go on with another model
/system TEXT set the system message
/clear       forget the conversation
/quit        or Ctrl-D. Ctrl-C stops an answer, and // begins a message with /"""


def chat(
    model: Annotated[
        str | None,
        typer.Argument(help="The server's first by default. With no server, it is started."),
    ] = None,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    num_beams: Annotated[
        int | None, typer.Option("--num-beams", "--beams", min=1, max=64, help="The width.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="In each answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="The model's by default.")
    ] = None,
) -> None:
    """Talk to a model, a line at a time."""
    from berth.client.chat import ChatSession
    from berth.client.connection import Connection

    found = Connection.from_options(url, host=host, port=port, api_key=api_key)
    status, is_typed = 0, sys.stdin.isatty()
    with _server(found, None if url or host or port else model) as connection:
        name = model if connection is found else None
        talk = ChatSession(connection, name, system, num_beams, max_tokens, temperature)
        for line in _lines(is_typed):
            try:
                if not line.startswith("/") or line.startswith("//"):
                    _answer(talk, line.removeprefix("/"), is_typed)
                elif line.strip() in ("/quit", "/exit", "/bye"):
                    break
                else:
                    _command(talk, *line.strip().partition(" ")[::2])
            except BerthError as error:
                print(f"berth: {sanitize_line(str(error))}", file=sys.stderr)
                status = 0 if is_typed else error.exit_status
    raise typer.Exit(status)


def _server(
    found: "Connection", model: str | None
) -> "contextlib.AbstractContextManager[Connection]":
    """One of its own, for a model that the usual address does not serve."""
    try:
        listed = found.call("/v1/models").get("data") or ()
    except BerthError:
        if not model:
            raise
        listed = ()
    if not model or any(entry.get("id") == model for entry in listed):
        return contextlib.nullcontext(found)
    return private_server(model)


def _lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and a history)
        print("/help lists the commands.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if is_typed else "")).strip():
                yield line.encode(errors="replace").decode()


def _answer(talk: "ChatSession", text: str, is_typed: bool) -> None:
    try:
        for piece, is_reasoning in talk.send(text):
            typer.secho(sanitize_text(piece), nl=False, dim=is_reasoning or None, err=is_reasoning)
    except KeyboardInterrupt:
        if not is_typed:
            raise
    print(flush=True)


def _command(talk: "ChatSession", command: str, rest: str) -> None:
    match command, rest.strip():
        case "/beams", "":
            for rank, (score, text) in enumerate(talk.beams, 1):
                print(rank, "" if score is None else f"{score:.3f}", sanitize_line(text))
        case "/beams", width:
            talk.num_beams = parse_count("/beams", width, most=64)
        case "/model", name:
            talk.model = name or None
        case "/system", text:
            talk.system = text
        case "/clear", _:
            talk.turns = []
        case "/help", _:
            print(_HELP)
        case _:
            raise InputError(f"There is no command {command}; /help lists them.")
