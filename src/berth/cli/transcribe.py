"""`berth transcribe`."""

import contextlib
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.shared import ApiKey, private_server
from berth.errors import BerthError, InputError
from berth.utils.text import sanitize_line

if TYPE_CHECKING:
    from berth.client.connection import Connection

_DEFAULT_MODEL = "openai/whisper-base"


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    VERBOSE_JSON = "verbose_json"
    SRT = "srt"
    VTT = "vtt"


def transcribe(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Audio, in any common format.")
    ],
    model: Annotated[
        str | None, typer.Option(help=f"{_DEFAULT_MODEL}, or the server's own.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(envvar="BERTH_URL", help="A server to use, in place of starting one."),
    ] = None,
    api_key: ApiKey = None,
    num_beams: Annotated[
        int | None, typer.Option("--num-beams", "--beam-size", "--beam-width", help="5 by default.")
    ] = None,
    language: Annotated[str | None, typer.Option(help="Detected by default.")] = None,
    prompt: Annotated[
        str | None, typer.Option(help="Text that comes before, as for names.")
    ] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Into English.")] = False,
    words: Annotated[
        bool, typer.Option("--words", help="Time each word, in verbose_json.")
    ] = False,
    output_format: Annotated[
        Format | None,
        typer.Option("--format", help="text by default; or json, verbose_json, srt, vtt."),
    ] = None,
    output_dir: Annotated[
        Path | None, typer.Option(help="Write a file there for each, and print nothing.")
    ] = None,
) -> None:
    """Turn speech into text."""
    from berth.client import transcription
    from berth.protocol.errors import ApiError
    from berth.protocol.parsing import validate_request
    from berth.protocol.speech import SpeechRequest

    output_format = output_format or (Format.VERBOSE_JSON if words else Format.TEXT)
    fields: dict[str, object] = {
        "num_beams": num_beams,
        "language": language,
        "prompt": prompt or "",
    }
    try:  # before a model is loaded for nothing
        granularities = {"timestamp_granularities": ["word"] * words}
        validate_request(
            SpeechRequest, fields | granularities | {"response_format": output_format.value}
        )
    except ApiError as error:
        raise InputError(str(error)) from error
    fields |= {
        "model": model if url else None,
        "timestamp_granularities": "word" if words else None,
    }
    targets = _targets(files, output_dir, output_format)

    status = 0
    with _server(url, model, api_key) as connection:
        for path, target in zip(files, targets, strict=True):
            try:
                transcript = transcription.transcribe(
                    connection, path, fields, translate, partial(_show, path)
                )
            except BerthError as error:  # the other files are still worth doing
                print(f"berth: {sanitize_line(str(error))}", file=sys.stderr)
                status = max(status, error.exit_status)
                continue
            content = transcript.render(output_format, words)[0]
            if target:
                _write(target, content)
            else:
                named = files[1:] and "json" not in output_format
                heading = f"==> {sanitize_line(str(path))} <==\n" if named else ""
                print(heading + content.decode().removesuffix("\n"), flush=True)
    raise typer.Exit(status)


def _targets(files: list[Path], folder: Path | None, output_format: Format) -> list[Path | None]:
    for path in files:
        if not path.exists() or path.is_dir():
            raise InputError(f"There is no file {path}.")
    suffix = {"text": "txt", "verbose_json": "json"}.get(output_format, output_format)
    targets = [folder / f"{path.stem}.{suffix}" if folder else None for path in files]
    for target in filter(None, targets):
        if targets.count(target) > 1 or target.exists():
            raise InputError(
                f"{target} would be written over. Move it, or give another --output-dir."
            )
    return targets


def _write(target: Path, content: bytes) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    except OSError as error:
        raise BerthError(f"Cannot write {target}: {error.strerror}.") from error


def _server(
    url: str | None, model: str | None, api_key: str | None
) -> "contextlib.AbstractContextManager[Connection]":
    from berth.client.connection import Connection

    if url:
        return contextlib.nullcontext(Connection.from_options(url, api_key=api_key))
    return private_server(model or _DEFAULT_MODEL)


def _show(path: Path, seconds: float, duration: float) -> None:
    done = seconds > duration - 0.05
    end = "\r" if sys.stderr.isatty() and not done else "\n"
    print(
        f"{sanitize_line(str(path))}: {seconds:.0f} of {duration:.0f} s",
        end=end,
        file=sys.stderr,
        flush=True,
    )
